// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-fuse-sums --tile-simplify | FileCheck %s

// CHECK-LABEL: @rescaled_after
// CHECK: scf.for
// CHECK-NEXT: %[[OLD:.*]] = tile.parallel
// CHECK-NOT: arith.addf
// CHECK: %[[NEW:.*]] = tile.gemm %a, %a into %[[OLD]]
// CHECK-NEXT: scf.yield %[[NEW]]
module attributes {tile.fast_math} {
  tile.kernel @rescaled_after(%x: !tile.global<64x64xf32>, %n: i32, %by: f32) threads(128) grid(1) {
    %c1 = arith.constant 1 : i32
    %a = tile.alloc "a" : !tile.shared<64x64xf16>
    %start = tile.read %x : !tile.global<64x64xf32> -> tensor<64x64xf32>
    %end = scf.for %k = %c1 to %n step %c1 iter_args(%acc = %start) -> tensor<64x64xf32> : i32 {
      %part = tile.gemm %a, %a {transpose_b} : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
      %new = tile.parallel (%i, %j) in [64, 64] ins(%p = %part[%i, %j] : tensor<64x64xf32>, %e = %acc[%i, %j] : tensor<64x64xf32>) outs([%i, %j] : tensor<64x64xf32>) {
        %scaled = arith.mulf %e, %by : f32
        %sum = arith.addf %scaled, %p : f32
        tile.yield %sum : f32
      }
      scf.yield %new : tensor<64x64xf32>
    }
    tile.write %end to %x : tensor<64x64xf32>, !tile.global<64x64xf32>
  }
}

// -----

// CHECK-LABEL: @rounds_as_written
// CHECK: arith.addf
module {
  tile.kernel @rounds_as_written(%x: !tile.global<64x64xf32>, %n: i32, %by: f32) threads(128) grid(1) {
    %c1 = arith.constant 1 : i32
    %a = tile.alloc "a" : !tile.shared<64x64xf16>
    %start = tile.read %x : !tile.global<64x64xf32> -> tensor<64x64xf32>
    %end = scf.for %k = %c1 to %n step %c1 iter_args(%acc = %start) -> tensor<64x64xf32> : i32 {
      // expected-remark @+1 {{waits for this MMA, to round as it is written}}
      %part = tile.gemm %a, %a {transpose_b} : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
      %new = tile.parallel (%i, %j) in [64, 64] ins(%p = %part[%i, %j] : tensor<64x64xf32>, %e = %acc[%i, %j] : tensor<64x64xf32>) outs([%i, %j] : tensor<64x64xf32>) {
        %scaled = arith.mulf %e, %by : f32
        %sum = arith.addf %scaled, %p : f32
        tile.yield %sum : f32
      }
      scf.yield %new : tensor<64x64xf32>
    }
    tile.write %end to %x : tensor<64x64xf32>, !tile.global<64x64xf32>
  }
}

// -----

// CHECK-LABEL: @promotes_fp8
// CHECK: arith.addf
module attributes {tile.fast_math} {
  tile.kernel @promotes_fp8(%x: !tile.global<64x64xf32>, %n: i32, %by: f32) threads(128) grid(1) {
    %c1 = arith.constant 1 : i32
    %a = tile.alloc "a" : !tile.shared<64x64xf8E4M3FN>
    %start = tile.read %x : !tile.global<64x64xf32> -> tensor<64x64xf32>
    %end = scf.for %k = %c1 to %n step %c1 iter_args(%acc = %start) -> tensor<64x64xf32> : i32 {
      %part = tile.gemm %a, %a {transpose_b} : !tile.shared<64x64xf8E4M3FN>, !tile.shared<64x64xf8E4M3FN> -> tensor<64x64xf32>
      %new = tile.parallel (%i, %j) in [64, 64] ins(%p = %part[%i, %j] : tensor<64x64xf32>, %e = %acc[%i, %j] : tensor<64x64xf32>) outs([%i, %j] : tensor<64x64xf32>) {
        %scaled = arith.mulf %e, %by : f32
        %sum = arith.addf %scaled, %p : f32
        tile.yield %sum : f32
      }
      scf.yield %new : tensor<64x64xf32>
    }
    tile.write %end to %x : tensor<64x64xf32>, !tile.global<64x64xf32>
  }
}

// -----

// CHECK-LABEL: @operand_changes
// CHECK: arith.addf
module attributes {tile.fast_math} {
  tile.kernel @operand_changes(%x: !tile.global<64x64xf32>, %n: i32, %by: f32) threads(128) grid(1) {
    %c1 = arith.constant 1 : i32
    %a = tile.alloc "a" : !tile.shared<64x64xf16>
    %start = tile.read %x : !tile.global<64x64xf32> -> tensor<64x64xf32>
    %end = scf.for %k = %c1 to %n step %c1 iter_args(%acc = %start) -> tensor<64x64xf32> : i32 {
      %part = tile.gemm %a, %a {transpose_b} : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
      %one = arith.constant 1.0 : f16
      tile.store %one, %a[%k, %k] : !tile.shared<64x64xf16>
      %new = tile.parallel (%i, %j) in [64, 64] ins(%p = %part[%i, %j] : tensor<64x64xf32>, %e = %acc[%i, %j] : tensor<64x64xf32>) outs([%i, %j] : tensor<64x64xf32>) {
        %scaled = arith.mulf %e, %by : f32
        %sum = arith.addf %scaled, %p : f32
        tile.yield %sum : f32
      }
      scf.yield %new : tensor<64x64xf32>
    }
    tile.write %end to %x : tensor<64x64xf32>, !tile.global<64x64xf32>
  }
}
