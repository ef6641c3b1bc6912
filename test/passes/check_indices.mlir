// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-check-indices | FileCheck %s

// CHECK-LABEL: @the_last_step_decides
tile.kernel @the_last_step_decides(%x: f32) threads(128) grid(1) {
  %c1 = arith.constant 1 : i32
  %c3 = arith.constant 3 : i32
  %c10 = arith.constant 10 : i32
  %s = tile.alloc "s" : !tile.shared<8xf32>
  scf.for %k = %c1 to %c10 step %c3 : i32 {
    tile.store %x, %s[%k] : !tile.shared<8xf32>
  }
}

// -----

// CHECK-LABEL: @a_branch_may_keep_it_inside
tile.kernel @a_branch_may_keep_it_inside(%x: f32, %inside: i1) threads(128) grid(1) {
  %t = tile.thread_id
  %s = tile.alloc "s" : !tile.shared<8xf32>
  scf.if %inside {
    tile.store %x, %s[%t] : !tile.shared<8xf32>
  }
}

// -----

tile.kernel @a_branch_around_the_loop_cannot(%x: f32, %runs: i1) threads(128) grid(1) {
  %s = tile.alloc "s" : !tile.shared<8xf32>
  scf.if %runs {
    tile.parallel (%i) in [9] {
      // expected-error @+1 {{an index of `s` reaches 8, outside a dimension of 8}}
      tile.store %x, %s[%i] : !tile.shared<8xf32>
    }
  }
}
