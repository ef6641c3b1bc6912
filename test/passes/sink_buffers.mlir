// RUN: tile-opt %s --tile-sink-buffers | FileCheck %s

!row = !tile.shared<64xf32>

// Only `replaced` keeps nothing from the round before.
// CHECK: tile.alloc "kept"
// CHECK: tile.release
// CHECK: tile.alloc "replaced"
// CHECK-NEXT: tile.write
tile.kernel @epilogue(%x: !tile.global<64xf32>, %n: i32, %v: f32) threads(32) grid(1) {
  %replaced = tile.alloc "replaced" : !row
  %kept = tile.alloc "kept" : !row
  %ring = tile.alloc "ring" {tile.ring} : !tile.shared<2x64xf32>
  %t = tile.splat %v : tensor<64xf32>
  scf.for %round = %n to %n step %n : i32 {
    scf.for %k = %n to %n step %n : i32 {
      %slot = tile.fetch %ring : !tile.shared<2x64xf32> -> !row {
      ^bb0(%empty: !row):
        tile.copy %x to %empty via "bulk" : !tile.global<64xf32>, !row
      }
      tile.release %ring : !tile.shared<2x64xf32>
    } {tile.stages = 2}
    tile.write %t to %replaced : tensor<64xf32>, !row
    tile.store %v, %kept[%round] : !row
  }
}
