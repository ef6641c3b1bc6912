// RUN: tile-opt %s --tile-settle | FileCheck %s

!operand = !tile.shared<64x64xf16>
!sums = tensor<64x64xf32>
!fragment = !tile.fragment<64x64xf32>

// The read that only feeds the next product is left alone, and so is another fragment's.
// CHECK-LABEL: @reads_below_the_wait
// CHECK-NOT: tile.settle
// CHECK: tile.mma_wait 0
// CHECK-NEXT: %[[READ:.*]] = tile.read
// CHECK-NEXT: %[[DONE:.*]] = tile.settle %[[READ]]
// CHECK-NEXT: tile.write %[[DONE]]
// CHECK-NOT: tile.settle
tile.kernel @reads_below_the_wait(%out: !tile.global<64x64xf32>) threads(128) grid(1) {
  %a = tile.alloc "a" : !operand
  %acc = tile.alloc "acc" : !fragment
  %other = tile.alloc "other" : !fragment
  %old = tile.read %acc : !fragment -> !sums
  %new = tile.gemm %a, %a into %old {in_flight} : !operand, !operand -> !sums
  tile.write %new to %acc : !sums, !fragment
  tile.mma_wait 0
  %result = tile.read %acc : !fragment -> !sums
  tile.write %result to %other : !sums, !fragment
  %copy = tile.read %other : !fragment -> !sums
  tile.write %copy to %out : !sums, !tile.global<64x64xf32>
}
