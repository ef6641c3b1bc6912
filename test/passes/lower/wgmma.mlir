// RUN: tile-opt %s --split-input-file --tile-lower --canonicalize | FileCheck %s

#sums = #tile.layout<registers = [2: d1*1, 2: d0*8], threads = [4: d1*2, 8: d0*1, 4: d0*16]>

// The first instruction ignores the registers, and the result is read only after the wait.
// CHECK-LABEL: llvm.func @at_once
// CHECK: nvvm.wgmma.fence.aligned
// CHECK: nvvm.wgmma.mma_async {{.*}} <m = 64, n = 8, k = 16>, D[<f32>, <zero>], A[<f16>, <one>, <row>], B[<f16>, <one>, <col>]
// CHECK: nvvm.wgmma.mma_async {{.*}} D[<f32>, <one>]
// CHECK-NEXT: nvvm.wgmma.commit.group.sync.aligned
// CHECK-NEXT: nvvm.wgmma.wait.group.sync.aligned 0
// CHECK: llvm.inline_asm has_side_effects "", "=f,=f,=f,=f,0,1,2,3,~{memory}"
tile.kernel @at_once() threads(128) grid(1) {
  %a = tile.alloc "a" {offset = 0, swizzle = 64} : !tile.shared<64x32xf16>
  %b = tile.alloc "b" {offset = 4096, swizzle = 64} : !tile.shared<8x32xf16>
  %c = tile.gemm %a, %b via "wgmma" {transpose_b} : !tile.shared<64x32xf16>, !tile.shared<8x32xf16> -> tensor<64x8xf32, #sums>
}

// -----

#sums = #tile.layout<registers = [2: d1*1, 2: d0*8], threads = [4: d1*2, 8: d0*1, 4: d0*16]>
#left = #tile.layout<registers = [2: d1*1, 2: d0*8, 2: d1*8], threads = [4: d1*2, 8: d0*1, 4: d0*16]>

// A from registers is tied above the fence. The product is not awaited until the IR says so.
// CHECK-LABEL: llvm.func @in_flight
// CHECK: llvm.inline_asm has_side_effects "", "=r,=r,=r,=r,0,1,2,3,~{memory}"
// CHECK-NEXT: nvvm.wgmma.fence.aligned
// CHECK: "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {$0, $1, $2, $3}, {$8, $9, $10, $11}, $12, 0, 1, 1, 0;"
// CHECK-NEXT: nvvm.wgmma.commit.group.sync.aligned
// CHECK-NEXT: nvvm.wgmma.wait.group.sync.aligned 1
// CHECK: llvm.store
// CHECK-NEXT: nvvm.wgmma.wait.group.sync.aligned 0
// CHECK: llvm.inline_asm has_side_effects "", "=f,=f,=f,=f,0,1,2,3,~{memory}"
tile.kernel @in_flight(%x: bf16, %y: !tile.global<128xi32>) threads(128) grid(1) {
  %a = tile.splat %x : tensor<64x16xbf16, #left>
  %b = tile.alloc "b" {offset = 0, swizzle = 32} : !tile.shared<8x16xbf16>
  %c = tile.gemm %a, %b via "wgmma" {in_flight, transpose_b} : tensor<64x16xbf16, #left>, !tile.shared<8x16xbf16> -> tensor<64x8xf32, #sums>
  tile.mma_wait 1
  tile.parallel (%i) in [128] attributes {layout = #tile.layout<registers = [], threads = [128: d0*1]>} {
    tile.store %i, %y[%i] : !tile.global<128xi32>
  }
  tile.mma_wait 0
  %d = tile.settle %c : tensor<64x8xf32, #sums>
}

// -----

#sums = #tile.layout<registers = [2: d1*1, 2: d0*8], threads = [4: d1*2, 8: d0*1, 4: d0*16]>

// 32 descriptors would not fit uniform registers, so their base is tied to the product.
// CHECK-LABEL: llvm.func @crowded
// CHECK: nvvm.wgmma.fence.aligned
// CHECK-NEXT: %[[BASE:.*]] = llvm.inline_asm has_side_effects "", "=r,0,~{memory}"
// CHECK-NEXT: arith.addi %[[BASE]], %c65536_i32
tile.kernel @crowded() threads(128) grid(1) {
  %a = tile.alloc "a" {offset = 0, swizzle = 128} : !tile.shared<64x256xf16>
  %b = tile.alloc "b" {offset = 32768, swizzle = 128} : !tile.shared<8x256xf16>
  %c = tile.gemm %a, %b via "wgmma" {transpose_b} : !tile.shared<64x256xf16>, !tile.shared<8x256xf16> -> tensor<64x8xf32, #sums>
}
