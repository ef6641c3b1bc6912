// RUN: tile-opt %s --split-input-file --tile-widen-indices | FileCheck %s

// The size, the loop up to it and the index get 64 bits. The stored number keeps its type.
// CHECK-LABEL: @long_dimension
// CHECK-SAME: %[[SIZE:[a-z0-9]*]]: i64
// CHECK: scf.for %[[K:.*]] = %{{.*}} to %[[SIZE]] step %{{.*}} : i64
// CHECK: %[[LOW:.*]] = arith.trunci %[[K]]
// CHECK: tile.store %[[LOW]], %{{.*}}[%[[K]] : i64]
tile.kernel @long_dimension(%y: !tile.global<?xi32> {tile.wide = array<i64: 0>}, %n: i32 {tile.size, tile.large, tile.wide}) threads(1) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  scf.for %k = %c0 to %n step %c1 : i32 {
    tile.store %k, %y[%k] : !tile.global<?xi32>
  }
}

// -----

// A flat index is widened before it is split. A hash of the same block index is not.
// CHECK-LABEL: @flat_index
// CHECK: arith.muli {{.*}} : i64
// CHECK: arith.floordivsi {{.*}} : i64
// CHECK: tile.floormod {{.*}} : i64
// CHECK: arith.muli {{.*}} : i32
tile.kernel @flat_index(%y: !tile.global<100000x100000xi32> {tile.wide = array<i64>}) threads(1) grid(1000000) {
  %step = arith.constant 10000 : i32
  %columns = arith.constant 100000 : i32
  %factor = arith.constant 1664525 : i32
  %block = tile.block_id 0
  %flat = arith.muli %block, %step : i32
  %row = arith.floordivsi %flat, %columns : i32
  %column = tile.floormod %flat, %columns : i32
  %hash = arith.muli %block, %factor : i32
  tile.store %hash, %y[%row, %column] : !tile.global<100000x100000xi32>
}

// -----

// Ranges show that this index of a wide tensor does not wrap.
// CHECK-LABEL: @by_rows
// CHECK: tile.block_id
// CHECK-NOT: i64
tile.kernel @by_rows(%y: !tile.global<100000x100000xi32> {tile.wide = array<i64>}) threads(1) grid(1000) {
  %c64 = arith.constant 64 : i32
  %c3 = arith.constant 3 : i32
  %block = tile.block_id 0
  %scaled = arith.muli %block, %c64 : i32
  %row = arith.floordivsi %scaled, %c3 : i32
  tile.store %block, %y[%row, %block] : !tile.global<100000x100000xi32>
}

// -----

// CHECK-LABEL: @small_tensor
// CHECK-NOT: i64
tile.kernel @small_tensor(%y: !tile.global<1024xi32>) threads(1) grid(1000000) {
  %step = arith.constant 10000 : i32
  %block = tile.block_id 0
  %index = arith.muli %block, %step : i32
  tile.store %block, %y[%index] : !tile.global<1024xi32>
}

// -----

// Of the arithmetic on exact sizes, only what may wrap is widened.
// CHECK-LABEL: @exact_sizes
// CHECK: arith.addi {{.*}} : i32
// CHECK: arith.muli {{.*}} : i64
tile.kernel @exact_sizes(%y: !tile.global<1xf32>, %m: i32 {tile.size, tile.exact}, %n: i32 {tile.size, tile.exact}) threads(1) grid(1) {
  %c0 = arith.constant 0 : i32
  %sum = arith.addi %m, %n : i32
  %product = arith.muli %sum, %n : i32
  %count = arith.sitofp %product : i32 to f32
  tile.store %count, %y[%c0] : !tile.global<1xf32>
}
