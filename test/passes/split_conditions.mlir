// RUN: tile-opt %s --split-input-file --tile-split-conditions --tile-form-roles --canonicalize | FileCheck %s

// CHECK-LABEL: @threads_and_block
// CHECK-SAME: %[[LEADS:[^:]+]]: i1
// CHECK: tile.role 0 to 64
// CHECK-NEXT: scf.if %[[LEADS]]
// CHECK-NEXT: tile.sync
tile.kernel @threads_and_block(%leads: i1) threads(128) grid(1) {
  %c64 = arith.constant 64 : i32
  %thread = tile.thread_id
  %low = arith.cmpi slt, %thread, %c64 : i32
  %both = arith.andi %leads, %low : i1
  scf.if %both {
    tile.sync
  }
}

// -----

// CHECK-LABEL: @nothing_collective
// CHECK: %[[BOTH:.+]] = arith.andi
// CHECK: scf.if %[[BOTH]]
// CHECK-NEXT: tile.print
tile.kernel @nothing_collective(%leads: i1) threads(128) grid(1) {
  %c64 = arith.constant 64 : i32
  %thread = tile.thread_id
  %low = arith.cmpi slt, %thread, %c64 : i32
  %both = arith.andi %leads, %low : i1
  scf.if %both {
    tile.print "here"
  }
}

// -----

// CHECK-LABEL: @other_side
// CHECK: tile.role 0 to 64
// CHECK-NEXT: scf.if
// CHECK-NEXT: tile.sync
// CHECK-NEXT: else
// CHECK-NEXT: tile.print
// CHECK: tile.role 64 to 128
// CHECK-NEXT: tile.print
tile.kernel @other_side(%leads: i1) threads(128) grid(1) {
  %c64 = arith.constant 64 : i32
  %thread = tile.thread_id
  %low = arith.cmpi slt, %thread, %c64 : i32
  %both = arith.andi %leads, %low : i1
  scf.if %both {
    tile.sync
  } else {
    tile.print "here"
  }
}
