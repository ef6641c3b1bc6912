// RUN: tile-opt %s --split-input-file --verify-diagnostics

tile.kernel @k(%n: i32) threads(32) grid(8, 8) {
  // expected-error @+1 {{must be the only walk}}
  tile.walk "static" {}
  tile.walk "static" {}
}

// -----

tile.kernel @k(%n: i32) threads(32) grid(8, 8) {
  // expected-error @+1 {{must hold every `tile.block_id`}}
  tile.walk "static" {}
  %x = tile.block_id 0
}

// -----

tile.kernel @k(%n: i32) threads(32) grid(8, 8) {
  // expected-error @+1 {{needs a `panel` for its `panel_axis`}}
  tile.walk "static" attributes {panel_axis = 1} {}
}

// -----

tile.kernel @k(%n: i32) threads(32) grid(8, 8) {
  // expected-error @+1 {{needs an `uneven_axis`}}
  tile.walk "longest_first" {}
}

// -----

tile.kernel @k(%n: i32) threads(32) grid(8, 8) {
  // expected-error @+1 {{takes all blocks for equal}}
  tile.walk "stream_k" attributes {uneven_axis = 0} {}
}

// -----

tile.kernel @k(%n: i32) threads(32) grid(8, 8) {
  // expected-error @+1 {{cannot keep pairs together}}
  tile.walk "dynamic" attributes {pair_axis = 0} {}
}

// -----

tile.kernel @k(%n: i32) threads(32) grid(8, 8) {
  // expected-error @+1 {{where their work differs}}
  tile.walk "longest_first" attributes {pair_axis = 0, uneven_axis = 0} {}
}

// -----

tile.kernel @k(%n: i32) threads(32) grid(8, 8) {
  // expected-error @+1 {{needs clusters of two}}
  tile.walk "static" attributes {pair_axis = 0} {}
}

// -----

tile.kernel @k(%n: i32) threads(32) grid(8, 8) {
  // expected-error @+2 {{with the policy stream_k}}
  tile.walk "static" {
    %first, %last = tile.share %n cost 1
  }
}

// -----

tile.kernel @k(%n: i32) threads(32) grid(8, 8) {
  // expected-error @+3 {{defined outside the walk}}
  tile.walk "stream_k" {
    %x = tile.block_id 0
    %first, %last = tile.share %x cost 1
  }
}

// -----

tile.kernel @k(%n: i32) threads(32) grid(8, 8) {
  // expected-error @+4 {{a sum of the type of each part}}
  %cell = tile.alloc "cell" : !tile.shared<1xi32>
  %part = tile.splat %n : tensor<8xi32>
  tile.walk "stream_k" {
    %is_whole, %sum = tile.combine %part through %cell : !tile.shared<1xi32>, tensor<8xi32> -> tensor<4xi32>
  }
}
