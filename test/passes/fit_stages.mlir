// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-fit-stages | FileCheck %s

// CHECK-LABEL: @fits
// CHECK: {tile.stages = 3
tile.kernel @fits(%x: !tile.global<8192xf64>, %n: i32) threads(32) grid(1) {
  %row = tile.alloc "row" : !tile.shared<8192xf64>
  scf.for %k = %n to %n step %n : i32 {
    tile.copy %x to %row via "threads" : !tile.global<8192xf64>, !tile.shared<8192xf64>
  } {tile.stages = 3}
}

// -----

// The pass only sets the number. Its trial leaves no ring behind.
// CHECK-LABEL: @too_deep
// CHECK: tile.copy
// CHECK-NEXT: {tile.stages = 3
tile.kernel @too_deep(%x: !tile.global<8192xf64>, %n: i32) threads(32) grid(1) {
  %row = tile.alloc "row" : !tile.shared<8192xf64>
  // expected-remark @+1 {{the loop gets 3 of its 9 stages, because the kernel would need 589968 bytes of shared memory, and can have 232448}}
  scf.for %k = %n to %n step %n : i32 {
    tile.copy %x to %row via "threads" : !tile.global<8192xf64>, !tile.shared<8192xf64>
  } {tile.stages = 9}
}

// -----

// One slot fits, in the bytes of `early`.
// CHECK-LABEL: @small_card
// CHECK: {tile.stages = 1
module attributes {tile.target = "sm_80", tile.max_shared_bytes = 101376} {
  tile.kernel @small_card(%x: !tile.global<8192xf64>, %n: i32, %v: f64) threads(32) grid(1) {
    %early = tile.alloc "early" : !tile.shared<8192xf64>
    %row = tile.alloc "row" : !tile.shared<8192xf64>
    tile.store %v, %early[%n] : !tile.shared<8192xf64>
    // expected-remark @+1 {{the loop gets 1 of its 2 stages}}
    scf.for %k = %n to %n step %n : i32 {
      tile.copy %x to %row via "threads" : !tile.global<8192xf64>, !tile.shared<8192xf64>
    } {tile.stages = 2}
  }
}
