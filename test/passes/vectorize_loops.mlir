// RUN: tile-opt %s --split-input-file --tile-vectorize-loops | FileCheck %s

// CHECK-LABEL: @neighbours
// CHECK: tile.vectorized
tile.kernel @neighbours(%y: !tile.global<?xi32>) threads(1) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %end = arith.constant 4 : i32
  scf.for %k = %c0 to %end step %c1 : i32 {
    %v = tile.load %y[%k] : !tile.global<?xi32>
    %w = arith.addi %v, %k : i32
    tile.store %w, %y[%k] : !tile.global<?xi32>
  }
}

// -----

// CHECK-LABEL: @each_needs_the_last
// CHECK-NOT: tile.vectorized
tile.kernel @each_needs_the_last(%y: !tile.global<?xi32>) threads(1) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %end = arith.constant 4 : i32
  scf.for %k = %c0 to %end step %c1 : i32 {
    %v = tile.load %y[%k] : !tile.global<?xi32>
    %next = arith.addi %k, %c1 : i32
    tile.store %v, %y[%next] : !tile.global<?xi32>
  }
}

// -----

// CHECK-LABEL: @far_apart
// CHECK-NOT: tile.vectorized
tile.kernel @far_apart(%y: !tile.global<?xi32>) threads(1) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %end = arith.constant 4 : i32
  scf.for %k = %c0 to %end step %c1 : i32 {
    %at = arith.muli %k, %end : i32
    tile.store %k, %y[%at] : !tile.global<?xi32>
  }
}

// -----

// CHECK-LABEL: @long
// CHECK-NOT: tile.vectorized
tile.kernel @long(%y: !tile.global<?xi32>) threads(1) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %end = arith.constant 1000 : i32
  scf.for %k = %c0 to %end step %c1 : i32 {
    tile.store %k, %y[%k] : !tile.global<?xi32>
  }
}

// -----

// CHECK-LABEL: @two_halves
// CHECK: tile.vectorized
// CHECK: scf.for
// CHECK-NOT: tile.vectorized
tile.kernel @two_halves(%y: !tile.global<?xi32>) threads(1) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c4 = arith.constant 4 : i32
  %c5 = arith.constant 5 : i32
  scf.for %k = %c0 to %c4 step %c1 : i32 {
    %upper = arith.addi %k, %c4 : i32
    tile.store %k, %y[%k] : !tile.global<?xi32>
    tile.store %k, %y[%upper] : !tile.global<?xi32>
  }
  scf.for %k = %c0 to %c5 step %c1 : i32 {
    %upper = arith.addi %k, %c4 : i32
    tile.store %k, %y[%k] : !tile.global<?xi32>
    tile.store %k, %y[%upper] : !tile.global<?xi32>
  }
}
