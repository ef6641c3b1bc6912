// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-form-roles | FileCheck %s

// CHECK-LABEL: @both_sides
// CHECK-NOT: scf.if
// CHECK: tile.role 0 to 64
// CHECK-NEXT: tile.sync
// CHECK: tile.role 64 to 128
// CHECK-NEXT: tile.print
tile.kernel @both_sides() threads(128) grid(1) {
  %t = tile.thread_id
  %c64 = arith.constant 64 : i32
  %low = arith.cmpi slt, %t, %c64 : i32
  scf.if %low {
    tile.sync
  } else {
    tile.print "high"
  }
}

// -----

// No barrier spans threads 0 to 39, and every thread takes the second branch or none.
// CHECK-LABEL: @stay_branches
// CHECK-NOT: tile.role
tile.kernel @stay_branches(%x: !tile.global<64xi32>, %n: i32) threads(128) grid(1) {
  %t = tile.thread_id
  %c40 = arith.constant 40 : i32
  %some = arith.cmpi slt, %t, %c40 : i32
  scf.if %some {
    tile.store %t, %x[%t] : !tile.global<64xi32>
  }
  %all = arith.cmpi slt, %n, %c40 : i32
  scf.if %all {
    tile.sync
  }
}

// -----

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
