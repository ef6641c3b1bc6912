// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-place-memory --tile-place-barriers | FileCheck %s

// Small buffers stay apart, which spares barriers.
// CHECK-LABEL: @apart
// CHECK-SAME: tile.shared_bytes = 1296
// CHECK: "plain" {offset = 1024
// CHECK: "swizzled" {offset = 0
// CHECK: "ready" arrivals [1, 1] {offset = 1280
tile.kernel @apart(%i: i32, %v: f32) threads(128) grid(1) {
  %plain = tile.alloc "plain" : !tile.shared<64xf32>
  %swizzled = tile.alloc "swizzled" {swizzle = 128} : !tile.shared<8x32xf32>
  %ready = tile.alloc_barriers "ready" arrivals [1, 1] : !tile.barriers<2>
  tile.store %v, %plain[%i] : !tile.shared<64xf32>
  tile.store %v, %swizzled[%i, %i] : !tile.shared<8x32xf32>
}

// -----

// CHECK-LABEL: @in_turn
// CHECK: "first" {offset = 0
// CHECK: "second" {offset = 0
// expected-remark @+1 {{buffers of 262144 bytes in all take turns in 131072}}
tile.kernel @in_turn(%i: i32, %v: f32) threads(128) grid(1) {
  %first = tile.alloc "first" : !tile.shared<32768xf32>
  %second = tile.alloc "second" : !tile.shared<32768xf32>
  tile.store %v, %first[%i] : !tile.shared<32768xf32>
  tile.store %v, %second[%i] : !tile.shared<32768xf32>
}

// -----

// In a loop, each may hold something for the next iteration.
tile.kernel @too_large(%n: i32, %v: f32) threads(128) grid(1) {
  // expected-error @+3 {{needs 262144 bytes of shared memory, but sm_90a has 232448 for a block}}
  // expected-note @+2 {{`first` takes 131072 bytes: 32768 f32}}
  // expected-note @+1 {{`second` takes 131072 bytes: 2 stages of 16384 f32}}
  %first = tile.alloc "first" : !tile.shared<32768xf32>
  %second = tile.alloc "second" {tile.ring} : !tile.shared<2x16384xf32>
  scf.for %i = %n to %n step %n : i32 {
    tile.store %v, %first[%i] : !tile.shared<32768xf32>
    tile.store %v, %second[%i, %i] : !tile.shared<2x16384xf32>
  }
}

// -----

// No barrier can stand in a branch that only some threads may take, so they cannot take turns there.
// CHECK-LABEL: @in_a_branch
// CHECK: "first" {offset = 0
// CHECK: "second" {offset = 65536
tile.kernel @in_a_branch(%i: i32, %v: f32, %some: i1) threads(128) grid(1) {
  %first = tile.alloc "first" : !tile.shared<16384xf32>
  %second = tile.alloc "second" : !tile.shared<16384xf32>
  scf.if %some {
    tile.store %v, %first[%i] : !tile.shared<16384xf32>
    tile.store %v, %second[%i] : !tile.shared<16384xf32>
  }
}

// -----

// CHECK-LABEL: @ring_after_ring
// CHECK: %[[FIRST:.*]] = tile.alloc "first" {offset = 0
// CHECK: "second" {offset = 0
// CHECK-NOT: tile.drain
// CHECK: tile.fetch %[[FIRST]]
// CHECK: tile.drain %[[FIRST]] {tile.role = "producer"}
// CHECK-NEXT: scf.for
// expected-remark @+1 {{take turns in 196608}}
tile.kernel @ring_after_ring(%x: !tile.global<8192xf64>, %n: i32, %v: f64) threads(32) grid(1) {
  %first = tile.alloc "first" {tile.ring} : !tile.shared<3x8192xf64>
  %second = tile.alloc "second" {tile.ring} : !tile.shared<2x8192xf64>
  scf.for %k = %n to %n step %n : i32 {
    %slot = tile.fetch %first {tile.role = "producer"} : !tile.shared<3x8192xf64> -> !tile.shared<8192xf64> {
    ^bb0(%empty: !tile.shared<8192xf64>):
      tile.copy %x to %empty via "bulk" : !tile.global<8192xf64>, !tile.shared<8192xf64>
    }
    tile.release %first : !tile.shared<3x8192xf64>
  } {tile.stages = 3}
  // expected-remark @+1 {{the producer waits here before it fills `second`, in the bytes of `first`}}
  scf.for %k = %n to %n step %n : i32 {
    %slot = tile.fetch %second {tile.role = "producer"} : !tile.shared<2x8192xf64> -> !tile.shared<8192xf64> {
    ^bb0(%empty: !tile.shared<8192xf64>):
      tile.copy %x to %empty via "bulk" : !tile.global<8192xf64>, !tile.shared<8192xf64>
    }
    tile.release %second : !tile.shared<2x8192xf64>
  } {tile.stages = 2}
}

// -----

// CHECK-LABEL: @ring_after_buffer
// CHECK: %[[ROOM:.*]] = tile.channel "room"
// CHECK: tile.store
// CHECK: tile.release %[[ROOM]]
// CHECK-NEXT: tile.drain %[[ROOM]] {tile.role = "producer"}
// CHECK-NEXT: scf.for
// expected-remark @+1 {{take turns in 196608}}
tile.kernel @ring_after_buffer(%x: !tile.global<8192xf64>, %n: i32, %v: f64) threads(32) grid(1) {
  %ring = tile.alloc "ring" {tile.ring} : !tile.shared<3x8192xf64>
  %early = tile.alloc "early" : !tile.shared<8192xf64>
  tile.store %v, %early[%n] : !tile.shared<8192xf64>
  // expected-remark @+1 {{fills `ring`, in the bytes of `early`}}
  scf.for %k = %n to %n step %n : i32 {
    %slot = tile.fetch %ring {tile.role = "producer"} : !tile.shared<3x8192xf64> -> !tile.shared<8192xf64> {
    ^bb0(%empty: !tile.shared<8192xf64>):
      tile.copy %x to %empty via "bulk" : !tile.global<8192xf64>, !tile.shared<8192xf64>
    }
    tile.release %ring : !tile.shared<3x8192xf64>
  } {tile.stages = 3}
}

// -----

// Where the author places the barriers, only the compiler's own buffers take turns, to fit.
// CHECK-LABEL: @barriers_by_hand
// CHECK: tile.alloc "first" {offset = 0 : i64
// CHECK: tile.alloc "second" {offset = 0 : i64
// CHECK: tile.alloc "authors" {offset = 131072 : i64
module attributes {tile.disable = ["barriers"]} {
  // expected-remark @+1 {{take turns in}}
  tile.kernel @barriers_by_hand(%x: !tile.global<32768xf32>, %y: !tile.global<64xf32>) threads(128) grid(1) {
    %first = tile.alloc "first" {tile.scratch} : !tile.shared<32768xf32>
    tile.copy %x to %first : !tile.global<32768xf32>, !tile.shared<32768xf32>
    %second = tile.alloc "second" {tile.scratch} : !tile.shared<32768xf32>
    tile.copy %x to %second : !tile.global<32768xf32>, !tile.shared<32768xf32>
    %authors = tile.alloc "authors" : !tile.shared<64xf32>
    tile.copy %y to %authors : !tile.global<64xf32>, !tile.shared<64xf32>
  }
}
