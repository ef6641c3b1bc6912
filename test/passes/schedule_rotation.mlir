// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-select-gemms --tile-infer-layouts --tile-select-swizzles --tile-select-copies --tile-form-fetches \
// RUN:   --tile-schedule --tile-expand-loops | FileCheck %s

// A fused two-layer perceptron. The second product and its fetch move into the next iteration.
// CHECK-LABEL: @perceptron
// CHECK: scf.if
// CHECK: tile.fetch %up
// CHECK: math.tanh
// CHECK-NOT: into %down
// CHECK: scf.for
// CHECK: tile.fetch %up
// CHECK: %[[HIDDEN:.*]] = tile.gemm %x
// CHECK: tile.fetch %down
// CHECK: tile.gemm %arg
// CHECK: %[[DONE:.*]] = tile.settle %[[HIDDEN]]
// CHECK: tile.parallel {{.*}} = %[[DONE]]
// CHECK: scf.yield
// CHECK: tile.fetch %down
// CHECK: tile.gemm
// CHECK: } else {
// CHECK-NEXT: scf.yield
tile.kernel @perceptron(%w: !tile.global<?x64xf16> {tile.aligned}, %u: !tile.global<?x64xf16> {tile.aligned}, %y: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %x = tile.alloc "x" : !tile.shared<64x64xf16>
  %up = tile.alloc "up" : !tile.shared<64x64xf16>
  %down = tile.alloc "down" : !tile.shared<64x64xf16>
  %start = tile.read %y : !tile.global<64x64xf32> -> tensor<64x64xf32>
  // expected-remark @+1 {{overlaps the next iteration's other work}}
  %end = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start) -> tensor<64x64xf32> : i32 {
    %from_w = tile.slice %w[%k, %c0] along [0, 1] : !tile.global<?x64xf16> -> !tile.global<64x64xf16>
    tile.copy %from_w to %up : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
    %h = tile.gemm %x, %up {transpose_b} : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %act = tile.parallel (%i, %j) in [64, 64] ins(%e = %h[%i, %j] : tensor<64x64xf32>) outs([%i, %j] : tensor<64x64xf16>) {
      %f = math.tanh %e : f32
      %narrow = arith.truncf %f : f32 to f16
      tile.yield %narrow : f16
    }
    %from_u = tile.slice %u[%k, %c0] along [0, 1] : !tile.global<?x64xf16> -> !tile.global<64x64xf16>
    tile.copy %from_u to %down : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
    %next = tile.gemm %act, %down into %acc : tensor<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    scf.yield %next : tensor<64x64xf32>
  } {tile.stages = 2}
  tile.write %end to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
}

// -----

// CHECK-LABEL: @would_spill
// CHECK-NOT: scf.if
tile.kernel @would_spill(%w: !tile.global<?x64xf16> {tile.aligned}, %u: !tile.global<?x256xf16> {tile.aligned}, %y: !tile.global<128x256xf32>, %n: i32) threads(256) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %x = tile.alloc "x" : !tile.shared<128x64xf16>
  %up = tile.alloc "up" : !tile.shared<128x64xf16>
  %down = tile.alloc "down" : !tile.shared<128x256xf16>
  %start = tile.read %y : !tile.global<128x256xf32> -> tensor<128x256xf32>
  // expected-remark @+1 {{registers a thread, and it has 240}}
  %end = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start) -> tensor<128x256xf32> : i32 {
    %from_w = tile.slice %w[%k, %c0] along [0, 1] : !tile.global<?x64xf16> -> !tile.global<128x64xf16>
    tile.copy %from_w to %up : !tile.global<128x64xf16>, !tile.shared<128x64xf16>
    %h = tile.gemm %x, %up {transpose_b} : !tile.shared<128x64xf16>, !tile.shared<128x64xf16> -> tensor<128x128xf32>
    %act = tile.parallel (%i, %j) in [128, 128] ins(%e = %h[%i, %j] : tensor<128x128xf32>) outs([%i, %j] : tensor<128x128xf16>) {
      %f = math.tanh %e : f32
      %narrow = arith.truncf %f : f32 to f16
      tile.yield %narrow : f16
    }
    %from_u = tile.slice %u[%k, %c0] along [0, 1] : !tile.global<?x256xf16> -> !tile.global<128x256xf16>
    tile.copy %from_u to %down : !tile.global<128x256xf16>, !tile.shared<128x256xf16>
    %next = tile.gemm %act, %down into %acc : tensor<128x128xf16>, !tile.shared<128x256xf16> -> tensor<128x256xf32>
    scf.yield %next : tensor<128x256xf32>
  } {tile.stages = 2}
  tile.write %end to %y : tensor<128x256xf32>, !tile.global<128x256xf32>
}

// -----

// The store to the operand is delayed with its MMA, and waits for it.
// CHECK-LABEL: @operand_changes
// CHECK: scf.for
// CHECK: %[[DOWN:.*]] = tile.fetch %down
// CHECK: tile.gemm %arg{{[0-9]+}}, %[[DOWN]]
// CHECK: tile.mma_wait 0
// CHECK: tile.store {{.*}}%[[DOWN]]
// CHECK-NEXT: tile.release %down
tile.kernel @operand_changes(%w: !tile.global<?x64xf16> {tile.aligned}, %u: !tile.global<?x64xf16> {tile.aligned}, %y: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %x = tile.alloc "x" : !tile.shared<64x64xf16>
  %up = tile.alloc "up" : !tile.shared<64x64xf16>
  %down = tile.alloc "down" : !tile.shared<64x64xf16>
  %start = tile.read %y : !tile.global<64x64xf32> -> tensor<64x64xf32>
  // expected-remark @+1 {{overlaps the next iteration's other work}}
  %end = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start) -> tensor<64x64xf32> : i32 {
    %from_w = tile.slice %w[%k, %c0] along [0, 1] : !tile.global<?x64xf16> -> !tile.global<64x64xf16>
    tile.copy %from_w to %up : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
    %h = tile.gemm %x, %up {transpose_b} : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %act = tile.parallel (%i, %j) in [64, 64] ins(%e = %h[%i, %j] : tensor<64x64xf32>) outs([%i, %j] : tensor<64x64xf16>) {
      %f = math.tanh %e : f32
      %narrow = arith.truncf %f : f32 to f16
      tile.yield %narrow : f16
    }
    %from_u = tile.slice %u[%k, %c0] along [0, 1] : !tile.global<?x64xf16> -> !tile.global<64x64xf16>
    tile.copy %from_u to %down : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
    %next = tile.gemm %act, %down into %acc : tensor<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %one = arith.constant 1.0 : f16
    tile.store %one, %down[%c0, %c0] : !tile.shared<64x64xf16>
    scf.yield %next : tensor<64x64xf32>
  } {tile.stages = 2}
  tile.write %end to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
}
