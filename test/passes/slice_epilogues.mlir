// RUN: tile-opt %s --target sm_100a --split-input-file --tile-slice-epilogues | FileCheck %s

#all = #tile.layout<registers = [2: d1*1, 2: d0*8, 32: d1*8, 2: d0*16], threads = [4: d1*2, 8: d0*1, 4: d0*32]>
!tile = tensor<128x256xf32, #all>

// CHECK-LABEL: @too_large
// CHECK: scf.for %{{.+}} = %c0_i32{{.*}} to %c256_i32 step %c64_i32
// CHECK: tile.read %{{.+}} : !tile.tmem<128x64xf32>
// CHECK: tile.write %{{.+}} !tile.global<128x64xf32>
tile.kernel @too_large(%out: !tile.global<128x256xf32>) threads(128) grid(1) {
  %sums = tile.alloc "sums" : !tile.tmem<128x256xf32>
  %tile = tile.read %sums : !tile.tmem<128x256xf32> -> !tile
  tile.write %tile to %out : !tile, !tile.global<128x256xf32>
}

// -----

#all = #tile.layout<registers = [2: d1*1, 2: d0*8, 32: d1*8, 2: d0*16], threads = [4: d1*2, 8: d0*1, 4: d0*32]>
!tile = tensor<128x256xf32, #all>

// The author's barrier may tell another role that the columns are free.
// CHECK-LABEL: @handed_back_in_between
// CHECK-NOT: scf.for
tile.kernel @handed_back_in_between(%out: !tile.global<128x256xf32>) threads(128) grid(1) {
  %sums = tile.alloc "sums" : !tile.tmem<128x256xf32>
  %tile = tile.read %sums : !tile.tmem<128x256xf32> -> !tile
  tile.sync
  tile.write %tile to %out : !tile, !tile.global<128x256xf32>
}
