// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-select-gemms --tile-infer-layouts --tile-select-swizzles --tile-select-copies --tile-form-fetches \
// RUN:   --tile-schedule --tile-expand-loops --tile-lower-channels | FileCheck %s

// The last warpgroup hands the first its opening turn, and the first collects the closing one.
// CHECK-LABEL: @three_share_the_tensor_cores
// CHECK: tile.role 256 to 384
// CHECK: tile.sync id {{.*}}no_wait
// CHECK: scf.for
// CHECK: tile.sync id %{{.*}} {count = 256 : i64}
// CHECK-NEXT: tile.gemm
// CHECK: tile.gemm
// CHECK: tile.sync id {{.*}}no_wait
// CHECK: math.absf
// CHECK: tile.role 0 to 128
// CHECK: tile.sync id
tile.kernel @three_share_the_tensor_cores(%w: !tile.global<?x64xf16> {tile.aligned}, %u: !tile.global<?x64xf16> {tile.aligned}, %y: !tile.global<192x64xf32>, %n: i32) threads(384) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %x = tile.alloc "x" : !tile.shared<192x64xf16>
  %up = tile.alloc "up" : !tile.shared<64x64xf16>
  %down = tile.alloc "down" : !tile.shared<64x64xf16>
  %start = tile.read %y : !tile.global<192x64xf32> -> tensor<192x64xf32>
  // expected-remark @+1 {{take turns on the tensor cores}}
  %end = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start) -> tensor<192x64xf32> : i32 {
    %from_w = tile.slice %w[%k, %c0] along [0, 1] : !tile.global<?x64xf16> -> !tile.global<64x64xf16>
    tile.copy %from_w to %up : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
    %h = tile.gemm %x, %up {transpose_b} : !tile.shared<192x64xf16>, !tile.shared<64x64xf16> -> tensor<192x64xf32>
    %act = tile.parallel (%i, %j) in [192, 64] ins(%e = %h[%i, %j] : tensor<192x64xf32>) outs([%i, %j] : tensor<192x64xf16>) {
      %f = math.absf %e : f32
      %narrow = arith.truncf %f : f32 to f16
      tile.yield %narrow : f16
    }
    %from_u = tile.slice %u[%k, %c0] along [0, 1] : !tile.global<?x64xf16> -> !tile.global<64x64xf16>
    tile.copy %from_u to %down : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
    %next = tile.gemm %act, %down into %acc : tensor<192x64xf16>, !tile.shared<64x64xf16> -> tensor<192x64xf32>
    scf.yield %next : tensor<192x64xf32>
  } {tile.stages = 2}
  tile.write %end to %y : tensor<192x64xf32>, !tile.global<192x64xf32>
}

// -----

// The slots go back within the turn, which keeps ptxas from ending it early.
// CHECK-LABEL: @two_share_the_special_functions
// CHECK: scf.for
// CHECK-COUNT-2: tile.gemm
// CHECK: tile.sync id %{{.*}} {count = 256 : i64}
// CHECK: tile.release %down
// CHECK: math.tanh
// CHECK: tile.sync id {{.*}}no_wait
// CHECK-NEXT: scf.yield
tile.kernel @two_share_the_special_functions(%w: !tile.global<?x64xf16> {tile.aligned}, %u: !tile.global<?x64xf16> {tile.aligned}, %y: !tile.global<128x64xf32>, %n: i32) threads(256) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %x = tile.alloc "x" : !tile.shared<128x64xf16>
  %up = tile.alloc "up" : !tile.shared<64x64xf16>
  %down = tile.alloc "down" : !tile.shared<64x64xf16>
  %start = tile.read %y : !tile.global<128x64xf32> -> tensor<128x64xf32>
  // expected-remark @+1 {{take turns on the special-function unit}}
  %end = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start) -> tensor<128x64xf32> : i32 {
    %from_w = tile.slice %w[%k, %c0] along [0, 1] : !tile.global<?x64xf16> -> !tile.global<64x64xf16>
    tile.copy %from_w to %up : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
    %h = tile.gemm %x, %up {transpose_b} : !tile.shared<128x64xf16>, !tile.shared<64x64xf16> -> tensor<128x64xf32>
    %act = tile.parallel (%i, %j) in [128, 64] ins(%e = %h[%i, %j] : tensor<128x64xf32>) outs([%i, %j] : tensor<128x64xf16>) {
      %f = math.tanh %e : f32
      %narrow = arith.truncf %f : f32 to f16
      tile.yield %narrow : f16
    }
    %from_u = tile.slice %u[%k, %c0] along [0, 1] : !tile.global<?x64xf16> -> !tile.global<64x64xf16>
    tile.copy %from_u to %down : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
    %next = tile.gemm %act, %down into %acc : tensor<128x64xf16>, !tile.shared<64x64xf16> -> tensor<128x64xf32>
    scf.yield %next : tensor<128x64xf32>
  } {tile.stages = 2}
  tile.write %end to %y : tensor<128x64xf32>, !tile.global<128x64xf32>
}

// -----

// CHECK-LABEL: @two_need_no_help
// CHECK-NOT: tile.sync
tile.kernel @two_need_no_help(%w: !tile.global<?x64xf16> {tile.aligned}, %u: !tile.global<?x64xf16> {tile.aligned}, %y: !tile.global<128x64xf32>, %n: i32) threads(256) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %x = tile.alloc "x" : !tile.shared<128x64xf16>
  %up = tile.alloc "up" : !tile.shared<64x64xf16>
  %down = tile.alloc "down" : !tile.shared<64x64xf16>
  %start = tile.read %y : !tile.global<128x64xf32> -> tensor<128x64xf32>
  // expected-remark @+1 {{the tensor cores set the pace}}
  %end = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start) -> tensor<128x64xf32> : i32 {
    %from_w = tile.slice %w[%k, %c0] along [0, 1] : !tile.global<?x64xf16> -> !tile.global<64x64xf16>
    tile.copy %from_w to %up : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
    %h = tile.gemm %x, %up {transpose_b} : !tile.shared<128x64xf16>, !tile.shared<64x64xf16> -> tensor<128x64xf32>
    %act = tile.parallel (%i, %j) in [128, 64] ins(%e = %h[%i, %j] : tensor<128x64xf32>) outs([%i, %j] : tensor<128x64xf16>) {
      %f = math.absf %e : f32
      %narrow = arith.truncf %f : f32 to f16
      tile.yield %narrow : f16
    }
    %from_u = tile.slice %u[%k, %c0] along [0, 1] : !tile.global<?x64xf16> -> !tile.global<64x64xf16>
    tile.copy %from_u to %down : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
    %next = tile.gemm %act, %down into %acc : tensor<128x64xf16>, !tile.shared<64x64xf16> -> tensor<128x64xf32>
    scf.yield %next : tensor<128x64xf32>
  } {tile.stages = 2}
  tile.write %end to %y : tensor<128x64xf32>, !tile.global<128x64xf32>
}
