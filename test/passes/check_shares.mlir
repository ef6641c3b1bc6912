// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-check-shares

tile.kernel @row_of_its_own(%x: !tile.global<32x8xi32>) threads(32) grid(1) {
  %t = tile.thread_id
  tile.parallel (%i) in [8] {
    // expected-error @+2 {{share out this work, but it uses a value that differs between them}}
    // expected-note @+1 {{the value comes from}}
    tile.store %i, %x[%t, %i] : !tile.global<32x8xi32>
  }
}

// -----

tile.kernel @fills_a_local(%x: !tile.global<32xi32>) threads(32) grid(1) {
  %t = tile.thread_id
  %own = tile.alloc "own" : !tile.local<32xi32>
  tile.parallel (%i) in [32] {
    // expected-error @+1 {{each thread has its own `own`, but runs only some iterations}}
    tile.store %i, %own[%i] : !tile.local<32xi32>
  }
  %v = tile.load %own[%t] : !tile.local<32xi32>
}

// -----

tile.kernel @combines_its_shares(%x: !tile.global<256xi32>) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %own = tile.alloc "own" : !tile.local<i32>
  tile.store %c0, %own[] : !tile.local<i32>
  tile.parallel (%i) in [256] {
    %old = tile.load %own[] : !tile.local<i32>
    %new = arith.addi %old, %i : i32
    tile.store %new, %own[] : !tile.local<i32>
    tile.store %i, %x[%i] : !tile.global<256xi32>
  }
  %share = tile.load %own[] : !tile.local<i32>
  %was = tile.atomic "add" %x[%c0], %share : !tile.global<256xi32>, i32
}
