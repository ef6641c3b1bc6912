// RUN: tile-opt %s --target sm_100a --tile-lower --emit-ptx | FileCheck %s

#held = #tile.layout<registers = [2: d1*1, 2: d0*8, 3: d1*8], threads = [4: d1*2, 8: d0*1, 4: d0*16]>
!a = !tile.shared<64x32xf16>
!b = !tile.shared<24x32xf16>
!sums = !tile.tmem<64x24xf32>

// CHECK: tcgen05.alloc.cta_group::1
// CHECK: tcgen05.fence::before_thread_sync
// CHECK: bar.sync
// CHECK: elect.sync
// CHECK: tcgen05.fence::after_thread_sync
// CHECK-COUNT-2: tcgen05.mma.cta_group::1.kind::f16
// CHECK-NOT: tcgen05.mma
// CHECK: tcgen05.commit.cta_group::1
// CHECK: mbarrier.try_wait
// CHECK: tcgen05.fence::after_thread_sync
// CHECK: tcgen05.ld.sync.aligned.16x256b.x2
// CHECK: tcgen05.ld.sync.aligned.16x256b.x1
// CHECK: tcgen05.wait::ld
// CHECK: tcgen05.fence::before_thread_sync
// CHECK: bar.sync
// CHECK: tcgen05.dealloc.cta_group::1
tile.kernel @product(%out: !tile.global<64x24xf32>, %keep: i1) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %a = tile.alloc "a" {offset = 0, swizzle = 64} : !a
  %b = tile.alloc "b" {offset = 4096, swizzle = 64} : !b
  %done = tile.alloc_barriers "done" arrivals [1] {offset = 8192} : !tile.barriers<1>
  %mailbox = tile.alloc "mailbox" {offset = 8200} : !tile.shared<1xi32>
  %base = tile.tensor_acquire 32 through %mailbox : !tile.shared<1xi32>
  %sums = tile.tensor_view "sums" %base offset 0 : !sums
  tile.tensor_mma %a, %b into %sums if %keep {transpose_b} : !a, !b, !sums
  tile.tensor_commit %done[%c0] : !tile.barriers<1>
  tile.wait %done[%c0] parity %c0 : !tile.barriers<1>
  %tile = tile.read %sums : !sums -> tensor<64x24xf32, #held>
  tile.write %tile to %out : tensor<64x24xf32, #held>, !tile.global<64x24xf32>
  tile.tensor_free 32 at %base
}
