// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-form-fetches --tile-schedule \
// RUN:   --tile-expand-loops | FileCheck %s

// With no room for a producer, two loads start before the loop, and each iteration starts the one
// after the next.
// CHECK-LABEL: @by_tma
// CHECK: %[[LOADED:.*]] = tile.channel "row" depth 3
// CHECK-COUNT-2: tile.tma_load {{.*}} signal %[[LOADED]]
// CHECK: scf.for
// CHECK: scf.if
// CHECK: tile.acquire %[[LOADED]]
// CHECK: tile.tma_load
// CHECK: tile.await %[[LOADED]]
// CHECK: %[[SLOT:.*]] = tile.slice %row
// CHECK: tile.load %[[SLOT]]
// CHECK: tile.release %[[LOADED]]
tile.kernel @by_tma(%x: !tile.global<?x64xf64>, %n: i32) threads(1024) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %row = tile.alloc "row" : !tile.shared<64xf64>
  scf.for %k = %c0 to %n step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [1] : !tile.global<?x64xf64> -> !tile.global<64xf64>
    // expected-remark @+2 {{there is no producer, because no producer warps can follow 1024 threads}}
    // expected-remark @+1 {{the threads start filling `row` 2 ahead}}
    tile.copy %from to %row via "tma" : !tile.global<64xf64>, !tile.shared<64xf64>
    %v = tile.load %row[%k] : !tile.shared<64xf64>
    tile.print "%f", %v : f64
  } {tile.stages = 3}
}

// -----

// CHECK-LABEL: @by_threads
// CHECK-COUNT-2: tile.commit {{.*}}"copies"
// CHECK: scf.for
// CHECK: tile.commit {{.*}}"copies"
// CHECK: tile.await
// CHECK-NOT: tile.sync
tile.kernel @by_threads(%x: !tile.global<64xf64>, %n: i32) threads(48) grid(1) {
  %c1 = arith.constant 1 : i32
  %row = tile.alloc "row" : !tile.shared<64xf64>
  scf.for %k = %c1 to %n step %c1 : i32 {
    tile.copy %x to %row via "threads" : !tile.global<64xf64>, !tile.shared<64xf64>
    %v = tile.load %row[%k] : !tile.shared<64xf64>
    tile.print "%f", %v : f64
  } {tile.stages = 3}
}

// -----

// CHECK-LABEL: @with_a_producer
// CHECK: tile.fetch %row {tile.role = "producer"}
// CHECK-NOT: tile.acquire
tile.kernel @with_a_producer(%x: !tile.global<64xf64>, %n: i32) threads(32) grid(1) {
  %c1 = arith.constant 1 : i32
  %row = tile.alloc "row" : !tile.shared<64xf64>
  scf.for %k = %c1 to %n step %c1 : i32 {
    tile.copy %x to %row via "tma" : !tile.global<64xf64>, !tile.shared<64xf64>
  } {tile.stages = 3}
}

// -----

// CHECK-LABEL: @stays_in_order
// CHECK-NOT: tile.acquire
tile.kernel @stays_in_order(%x: !tile.global<?x64xf64>, %n: i32, %wanted: i1) threads(1024) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %row = tile.alloc "row" : !tile.shared<64xf64>
  %other = tile.alloc "other" : !tile.shared<64xf64>
  %end = scf.for %k = %c0 to %n step %c1 iter_args(%at = %c0) -> i32 : i32 {
    %from = tile.slice %x[%at, %c0] along [1] : !tile.global<?x64xf64> -> !tile.global<64xf64>
    // expected-remark @+1 {{index alone does not say whether and where it is loaded}}
    tile.copy %from to %row via "tma" : !tile.global<64xf64>, !tile.shared<64xf64>
    scf.if %wanted {
      // expected-remark @+1 {{index alone does not say whether and where it is loaded}}
      tile.copy %from to %other via "tma" : !tile.global<64xf64>, !tile.shared<64xf64>
    }
    %next = arith.addi %at, %k : i32
    scf.yield %next : i32
  } {tile.stages = 2}
}
