// RUN: tile-opt %s --split-input-file --tile-count-trips --canonicalize | FileCheck %s

// CHECK-LABEL: @far_apart
// CHECK: %[[TRIPS:.*]] = arith.constant 4000000 : i64
// CHECK: scf.for %{{.*}} = %{{.*}} to %[[TRIPS]]
tile.kernel @far_apart(%y: !tile.global<1xi32>) threads(1) grid(1) {
  %c0 = arith.constant 0 : i32
  %first = arith.constant -2000000000 : i32
  %last = arith.constant 2000000000 : i32
  %step = arith.constant 1000 : i32
  scf.for %k = %first to %last step %step : i32 {
    tile.store %k, %y[%c0] : !tile.global<1xi32>
  }
}

// -----

// A loaded bound never folds.
// CHECK-LABEL: @loaded
// CHECK-NOT: i64
tile.kernel @loaded(%y: !tile.global<1xi32>) threads(1) grid(1) {
  %c0 = arith.constant 0 : i32
  %first = tile.load %y[%c0] : !tile.global<1xi32>
  %last = arith.constant 2000000000 : i32
  %step = arith.constant 1000 : i32
  scf.for %k = %first to %last step %step : i32 {
    tile.store %k, %y[%c0] : !tile.global<1xi32>
  }
}
