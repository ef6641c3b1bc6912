// RUN: %roundtrip | FileCheck %s

// CHECK: #[[ACC:.+]] = #tile.layout<registers = [2: d1*1, 2: d0*8, 2: d1*8], threads = [4: d1*2, 8: d0*1, 4: d0*16]>
// CHECK: #[[ROWS:.+]] = #tile.layout<registers = [], threads = [2: all, 64: d0*1]>
#acc = #tile.layout<registers = [2: d1*1, 2: d0*8, 2: d1*8], threads = [4: d1*2, 8: d0*1, 4: d0*16]>
#rows = #tile.layout<registers = [], threads = [2: all, 64: d0*1]>

// CHECK-LABEL: tile.kernel @structure(
// CHECK-SAME: %{{.+}}: !tile.global<?x64xf16> {tile.aligned, tile.name = "x"}, %[[N:.+]]: i32)
// CHECK-SAME: threads(256) grid(?, 4) attributes {tile.cluster = 2 : i64}
tile.kernel @structure(%x: !tile.global<?x64xf16> {tile.aligned, tile.name = "x"}, %n: i32)
    threads(256) grid(?, 4) attributes {tile.cluster = 2} {
  // CHECK: %[[BLOCK:.+]] = tile.block_id 1
  // CHECK: tile.grid_size 2
  // CHECK: tile.thread_id
  // CHECK: tile.cluster_rank
  // CHECK: tile.worker_id
  // CHECK: tile.worker_count
  %block = tile.block_id 1
  %size = tile.grid_size 2
  %thread = tile.thread_id
  %rank = tile.cluster_rank
  %worker = tile.worker_id
  %workers = tile.worker_count
  // CHECK: tile.role 128 to 256 -> i32 {
  // CHECK:   %[[REST:.+]] = tile.floormod %[[BLOCK]], %[[N]] : i32
  // CHECK:   tile.yield %[[REST]] : i32
  %kept = tile.role 128 to 256 -> i32 {
    %rest = tile.floormod %block, %n : i32
    tile.yield %rest : i32
  }
  // CHECK: tile.role 0 to 32 {
  // CHECK-NEXT: tile.print "n = %d\0A", %[[N]] : i32
  // CHECK-NEXT: }
  tile.role 0 to 32 {
    tile.print "n = %d\n", %n : i32
  }
  // CHECK: tile.assert %{{.+}}, "too few"
  %enough = arith.cmpi sgt, %n, %block : i32
  tile.assert %enough, "too few"
}

// CHECK-LABEL: tile.kernel @memory(
// CHECK-SAME: %[[X:.+]]: !tile.global<2x?x64xf16>, %[[COUNT:.+]]: !tile.global<i32>, %[[I:.+]]: i32, %[[FAR:.+]]: i64)
tile.kernel @memory(%x: !tile.global<2x?x64xf16>, %count: !tile.global<i32>, %i: i32, %far: i64)
    threads(128) grid(1) {
  // Buffers are printed under their labels.
  // CHECK: %a = tile.alloc "a" {offset = 1024 : i64, swizzle = 128 : i64} : !tile.shared<64x64xf16>
  // CHECK: %acc = tile.alloc "acc" {layout = #[[ACC]]} : !tile.fragment<64x16xf32>
  // CHECK: %own = tile.alloc "own" : !tile.local<4xi1>
  // CHECK: %far_acc = tile.alloc "far_acc" : !tile.tmem<128x64xf32>
  %0 = tile.alloc "a" {swizzle = 128, offset = 1024} : !tile.shared<64x64xf16>
  %1 = tile.alloc "acc" {layout = #acc} : !tile.fragment<64x16xf32>
  %2 = tile.alloc "own" : !tile.local<4xi1>
  %3 = tile.alloc "far_acc" : !tile.tmem<128x64xf32>
  // CHECK: %[[WINDOW:.+]] = tile.slice %[[X]][%[[I]], %[[FAR]] : i64, %[[I]]] along [1, 2]
  // CHECK-SAME: : !tile.global<2x?x64xf16> -> !tile.global<64x64xf16>
  %window = tile.slice %x[%i, %far : i64, %i] along [1, 2]
      : !tile.global<2x?x64xf16> -> !tile.global<64x64xf16>
  // CHECK: tile.reinterpret %[[X]] sizes[%[[I]]] : !tile.global<2x?x64xf16> -> !tile.global<?xi32>
  %words = tile.reinterpret %x sizes[%i] : !tile.global<2x?x64xf16> -> !tile.global<?xi32>
  // CHECK: tile.address %a[%[[I]], %[[I]]] : !tile.shared<64x64xf16> -> i32
  %address = tile.address %0[%i, %i] : !tile.shared<64x64xf16> -> i32
  // CHECK: %[[FLAG:.+]] = tile.load %own[%[[I]]] : !tile.local<4xi1>
  // CHECK: tile.store %[[FLAG]], %own[%[[I]]] : !tile.local<4xi1>
  %flag = tile.load %2[%i] : !tile.local<4xi1>
  tile.store %flag, %2[%i] : !tile.local<4xi1>
  // CHECK: tile.atomic "cas" %[[COUNT]][], %[[I]], %[[I]] {order = "acq_rel"} : !tile.global<i32>, i32, i32
  // CHECK: tile.atomic "load" %[[COUNT]][] : !tile.global<i32>
  %old = tile.atomic "cas" %count[], %i, %i {order = "acq_rel"} : !tile.global<i32>, i32, i32
  %now = tile.atomic "load" %count[] : !tile.global<i32>
  // CHECK: tile.copy %[[WINDOW]] to %a via "tma" : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
  tile.copy %window to %0 via "tma" : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
  // CHECK: %[[TILE:.+]] = tile.read %a : !tile.shared<64x64xf16> -> tensor<64x64xf16>
  // CHECK: tile.write %[[TILE]] to %[[WINDOW]] through(%stage : !tile.shared<4x2x16x64xf16>) {accumulate}
  %tile = tile.read %0 : !tile.shared<64x64xf16> -> tensor<64x64xf16>
  %stage = tile.alloc "stage" : !tile.shared<4x2x16x64xf16>
  tile.write %tile to %window through(%stage : !tile.shared<4x2x16x64xf16>) {accumulate}
      : tensor<64x64xf16>, !tile.global<64x64xf16>
}

// CHECK-LABEL: tile.kernel @values(
// CHECK-SAME: %[[V:.+]]: f32, %[[KEEP:.+]]: i1)
tile.kernel @values(%v: f32, %keep: i1) threads(128) grid(1) {
  // CHECK: %[[ROW:.+]] = tile.undef : tensor<1x16xf32>
  // CHECK: %[[SPLAT:.+]] = tile.splat %[[V]] : tensor<64x16xf32>
  // CHECK: %[[NAMED:.+]] = tile.name %[[SPLAT]] "acc" {layout = #[[ACC]]} : tensor<64x16xf32>
  %row = tile.undef : tensor<1x16xf32>
  %splat = tile.splat %v : tensor<64x16xf32>
  %named = tile.name %splat "acc" {layout = #acc} : tensor<64x16xf32>
  // CHECK: %[[ONE:.+]] = tile.extract %[[NAMED]][63, 15] : tensor<64x16xf32>
  // CHECK: tile.insert %[[ONE]], %[[NAMED]][0, 1] : tensor<64x16xf32>
  %one = tile.extract %named[63, 15] : tensor<64x16xf32>
  %changed = tile.insert %one, %named[0, 1] : tensor<64x16xf32>
  // CHECK: %[[SUM:.+]] = tile.parallel (%[[I:.+]], %[[J:.+]]) in [64, 16]
  // CHECK-SAME: ins(%[[A:.+]] = %[[NAMED]][%[[I]], %[[J]]] : tensor<64x16xf32>, %[[B:.+]] = %[[ROW]][0, %[[J]]] : tensor<1x16xf32>)
  // CHECK-SAME: outs([%[[J]], %[[I]]] : tensor<16x64xf32>) {
  // CHECK-NEXT: arith.addf %[[A]], %[[B]]
  %sum = tile.parallel (%i, %j) in [64, 16]
      ins(%a = %named[%i, %j] : tensor<64x16xf32>, %b = %row[0, %j] : tensor<1x16xf32>)
      outs([%j, %i] : tensor<16x64xf32>) {
    %c = arith.addf %a, %b : f32
    tile.yield %c : f32
  }
  // CHECK: tile.parallel (%{{.+}}) in [64] attributes {layout = #[[ROWS]]} {
  // CHECK-NEXT: }
  tile.parallel (%i) in [64] attributes {layout = #rows} {
  }
  // CHECK: %[[MAX:.+]] = tile.reduce %[[SUM]] from %[[V]] axis 0 : tensor<16x64xf32> from f32 -> tensor<64xf32> {
  %max = tile.reduce %sum from %v axis 0 : tensor<16x64xf32> from f32 -> tensor<64xf32> {
  ^bb0(%a: f32, %b: f32):
    %c = arith.maxnumf %a, %b : f32
    tile.yield %c : f32
  }
  // CHECK: tile.convert %[[MAX]] : tensor<64xf32> -> tensor<64xf32, #[[ROWS]]>
  %laid = tile.convert %max : tensor<64xf32> -> tensor<64xf32, #rows>
  // CHECK: tile.gemm %[[SUM]], %w into %[[NAMED]] if %[[KEEP]] via "mma" {policy = "rows", tf32, transpose_a}
  // CHECK-SAME: : tensor<16x64xf32>, !tile.shared<16x16xf32> -> tensor<64x16xf32>
  %w = tile.alloc "w" : !tile.shared<16x16xf32>
  %product = tile.gemm %sum, %w into %named if %keep via "mma" {transpose_a, tf32, policy = "rows"}
      : tensor<16x64xf32>, !tile.shared<16x16xf32> -> tensor<64x16xf32>
}

// CHECK-LABEL: tile.kernel @asynchronous(
// CHECK-SAME: %[[X:.+]]: !tile.global<64x64xf16>, %[[I:.+]]: i32)
tile.kernel @asynchronous(%x: !tile.global<64x64xf16>, %i: i32) threads(128) grid(1) {
  // CHECK: tile.sync{{$}}
  // CHECK: tile.sync id %[[I]] {count = 64 : i64, no_wait}
  // CHECK: tile.cluster_sync
  // CHECK: tile.proxy_fence {with_global}
  // CHECK: tile.set_registers 232 {increase}
  tile.sync
  tile.sync id %i {count = 64, no_wait}
  tile.cluster_sync
  tile.proxy_fence {with_global}
  tile.set_registers 232 {increase}
  // CHECK: %full = tile.alloc_barriers "full" arrivals [1, 128] : !tile.barriers<2>
  // CHECK: tile.arrive %full[%[[I]]] expecting %[[I]] in %[[I]] {once_per = "warp"} : !tile.barriers<2>
  // CHECK: tile.wait %full[%[[I]]] parity %[[I]] : !tile.barriers<2>
  %0 = tile.alloc_barriers "full" arrivals [1, 128] : !tile.barriers<2>
  tile.arrive %0[%i] expecting %i in %i {once_per = "warp"} : !tile.barriers<2>
  tile.wait %0[%i] parity %i : !tile.barriers<2>
  // CHECK: tile.tma_load %[[X]] to %a signal %full[%[[I]]] {arrive, multicast}
  // CHECK: tile.tma_store %a to %[[X]]
  // CHECK: tile.store_wait 0 {source_only}
  // CHECK: tile.async_copy %[[X]] to %a
  // CHECK: tile.async_wait 1
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  tile.tma_load %x to %a signal %0[%i] {arrive, multicast}
      : !tile.global<64x64xf16>, !tile.shared<64x64xf16>, !tile.barriers<2>
  tile.tma_store %a to %x : !tile.shared<64x64xf16>, !tile.global<64x64xf16>
  tile.store_wait 0 {source_only}
  tile.async_copy %x to %a : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
  tile.async_wait 1
  // CHECK: %[[SLOT:.+]] = tile.fetch %ring
  // CHECK: %[[STARTED:.+]] = tile.gemm %[[SLOT]], %a via "wgmma" {in_flight}
  // CHECK: tile.mma_wait 0
  // CHECK: tile.settle %[[STARTED]] : tensor<64x64xf32>
  // CHECK: tile.release %ring : !tile.shared<3x64x64xf16>
  %ring = tile.alloc "ring" : !tile.shared<3x64x64xf16>
  %slot = tile.fetch %ring : !tile.shared<3x64x64xf16> -> !tile.shared<64x64xf16> {
  ^bb0(%into: !tile.shared<64x64xf16>):
    tile.copy %x to %into via "tma" : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
  }
  %started = tile.gemm %slot, %a via "wgmma" {in_flight}
      : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
  tile.mma_wait 0
  %done = tile.settle %started : tensor<64x64xf32>
  tile.release %ring : !tile.shared<3x64x64xf16>
}
