// RUN: tile-opt %s --split-input-file --tile-share-flags | FileCheck %s

// CHECK-LABEL: @guards_a_loop
// CHECK: %[[ANY:.*]] = tile.alloc "moved" : !tile.fragment<1xi1>
// CHECK: tile.parallel
// CHECK: arith.ori
// CHECK: %[[FOUND:.*]] = tile.load %[[ANY]]
// CHECK: %[[MOVED:.*]] = arith.select %[[FOUND]]
// CHECK: scf.if %[[MOVED]]
tile.kernel @guards_a_loop(%x: !tile.global<64xi1>) threads(64) grid(1) {
  %true = arith.constant true
  %false = arith.constant false
  %moved = tile.alloc "moved" : !tile.local<i1>
  tile.store %false, %moved[] : !tile.local<i1>
  tile.parallel (%i) in [64] {
    %c = tile.load %x[%i] : !tile.global<64xi1>
    scf.if %c { tile.store %true, %moved[] : !tile.local<i1> }
  }
  %any = tile.load %moved[] : !tile.local<i1>
  scf.if %any {
    tile.parallel (%i) in [64] { tile.store %true, %x[%i] : !tile.global<64xi1> }
  }
}

// -----

// CHECK-LABEL: @stays_a_share
// CHECK-NOT: !tile.fragment
tile.kernel @stays_a_share(%x: !tile.global<64xi1>) threads(64) grid(1) {
  %true = arith.constant true
  %moved = tile.alloc "moved" : !tile.local<i1>
  tile.parallel (%i) in [64] {
    %c = tile.load %x[%i] : !tile.global<64xi1>
    scf.if %c { tile.store %true, %moved[] : !tile.local<i1> }
  }
  %own = tile.load %moved[] : !tile.local<i1>
  %t = tile.thread_id
  tile.store %own, %x[%t] : !tile.global<64xi1>
}
