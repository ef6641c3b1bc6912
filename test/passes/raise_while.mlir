// RUN: tile-opt %s --split-input-file --tile-raise-while | FileCheck %s

// CHECK-LABEL: @tiles_of_a_worker
// CHECK: %[[FIRST:.*]] = tile.block_id
// CHECK: %[[SUM:.*]] = scf.for %[[T:.*]] = %[[FIRST]] to %{{.*}} step %{{.*}} iter_args(%[[OLD:.*]] = %{{.*}})
// CHECK: %[[NEW:.*]] = arith.addi %[[OLD]], %[[T]]
// CHECK: scf.yield %[[NEW]] : i32
// CHECK: tile.print "%d", %[[SUM]]
tile.kernel @tiles_of_a_worker() threads(32) grid(8) {
  %c0 = arith.constant 0 : i32
  %c8 = arith.constant 8 : i32
  %c100 = arith.constant 100 : i32
  %first = tile.block_id 0
  %sum, %end = scf.while (%s = %c0, %t = %first) : (i32, i32) -> (i32, i32) {
    %goes_on = arith.cmpi slt, %t, %c100 : i32
    scf.condition(%goes_on) %s, %t : i32, i32
  } do {
  ^bb0(%s: i32, %t: i32):
    %more = arith.addi %s, %t : i32
    %next = arith.addi %t, %c8 : i32
    scf.yield %more, %next : i32, i32
  }
  tile.print "%d", %sum : i32
}

// -----

// CHECK-LABEL: @may_wrap
// CHECK-NOT: scf.for
tile.kernel @may_wrap(%n: i32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c8 = arith.constant 8 : i32
  %end = scf.while (%t = %c0) : (i32) -> i32 {
    %goes_on = arith.cmpi slt, %t, %n : i32
    scf.condition(%goes_on) %t : i32
  } do {
  ^bb0(%t: i32):
    tile.print "%d", %t : i32
    %next = arith.addi %t, %c8 : i32
    scf.yield %next : i32
  }
}

// -----

// CHECK-LABEL: @counter_used_afterwards
// CHECK-NOT: scf.for
tile.kernel @counter_used_afterwards(%n: i32) threads(32) grid(1) {
  %c1 = arith.constant 1 : i32
  %end = scf.while (%t = %c1) : (i32) -> i32 {
    %goes_on = arith.cmpi slt, %t, %n : i32
    scf.condition(%goes_on) %t : i32
  } do {
  ^bb0(%t: i32):
    %next = arith.addi %t, %c1 : i32
    scf.yield %next : i32
  }
  tile.print "%d", %end : i32
}
