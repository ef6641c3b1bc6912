// RUN: tile-opt %s --split-input-file --tile-multicast | FileCheck %s

// CHECK-LABEL: @same_tiles
// CHECK-SAME: tile.cluster = 2 : i64, tile.pair_axis = 0
// CHECK: tile.fetch {{.*}}multicast
tile.kernel @same_tiles(%x: !tile.global<?x128xf16> {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1001) attributes {tile.persistent} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %row = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !tile.shared<4x128x128xf16>
  %last = arith.constant 8 : i32
  scf.for %k = %c0 to %last step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [0, 1] : !tile.global<?x128xf16> -> !tile.global<128x128xf16>
    %rows = tile.fetch %ring : !tile.shared<4x128x128xf16> -> !tile.shared<128x128xf16> {
    ^bb0(%into: !tile.shared<128x128xf16>):
      tile.copy %from to %into via "tma" : !tile.global<128x128xf16>, !tile.shared<128x128xf16>
    }
    tile.release %ring : !tile.shared<4x128x128xf16>
  }
}

// -----

// CHECK-LABEL: @own_tiles
// CHECK-NOT: {{tile.cluster|multicast}}
tile.kernel @own_tiles(%x: !tile.global<?x128xf16> {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1000) attributes {tile.persistent} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %row = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !tile.shared<4x128x128xf16>
  %last = arith.constant 8 : i32
  scf.for %k = %c0 to %last step %c1 : i32 {
    %from = tile.slice %x[%row, %c0] along [0, 1] : !tile.global<?x128xf16> -> !tile.global<128x128xf16>
    %rows = tile.fetch %ring : !tile.shared<4x128x128xf16> -> !tile.shared<128x128xf16> {
    ^bb0(%into: !tile.shared<128x128xf16>):
      tile.copy %from to %into via "tma" : !tile.global<128x128xf16>, !tile.shared<128x128xf16>
    }
    tile.release %ring : !tile.shared<4x128x128xf16>
  }
}

// -----

// CHECK-LABEL: @unequal_trip_counts
// CHECK-NOT: {{tile.cluster|multicast}}
tile.kernel @unequal_trip_counts(%x: !tile.global<?x128xf16> {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1000) attributes {tile.persistent} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %row = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !tile.shared<4x128x128xf16>
  %last = arith.addi %row, %c8 : i32
  scf.for %k = %c0 to %last step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [0, 1] : !tile.global<?x128xf16> -> !tile.global<128x128xf16>
    %rows = tile.fetch %ring : !tile.shared<4x128x128xf16> -> !tile.shared<128x128xf16> {
    ^bb0(%into: !tile.shared<128x128xf16>):
      tile.copy %from to %into via "tma" : !tile.global<128x128xf16>, !tile.shared<128x128xf16>
    }
    tile.release %ring : !tile.shared<4x128x128xf16>
  }
}

// -----

// CHECK-LABEL: @one_wave
// CHECK-NOT: {{tile.cluster|multicast}}
tile.kernel @one_wave(%x: !tile.global<?x128xf16> {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(128) attributes {tile.persistent} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %row = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !tile.shared<4x128x128xf16>
  %last = arith.constant 8 : i32
  scf.for %k = %c0 to %last step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [0, 1] : !tile.global<?x128xf16> -> !tile.global<128x128xf16>
    %rows = tile.fetch %ring : !tile.shared<4x128x128xf16> -> !tile.shared<128x128xf16> {
    ^bb0(%into: !tile.shared<128x128xf16>):
      tile.copy %from to %into via "tma" : !tile.global<128x128xf16>, !tile.shared<128x128xf16>
    }
    tile.release %ring : !tile.shared<4x128x128xf16>
  }
}

// -----

// CHECK-LABEL: @unknown_size
// CHECK-NOT: {{tile.cluster|multicast}}
tile.kernel @unknown_size(%x: !tile.global<?x128xf16> {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(?) attributes {tile.persistent} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %row = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !tile.shared<4x128x128xf16>
  %last = arith.constant 8 : i32
  scf.for %k = %c0 to %last step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [0, 1] : !tile.global<?x128xf16> -> !tile.global<128x128xf16>
    %rows = tile.fetch %ring : !tile.shared<4x128x128xf16> -> !tile.shared<128x128xf16> {
    ^bb0(%into: !tile.shared<128x128xf16>):
      tile.copy %from to %into via "tma" : !tile.global<128x128xf16>, !tile.shared<128x128xf16>
    }
    tile.release %ring : !tile.shared<4x128x128xf16>
  }
}
