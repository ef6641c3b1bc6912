// RUN: tile-opt %s --split-input-file --tile-walk-grid --canonicalize | FileCheck %s

// CHECK-LABEL: @persistent
// CHECK-DAG: %[[FIRST:.*]] = tile.worker_id
// CHECK-DAG: %[[STEP:.*]] = tile.worker_count
// CHECK: scf.for %{{.*}} = %[[FIRST]] to %c60_i32 step %[[STEP]]
// CHECK-NOT: {{tile.block_id|scf.if}}
// CHECK: tile.store
tile.kernel @persistent(%y: !tile.global<?xi32>) threads(32) grid(6, 10) attributes {tile.persistent} {
  %x = tile.block_id 0
  tile.store %x, %y[%x] : !tile.global<?xi32>
}

// -----

// The partner of the last block of an odd grid stores nothing.
// CHECK-LABEL: @odd_pairs
// CHECK: scf.for %{{.*}} to %c4_i32
// CHECK: tile.cluster_rank
// CHECK: %[[REAL:.*]] = arith.cmpi slt, %{{.*}}, %c7_i32
// CHECK: scf.if %[[REAL]]
// CHECK-NEXT: tile.store
tile.kernel @odd_pairs(%y: !tile.global<?xi32>) threads(32) grid(7) attributes {tile.persistent, tile.cluster = 2, tile.pair_axis = 0} {
  %x = tile.block_id 0
  tile.store %x, %y[%x] : !tile.global<?xi32>
}

// -----

// Each step takes block 7 - n and then block n.
// CHECK-LABEL: @long_with_short
// CHECK: scf.for %{{.*}} to %c4_i32
// CHECK: %[[FAR:.*]] = arith.subi %c7_i32, %[[NEAR:[0-9]+]]
// CHECK: scf.for %[[HALF:.*]] = %c0_i32
// CHECK: %[[OPENS:.*]] = arith.cmpi eq, %[[HALF]], %c0_i32
// CHECK: arith.select %[[OPENS]], %[[FAR]], %[[NEAR]]
tile.kernel @long_with_short(%y: !tile.global<?xi32>) threads(32) grid(8) attributes {tile.persistent, tile.uneven_axis = 0, tile.longest_last} {
  %x = tile.block_id 0
  tile.store %x, %y[%x] : !tile.global<?xi32>
}

// -----

// CHECK-LABEL: @longest_first
// CHECK: %[[X:.*]] = tile.block_id 0
// CHECK: arith.subi %c7_i32, %[[X]]
// CHECK-NOT: scf.for
tile.kernel @longest_first(%y: !tile.global<?xi32>) threads(32) grid(8) attributes {tile.uneven_axis = 0, tile.longest_last} {
  %x = tile.block_id 0
  tile.store %x, %y[%x] : !tile.global<?xi32>
}

// -----

// CHECK-LABEL: @panels
// CHECK-DAG: tile.block_id 1
// CHECK-DAG: arith.divui %{{.*}}, %c40_i32
tile.kernel @panels(%y: !tile.global<?xi32>) threads(32) grid(16, 10) attributes {tile.panel = 4} {
  %x = tile.block_id 0
  tile.store %x, %y[%x] : !tile.global<?xi32>
}

// -----

// Blocks that wait for each other keep their order.
// CHECK-LABEL: @waits_for_others
// CHECK-NOT: arith.divui
tile.kernel @waits_for_others(%y: !tile.global<?xi32>) threads(32) grid(16, 10) attributes {tile.panel = 4} {
  %x = tile.block_id 0
  %flag = tile.atomic "load" %y[%x] {order = "acquire"} : !tile.global<?xi32>
  tile.store %x, %y[%x] : !tile.global<?xi32>
}
