// RUN: tile-opt %s --tile-reconverge --tile-place-memory --tile-insert-barriers | FileCheck %s

// CHECK-LABEL: @exchange
// CHECK: scf.if %[[ACTIVE:.*]] {
// CHECK-NEXT: tile.store
// CHECK: tile.sync
// CHECK-NEXT: scf.if %[[ACTIVE]] -> (i32)
// CHECK-NEXT: tile.load
tile.kernel @exchange() threads(64) grid(1) {
  %t = tile.thread_id
  %c0 = arith.constant 0 : i32
  %c40 = arith.constant 40 : i32
  %s = tile.alloc "s" : !tile.shared<64xi32>
  %some = arith.cmpi slt, %t, %c40 : i32
  scf.if %some {
    tile.store %t, %s[%t] : !tile.shared<64xi32>
    %v = tile.load %s[%c0] : !tile.shared<64xi32>
  }
}

// The loop makes as many trips as any thread needs.
// CHECK-LABEL: @strided
// CHECK: tile.atomic "umax"
// CHECK: tile.sync
// CHECK: %[[TRIPS:.*]] = tile.load %vote
// CHECK: scf.for %{{.*}} to %[[TRIPS]]
// CHECK: tile.store
// CHECK: tile.sync
// CHECK: tile.load
tile.kernel @strided(%n: i32) threads(64) grid(1) {
  %t = tile.thread_id
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  %s = tile.alloc "s" : !tile.shared<64xi32>
  scf.for %i = %t to %n step %c64 : i32 {
    tile.store %i, %s[%t] : !tile.shared<64xi32>
    %v = tile.load %s[%c0] : !tile.shared<64xi32>
  }
}

// CHECK-LABEL: @own_elements
// CHECK: scf.for
// CHECK-NEXT: tile.load
// CHECK-NEXT: tile.store
// CHECK-NOT: tile.sync
tile.kernel @own_elements(%x: !tile.global<?xi32>, %n: i32) threads(64) grid(1) {
  %t = tile.thread_id
  %c64 = arith.constant 64 : i32
  scf.for %i = %t to %n step %c64 : i32 {
    %v = tile.load %x[%i] : !tile.global<?xi32>
    tile.store %v, %x[%i] : !tile.global<?xi32>
  }
}
