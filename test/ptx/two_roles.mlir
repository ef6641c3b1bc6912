// RUN: tile-opt %s --tile-lower --emit-ptx | FileCheck %s

#sums = #tile.layout<registers = [2: d1*1, 2: d0*8, 8: d1*8], threads = [4: d1*2, 8: d0*1, 4: d0*16]>
!sums = tensor<64x64xf32, #sums>
!tile_of_x = !tile.shared<64x64xf16>

// x @ x.T, with a producer and a consumer written by hand.
// CHECK-LABEL: .entry gram(
// CHECK: .param .align 128 .b8 gram_param_{{[0-9]}}[128]
// CHECK: .maxntid 256, 1, 1
// CHECK: .minnctapersm 2
// CHECK: mbarrier.init.shared.b64
// CHECK: fence.mbarrier_init.release.cluster
// CHECK: bar.sync
// CHECK-DAG: setmaxnreg.dec.sync.aligned.u32 40
// CHECK-DAG: mbarrier.arrive.expect_tx.shared.b64
// CHECK-DAG: cp.async.bulk.tensor.2d.shared::cluster.global
// CHECK-DAG: setmaxnreg.inc.sync.aligned.u32 216
// CHECK-DAG: mbarrier.try_wait.parity
// CHECK-DAG: wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16
// CHECK-DAG: st.shared.v2.b32
// CHECK-DAG: fence.proxy.async.shared::cta
// CHECK-DAG: cp.async.bulk.tensor.2d.global.shared::cta
tile.kernel @gram(%x: !tile.global<64x64xf16> {tile.aligned}, %y: !tile.global<64x64xf32> {tile.aligned}) threads(256) grid(1) attributes {tile.blocks_per_sm = 2} {
  %c0 = arith.constant 0 : i32
  %s = tile.alloc "s" {offset = 0, swizzle = 128} : !tile_of_x
  %staging = tile.alloc "staging" {offset = 8192, swizzle = 128} : !tile.shared<4x2x16x32xf32>
  %full = tile.alloc_barriers "full" arrivals [1] {offset = 24576} : !tile.barriers<1>
  tile.role 128 to 256 {
    tile.set_registers 40
    tile.tma_load %x to %s signal %full[%c0] {arrive} : !tile.global<64x64xf16>, !tile_of_x, !tile.barriers<1>
  }
  tile.role 0 to 128 {
    tile.set_registers 216 {increase}
    tile.wait %full[%c0] parity %c0 : !tile.barriers<1>
    %product = tile.gemm %s, %s via "wgmma" {transpose_b} : !tile_of_x, !tile_of_x -> !sums
    tile.write %product to %y through(%staging : !tile.shared<4x2x16x32xf32>) : !sums, !tile.global<64x64xf32>
    tile.store_wait 0
  }
}
