// RUN: tile-opt %s --split-input-file --tile-lower-channels --tile-promote --canonicalize | FileCheck %s

// Only the warp that starts the load waits for room, and the load carries its arrival. Each warp of
// each block releases. A drain waits for every slot, as the partner's arrivals have no order.
// CHECK-LABEL: @multicast
// CHECK-DAG: %[[FULL:.*]] = tile.alloc_barriers "row full" arrivals [1, 1]
// CHECK-DAG: %[[EMPTY:.*]] = tile.alloc_barriers "row empty" arrivals [8, 8]
// CHECK: tile.role 0 to 32
// CHECK-NEXT: tile.wait %[[EMPTY]][%c0_i32] parity %c1_i32
// CHECK: tile.tma_load {{.*}} signal %[[FULL]][%c0_i32] {arrive, multicast}
// CHECK-NEXT: tile.wait %[[FULL]][%c0_i32] parity %c0_i32
// CHECK-NEXT: tile.arrive %[[EMPTY]][%c0_i32] {everywhere, once_per = "warp"}
// CHECK: tile.wait %[[EMPTY]][%c1_i32] parity %c1_i32
// CHECK: tile.wait %[[EMPTY]][%c0_i32] parity %c0_i32
// CHECK: tile.sync
tile.kernel @multicast(%x: !tile.global<64xf32>) threads(128) grid(2) attributes {tile.cluster = 2} {
  %slot = tile.alloc "slot" : !tile.shared<64xf32>
  %row = tile.channel "row" depth 2 {scope = "cluster"}
  %free = tile.acquire %row
  tile.tma_load %x to %slot signal %row[%free] {multicast} : !tile.global<64xf32>, !tile.shared<64xf32>, !tile.channel
  tile.commit %row[%free] {by = "one"}
  %full = tile.await %row
  tile.release %row : !tile.channel
  tile.drain %row : !tile.channel
}

// -----

// Forty threads are two warps, and each thread arrives for its copies too. Two ranges release.
// CHECK-LABEL: @copies
// CHECK-DAG: "row full" arrivals [42, 42, 42]
// CHECK-DAG: "row empty" arrivals [3, 3, 3]
// CHECK: tile.arrive %row_full{{.*}}after_copies
// CHECK-NEXT: tile.arrive %row_full{{.*}}once_per = "warp"
// CHECK: tile.tensor_commit %row_empty
tile.kernel @copies() threads(160) grid(1) {
  %row = tile.channel "row" depth 3
  tile.role 0 to 40 {
    %free = tile.acquire %row
    tile.commit %row[%free] {by = "copies"}
  }
  tile.role 64 to 128 {
    %full = tile.await %row
    tile.release %row : !tile.channel
  }
  tile.role 128 to 160 {
    %full = tile.await %row
    tile.release %row {by = "mma"} : !tile.channel
  }
}

// -----

// The warps of both blocks report to the even one, whose tensor cores answer both.
// CHECK-LABEL: @pair
// CHECK-DAG: "inputs full" arrivals [8]
// CHECK-DAG: "inputs empty" arrivals [1]
// CHECK: tile.arrive %inputs_full[%c0_i32] in %c0_i32
// CHECK: tile.tensor_commit %inputs_empty[%c0_i32] {everywhere, pair}
tile.kernel @pair() threads(160) grid(2) attributes {tile.cluster = 2} {
  %inputs = tile.channel "inputs" depth 1 {scope = "pair"}
  tile.role 0 to 128 {
    %free = tile.acquire %inputs
    tile.commit %inputs[%free]
  }
  tile.role 128 to 160 {
    %full = tile.await %inputs
    tile.release %inputs {by = "mma"} : !tile.channel
  }
}

// -----

// The author has id 2, so the turns take 3 and 4.
// CHECK-LABEL: @turns
// CHECK-NOT: tile.alloc_barriers
// CHECK: tile.role 128 to 256
// CHECK-NEXT: tile.sync id %c3_i32 {count = 256 : i64, no_wait}
// CHECK: tile.sync id %{{[0-9]+}} {count = 256 : i64}
// CHECK: tile.sync id %{{[0-9]+}} {count = 256 : i64, no_wait}
// CHECK: tile.role 0 to 128
// CHECK-NEXT: tile.sync id %c3_i32 {count = 256 : i64}
tile.kernel @turns() threads(256) grid(1) {
  %turn = tile.channel "turn" depth 2 {scope = "turns"}
  %c2 = arith.constant 2 : i32
  tile.sync id %c2
  %mine = tile.await %turn
  tile.release %turn : !tile.channel
}

// -----

// CHECK-LABEL: @turns_with_no_id_left
// CHECK: tile.alloc_barriers "turn" arrivals [128, 128]
// CHECK: tile.role 128 to 256
// CHECK-NEXT: tile.arrive %turn[%c0_i32]
// CHECK: tile.wait %turn[%{{[0-9]+}}] parity %c0_i32
// CHECK-NEXT: tile.arrive %turn
tile.kernel @turns_with_no_id_left(%any: i32) threads(256) grid(1) {
  %turn = tile.channel "turn" depth 2 {scope = "turns"}
  tile.sync id %any
  %mine = tile.await %turn
  tile.release %turn : !tile.channel
}

// -----

// CHECK-LABEL: @unused
// CHECK-NOT: tile.alloc_barriers
tile.kernel @unused() threads(32) grid(1) {
  %idle = tile.channel "idle" depth 2
  tile.sync
}
