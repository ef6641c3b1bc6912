// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-fit-stages | FileCheck %s

// Rings in turn count once.
// CHECK-LABEL: @fits
// CHECK-COUNT-2: {tile.stages = 3
tile.kernel @fits(%x: !tile.global<8192xf64>, %n: i32, %v: f64) threads(32) grid(1) {
  %first = tile.alloc "first" {tile.ring} : !tile.shared<3x8192xf64>
  %second = tile.alloc "second" {tile.ring} : !tile.shared<3x8192xf64>
  scf.for %k = %n to %n step %n : i32 {
    // expected-remark @+1 {{is fetched ahead, into a ring of 3 slots}}
    %slot = tile.fetch %first : !tile.shared<3x8192xf64> -> !tile.shared<8192xf64> {
    ^bb0(%empty: !tile.shared<8192xf64>):
      tile.copy %x to %empty via "bulk" : !tile.global<8192xf64>, !tile.shared<8192xf64>
    }
    tile.release %first : !tile.shared<3x8192xf64>
  } {tile.stages = 3}
  scf.for %k = %n to %n step %n : i32 {
    // expected-remark @+1 {{is fetched ahead, into a ring of 3 slots}}
    %slot = tile.fetch %second : !tile.shared<3x8192xf64> -> !tile.shared<8192xf64> {
    ^bb0(%empty: !tile.shared<8192xf64>):
      tile.copy %x to %empty via "bulk" : !tile.global<8192xf64>, !tile.shared<8192xf64>
    }
    tile.release %second : !tile.shared<3x8192xf64>
  } {tile.stages = 3}
}

// -----

// CHECK-LABEL: @too_deep
// CHECK: tile.alloc "row" {tile.ring} : !tile.shared<3x8192xf64>
// CHECK: {tile.stages = 3
tile.kernel @too_deep(%x: !tile.global<8192xf64>, %n: i32, %v: f64) threads(32) grid(1) {
  %row = tile.alloc "row" {tile.ring} : !tile.shared<9x8192xf64>
  // expected-remark @+1 {{the loop gets 3 of its 9 stages, because the kernel would need 589968 bytes of shared memory, and can have 232448}}
  scf.for %k = %n to %n step %n : i32 {
    // expected-remark @+1 {{is fetched ahead, into a ring of 3 slots}}
    %slot = tile.fetch %row : !tile.shared<9x8192xf64> -> !tile.shared<8192xf64> {
    ^bb0(%empty: !tile.shared<8192xf64>):
      tile.copy %x to %empty via "bulk" : !tile.global<8192xf64>, !tile.shared<8192xf64>
    }
    tile.release %row : !tile.shared<9x8192xf64>
  } {tile.stages = 9}
}

// -----

// One slot would leave no byte for its barriers.
// CHECK-LABEL: @in_order
// CHECK: scf.for
// CHECK-NEXT: %[[ROW:.*]] = tile.alloc "row"
// CHECK-NEXT: tile.copy %{{.*}} to %[[ROW]]
// CHECK-NEXT: {tile.stages = 0
tile.kernel @in_order(%x: !tile.global<29056xf64>, %n: i32, %v: f64) threads(32) grid(1) {
  %row = tile.alloc "row" {tile.ring} : !tile.shared<2x29056xf64>
  // expected-remark @+1 {{the loop gets none of its 2 stages}}
  scf.for %k = %n to %n step %n : i32 {
    %slot = tile.fetch %row : !tile.shared<2x29056xf64> -> !tile.shared<29056xf64> {
    ^bb0(%empty: !tile.shared<29056xf64>):
      tile.copy %x to %empty via "bulk" : !tile.global<29056xf64>, !tile.shared<29056xf64>
    }
    tile.release %row : !tile.shared<2x29056xf64>
  } {tile.stages = 2}
}
