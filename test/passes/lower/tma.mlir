// RUN: tile-opt %s --split-input-file --tile-lower --canonicalize | FileCheck %s

// Each block of the pair fetches one panel for both.
// CHECK: tile.launch
// CHECK-SAME: cluster = 2
// CHECK-SAME: box = [64, 64], dim = 0 : i64, dims = [], kind = "tensor_map", size_bytes = 0 : i64, swizzle_bytes = 128
// CHECK-LABEL: llvm.func @multicast
// CHECK-SAME: llvm.align = 128 : i64, llvm.byval = !llvm.array<128 x i8>, nvvm.grid_constant
// CHECK-SAME: nvvm.cluster_dim = array<i32: 2, 1, 1>
// CHECK: nvvm.prefetch tensormap
// CHECK: scf.if
// CHECK-NEXT: nvgpu.mbarrier.init %{{.*}}[%c0], %c1
// CHECK-NEXT: nvgpu.mbarrier.init %{{.*}}[%c1], %c8
// CHECK-NEXT: nvvm.fence.mbarrier.init
// CHECK: nvvm.cluster.arrive.relaxed
// CHECK-NEXT: nvvm.cluster.wait
// CHECK: nvvm.elect.sync
// CHECK: nvgpu.mbarrier.arrive.expect_tx %{{.*}}[%c0], %c16384
// CHECK: nvgpu.tma.async.load {{.*}} multicast_mask = %c3_i16
// CHECK-NOT: nvgpu.tma.async.load
// CHECK: scf.while
// CHECK-NEXT: nvvm.mbarrier.try_wait
// CHECK: nvvm.bar.warp.sync
// CHECK: %[[REMOTE:.*]] = nvvm.mapa
// CHECK-NEXT: nvvm.mbarrier.arrive %[[REMOTE]]
tile.kernel @multicast(%x: !tile.global<64x128xf16> {tile.aligned}) threads(128) grid(2) attributes {tile.cluster = 2} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %s = tile.alloc "s" {offset = 0, swizzle = 128} : !tile.shared<64x128xf16>
  %bars = tile.alloc_barriers "bars" arrivals [1, 8] {offset = 16384} : !tile.barriers<2>
  tile.tma_load %x to %s signal %bars[%c0] {arrive, multicast} : !tile.global<64x128xf16>, !tile.shared<64x128xf16>, !tile.barriers<2>
  tile.wait %bars[%c0] parity %c0 : !tile.barriers<2>
  tile.arrive %bars[%c1] {everywhere, once_per = "warp"} : !tile.barriers<2>
}

// -----

// nvgpu has no 64-byte swizzle. Without `arrive`, the barrier only expects the bytes.
// CHECK-LABEL: llvm.func @narrow
// CHECK: nvvm.mbarrier.expect_tx %{{.*}}, %c4096_i32
// CHECK-COUNT-2: nvvm.cp.async.bulk.tensor.shared.cluster.global
// CHECK: nvgpu.mbarrier.arrive
// CHECK: nvvm.fence.proxy
// CHECK-COUNT-2: nvvm.cp.async.bulk.tensor.global.shared.cta
// CHECK-NEXT: nvvm.cp.async.bulk.commit.group
// CHECK: nvvm.cp.async.bulk.wait_group 0 {read}
tile.kernel @narrow(%x: !tile.global<32x64xf16> {tile.aligned}) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %s = tile.alloc "s" {offset = 0, swizzle = 64} : !tile.shared<32x64xf16>
  %bars = tile.alloc_barriers "bars" arrivals [32] {offset = 4096} : !tile.barriers<1>
  tile.tma_load %x to %s signal %bars[%c0] : !tile.global<32x64xf16>, !tile.shared<32x64xf16>, !tile.barriers<1>
  tile.arrive %bars[%c0] : !tile.barriers<1>
  tile.wait %bars[%c0] parity %c0 : !tile.barriers<1>
  tile.proxy_fence
  tile.tma_store %s to %x : !tile.shared<32x64xf16>, !tile.global<32x64xf16>
  tile.store_wait 0 {source_only}
}

// -----

// A bulk copy needs no tensor map.
// CHECK-NOT: tensor_map
// CHECK-LABEL: llvm.func @bulk
// CHECK: nvvm.cp.async.bulk.global.shared.cta %{{.*}}, %{{.*}}, %c1024_i32
tile.kernel @bulk(%x: !tile.global<256xf32> {tile.aligned}) threads(32) grid(1) {
  %s = tile.alloc "s" {offset = 0} : !tile.shared<256xf32>
  tile.tma_store %s to %x {tile.bulk} : !tile.shared<256xf32>, !tile.global<256xf32>
}

// -----

// sm_80 has mbarriers, but can only test them.
// CHECK-LABEL: llvm.func @ampere
// CHECK-NOT: nvvm.fence
// CHECK: nvvm.cp.async.shared.global %{{.*}}, 16, cache = cg
// CHECK-NEXT: nvvm.cp.async.commit.group
// CHECK: nvvm.cp.async.mbarrier.arrive %{{.*}} {noinc = true}
// CHECK: nvvm.mbarrier.test.wait
module attributes {tile.target = "sm_80"} {
  tile.kernel @ampere(%x: !tile.global<128xf32> {tile.aligned}) threads(32) grid(1) {
    %c0 = arith.constant 0 : i32
    %s = tile.alloc "s" {offset = 0} : !tile.shared<128xf32>
    %bars = tile.alloc_barriers "bars" arrivals [32] {offset = 512} : !tile.barriers<1>
    tile.async_copy %x to %s : !tile.global<128xf32>, !tile.shared<128xf32>
    tile.arrive %bars[%c0] {after_copies} : !tile.barriers<1>
    tile.wait %bars[%c0] parity %c0 : !tile.barriers<1>
  }
}
