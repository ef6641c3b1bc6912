// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-prefetch-copies | FileCheck %s

// Two loads start before the loop, and each iteration starts the one after the next.
// CHECK-LABEL: @by_tma
// CHECK: %[[LOADED:.*]] = tile.alloc_barriers "loaded" arrivals [1, 1, 1]
// CHECK-COUNT-2: tile.tma_load {{.*}} signal %[[LOADED]]
// CHECK: scf.for
// CHECK: tile.sync
// CHECK: scf.if
// CHECK: tile.tma_load
// CHECK: tile.wait %[[LOADED]]
// CHECK: %[[SLOT:.*]] = tile.slice %row
// CHECK: tile.load %[[SLOT]]
tile.kernel @by_tma(%x: !tile.global<?x64xf64>, %n: i32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %row = tile.alloc "row" : !tile.shared<64xf64>
  scf.for %k = %c0 to %n step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [1] : !tile.global<?x64xf64> -> !tile.global<64xf64>
    // expected-remark @+1 {{the threads start filling `row` 2 ahead}}
    tile.copy %from to %row via "tma" : !tile.global<64xf64>, !tile.shared<64xf64>
    %v = tile.load %row[%k] : !tile.shared<64xf64>
    tile.print "%f", %v : f64
  } {tile.stages = 3}
}

// -----

// CHECK-LABEL: @by_threads
// CHECK-COUNT-2: tile.async_copy
// CHECK: scf.for
// CHECK: tile.async_wait 1
// CHECK-NEXT: tile.sync
// CHECK: tile.async_copy
// CHECK: tile.async_wait 0
tile.kernel @by_threads(%x: !tile.global<64xf64>, %n: i32) threads(32) grid(1) {
  %c1 = arith.constant 1 : i32
  %row = tile.alloc "row" : !tile.shared<64xf64>
  scf.for %k = %c1 to %n step %c1 : i32 {
    tile.copy %x to %row via "threads" : !tile.global<64xf64>, !tile.shared<64xf64>
  } {tile.stages = 3}
}

// -----

// CHECK-LABEL: @stays_in_order
// CHECK-NOT: tile.tma_load
tile.kernel @stays_in_order(%x: !tile.global<?x64xf64>, %n: i32, %wanted: i1) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %row = tile.alloc "row" : !tile.shared<64xf64>
  %other = tile.alloc "other" : !tile.shared<64xf64>
  %end = scf.for %k = %c0 to %n step %c1 iter_args(%at = %c0) -> i32 : i32 {
    %from = tile.slice %x[%at, %c0] along [1] : !tile.global<?x64xf64> -> !tile.global<64xf64>
    // expected-remark @+1 {{its position does not follow from the loop's index alone}}
    tile.copy %from to %row via "tma" : !tile.global<64xf64>, !tile.shared<64xf64>
    scf.if %wanted {
      // expected-remark @+1 {{it is nested in a branch or loop}}
      tile.copy %from to %other via "tma" : !tile.global<64xf64>, !tile.shared<64xf64>
    }
    %next = arith.addi %at, %k : i32
    scf.yield %next : i32
  } {tile.stages = 2}
}
