// Upstream's passes know the dialect only through its folds and its declared effects.
// RUN: tile-opt %s --canonicalize --cse --loop-invariant-code-motion | FileCheck %s

// CHECK-LABEL: @floormod_has_the_sign_of_its_divisor
// CHECK-DAG: %[[TWO:.+]] = arith.constant 2 :
// CHECK-DAG: %[[MINUS_TWO:.+]] = arith.constant -2 :
// CHECK: %[[UNDEFINED:.+]] = tile.floormod
// CHECK: tile.print "", %[[TWO]], %[[MINUS_TWO]], %[[UNDEFINED]]
tile.kernel @floormod_has_the_sign_of_its_divisor() threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c3 = arith.constant 3 : i32
  %c7 = arith.constant 7 : i32
  %m3 = arith.constant -3 : i32
  %m7 = arith.constant -7 : i32
  %a = tile.floormod %m7, %c3 : i32
  %b = tile.floormod %c7, %m3 : i32
  %c = tile.floormod %c7, %c0 : i32
  tile.print "", %a, %b, %c : i32, i32, i32
}

// CHECK-LABEL: @unused_work_goes
// CHECK-NEXT: }
tile.kernel @unused_work_goes(%x: !tile.global<8x8xf32>) threads(32) grid(1) {
  %s = tile.alloc "s" : !tile.shared<8x8xf32>
  %t = tile.read %x : !tile.global<8x8xf32> -> tensor<8x8xf32>
  %p = tile.gemm %t, %s : tensor<8x8xf32>, !tile.shared<8x8xf32> -> tensor<8x8xf32>
}

// CHECK-LABEL: @atomics_and_products_in_flight_stay
// CHECK-COUNT-2: tile.atomic
// CHECK-COUNT-2: tile.gemm
tile.kernel @atomics_and_products_in_flight_stay(%x: !tile.global<i32>, %n: i32) threads(128) grid(1) {
  %0 = tile.atomic "add" %x[], %n : !tile.global<i32>, i32
  %1 = tile.atomic "add" %x[], %n : !tile.global<i32>, i32
  %s = tile.alloc "s" : !tile.shared<64x64xf16>
  %2 = tile.gemm %s, %s {in_flight} : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
  %3 = tile.gemm %s, %s {in_flight} : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
}

// CHECK-LABEL: @loads_merge_but_not_across_a_barrier
// CHECK: %[[BEFORE:.+]] = tile.load
// CHECK-NEXT: tile.sync
// CHECK-NEXT: %[[AFTER:.+]] = tile.load
// CHECK-NEXT: tile.print "", %[[BEFORE]], %[[BEFORE]], %[[AFTER]]
tile.kernel @loads_merge_but_not_across_a_barrier(%x: !tile.global<i32>) threads(64) grid(1) {
  %a = tile.load %x[] : !tile.global<i32>
  %b = tile.load %x[] : !tile.global<i32>
  tile.sync
  %c = tile.load %x[] : !tile.global<i32>
  tile.print "", %a, %b, %c : i32, i32, i32
}

// CHECK-LABEL: @a_window_leaves_its_loop_and_a_copy_does_not
// CHECK: tile.slice
// CHECK: scf.for
// CHECK-NEXT: tile.copy
tile.kernel @a_window_leaves_its_loop_and_a_copy_does_not(%x: !tile.global<64xf32>, %n: i32)
    threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %s = tile.alloc "s" : !tile.shared<8xf32>
  scf.for %i = %c0 to %n step %c1 : i32 {
    %window = tile.slice %x[%n] along [0] : !tile.global<64xf32> -> !tile.global<8xf32>
    tile.copy %window to %s : !tile.global<8xf32>, !tile.shared<8xf32>
  }
}
