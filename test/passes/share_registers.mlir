// RUN: tile-opt %s --split-input-file --tile-share-registers | FileCheck %s

// CHECK-LABEL: @light_and_heavy
// CHECK-SAME: tile.blocks_per_sm = 2
// CHECK: tile.role 0 to 128
// CHECK-NEXT: tile.set_registers 192
// CHECK: tile.role 128 to 256
// CHECK-NEXT: tile.set_registers 64
tile.kernel @light_and_heavy(%x: !tile.global<128x128xf32>) threads(256) grid(1000) {
  %s = tile.alloc "s" {offset = 0 : i64, swizzle = 0 : i64} : !tile.shared<64xf32>
  tile.role 0 to 128 {
    %t = tile.read %x : !tile.global<128x128xf32> -> tensor<128x128xf32>
    tile.write %t to %x : tensor<128x128xf32>, !tile.global<128x128xf32>
  }
  tile.role 128 to 256 {
    %c0 = arith.constant 0 : i32
    %zero = arith.constant 0.0 : f32
    tile.store %zero, %s[%c0] : !tile.shared<64xf32>
  }
}

// -----

// CHECK-LABEL: @all_meet_between
// CHECK-NOT: tile.set_registers
tile.kernel @all_meet_between(%x: !tile.global<128x128xf32>) threads(256) grid(1000) {
  %s = tile.alloc "s" {offset = 0 : i64, swizzle = 0 : i64} : !tile.shared<64xf32>
  tile.role 0 to 128 {
    %t = tile.read %x : !tile.global<128x128xf32> -> tensor<128x128xf32>
    tile.write %t to %x : tensor<128x128xf32>, !tile.global<128x128xf32>
  }
  tile.sync
  tile.role 128 to 256 {
    %c0 = arith.constant 0 : i32
    %zero = arith.constant 0.0 : f32
    tile.store %zero, %s[%c0] : !tile.shared<64xf32>
  }
}
