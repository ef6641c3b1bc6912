// RUN: tile-opt %s --target sm_100a --split-input-file --tile-pair-products | FileCheck %s

!s = !tile.shared<128x128xf16>
!ring = !tile.shared<3x128x128xf16>
!g = !tile.global<128x128xf16>

// CHECK-LABEL: @shared_b
// CHECK: %b = tile.alloc {{.*}} !tile.shared<3x128x64xf16>
// CHECK: %[[RANK:.+]] = tile.cluster_rank
// CHECK: arith.muli %[[RANK]], %c64
// CHECK: tile.fetch %b {tile.role = "producer"} : !tile.shared<3x128x64xf16>
// CHECK: tile.gemm {{.*}} {pair, tile.role = "mma"}
tile.kernel @shared_b(%x: !g {tile.aligned}) threads(128) grid(2) attributes {tile.cluster = 2} {
  %a = tile.alloc "a" {swizzle = 128, tile.ring} : !ring
  %b = tile.alloc "b" {swizzle = 128, tile.ring} : !ring
  tile.walk "static" attributes {pair_axis = 0} {
    %left = tile.fetch %a {tile.role = "producer"} : !ring -> !s {
    ^bb0(%into: !s):
      tile.copy %x to %into via "tma" : !g, !s
    }
    %right = tile.fetch %b {multicast, tile.role = "producer"} : !ring -> !s {
    ^bb0(%into: !s):
      tile.copy %x to %into via "tma" : !g, !s
    }
    %d = tile.gemm %left, %right via "tcgen05" {tile.role = "mma"} : !s, !s -> tensor<128x128xf32>
  }
}

// -----

!s = !tile.shared<128x128xf16>
!ring = !tile.shared<3x128x128xf16>
!g = !tile.global<128x128xf16>

// CHECK-LABEL: @shared_a
// CHECK: {multicast
// CHECK-NOT: {pair}
tile.kernel @shared_a(%x: !g {tile.aligned}) threads(128) grid(2) attributes {tile.cluster = 2} {
  %a = tile.alloc "a" {swizzle = 128, tile.ring} : !ring
  %b = tile.alloc "b" {swizzle = 128, tile.ring} : !ring
  tile.walk "static" attributes {pair_axis = 0} {
    %left = tile.fetch %a {multicast, tile.role = "producer"} : !ring -> !s {
    ^bb0(%into: !s):
      tile.copy %x to %into via "tma" : !g, !s
    }
    %right = tile.fetch %b {tile.role = "producer"} : !ring -> !s {
    ^bb0(%into: !s):
      tile.copy %x to %into via "tma" : !g, !s
    }
    %d = tile.gemm %left, %right via "tcgen05" {tile.role = "mma"} : !s, !s -> tensor<128x128xf32>
  }
}

// -----

!s = !tile.shared<128x128xf16>
!ring = !tile.shared<3x128x128xf16>
!g = !tile.global<128x128xf16>

// CHECK-LABEL: @threads_read_b_too
// CHECK: {multicast
// CHECK-NOT: {pair}
tile.kernel @threads_read_b_too(%x: !g {tile.aligned}) threads(128) grid(2) attributes {tile.cluster = 2} {
  %a = tile.alloc "a" {swizzle = 128, tile.ring} : !ring
  %b = tile.alloc "b" {swizzle = 128, tile.ring} : !ring
  tile.walk "static" attributes {pair_axis = 0} {
    %left = tile.fetch %a {tile.role = "producer"} : !ring -> !s {
    ^bb0(%into: !s):
      tile.copy %x to %into via "tma" : !g, !s
    }
    %right = tile.fetch %b {multicast, tile.role = "producer"} : !ring -> !s {
    ^bb0(%into: !s):
      tile.copy %x to %into via "tma" : !g, !s
    }
    %held = tile.read %right : !s -> tensor<128x128xf16>
    %d = tile.gemm %left, %right via "tcgen05" {tile.role = "mma"} : !s, !s -> tensor<128x128xf32>
  }
}
