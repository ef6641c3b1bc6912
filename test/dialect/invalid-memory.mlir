// RUN: tile-opt %s --split-input-file --verify-diagnostics

tile.kernel @k() threads(128) grid(1) {
  // expected-error @below {{needs a static, non-empty shape}}
  %a = tile.alloc "a" : !tile.shared<?xf32>
}

// -----

tile.kernel @k() threads(128) grid(1) {
  // expected-error @below {{takes a layout only for a fragment}}
  %a = tile.alloc "a" {layout = #tile.layout<registers = [], threads = [128: d0*1]>}
      : !tile.shared<128xf32>
}

// -----

tile.kernel @k() threads(128) grid(1) {
  // expected-error @below {{can swizzle only shared memory, by 32, 64 or 128 bytes}}
  %a = tile.alloc "a" {swizzle = 16} : !tile.shared<8x64xf16>
}

// -----

tile.kernel @k() threads(128) grid(1) {
  // expected-error @below {{needs rows that are a multiple of the swizzle span}}
  %a = tile.alloc "a" {swizzle = 128} : !tile.shared<8x32xf16>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  // expected-error @below {{has 1 indices for 2 dimensions}}
  %w = tile.slice %x[%i] along [0] : !tile.global<8x8xf32> -> !tile.global<4xf32>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  // expected-error @below {{must give a static shape in the same memory and element type}}
  %w = tile.slice %x[%i, %i] along [0] : !tile.global<8x8xf32> -> !tile.shared<4xf32>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  // expected-error @below {{needs increasing dimensions of its source}}
  %w = tile.slice %x[%i, %i] along [1, 0] : !tile.global<8x8xf32> -> !tile.global<4x4xf32>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  // expected-error @below {{must stay in the same memory}}
  %w = tile.reinterpret %x : !tile.global<8x8xf32> -> !tile.shared<64xf32>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  // expected-error @below {{needs one operand for each dynamic size}}
  %w = tile.reinterpret %x : !tile.global<8x8xf32> -> !tile.global<?xf32>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  // expected-error @below {{must keep the size in bytes}}
  %w = tile.reinterpret %x : !tile.global<8x8xf32> -> !tile.global<64xf16>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  // expected-error @below {{has 1 indices for 2 dimensions}}
  %a = tile.address %x[%i] : !tile.global<8x8xf32> -> i64
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  // expected-error @below {{has 3 indices for 2 dimensions}}
  %v = tile.load %x[%i, %i, %i] : !tile.global<8x8xf32>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %v: f32) threads(128) grid(1) {
  // expected-error @below {{has 0 indices for 2 dimensions}}
  tile.store %v, %x[] : !tile.global<8x8xf32>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32, %v: f32) threads(128) grid(1) {
  // expected-error @below {{needs 2 values of type 'f32'}}
  %old = tile.atomic "cas" %x[%i, %i], %v : !tile.global<8x8xf32>, f32
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  // expected-error @below {{one of tma, bulk, threads}}
  tile.copy %x to %x via "post" : !tile.global<8x8xf32>, !tile.global<8x8xf32>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  %s = tile.alloc "s" : !tile.shared<8x4xf32>
  // expected-error @below {{needs one static shape and element type}}
  tile.copy %x to %s : !tile.global<8x8xf32>, !tile.shared<8x4xf32>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  // expected-error @below {{needs one static shape and element type}}
  %t = tile.read %x : !tile.global<8x8xf32> -> tensor<8x8xf16>
}

// -----

tile.kernel @k() threads(128) grid(1) {
  %s = tile.alloc "s" : !tile.shared<8x4xf32>
  %t = tile.undef : tensor<8x8xf32>
  // expected-error @below {{needs one static shape and element type}}
  tile.write %t to %s : tensor<8x8xf32>, !tile.shared<8x4xf32>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  %s = tile.alloc "s" : !tile.shared<8x4xf32>
  %b = tile.alloc_barriers "b" arrivals [1] : !tile.barriers<1>
  // expected-error @below {{needs one static shape and element type}}
  tile.tma_load %x to %s signal %b[%i] : !tile.global<8x8xf32>, !tile.shared<8x4xf32>, !tile.barriers<1>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  %s = tile.alloc "s" : !tile.shared<8x4xf32>
  // expected-error @below {{needs one static shape and element type}}
  tile.tma_store %s to %x : !tile.shared<8x4xf32>, !tile.global<8x8xf32>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  %s = tile.alloc "s" : !tile.shared<8x4xf32>
  // expected-error @below {{needs one static shape and element type}}
  tile.async_copy %x to %s : !tile.global<8x8xf32>, !tile.shared<8x4xf32>
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>, %i: i32) threads(128) grid(1) {
  %s = tile.alloc "s" : !tile.shared<8x4xf32>
  // expected-error @below {{must return one slot of its ring}}
  %slot = tile.fetch %s : !tile.shared<8x4xf32> -> !tile.shared<8x8xf32> {
  ^bb0(%into: !tile.shared<8x8xf32>):
    tile.copy %x to %into via "tma" : !tile.global<8x8xf32>, !tile.shared<8x8xf32>
  }
}
