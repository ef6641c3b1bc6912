// RUN: tile-opt %s --split-input-file --tile-add-stages | FileCheck %s

// CHECK-LABEL: @would_wait
// CHECK: !tile.shared<8x256xf64>
// CHECK: {tile.stages = 8
tile.kernel @would_wait(%x: !tile.global<256xf64>) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %end = arith.constant 100 : i32
  %row = tile.alloc "row" {tile.ring} : !tile.shared<2x256xf64>
  scf.for %k = %c0 to %end step %c1 : i32 {
    %slot = tile.fetch %row : !tile.shared<2x256xf64> -> !tile.shared<256xf64> {
    ^bb0(%empty: !tile.shared<256xf64>):
      tile.copy %x to %empty via "bulk" : !tile.global<256xf64>, !tile.shared<256xf64>
    }
    tile.release %row : !tile.shared<2x256xf64>
  } {tile.stages = 2}
}

// -----

// CHECK-LABEL: @few_trips
// CHECK: {tile.stages = 3
tile.kernel @few_trips(%x: !tile.global<256xf64>) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %end = arith.constant 6 : i32
  %row = tile.alloc "row" {tile.ring} : !tile.shared<2x256xf64>
  scf.for %k = %c0 to %end step %c1 : i32 {
    %slot = tile.fetch %row : !tile.shared<2x256xf64> -> !tile.shared<256xf64> {
    ^bb0(%empty: !tile.shared<256xf64>):
      tile.copy %x to %empty via "bulk" : !tile.global<256xf64>, !tile.shared<256xf64>
    }
    tile.release %row : !tile.shared<2x256xf64>
  } {tile.stages = 2}
}

// -----

// CHECK-LABEL: @no_room
// CHECK: {tile.stages = 2
tile.kernel @no_room(%x: !tile.global<12288xf64>) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %end = arith.constant 100 : i32
  %row = tile.alloc "row" {tile.ring} : !tile.shared<2x12288xf64>
  scf.for %k = %c0 to %end step %c1 : i32 {
    %slot = tile.fetch %row : !tile.shared<2x12288xf64> -> !tile.shared<12288xf64> {
    ^bb0(%empty: !tile.shared<12288xf64>):
      tile.copy %x to %empty via "bulk" : !tile.global<12288xf64>, !tile.shared<12288xf64>
    }
    tile.release %row : !tile.shared<2x12288xf64>
  } {tile.stages = 2}
}
