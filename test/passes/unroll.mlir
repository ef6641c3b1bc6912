// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-unroll='max-ops=16' | FileCheck %s

// CHECK-LABEL: @makes_indices_constant
// CHECK-NOT: scf.for
// CHECK-COUNT-2: tile.store
// CHECK-NOT: tile.store
tile.kernel @makes_indices_constant(%v: f32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c2 = arith.constant 2 : i32
  %c4 = arith.constant 4 : i32
  %small = tile.alloc "small" : !tile.fragment<4xf32>
  scf.for %k = %c0 to %c4 step %c2 : i32 {
    tile.store %v, %small[%k] : !tile.fragment<4xf32>
  }
}

// -----

// CHECK-LABEL: @marked
// CHECK-NOT: scf.for
// CHECK-COUNT-3: tile.sync
tile.kernel @marked() threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c3 = arith.constant 3 : i32
  scf.for %k = %c0 to %c3 step %c1 : i32 {
    tile.sync
  } {tile.unroll}
}

// -----

// An unmarked loop, a scalar loop, one of unknown length and a long one.
// CHECK-LABEL: @stay
// CHECK-COUNT-4: scf.for
tile.kernel @stay(%n: i32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c9 = arith.constant 9 : i32
  scf.for %k = %c0 to %c1 step %c1 : i32 {
    tile.sync
  }
  scf.for %k = %c0 to %c1 step %c1 : i32 {
    tile.print "%d", %k : i32
  } {tile.unroll}
  scf.for %k = %c0 to %n step %c1 : i32 {
    tile.sync
  } {tile.unroll}
  // expected-remark @+1 {{9 iterations are too many to unroll}}
  scf.for %k = %c0 to %c9 step %c1 : i32 {
    tile.sync
  } {tile.unroll}
}

// -----

// The inner loop is left to LLVM. With the outer one it would be too much code.
// CHECK-LABEL: @loses_its_marks
// CHECK: } {tile.unroll}
// CHECK-NOT: tile.{{unroll|vectorized}}
tile.kernel @loses_its_marks(%x: !tile.global<100xf32>, %v: f32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c100 = arith.constant 100 : i32
  // expected-remark @+1 {{100 iterations are too many to unroll}}
  scf.for %i = %c0 to %c100 step %c1 : i32 {
    scf.for %j = %c0 to %c100 step %c1 : i32 {
      tile.store %v, %x[%j] : !tile.global<100xf32>
    } {tile.unroll}
  } {tile.unroll, tile.vectorized}
}

// -----

// The kernel's allowance covers four of these five loops.
// CHECK-LABEL: @share_one_allowance
// CHECK-COUNT-4: {tile.unroll}
// CHECK-NOT: {tile.unroll}
tile.kernel @share_one_allowance(%x: !tile.global<600xf32>, %v: f32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c600 = arith.constant 600 : i32
  // expected-remark @+1 {{600 iterations are too many to unroll}}
  scf.for %i = %c0 to %c600 step %c1 : i32 {
    tile.store %v, %x[%i] : !tile.global<600xf32>
  } {tile.unroll}
  scf.for %i = %c0 to %c600 step %c1 : i32 {
    tile.store %v, %x[%i] : !tile.global<600xf32>
  } {tile.unroll}
  scf.for %i = %c0 to %c600 step %c1 : i32 {
    tile.store %v, %x[%i] : !tile.global<600xf32>
  } {tile.unroll}
  scf.for %i = %c0 to %c600 step %c1 : i32 {
    tile.store %v, %x[%i] : !tile.global<600xf32>
  } {tile.unroll}
  scf.for %i = %c0 to %c600 step %c1 : i32 {
    tile.store %v, %x[%i] : !tile.global<600xf32>
  } {tile.unroll}
}
