// RUN: tile-opt %s --tile-select-gemms --tile-infer-layouts --tile-stage-writes \
// RUN:   --tile-expand-tma-copies | FileCheck %s

!out = !tile.global<64x64xf32>
!flag = !tile.global<1xi32>
!operand = !tile.shared<64x64xf16>
!far = !tile.global<256xf16>
!near = !tile.shared<256xf16>

// A release waits for the stores before it, and for no others.
// CHECK-LABEL: @staged
// CHECK: tile.write {{.*}} through
// CHECK-NEXT: tile.store_wait 0{{$}}
// CHECK: tile.atomic
// CHECK-NEXT: tile.write {{.*}} through
// CHECK-NEXT: tile.store_wait 0 {source_only}
tile.kernel @staged(%x: !out {tile.aligned}, %y: !out {tile.aligned}, %flag: !flag, %i: i32) threads(128) grid(1) {
  %a = tile.alloc "a" : !operand
  %d = tile.gemm %a, %a : !operand, !operand -> tensor<64x64xf32>
  tile.write %d to %x : tensor<64x64xf32>, !out
  tile.atomic "add" %flag[%i], %i {order = "release"} : !flag, i32
  tile.write %d to %y : tensor<64x64xf32>, !out
}

// CHECK-LABEL: @accessed_by_address
// CHECK-NOT: through
tile.kernel @accessed_by_address(%x: !out {tile.aligned}, %i: i32) threads(128) grid(1) {
  %a = tile.alloc "a" : !operand
  %d = tile.gemm %a, %a : !operand, !operand -> tensor<64x64xf32>
  tile.write %d to %x : tensor<64x64xf32>, !out
  %p = tile.address %x[%i, %i] : !out -> i64
  %v = tile.ptx "ld.global.f32 $0, [$1];"(%p) : (i64) -> f32
}

// A fence publishes, and a relaxed ticket does not.
// CHECK-LABEL: @copied
// CHECK: tile.tma_store
// CHECK-NEXT: tile.store_wait 0{{$}}
// CHECK: tile.tma_store
// CHECK-NEXT: tile.store_wait 0 {source_only}
tile.kernel @copied(%x: !far, %y: !far, %flag: !flag, %i: i32) threads(32) grid(1) {
  %s = tile.alloc "s" {offset = 0} : !near
  tile.copy %s to %x via "tma" : !near, !far
  tile.ptx "membar.gl;"() : () -> ()
  tile.copy %s to %y via "tma" : !near, !far
  %ticket = tile.atomic "add" %flag[%i], %i : !flag, i32
  tile.store %ticket, %flag[%ticket] : !flag
}
