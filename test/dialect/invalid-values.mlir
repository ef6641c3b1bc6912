// RUN: tile-opt %s --split-input-file --verify-diagnostics

tile.kernel @k() threads(128) grid(1) {
  %t = tile.undef : tensor<8x8xf32>
  // expected-error @below {{needs one static shape and element type}}
  %c = tile.convert %t : tensor<8x8xf32> -> tensor<64xf32>
}

// -----

tile.kernel @k() threads(128) grid(1) {
  %t = tile.undef : tensor<8x8xf32>
  // expected-error @below {{has index 8 in a dimension of size 8}}
  %e = tile.extract %t[0, 8] : tensor<8x8xf32>
}

// -----

tile.kernel @k(%v: f32) threads(128) grid(1) {
  %t = tile.undef : tensor<8x8xf32>
  // expected-error @below {{has index -1 in a dimension of size 8}}
  %u = tile.insert %v, %t[-1, 0] : tensor<8x8xf32>
}

// -----

tile.kernel @k() threads(128) grid(1) {
  // expected-error @below {{needs positive extents}}
  tile.parallel (%i) in [0] {}
}

// -----

tile.kernel @k() threads(128) grid(1) {
  // expected-error @below {{needs the block arguments ('i32', 'i32')}}
  tile.parallel (%i) in [4, 4] {}
}

// -----

tile.kernel @k() threads(128) grid(1) {
  %t = tile.undef : tensor<8x8xf32>
  // expected-error @below {{needs one map for each input and result}}
  "tile.parallel"(%t) <{shape = array<i64: 8>, maps = []}> ({
  ^bb0(%i: i32, %e: f32):
    tile.yield
  }) : (tensor<8x8xf32>) -> ()
}

// -----

tile.kernel @k() threads(128) grid(1) {
  %t = tile.undef : tensor<8x8xf32>
  // expected-error @below {{indexes 'tensor<8x8xf32>' with loops of other extents}}
  tile.parallel (%i, %j) in [8, 4] ins(%e = %t[%i, %j] : tensor<8x8xf32>) {}
}

// -----

tile.kernel @k(%v: f32) threads(128) grid(1) {
  // expected-error @below {{must give each iteration its own element of 'tensor<8xf32>'}}
  %u = tile.parallel (%i, %j) in [8, 4] outs([%i] : tensor<8xf32>) {
    tile.yield %v : f32
  }
}

// -----

tile.kernel @k() threads(128) grid(1) {
  // expected-error @below {{must yield ('f32')}}
  %u = tile.parallel (%i) in [8] outs([%i] : tensor<8xf32>) {
    tile.yield %i : i32
  }
}

// -----

tile.kernel @k(%v: i32) threads(128) grid(1) {
  %t = tile.undef : tensor<8x8xf32>
  // expected-error @below {{needs an identity, a result and two block arguments for each input}}
  %r = tile.reduce %t from %v axis 0 : tensor<8x8xf32> from i32 -> tensor<8xf32> {
  ^bb0(%a: f32, %b: f32):
    tile.yield %a : f32
  }
}

// -----

tile.kernel @k(%v: f32) threads(128) grid(1) {
  %t = tile.undef : tensor<8x8xf32>
  // expected-error @below {{has no axis 2 to reduce}}
  %r = tile.reduce %t from %v axis 2 : tensor<8x8xf32> from f32 -> tensor<8xf32> {
  ^bb0(%a: f32, %b: f32):
    tile.yield %a : f32
  }
}

// -----

tile.kernel @k(%v: f32) threads(128) grid(1) {
  %t = tile.undef : tensor<8x8xf32>
  // expected-error @below {{must keep the sizes of the other axes}}
  %r = tile.reduce %t from %v axis 0 : tensor<8x8xf32> from f32 -> tensor<4xf32> {
  ^bb0(%a: f32, %b: f32):
    tile.yield %a : f32
  }
}

// -----

tile.kernel @k(%x: !tile.global<?x8xf32>) threads(128) grid(1) {
  %t = tile.undef : tensor<8x8xf32>
  // expected-error @below {{needs two-dimensional, static operands}}
  %p = tile.gemm %t, %x : tensor<8x8xf32>, !tile.global<?x8xf32> -> tensor<8x8xf32>
}

// -----

tile.kernel @k() threads(128) grid(1) {
  %s = tile.alloc "s" : !tile.shared<8x4xf32>
  %t = tile.undef : tensor<8x8xf32>
  // expected-error @below {{contracts 4 columns with 8 rows}}
  %p = tile.gemm %s, %t : !tile.shared<8x4xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
}

// -----

tile.kernel @k() threads(128) grid(1) {
  %s = tile.alloc "s" : !tile.shared<8x4xf32>
  %t = tile.undef : tensor<8x8xf32>
  // expected-error @below {{gives a 8x4 product, not 'tensor<8x8xf32>'}}
  %p = tile.gemm %t, %s : tensor<8x8xf32>, !tile.shared<8x4xf32> -> tensor<8x8xf32>
}

// -----

tile.kernel @k(%keep: i1) threads(128) grid(1) {
  %t = tile.undef : tensor<8x8xf32>
  // expected-error @below {{has no accumulator to keep}}
  %p = tile.gemm %t, %t if %keep : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
}

// -----

tile.kernel @too_few_parts() threads(32) grid(1) {
  %t = tile.undef : tensor<8x2xf32>
  // expected-error @+1 {{needs 2 parts}}
  %a = tile.unstack %t axis 1 : tensor<8x2xf32> -> tensor<8xf32>
}

// -----

tile.kernel @no_such_axis() threads(32) grid(1) {
  %t = tile.undef : tensor<8x1xf32>
  // expected-error @+1 {{has no axis 2}}
  %a = tile.unstack %t axis 2 : tensor<8x1xf32> -> tensor<8xf32>
}

// -----

tile.kernel @misshapen_part() threads(32) grid(1) {
  %a = tile.undef : tensor<4xf32>
  // expected-error @+1 {{that is no slice of}}
  %t = tile.stack %a, %a axis 1 : tensor<4xf32>, tensor<4xf32> -> tensor<8x2xf32>
}
