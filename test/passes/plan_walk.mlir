// RUN: tile-opt %s --tile-plan-walk | FileCheck %s

!x = !tile.global<?x128xf16>
!window = !tile.global<128x128xf16>
!slot = !tile.shared<128x128xf16>
!ring2 = !tile.shared<2x128x128xf16>
!ring4 = !tile.shared<4x128x128xf16>
!sums = tensor<128x128xf32, #tile.layout<registers = [2: d1*1, 2: d0*8, 16: d1*8, 2: d0*64],
                                         threads = [4: d1*2, 8: d0*1, 4: d0*16]>>

// CHECK-LABEL: @own_tiles
// CHECK-NOT: tile.cluster
// CHECK: tile.alloc "rows"
// CHECK-NEXT: tile.walk "static" {
// CHECK: tile.block_id
// CHECK-NOT: multicast
tile.kernel @own_tiles(%x: !x {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1000) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !ring4
  scf.for %k = %c0 to %c8 step %c1 : i32 {
    %from = tile.slice %x[%block, %c0] along [0, 1] : !x -> !window
    %rows = tile.fetch %ring {tile.role = "producer"} : !ring4 -> !slot {
    ^bb0(%into: !slot):
      tile.copy %from to %into via "tma" : !window, !slot
    }
    tile.release %ring : !ring4
  }
}

// CHECK-LABEL: @same_tiles
// CHECK-SAME: tile.cluster = 2
// CHECK: tile.walk "static" attributes {pair_axis = 0
// CHECK: tile.fetch {{.*}}multicast
tile.kernel @same_tiles(%x: !x {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1001) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !ring4
  scf.for %k = %c0 to %c8 step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [0, 1] : !x -> !window
    %rows = tile.fetch %ring {tile.role = "producer"} : !ring4 -> !slot {
    ^bb0(%into: !slot):
      tile.copy %from to %into via "tma" : !window, !slot
    }
    tile.release %ring : !ring4
  }
}

// Blocks 2n and 2n + 1 have the same eighth.
// CHECK-LABEL: @same_in_pairs
// CHECK: pair_axis = 0
tile.kernel @same_in_pairs(%x: !x {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1000) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !ring4
  %group = arith.floordivsi %block, %c8 : i32
  scf.for %k = %c0 to %c8 step %c1 : i32 {
    %from = tile.slice %x[%group, %c0] along [0, 1] : !x -> !window
    %rows = tile.fetch %ring {tile.role = "producer"} : !ring4 -> !slot {
    ^bb0(%into: !slot):
      tile.copy %from to %into via "tma" : !window, !slot
    }
    tile.release %ring : !ring4
  }
}

// Blocks 6 and 7 do not.
// CHECK-LABEL: @pairs_astride
// CHECK-NOT: pair_axis
tile.kernel @pairs_astride(%x: !x {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1000) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !ring4
  %later = arith.addi %block, %c1 : i32
  %group = arith.floordivsi %later, %c8 : i32
  scf.for %k = %c0 to %c8 step %c1 : i32 {
    %from = tile.slice %x[%group, %c0] along [0, 1] : !x -> !window
    %rows = tile.fetch %ring {tile.role = "producer"} : !ring4 -> !slot {
    ^bb0(%into: !slot):
      tile.copy %from to %into via "tma" : !window, !slot
    }
    tile.release %ring : !ring4
  }
}

// No block waits for an SM, so none takes a second tile.
// CHECK-LABEL: @one_wave
// CHECK: tile.walk "static" {
tile.kernel @one_wave(%x: !x {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(128) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !ring4
  %last = arith.addi %block, %c8 : i32
  scf.for %k = %c0 to %last step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [0, 1] : !x -> !window
    %rows = tile.fetch %ring {tile.role = "producer"} : !ring4 -> !slot {
    ^bb0(%into: !slot):
      tile.copy %from to %into via "tma" : !window, !slot
    }
    tile.release %ring : !ring4
  }
}

// CHECK-LABEL: @unknown_size
// CHECK: tile.walk "static" {
tile.kernel @unknown_size(%x: !x {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(?) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !ring4
  scf.for %k = %c0 to %c8 step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [0, 1] : !x -> !window
    %rows = tile.fetch %ring {tile.role = "producer"} : !ring4 -> !slot {
    ^bb0(%into: !slot):
      tile.copy %from to %into via "tma" : !window, !slot
    }
    tile.release %ring : !ring4
  }
}

// A condition that all blocks share does not hide the trend.
// CHECK-LABEL: @growing_work
// CHECK: tile.walk "longest_first" attributes {backwards, uneven_axis = 0 : i64} {
tile.kernel @growing_work(%x: !x {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1000) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !ring4
  %last = arith.addi %block, %c8 : i32
  scf.for %k = %c0 to %last step %c1 : i32 {
    %listed = tile.load %count[%k] : !tile.global<?xi32>
    %live = arith.cmpi sge, %listed, %c0 : i32
    scf.if %live {
      %from = tile.slice %x[%k, %c0] along [0, 1] : !x -> !window
      %rows = tile.fetch %ring {tile.role = "producer"} : !ring4 -> !slot {
      ^bb0(%into: !slot):
        tile.copy %from to %into via "tma" : !window, !slot
      }
      tile.release %ring : !ring4
    }
  }
}

// In twos, these are a wave and four more.
// CHECK-LABEL: @growing_past_a_wave
// CHECK: tile.walk "dynamic" attributes {backwards, uneven_axis = 0 : i64} {
tile.kernel @growing_past_a_wave(%x: !x {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(272) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !ring4
  %last = arith.addi %block, %c8 : i32
  scf.for %k = %c0 to %last step %c1 : i32 {
    %listed = tile.load %count[%k] : !tile.global<?xi32>
    %live = arith.cmpi sge, %listed, %c0 : i32
    scf.if %live {
      %from = tile.slice %x[%k, %c0] along [0, 1] : !x -> !window
      %rows = tile.fetch %ring {tile.role = "producer"} : !ring4 -> !slot {
      ^bb0(%into: !slot):
        tile.copy %from to %into via "tma" : !window, !slot
      }
      tile.release %ring : !ring4
    }
  }
}

// CHECK-LABEL: @growing_and_sparse
// CHECK: tile.walk "dynamic" attributes {backwards, uneven_axis = 0 : i64} {
tile.kernel @growing_and_sparse(%x: !x {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1000) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !ring4
  %last = arith.addi %block, %c8 : i32
  scf.for %k = %c0 to %last step %c1 : i32 {
    %listed = tile.load %count[%block] : !tile.global<?xi32>
    %live = arith.cmpi sge, %listed, %c0 : i32
    scf.if %live {
      %from = tile.slice %x[%k, %c0] along [0, 1] : !x -> !window
      %rows = tile.fetch %ring {tile.role = "producer"} : !ring4 -> !slot {
      ^bb0(%into: !slot):
        tile.copy %from to %into via "tma" : !window, !slot
      }
      tile.release %ring : !ring4
    }
  }
}

// CHECK-LABEL: @work_from_data
// CHECK: tile.walk "dynamic" {
tile.kernel @work_from_data(%x: !x {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1000) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !ring4
  %last = tile.load %count[%block] : !tile.global<?xi32>
  scf.for %k = %c0 to %last step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [0, 1] : !x -> !window
    %rows = tile.fetch %ring {tile.role = "producer"} : !ring4 -> !slot {
    ^bb0(%into: !slot):
      tile.copy %from to %into via "tma" : !window, !slot
    }
    tile.release %ring : !ring4
  }
}

// CHECK-LABEL: @shares_its_sm
// CHECK-NOT: tile.walk
tile.kernel @shares_its_sm(%x: !x {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1000) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !ring2
  scf.for %k = %c0 to %c8 step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [0, 1] : !x -> !window
    %rows = tile.fetch %ring {tile.role = "producer"} : !ring2 -> !slot {
    ^bb0(%into: !slot):
      tile.copy %from to %into via "tma" : !window, !slot
    }
    tile.release %ring : !ring2
  }
}

// CHECK-LABEL: @partial_wave
// CHECK: tile.walk "stream_k"
// CHECK: %[[FIRST:.*]], %[[LAST:.*]] = tile.share %c500_i32{{.*}} cost
// CHECK: %[[PART:.*]] = scf.for
// CHECK: %[[WHOLE:.*]], %[[SUM:.*]] = tile.combine %[[PART]]
// CHECK-NEXT: scf.if %[[WHOLE]]
// CHECK-NEXT: tile.write %[[SUM]]
tile.kernel @partial_wave(%x: !x {tile.aligned}, %y: !tile.global<128x128xf32>) threads(128) grid(140) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !ring4
  %last = arith.constant 500 : i32
  %zero = arith.constant 0.0 : f32
  %start = tile.splat %zero : !sums
  %total = scf.for %k = %c0 to %last step %c1 iter_args(%acc = %start) -> !sums : i32 {
    %from = tile.slice %x[%block, %c0] along [0, 1] : !x -> !window
    %rows = tile.fetch %ring {tile.role = "producer"} : !ring4 -> !slot {
    ^bb0(%into: !slot):
      tile.copy %from to %into via "tma" : !window, !slot
    }
    %next = tile.gemm %rows, %rows into %acc via "wgmma" : !slot, !slot -> !sums
    tile.release %ring : !ring4
    scf.yield %next : !sums
  }
  tile.write %total to %y : !sums, !tile.global<128x128xf32>
}

// CHECK-LABEL: @full_waves
// CHECK: tile.walk "static"
tile.kernel @full_waves(%x: !x {tile.aligned}, %y: !tile.global<128x128xf32>) threads(128) grid(264) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !ring4
  %last = arith.constant 500 : i32
  %zero = arith.constant 0.0 : f32
  %start = tile.splat %zero : !sums
  %total = scf.for %k = %c0 to %last step %c1 iter_args(%acc = %start) -> !sums : i32 {
    %from = tile.slice %x[%block, %c0] along [0, 1] : !x -> !window
    %rows = tile.fetch %ring {tile.role = "producer"} : !ring4 -> !slot {
    ^bb0(%into: !slot):
      tile.copy %from to %into via "tma" : !window, !slot
    }
    %next = tile.gemm %rows, %rows into %acc via "wgmma" : !slot, !slot -> !sums
    tile.release %ring : !ring4
    scf.yield %next : !sums
  }
  tile.write %total to %y : !sums, !tile.global<128x128xf32>
}

// CHECK-LABEL: @sum_is_read
// CHECK: tile.walk "static"
tile.kernel @sum_is_read(%x: !x {tile.aligned}, %y: !tile.global<128x128xf32>) threads(128) grid(140) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !ring4
  %last = arith.constant 500 : i32
  %zero = arith.constant 0.0 : f32
  %start = tile.splat %zero : !sums
  %total = scf.for %k = %c0 to %last step %c1 iter_args(%acc = %start) -> !sums : i32 {
    %from = tile.slice %x[%block, %c0] along [0, 1] : !x -> !window
    %rows = tile.fetch %ring {tile.role = "producer"} : !ring4 -> !slot {
    ^bb0(%into: !slot):
      tile.copy %from to %into via "tma" : !window, !slot
    }
    %next = tile.gemm %acc, %rows into %acc via "wgmma" : !sums, !slot -> !sums
    tile.release %ring : !ring4
    scf.yield %next : !sums
  }
  tile.write %total to %y : !sums, !tile.global<128x128xf32>
}

// CHECK-LABEL: @panels
// CHECK: tile.walk "hardware" attributes {panel = 4
tile.kernel @panels(%y: !tile.global<?xi32>) threads(32) grid(16, 10) attributes {tile.panel = 4} {
  %x = tile.block_id 0
  tile.store %x, %y[%x] : !tile.global<?xi32>
}

// CHECK-LABEL: @waits_for_others
// CHECK-NOT: tile.walk
tile.kernel @waits_for_others(%y: !tile.global<?xi32>) threads(32) grid(16, 10) attributes {tile.panel = 4} {
  %x = tile.block_id 0
  scf.while : () -> () {
    %flag = tile.atomic "load" %y[%x] {order = "acquire"} : !tile.global<?xi32>
    %unset = arith.cmpi slt, %flag, %x : i32
    scf.condition(%unset)
  } do {
    scf.yield
  }
}
