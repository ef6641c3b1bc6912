// RUN: tile-opt %s --tile-prefetch-slots | FileCheck %s

// Only the ring of one slot is prefetched, before the trip's first wait for room.
// CHECK-LABEL: @one_slot
// CHECK: scf.for
// CHECK-NOT: tile.acquire
// CHECK: tile.tma_load {{.*}} signal %single{{.*}}tile.prefetch
// CHECK: tile.acquire %single
// CHECK-NOT: tile.prefetch
tile.kernel @one_slot(%x: !tile.global<64x64xf16> {tile.aligned}, %n: i32) threads(160) grid(1) {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %b = tile.alloc "b" : !tile.shared<64x64xf16>
  %single = tile.channel "single" depth 1
  %double = tile.channel "double" depth 2
  tile.role 128 to 160 {
    scf.for %k = %zero to %n step %one : i32 {
      %i = tile.acquire %single
      tile.tma_load %x to %a signal %single[%i] : !tile.global<64x64xf16>, !tile.shared<64x64xf16>, !tile.channel
      tile.commit %single[%i] {by = "one"}
      %j = tile.acquire %double
      tile.tma_load %x to %b signal %double[%j] : !tile.global<64x64xf16>, !tile.shared<64x64xf16>, !tile.channel
      tile.commit %double[%j] {by = "one"}
    }
  } {tile.role = "producer"}
}
