// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-check-uniformity

tile.kernel @divergent(%n: i32) threads(128) grid(1) {
  %t = tile.thread_id
  %some = arith.cmpi slt, %t, %n : i32
  scf.if %some {
    // expected-error @+2 {{needs all of threads 0 to 127 to run it together, but only some may reach it}}
    // expected-note @+1 {{can differ between threads}}
    tile.sync
  }
}

// -----

tile.kernel @in_a_parallel_loop() threads(32) grid(1) {
  tile.parallel (%i) in [32] {
    // expected-error @+1 {{cannot stand inside a parallel loop}}
    tile.sync
  }
}

// -----

tile.kernel @slice_of_its_own(%x: !tile.global<64xf32>) threads(32) grid(1) {
  %t = tile.thread_id
  %part = tile.slice %x[%t] along [0] : !tile.global<64xf32> -> !tile.global<8xf32>
  // expected-error @+1 {{the position of its slice can differ between threads}}
  %v = tile.read %part : !tile.global<8xf32> -> tensor<8xf32>
}

// -----

tile.kernel @fill_with_its_own() threads(32) grid(1) {
  %t = tile.thread_id
  // expected-error @+1 {{a value that it takes can differ between threads}}
  %v = tile.splat %t : tensor<8xi32>
}

// -----

tile.kernel @loses_updates(%x: !tile.global<1xi32>) threads(32) grid(1) {
  %t = tile.thread_id
  %c0 = arith.constant 0 : i32
  %old = tile.load %x[%c0] : !tile.global<1xi32>
  %new = arith.addi %old, %t : i32
  // expected-error @+1 {{several threads write their own values to one element}}
  tile.store %new, %x[%c0] : !tile.global<1xi32>
}

// -----

tile.kernel @one_warp_agrees() threads(32) grid(1) {
  %t = tile.thread_id
  %all = arith.constant -1 : i32
  %sum = tile.warp_reduce "add" %t in %all : i32
  %v = tile.splat %sum : tensor<8xi32>
}
