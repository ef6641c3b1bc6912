// RUN: tile-opt %s --split-input-file --verify-diagnostics

tile.kernel @k(%keep: i1) threads(128) grid(1) {
  %a = tile.alloc "a" : !tile.shared<128x128xf16>
  %d = tile.alloc "d" : !tile.tmem<128x128xf32>
  // expected-error @below {{gives a 128x256 product}}
  tile.tensor_mma %a, %a into %d if %keep {pair}
      : !tile.shared<128x128xf16>, !tile.shared<128x128xf16>, !tile.tmem<128x128xf32>
}

// -----

tile.kernel @k(%keep: i1, %start: i32) threads(128) grid(1) {
  %a = tile.alloc "a" : !tile.shared<128x128xi8>
  %d = tile.alloc "d" : !tile.tmem<128x128xf32>
  // expected-error @below {{needs two scales, two block sizes and a start, or none of them}}
  tile.tensor_mma %a, %a into %d if %keep from %start
      : !tile.shared<128x128xi8>, !tile.shared<128x128xi8>, !tile.tmem<128x128xf32>
}

// -----

tile.kernel @k() threads(128) grid(1) {
  %words = tile.alloc "words" : !tile.shared<64xi32>
  %scales = tile.alloc "scales" : !tile.tmem<128x2xi32>
  // expected-error @below {{copies a multiple of 128 words}}
  tile.tensor_copy %words to %scales : !tile.shared<64xi32>, !tile.tmem<128x2xi32>
}

// -----

tile.kernel @k() threads(128) grid(1) {
  %words = tile.alloc "words" : !tile.shared<256xi32>
  %scales = tile.alloc "scales" : !tile.tmem<128x4xi32>
  // expected-error @below {{needs 128 rows, and 4 columns for each 128 words}}
  tile.tensor_copy %words to %scales : !tile.shared<256xi32>, !tile.tmem<128x4xi32>
}

// -----

tile.kernel @k() threads(128) grid(1) {
  %mailbox = tile.alloc "mailbox" : !tile.shared<1xi32>
  // expected-error @below {{needs a power of two from 32 to 512}}
  %base = tile.tensor_acquire 96 through %mailbox : !tile.shared<1xi32>
}

// -----

tile.kernel @k(%v: f32) threads(128) grid(1) {
  // expected-error @below {{ties 1 results to operands, which must have their types}}
  %r = tile.ptx ""(%v) {tied = 1} : (f32) -> i32
}

// -----

tile.kernel @k(%x: !tile.global<8x8xf32>) threads(128) grid(1) {
  // expected-error @below {{has 1 indices for 2 dimensions}}
  %map = tile.tensor_map %x box [8] swizzle 0 : !tile.global<8x8xf32>
}
