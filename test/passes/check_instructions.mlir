// RUN: tile-opt %s --target sm_100a --split-input-file --tile-check-instructions | FileCheck %s

// CHECK-LABEL: @copies_go_through_registers
// CHECK: %[[TILE:.+]] = tile.read %sums
// CHECK: tile.write %[[TILE]] to
// CHECK-NOT: {{tile.copy|pair}}
tile.kernel @copies_go_through_registers(%out: !tile.global<64x8xf32>) threads(128) grid(1) {
  %sums = tile.alloc "sums" : !tile.tmem<64x8xf32>
  tile.copy %sums to %out : !tile.tmem<64x8xf32>, !tile.global<64x8xf32>
}

// -----

// CHECK-LABEL: @one_pair_product_decides_for_the_kernel
// CHECK: signal %joint[%{{.+}}] {pair}
// CHECK: signal %own[%{{.+}}] :
// CHECK: tile.tensor_commit %own[%{{.+}}] {pair}
tile.kernel @one_pair_product_decides_for_the_kernel(%x: !tile.global<128x128xf16>, %i: i32, %keep: i1) threads(128) grid(2) attributes {tile.cluster = 2} {
  %a = tile.alloc "a" : !tile.shared<128x128xf16>
  %d = tile.alloc "d" : !tile.tmem<128x256xf32>
  %joint = tile.alloc_barriers "joint" arrivals [2] {tile.cluster_barrier} : !tile.barriers<1>
  %own = tile.alloc_barriers "own" arrivals [1] : !tile.barriers<1>
  tile.tma_load %x to %a signal %joint[%i] : !tile.global<128x128xf16>, !tile.shared<128x128xf16>, !tile.barriers<1>
  tile.tma_load %x to %a signal %own[%i] : !tile.global<128x128xf16>, !tile.shared<128x128xf16>, !tile.barriers<1>
  tile.tensor_mma %a, %a into %d if %keep {pair} : !tile.shared<128x128xf16>, !tile.shared<128x128xf16>, !tile.tmem<128x256xf32>
  tile.tensor_commit %own[%i] : !tile.barriers<1>
}
