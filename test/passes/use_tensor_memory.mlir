// RUN: tile-opt %s --target sm_100a --split-input-file --tile-use-tensor-memory --canonicalize | FileCheck %s

!s = !tile.shared<64x64xf16>

// Zeros are never written. The flag covers the first product, and a loop of no iterations.
// CHECK-LABEL: @stays_through_a_loop
// CHECK-NOT: tile.write
// CHECK: %[[HOLDS:.+]] = scf.for {{.*}} iter_args(%[[ADDS:.+]] = %false)
// CHECK-NEXT: tile.tensor_mma %a, %a into %accumulator if %[[ADDS]] {blocking}
// CHECK-NEXT: scf.yield %true
// CHECK: scf.if %[[HOLDS]]
// CHECK-NEXT: tile.read %accumulator
// CHECK: else
// CHECK-NEXT: tile.splat
tile.kernel @stays_through_a_loop(%out: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %zero = arith.constant 0.0 : f32
  %a = tile.alloc "a" : !s
  %zeros = tile.splat %zero : tensor<64x64xf32>
  %sum = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %zeros) -> tensor<64x64xf32> : i32 {
    %next = tile.gemm %a, %a into %acc via "tcgen05" : !s, !s -> tensor<64x64xf32>
    scf.yield %next : tensor<64x64xf32>
  }
  tile.write %sum to %out : tensor<64x64xf32>, !tile.global<64x64xf32>
}

// -----

!s = !tile.shared<64x64xf16>

// CHECK-LABEL: @tiles_from_registers
// CHECK: tile.write %{{.+}} to %accumulator
// CHECK: tile.write %{{.+}} to %operand
// CHECK-NEXT: tile.tensor_mma %operand, %b into %accumulator if %true
// CHECK-NEXT: tile.sync
// CHECK-NEXT: tile.read %accumulator
tile.kernel @tiles_from_registers(%out: !tile.global<64x64xf32>) threads(128) grid(1) {
  %b = tile.alloc "b" : !s
  %a = tile.read %b : !s -> tensor<64x64xf16>
  %old = tile.read %out : !tile.global<64x64xf32> -> tensor<64x64xf32>
  %sum = tile.gemm %a, %b into %old via "tcgen05" : tensor<64x64xf16>, !s -> tensor<64x64xf32>
  tile.sync
  tile.write %sum to %out : tensor<64x64xf32>, !tile.global<64x64xf32>
}

// -----

!s = !tile.shared<64x64xf16>

// CHECK-LABEL: @an_old_value_is_needed_later
// CHECK: tile.tensor_mma %a, %a into %[[FIRST:.+]] if %false
// CHECK: %[[OLD:.+]] = tile.read %[[FIRST]]
// CHECK: tile.write %[[OLD]] to %[[SECOND:.+]] :
// CHECK: tile.tensor_mma %a, %a into %[[SECOND]] if %true
tile.kernel @an_old_value_is_needed_later(%x: !tile.global<64x64xf32>, %y: !tile.global<64x64xf32>) threads(128) grid(1) {
  %a = tile.alloc "a" : !s
  %once = tile.gemm %a, %a via "tcgen05" : !s, !s -> tensor<64x64xf32>
  %twice = tile.gemm %a, %a into %once via "tcgen05" : !s, !s -> tensor<64x64xf32>
  tile.write %once to %x : tensor<64x64xf32>, !tile.global<64x64xf32>
  tile.write %twice to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
}

// -----

!s = !tile.shared<64x64xf16>

// CHECK-LABEL: @another_instruction
// CHECK-NOT: tmem
// CHECK: tile.gemm
tile.kernel @another_instruction(%out: !tile.global<64x64xf32>) threads(128) grid(1) {
  %a = tile.alloc "a" : !s
  %sum = tile.gemm %a, %a via "mma" : !s, !s -> tensor<64x64xf32>
  tile.write %sum to %out : tensor<64x64xf32>, !tile.global<64x64xf32>
}
