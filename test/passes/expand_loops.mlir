// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-expand-loops | FileCheck %s

// Any schedule can be written by hand. This one loads two iterations before it prints.
// CHECK-LABEL: @three_stages
// CHECK: scf.if
// CHECK: %[[FIRST:.*]] = tile.load
// CHECK: %[[SECOND:.*]] = tile.load
// CHECK: %[[LAST:.*]]:2 = scf.for {{.*}} iter_args(%[[OLDER:.*]] = %[[FIRST]], %[[NEWER:.*]] = %[[SECOND]])
// CHECK-NEXT: %[[NEW:.*]] = tile.load
// CHECK-NEXT: tile.print "%f", %[[OLDER]]
// CHECK-NEXT: scf.yield %[[NEWER]], %[[NEW]]
// CHECK: tile.print "%f", %[[LAST]]#0
// CHECK-NEXT: tile.print "%f", %[[LAST]]#1
// CHECK: } else {
// CHECK-NEXT: scf.for
// CHECK-NOT: tile.stage
tile.kernel @three_stages(%n: i32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %x = tile.alloc "x" : !tile.shared<64xf64>
  scf.for %k = %c0 to %n step %c1 : i32 {
    %v = tile.load %x[%k] {tile.stage = 0, tile.order = 0} : !tile.shared<64xf64>
    tile.print "%f", %v : f64 {tile.stage = 2, tile.order = 1}
  }
}

// -----

// The prologue is the first iteration that the condition lets through, and the others skip a trip.
// CHECK-LABEL: @under_a_condition
// CHECK: %[[START:.*]] = scf.while
// CHECK: tile.load %arg0
// CHECK: scf.if
// CHECK-NEXT: %[[FIRST:.*]] = tile.load %x[%[[START]]]
// CHECK: scf.for {{.*}} iter_args(%[[HELD:.*]] = %[[FIRST]])
// CHECK: scf.if
// CHECK-NEXT: %[[NEW:.*]] = tile.load %x
// CHECK-NEXT: tile.print "%f", %[[HELD]]
// CHECK-NEXT: scf.yield %[[NEW]]
// CHECK-NEXT: } else {
// CHECK-NEXT: scf.yield %[[HELD]]
// CHECK: tile.print
tile.kernel @under_a_condition(%live: !tile.global<?xi32>, %n: i32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %x = tile.alloc "x" : !tile.shared<64xf64>
  scf.for %k = %c0 to %n step %c1 : i32 {
    %flag = tile.load %live[%k] : !tile.global<?xi32>
    %wanted = arith.cmpi ne, %flag, %c0 : i32
    scf.if %wanted {
      %v = tile.load %x[%k] {tile.stage = 0, tile.order = 0} : !tile.shared<64xf64>
      tile.print "%f", %v : f64 {tile.stage = 1, tile.order = 1}
    }
  }
}

// -----

// The waits that an inner block gets must not count against the schedule around it.
// CHECK-LABEL: @inner_block_waits
// CHECK: tile.load
// CHECK: scf.for
// CHECK: tile.load
// CHECK: tile.gemm {{.*}}in_flight
// CHECK-NEXT: tile.mma_wait 0
// CHECK: scf.yield
// CHECK: tile.gemm {{.*}}in_flight
tile.kernel @inner_block_waits(%y: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c1 = arith.constant 1 : i32
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %live = tile.alloc "live" : !tile.shared<64xi32>
  scf.for %k = %c1 to %n step %c1 : i32 {
    %flag = tile.load %live[%k] {tile.stage = 0, tile.order = 0} : !tile.shared<64xi32>
    %wanted = arith.cmpi eq, %flag, %c1 {tile.stage = 0, tile.order = 1} : i32
    scf.if %wanted {
      %d = tile.gemm %a, %a via "wgmma" : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
      tile.write %d to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
    } {tile.stage = 1, tile.order = 2}
  }
}

// -----

// CHECK-LABEL: @no_schedule
// CHECK-NOT: scf.if
tile.kernel @no_schedule(%n: i32) threads(32) grid(1) {
  %c1 = arith.constant 1 : i32
  scf.for %k = %c1 to %n step %c1 : i32 {
    tile.print "%d", %k : i32
  }
}

// -----

// The next iteration's load would pass this one's store.
tile.kernel @breaks_a_dependence(%n: i32) threads(32) grid(1) {
  %c1 = arith.constant 1 : i32
  %x = tile.alloc "x" : !tile.shared<64xf64>
  scf.for %k = %c1 to %n step %c1 : i32 {
    // expected-error @+1 {{the schedule does not keep this after the statement at}}
    %v = tile.load %x[%k] {tile.stage = 0, tile.order = 0} : !tile.shared<64xf64>
    tile.store %v, %x[%n] {tile.stage = 1, tile.order = 1} : !tile.shared<64xf64>
  }
}

// -----

tile.kernel @too_deep_for_a_condition(%n: i32, %wanted: i1) threads(32) grid(1) {
  %c1 = arith.constant 1 : i32
  scf.for %k = %c1 to %n step %c1 : i32 {
    // expected-error @+1 {{a loop under a guard has at most two stages}}
    scf.if %wanted {
      tile.print "%d", %k : i32 {tile.stage = 2, tile.order = 0}
    }
  }
}

// -----

// Whether a later fill is due depends on the index, though where it loads does not.
// CHECK-LABEL: @a_late_fetch_of_one_place
// CHECK: %[[LAST:.*]] = scf.for
// CHECK: scf.yield
// CHECK: arith.{{addi|subi}} {{.*}}%[[LAST]]
// CHECK: tile.await
tile.kernel @a_late_fetch_of_one_place(%x: !tile.global<64xf64>, %n: i32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = tile.alloc "row" {tile.ring} : !tile.shared<2x64xf64>
  scf.for %k = %c0 to %n step %c1 : i32 {
    %row = tile.fetch %ring {tile.stage = 1, tile.order = 0, tile.ahead = 1} : !tile.shared<2x64xf64> -> !tile.shared<64xf64> {
    ^bb0(%slot: !tile.shared<64xf64>):
      tile.copy %x to %slot via "tma" : !tile.global<64xf64>, !tile.shared<64xf64>
    }
    tile.release %ring {tile.stage = 1, tile.order = 1} : !tile.shared<2x64xf64>
  }
}
