// RUN: tile-opt %s --split-input-file --tile-repeat-in-roles | FileCheck %s

// CHECK-LABEL: @indices
// CHECK: %[[OUTER:.*]] = tile.parallel
// CHECK: tile.write %[[OUTER]] to %arg0
// CHECK: tile.role 0 to 32
// CHECK-NEXT: %[[INNER:.*]] = tile.parallel
// CHECK: %[[FLAT:.*]] = tile.reshape %[[INNER]]
// CHECK-NEXT: tile.write %[[INNER]] to %arg1
// CHECK-NEXT: tile.write %[[FLAT]] to %arg2
tile.kernel @indices(%x: !tile.global<8x8xi32>, %y: !tile.global<8x8xi32>, %z: !tile.global<64xi32>) threads(64) grid(1) {
  %v = tile.parallel (%i, %j) in [8, 8] outs([%i, %j] : tensor<8x8xi32>) {
    tile.yield %j : i32
  }
  %flat = tile.reshape %v : tensor<8x8xi32> -> tensor<64xi32>
  tile.write %v to %x : tensor<8x8xi32>, !tile.global<8x8xi32>
  tile.role 0 to 32 {
    tile.write %v to %y : tensor<8x8xi32>, !tile.global<8x8xi32>
    tile.write %flat to %z : tensor<64xi32>, !tile.global<64xi32>
  }
}

// -----

// Memory may have changed, so a read is not repeated.
// CHECK-LABEL: @read
// CHECK: tile.role
// CHECK-NEXT: tile.write
tile.kernel @read(%x: !tile.global<64xi32>, %y: !tile.global<64xi32>) threads(64) grid(1) {
  %v = tile.read %x : !tile.global<64xi32> -> tensor<64xi32>
  tile.role 0 to 32 {
    tile.write %v to %y : tensor<64xi32>, !tile.global<64xi32>
  }
}
