// RUN: tile-opt %s --tile-even-trips --canonicalize | FileCheck %s

// CHECK-LABEL: @equal
// CHECK-DAG: %[[ZERO:.*]] = arith.constant 0 : i32
// CHECK-DAG: %[[TWO:.*]] = arith.constant 2 : i32
// CHECK: scf.for %[[TRIP:.*]] = %[[ZERO]] to %[[TWO]]
// CHECK-NEXT: arith.muli %[[TRIP]]
// CHECK-NEXT: %[[INDEX:.*]] = arith.addi
// CHECK-NEXT: tile.store %[[INDEX]]
tile.kernel @equal(%x: !tile.global<64xi32>) threads(32) grid(1) {
  %t = tile.thread_id
  %c32 = arith.constant 32 : i32
  %c64 = arith.constant 64 : i32
  scf.for %i = %t to %c64 step %c32 : i32 {
    tile.store %i, %x[%i] : !tile.global<64xi32>
    tile.sync
  }
}

// CHECK-LABEL: @unequal
// CHECK: %[[THREAD:.*]] = tile.thread_id
// CHECK: scf.for %{{.*}} = %[[THREAD]] to
tile.kernel @unequal() threads(32) grid(1) {
  %t = tile.thread_id
  %c32 = arith.constant 32 : i32
  %c50 = arith.constant 50 : i32
  scf.for %i = %t to %c50 step %c32 : i32 {
    tile.sync
  }
}
