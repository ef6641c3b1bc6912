// RUN: tile-opt %s --target sm_100a --split-input-file --tile-select-gemms | FileCheck %s

// CHECK-LABEL: @register_b_goes_to_shared_memory
// CHECK: tile.write %[[T:.+]] to %[[B:.+]] :
// CHECK: tile.gemm %[[T]], %[[B]] via "tcgen05"
tile.kernel @register_b_goes_to_shared_memory() threads(128) grid(1) {
  %t = tile.undef : tensor<64x64xf16>
  %d = tile.gemm %t, %t : tensor<64x64xf16>, tensor<64x64xf16> -> tensor<64x64xf32>
}

// -----

// CHECK-LABEL: @a_without_a_swizzle_goes_to_registers
// CHECK: %[[A:.+]] = tile.read %a
// CHECK: tile.gemm %[[A]], %b via "tcgen05"
tile.kernel @a_without_a_swizzle_goes_to_registers() threads(128) grid(1) {
  %a = tile.alloc "a" {swizzle = 0} : !tile.shared<64x64xf16>
  %b = tile.alloc "b" : !tile.shared<64x64xf16>
  %d = tile.gemm %a, %b : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
}

// -----

// CHECK-LABEL: @the_author_has_taken_the_columns
// CHECK: via "mma"
tile.kernel @the_author_has_taken_the_columns() threads(128) grid(1) {
  %own = tile.alloc "own" : !tile.tmem<128x480xf32>
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %d = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
}
