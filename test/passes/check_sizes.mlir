// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-check-sizes='max-elements=8 max-local-bytes=64 max-instructions=100' | FileCheck %s

// Each is at its limit, and the long loop stays a loop.
// CHECK-LABEL: @fits
tile.kernel @fits(%x: !tile.global<256xf32>) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c99 = arith.constant 99 : i32
  %own = tile.alloc "own" : !tile.local<16xf32>
  scf.for %k = %c0 to %c99 step %c1 : i32 {
    %t = tile.read %x : !tile.global<256xf32> -> tensor<256xf32>
  }
}

// -----

tile.kernel @large_tile(%x: !tile.global<257xf32>) threads(32) grid(1) {
  // expected-error @+1 {{each of 32 threads would hold 9 elements of a tile of 257, and the most is 8}}
  %t = tile.read %x : !tile.global<257xf32> -> tensor<257xf32>
}

// -----

tile.kernel @much_local_memory() threads(32) grid(1) {
  %first = tile.alloc "first" : !tile.local<16xf32>
  // expected-error @+1 {{with `second`, each thread needs 66 bytes of local memory, and can have 64}}
  %second = tile.alloc "second" : !tile.local<1xf16>
}

// -----

tile.kernel @long_code(%x: !tile.global<256xf32>) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c99 = arith.constant 99 : i32
  scf.for %k = %c0 to %c99 step %c1 : i32 {
    // expected-error @+1 {{the kernel unrolls to about 894 instructions for each thread, and the most is 100}}
    %t = tile.read %x : !tile.global<256xf32> -> tensor<256xf32>
  } {tile.unroll}
}
