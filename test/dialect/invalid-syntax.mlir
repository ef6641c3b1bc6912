// RUN: tile-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{elements must be signless integers or floats}}
tile.kernel @k(%x: !tile.global<4xui8>) threads(32) grid(1) {}

// -----

// expected-error @below {{expected `all` or a dimension such as `d0`}}
#layout = #tile.layout<registers = [2: x*1], threads = []>

// -----

// expected-error @below {{a digit's size and stride must be positive}}
#layout = #tile.layout<registers = [], threads = [0: all]>

// -----

tile.kernel @k(%i: i32) threads(128) grid(1) {
  %t = tile.undef : tensor<8x8xf32>
  // expected-error @below {{expected a loop variable or 0}}
  tile.parallel (%j) in [8] ins(%e = %t[%j, %i] : tensor<8x8xf32>) {}
}
