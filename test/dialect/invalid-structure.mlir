// RUN: tile-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{needs 1 to 1024 threads}}
tile.kernel @k() threads(1025) grid(1) {}

// -----

// expected-error @below {{needs a grid of one to three dimensions}}
tile.kernel @k() threads(32) grid(1, 1, 1, 1) {}

// -----

// expected-error @below {{needs one attribute dictionary for each argument}}
"tile.kernel"() <{sym_name = "k", threads = 32, grid = array<i64: 1>, arg_attrs = []}> ({
^bb0(%n: i32):
}) : () -> ()

// -----

// expected-error @below {{takes global buffers and scalars, not '!tile.shared<4xf32>'}}
tile.kernel @k(%x: !tile.shared<4xf32>) threads(32) grid(1) {}

// -----

tile.kernel @k() threads(128) grid(1) {
  // expected-error @below {{needs a range within threads 0 to 128}}
  tile.role 64 to 160 {}
}

// -----

tile.kernel @k() threads(128) grid(1) {
  tile.role 32 to 64 {
    // expected-error @below {{needs a range within threads 32 to 64}}
    tile.role 0 to 64 {}
  }
}

// -----

tile.kernel @k() threads(128) grid(1) {
  // expected-error @below {{must yield ('i32')}}
  %n = tile.role 0 to 32 -> i32 {}
}

// -----

tile.kernel @k() threads(128) grid(1) {
  // expected-error @below {{whose maximum value is 2}}
  %b = tile.block_id 3
}

// -----

tile.kernel @k() threads(128) grid(1) {
  // expected-error @below {{needs a multiple of 8 from 24 to 256}}
  tile.set_registers 100
}

// -----

tile.kernel @k() threads(128) grid(1) {
  // expected-error @below {{needs one arrival count for each barrier}}
  %b = tile.alloc_barriers "b" arrivals [1] : !tile.barriers<2>
}

// -----

tile.kernel @k() threads(128) grid(1) {
  // expected-error @below {{needs arrival counts from 1 to 1048575}}
  %b = tile.alloc_barriers "b" arrivals [0] : !tile.barriers<1>
}
