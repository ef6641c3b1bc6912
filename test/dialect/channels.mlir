// RUN: tile-opt %s --split-input-file --verify-diagnostics --canonicalize --cse | FileCheck %s

// Neither a wait whose number goes unused, nor the second of two alike, may be dropped.
// CHECK-LABEL: @round_trip
// CHECK: %rows = tile.channel "rows" depth 2 of %ring : !tile.shared<2x64xf32> {scope = "cluster"}
// CHECK: %[[FREE:.*]] = tile.acquire %rows
// CHECK: tile.commit %rows[%[[FREE]]] {by = "one"}
// CHECK-COUNT-2: tile.await %rows
// CHECK: tile.release %rows {by = "mma"} : !tile.channel
// CHECK: tile.drain %rows : !tile.channel
tile.kernel @round_trip() threads(32) grid(2) {
  %ring = tile.alloc "ring" : !tile.shared<2x64xf32>
  %rows = tile.channel "rows" depth 2 of %ring : !tile.shared<2x64xf32> {scope = "cluster"}
  %free = tile.acquire %rows
  tile.commit %rows[%free] {by = "one"}
  %first = tile.await %rows
  %second = tile.await %rows
  tile.release %rows {by = "mma"} : !tile.channel
  tile.drain %rows : !tile.channel
}

// -----

tile.kernel @k() threads(32) grid(1) {
  %ring = tile.alloc "ring" : !tile.shared<2x64xf32>
  // expected-error @below {{needs a payload of 3 slots}}
  %rows = tile.channel "rows" depth 3 of %ring : !tile.shared<2x64xf32>
}

// -----

tile.kernel @k() threads(256) grid(1) {
  %ring = tile.alloc "ring" : !tile.shared<2x64xf32>
  // expected-error @below {{has no payload if it passes turns}}
  %turn = tile.channel "turn" depth 2 of %ring : !tile.shared<2x64xf32> {scope = "turns"}
}

// -----

tile.kernel @k() threads(256) grid(1) {
  %turn = tile.channel "turn" depth 2 {scope = "turns"}
  // expected-error @below {{has no meaning for turns}}
  %free = tile.acquire %turn
}

// -----

tile.kernel @k(%which: i1) threads(32) grid(1) {
  %a = tile.channel "a" depth 1
  %b = tile.channel "b" depth 1
  %either = arith.select %which, %a, %b : !tile.channel
  // expected-error @below {{needs the result of a tile.channel}}
  %full = tile.await %either
}
