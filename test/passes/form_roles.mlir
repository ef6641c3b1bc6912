// RUN: tile-opt %s --split-input-file --tile-form-roles | FileCheck %s

// CHECK-LABEL: @both_sides
// CHECK-NOT: scf.if
// CHECK: tile.role 0 to 64
// CHECK-NEXT: tile.sync
// CHECK: tile.role 64 to 128
// CHECK-NEXT: tile.print
tile.kernel @both_sides() threads(128) grid(1) {
  %t = tile.thread_id
  %c64 = arith.constant 64 : i32
  %low = arith.cmpi slt, %t, %c64 : i32
  scf.if %low {
    tile.sync
  } else {
    tile.print "high"
  }
}

// -----

// No barrier spans threads 0 to 39, and every thread takes the second branch or none.
// CHECK-LABEL: @stay_branches
// CHECK-NOT: tile.role
tile.kernel @stay_branches(%x: !tile.global<64xi32>, %n: i32) threads(128) grid(1) {
  %t = tile.thread_id
  %c40 = arith.constant 40 : i32
  %some = arith.cmpi slt, %t, %c40 : i32
  scf.if %some {
    tile.store %t, %x[%t] : !tile.global<64xi32>
  }
  %all = arith.cmpi slt, %n, %c40 : i32
  scf.if %all {
    tile.sync
  }
}
