// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-share-rings | FileCheck %s

// CHECK-LABEL: @in_turn
// CHECK: %[[RING:.*]] = tile.alloc
// CHECK-NOT: tile.alloc
// CHECK-COUNT-2: tile.fetch %[[RING]]
tile.kernel @in_turn(%x: !tile.global<8192xf64>, %n: i32, %v: f64) threads(32) grid(1) {
  %first = tile.alloc "first" {tile.ring} : !tile.shared<3x8192xf64>
  %second = tile.alloc "second" {tile.ring} : !tile.shared<3x8192xf64>
  scf.for %k = %n to %n step %n : i32 {
    %slot = tile.fetch %first : !tile.shared<3x8192xf64> -> !tile.shared<8192xf64> {
    ^bb0(%empty: !tile.shared<8192xf64>):
      tile.copy %x to %empty via "bulk" : !tile.global<8192xf64>, !tile.shared<8192xf64>
    }
    tile.release %first : !tile.shared<3x8192xf64>
  } {tile.stages = 3}
  scf.for %k = %n to %n step %n : i32 {
    // expected-remark @+1 {{`second` goes on in the ring of the earlier loop's `first`}}
    %slot = tile.fetch %second : !tile.shared<3x8192xf64> -> !tile.shared<8192xf64> {
    ^bb0(%empty: !tile.shared<8192xf64>):
      tile.copy %x to %empty via "bulk" : !tile.global<8192xf64>, !tile.shared<8192xf64>
    }
    tile.release %second : !tile.shared<3x8192xf64>
  } {tile.stages = 3}
}

// -----

// The buffer between the loops needs their bytes.
// CHECK-LABEL: @no_room_between
// CHECK-COUNT-2: {tile.ring}
tile.kernel @no_room_between(%x: !tile.global<8192xf64>, %n: i32, %v: f64) threads(32) grid(1) {
  %first = tile.alloc "first" {tile.ring} : !tile.shared<3x8192xf64>
  %second = tile.alloc "second" {tile.ring} : !tile.shared<3x8192xf64>
  %between = tile.alloc "between" : !tile.shared<8192xf64>
  scf.for %k = %n to %n step %n : i32 {
    %slot = tile.fetch %first : !tile.shared<3x8192xf64> -> !tile.shared<8192xf64> {
    ^bb0(%empty: !tile.shared<8192xf64>):
      tile.copy %x to %empty via "bulk" : !tile.global<8192xf64>, !tile.shared<8192xf64>
    }
    tile.release %first : !tile.shared<3x8192xf64>
  } {tile.stages = 3}
  tile.store %v, %between[%n] : !tile.shared<8192xf64>
  scf.for %k = %n to %n step %n : i32 {
    %slot = tile.fetch %second : !tile.shared<3x8192xf64> -> !tile.shared<8192xf64> {
    ^bb0(%empty: !tile.shared<8192xf64>):
      tile.copy %x to %empty via "bulk" : !tile.global<8192xf64>, !tile.shared<8192xf64>
    }
    tile.release %second : !tile.shared<3x8192xf64>
  } {tile.stages = 3}
}
