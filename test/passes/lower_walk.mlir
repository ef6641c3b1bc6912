// RUN: tile-opt %s --tile-lower-walk --canonicalize | FileCheck %s

!sums = tensor<32xi32, #tile.layout<registers = [], threads = [32: d0*1]>>

// CHECK-LABEL: @static
// CHECK-DAG: %[[FIRST:.*]] = tile.worker_id
// CHECK-DAG: %[[STEP:.*]] = tile.worker_count
// CHECK: scf.for %{{.*}} = %[[FIRST]] to %c60_i32 step %[[STEP]]
// CHECK-NOT: {{tile.block_id|scf.if}}
// CHECK: tile.store
tile.kernel @static(%y: !tile.global<?xi32>) threads(32) grid(6, 10) {
  tile.walk "static" {
    %x = tile.block_id 0
    tile.store %x, %y[%x] : !tile.global<?xi32>
  }
}

// The partner of the last block of an odd grid stores nothing.
// CHECK-LABEL: @odd_pairs
// CHECK: scf.for %{{.*}} to %c4_i32
// CHECK: tile.cluster_rank
// CHECK: %[[REAL:.*]] = arith.cmpi slt, %{{.*}}, %c7_i32
// CHECK: scf.if %[[REAL]]
// CHECK-NEXT: tile.store
tile.kernel @odd_pairs(%y: !tile.global<?xi32>) threads(32) grid(7) attributes {tile.cluster = 2} {
  tile.walk "static" attributes {pair_axis = 0} {
    %x = tile.block_id 0
    tile.store %x, %y[%x] : !tile.global<?xi32>
  }
}

// Each step takes block 7 - n and then block n.
// CHECK-LABEL: @long_with_short
// CHECK: scf.for %{{.*}} to %c4_i32
// CHECK: scf.for %[[HALF:.*]] = %c0_i32
// CHECK: %[[OPENS:.*]] = arith.cmpi eq, %[[HALF]], %c0_i32
// CHECK: %[[FAR:.*]] = arith.subi %c7_i32, %[[NEAR:[0-9]+]]
// CHECK: arith.select %[[OPENS]], %[[FAR]], %[[NEAR]]
tile.kernel @long_with_short(%y: !tile.global<?xi32>) threads(32) grid(8) {
  tile.walk "longest_first" attributes {uneven_axis = 0, backwards} {
    %x = tile.block_id 0
    tile.store %x, %y[%x] : !tile.global<?xi32>
  }
}

// CHECK-LABEL: @backwards
// CHECK: %[[X:.*]] = tile.block_id 0
// CHECK: arith.subi %c7_i32, %[[X]]
// CHECK-NOT: scf.for
tile.kernel @backwards(%y: !tile.global<?xi32>) threads(32) grid(8) {
  tile.walk "hardware" attributes {uneven_axis = 0, backwards} {
    %x = tile.block_id 0
    tile.store %x, %y[%x] : !tile.global<?xi32>
  }
}

// CHECK-LABEL: @panels
// CHECK-DAG: tile.block_id 1
// CHECK-DAG: arith.divui %{{.*}}, %c40_i32
tile.kernel @panels(%y: !tile.global<?xi32>) threads(32) grid(16, 10) {
  tile.walk "hardware" attributes {panel = 4} {
    %x = tile.block_id 0
    tile.store %x, %y[%x] : !tile.global<?xi32>
  }
}

// CHECK-LABEL: @dynamic
// CHECK-SAME: %[[COUNTER:[a-z0-9]*]]: !tile.global<1xi32> {{.*}}tile.workspace = "zeroed"
// CHECK: scf.while
// CHECK: tile.store
// CHECK-NEXT: tile.ticket %[[COUNTER]] of %c500_i32
tile.kernel @dynamic(%y: !tile.global<?xi32>) threads(32) grid(500) {
  tile.walk "dynamic" {
    %x = tile.block_id 0
    tile.store %x, %y[%x] : !tile.global<?xi32>
  }
}

// Eight blocks are left after a wave, and each is cut in five.
// CHECK-LABEL: @stream_k
// CHECK-SAME: !tile.global<8xi32> {{.*}}tile.workspace = "zeroed"
// CHECK-SAME: !tile.global<40x4x8xi32> {{.*}}tile.workspace = "unset"
// CHECK: tile.worker_id {per_block = 5 : i64, workers = 132 : i64}
// CHECK: tile.atomic "load" {{.*}}"acquire"
// CHECK: tile.store
// CHECK: tile.sync
// CHECK: tile.atomic "add" {{.*}}"acq_rel"
// CHECK: %[[SUM:.*]] = scf.for
// CHECK: tile.write %[[SUM]]
tile.kernel @stream_k(%y: !tile.global<?xi32>) threads(32) grid(140) {
  %trips = arith.constant 64 : i32
  %cell = tile.alloc "cell" : !tile.shared<1xi32>
  tile.walk "stream_k" {
    %first, %last = tile.share %trips cost 4
    %part = tile.splat %last : !sums
    %is_whole, %sum = tile.combine %part through %cell : !tile.shared<1xi32>, !sums -> !sums
    scf.if %is_whole {
      %window = tile.slice %y[%first] along [0] : !tile.global<?xi32> -> !tile.global<32xi32>
      tile.write %sum to %window : !sums, !tile.global<32xi32>
    }
  }
}

// CHECK-LABEL: @no_walk
// CHECK-NEXT: tile.block_id 0
// CHECK-NEXT: tile.store
tile.kernel @no_walk(%y: !tile.global<?xi32>) threads(32) grid(8) {
  %x = tile.block_id 0
  tile.store %x, %y[%x] : !tile.global<?xi32>
}
