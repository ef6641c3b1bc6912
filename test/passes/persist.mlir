// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-persist | FileCheck %s

// CHECK-LABEL: @alone_on_its_sm
// CHECK-SAME: {tile.persistent}
// expected-remark @+1 {{blocks persist}}
tile.kernel @alone_on_its_sm(%x: !tile.global<?x128xf16> {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1000) {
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

// CHECK-LABEL: @growing_work
// CHECK-SAME: {tile.longest_last, tile.persistent, tile.uneven_axis = 0
// expected-remark @+1 {{blocks persist}}
tile.kernel @growing_work(%x: !tile.global<?x128xf16> {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1000) {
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

// CHECK-LABEL: @shares_its_sm
// CHECK-NOT: tile.persistent
// expected-remark @+1 {{3 blocks fit an SM}}
tile.kernel @shares_its_sm(%x: !tile.global<?x128xf16> {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1000) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %row = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !tile.shared<2x128x128xf16>
  %last = arith.constant 8 : i32
  scf.for %k = %c0 to %last step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [0, 1] : !tile.global<?x128xf16> -> !tile.global<128x128xf16>
    %rows = tile.fetch %ring : !tile.shared<2x128x128xf16> -> !tile.shared<128x128xf16> {
    ^bb0(%into: !tile.shared<128x128xf16>):
      tile.copy %from to %into via "tma" : !tile.global<128x128xf16>, !tile.shared<128x128xf16>
    }
    tile.release %ring : !tile.shared<2x128x128xf16>
  }
}

// -----

// The hardware balances such work better than a fixed order can.
// CHECK-LABEL: @work_from_data
// CHECK-NOT: tile.persistent
// expected-remark @+1 {{in an unknown way}}
tile.kernel @work_from_data(%x: !tile.global<?x128xf16> {tile.aligned}, %count: !tile.global<?xi32>) threads(128) grid(1000) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %row = tile.block_id 0
  %ring = tile.alloc "rows" {swizzle = 128, tile.ring} : !tile.shared<4x128x128xf16>
  %last = tile.load %count[%row] : !tile.global<?xi32>
  scf.for %k = %c0 to %last step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [0, 1] : !tile.global<?x128xf16> -> !tile.global<128x128xf16>
    %rows = tile.fetch %ring : !tile.shared<4x128x128xf16> -> !tile.shared<128x128xf16> {
    ^bb0(%into: !tile.shared<128x128xf16>):
      tile.copy %from to %into via "tma" : !tile.global<128x128xf16>, !tile.shared<128x128xf16>
    }
    tile.release %ring : !tile.shared<4x128x128xf16>
  }
}
