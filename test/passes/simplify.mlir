// RUN: tile-opt %s --split-input-file --tile-simplify | FileCheck %s

// With k < b, 64 k + t is below 64 b. Whether it is below 64 b - 1 depends on the thread.
// CHECK-LABEL: @causal_mask
// CHECK: %[[TRUE:.*]] = arith.constant true
// CHECK: %[[OPEN:.*]] = arith.cmpi slt
// CHECK: tile.assert %[[TRUE]]
// CHECK: tile.assert %[[OPEN]]
tile.kernel @causal_mask() threads(64) grid(?) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %t = tile.thread_id
  %b = tile.block_id 0
  %row = arith.muli %b, %c64 : i32
  %above = arith.subi %row, %c1 : i32
  scf.for %k = %c0 to %b step %c1 : i32 {
    %start = arith.muli %k, %c64 : i32
    %column = arith.addi %start, %t : i32
    %always = arith.cmpi slt, %column, %row : i32
    %mostly = arith.cmpi slt, %column, %above : i32
    tile.assert %always, "always"
    tile.assert %mostly, "mostly"
  }
}

// -----

// CHECK-LABEL: @a_hash_may_be_negative
// CHECK: arith.cmpi sge
tile.kernel @a_hash_may_be_negative() threads(64) grid(1) {
  %c0 = arith.constant 0 : i32
  %large = arith.constant 1103515245 : i32
  %t = tile.thread_id
  %hash = arith.muli %t, %large : i32
  %positive = arith.cmpi sge, %hash, %c0 : i32
  tile.assert %positive, "positive"
}

// -----

!operand = !tile.shared<16x16xf16>
!sums = tensor<16x16xf32>

// CHECK-LABEL: @clear_folds_into_the_product
// CHECK-NOT: tile.parallel
// CHECK: %[[FIRST:.*]] = tile.gemm %[[A:[a-z0-9]*]], %[[A]] :
// CHECK: tile.gemm %[[A]], %[[A]] into %[[FIRST]]
tile.kernel @clear_folds_into_the_product(%out: !tile.global<16x16xf32>) threads(32) grid(1) {
  %zero = arith.constant 0.0 : f32
  %a = tile.alloc "a" : !operand
  %zeros = tile.parallel (%i, %j) in [16, 16] outs([%i, %j] : !sums) {
    tile.yield %zero : f32
  }
  %first = tile.gemm %a, %a into %zeros : !operand, !operand -> !sums
  %second = tile.gemm %a, %a into %first : !operand, !operand -> !sums
  tile.write %second to %out : !sums, !tile.global<16x16xf32>
}

// -----

// CHECK-LABEL: @copies_and_reshapes
// CHECK-NEXT: %[[X:.*]] = tile.read
// CHECK-NEXT: tile.write %[[X]]
// CHECK-NEXT: }
tile.kernel @copies_and_reshapes(%x: !tile.global<8xf32>) threads(32) grid(1) {
  %v = tile.read %x : !tile.global<8xf32> -> tensor<8xf32>
  %nothing = tile.undef : tensor<8xf32>
  tile.write %nothing to %x : tensor<8xf32>, !tile.global<8xf32>
  %same = tile.parallel (%i) in [8] ins(%e = %v[%i] : tensor<8xf32>) outs([%i] : tensor<8xf32>) {
    tile.yield %e : f32
  }
  %folded = tile.reshape %same : tensor<8xf32> -> tensor<2x4xf32>
  %flat = tile.reshape %folded : tensor<2x4xf32> -> tensor<8xf32>
  tile.write %flat to %x : tensor<8xf32>, !tile.global<8xf32>
}

// -----

!row = tensor<8xf32>

// The loops hand the first tile only to each other. The second is written out.
// CHECK-LABEL: @dead_through_two_loops
// CHECK-COUNT-2: scf.for {{.*}} -> (tensor<8xf32>) : i32
tile.kernel @dead_through_two_loops(%x: !tile.global<8xf32>, %n: i32) threads(32) grid(1) {
  %first = tile.undef : !row
  %outer:2 = scf.for %i = %n to %n step %n iter_args(%a = %first, %b = %first) -> (!row, !row) : i32 {
    %inner:2 = scf.for %j = %n to %n step %n iter_args(%c = %a, %d = %b) -> (!row, !row) : i32 {
      tile.write %d to %x : !row, !tile.global<8xf32>
      %new = tile.read %x : !tile.global<8xf32> -> !row
      scf.yield %new, %new : !row, !row
    }
    scf.yield %inner#0, %inner#1 : !row, !row
  }
}
