// RUN: tile-opt %s --split-input-file --verify-diagnostics

tile.kernel @k() threads(128) grid(1) {
  %ring = tile.alloc "ring" : !tile.shared<2x8xf32>
  // expected-error @below {{needs the slot as its one block argument}}
  %slot = tile.fetch %ring : !tile.shared<2x8xf32> -> !tile.shared<8xf32> {
  }
}

// -----

tile.kernel @k(%i: i32) threads(128) grid(1) {
  %ring = tile.alloc "ring" : !tile.shared<2x8xf32>
  // expected-error @below {{must yield nothing}}
  %slot = tile.fetch %ring : !tile.shared<2x8xf32> -> !tile.shared<8xf32> {
  ^bb0(%into: !tile.shared<8xf32>):
    tile.yield %i : i32
  }
}

// -----

tile.kernel @k() threads(128) grid(1) {
  %ring = tile.alloc "ring" : !tile.shared<2x8xf32>
  %other = tile.alloc "other" : !tile.shared<8xf32>
  // expected-error @below {{may take only scalars and global buffers from outside}}
  %slot = tile.fetch %ring : !tile.shared<2x8xf32> -> !tile.shared<8xf32> {
  ^bb0(%into: !tile.shared<8xf32>):
    tile.copy %other to %into : !tile.shared<8xf32>, !tile.shared<8xf32>
  }
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  %s = tile.alloc "s" : !tile.shared<8xf32>
  // expected-error @below {{needs one index for each dimension of its buffers}}
  tile.async_move %x[%i] to %s[%i] : !tile.global<8x8xf32>, !tile.shared<8xf32>
}
