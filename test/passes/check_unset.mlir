// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-promote --tile-check-unset | FileCheck %s

!tile = tensor<64xf32>

tile.kernel @first_trip(%x: !tile.global<64xf32>, %y: !tile.global<64xf32>) threads(64) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c4 = arith.constant 4 : i32
  %last = tile.alloc "last" : !tile.fragment<64xf32>
  scf.for %k = %c0 to %c4 step %c1 : i32 {
    %old = tile.read %last : !tile.fragment<64xf32> -> !tile
    // expected-error @below {{`last` is read here before anything has set it}}
    tile.write %old to %y : !tile, !tile.global<64xf32>
    %new = tile.read %x : !tile.global<64xf32> -> !tile
    tile.write %new to %last : !tile, !tile.fragment<64xf32>
  }
}

// -----

!tile = tensor<64xf32>

// CHECK-LABEL: @a_branch_may_skip_the_first_trip
tile.kernel @a_branch_may_skip_the_first_trip(%x: !tile.global<64xf32>, %y: !tile.global<64xf32>) threads(64) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c4 = arith.constant 4 : i32
  // CHECK: tile.undef {label = "last"}
  %last = tile.alloc "last" : !tile.fragment<64xf32>
  scf.for %k = %c0 to %c4 step %c1 : i32 {
    %old = tile.read %last : !tile.fragment<64xf32> -> !tile
    %later = arith.cmpi sgt, %k, %c0 : i32
    scf.if %later {
      tile.write %old to %y : !tile, !tile.global<64xf32>
    }
    %new = tile.read %x : !tile.global<64xf32> -> !tile
    tile.write %new to %last : !tile, !tile.fragment<64xf32>
  }
  %final = tile.read %last : !tile.fragment<64xf32> -> !tile
  tile.write %final to %y : !tile, !tile.global<64xf32>
}

// -----

tile.kernel @sum_into_a_local(%x: f32, %y: !tile.global<1xf32>) threads(1) grid(1) {
  %c0 = arith.constant 0 : i32
  %sums = tile.alloc "sums" : !tile.local<4xf32>
  // expected-error @below {{`sums` is read here before anything has set it}}
  %old = tile.load %sums[%c0] : !tile.local<4xf32>
  %new = arith.addf %old, %x : f32
  tile.store %new, %sums[%c0] : !tile.local<4xf32>
  %total = tile.load %sums[%c0] : !tile.local<4xf32>
  tile.store %total, %y[%c0] : !tile.global<1xf32>
}
