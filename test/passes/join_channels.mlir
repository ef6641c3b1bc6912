// RUN: tile-opt %s --split-input-file --tile-join-channels | FileCheck %s

// CHECK-LABEL: @in_step
// CHECK: tile.tma_load {{.*}} signal %[[RING:[a-z_0-9]+]][
// CHECK-NOT: tile.commit
// CHECK: tile.tma_load {{.*}} signal %[[RING]][
// CHECK: tile.await %[[RING]]
// CHECK-NOT: tile.await
tile.kernel @in_step(%x: !tile.global<64xf32>) threads(160) grid(1) {
  %a_slot = tile.alloc "a_slot" : !tile.shared<64xf32>
  %b_slot = tile.alloc "b_slot" : !tile.shared<64xf32>
  %a = tile.channel "a" depth 2
  %b = tile.channel "b" depth 2
  tile.role 128 to 160 {
    %i = tile.acquire %a
    tile.tma_load %x to %a_slot signal %a[%i] : !tile.global<64xf32>, !tile.shared<64xf32>, !tile.channel
    tile.commit %a[%i] {by = "one"}
    %j = tile.acquire %b
    tile.tma_load %x to %b_slot signal %b[%j] : !tile.global<64xf32>, !tile.shared<64xf32>, !tile.channel
    tile.commit %b[%j] {by = "one"}
  }
  tile.role 0 to 128 {
    %m = tile.await %a
    %n = tile.await %b
    tile.release %a : !tile.channel
    tile.release %b : !tile.channel
  }
}

// -----

// Rings of different depths are never at the same slot for long.
// CHECK-LABEL: @other_depths
// CHECK: tile.await %a
// CHECK-NEXT: tile.await %b
tile.kernel @other_depths(%x: !tile.global<64xf32>) threads(160) grid(1) {
  %a_slot = tile.alloc "a_slot" : !tile.shared<64xf32>
  %b_slot = tile.alloc "b_slot" : !tile.shared<64xf32>
  %a = tile.channel "a" depth 2
  %b = tile.channel "b" depth 3
  tile.role 128 to 160 {
    %i = tile.acquire %a
    tile.tma_load %x to %a_slot signal %a[%i] : !tile.global<64xf32>, !tile.shared<64xf32>, !tile.channel
    tile.commit %a[%i] {by = "one"}
    %j = tile.acquire %b
    tile.tma_load %x to %b_slot signal %b[%j] : !tile.global<64xf32>, !tile.shared<64xf32>, !tile.channel
    tile.commit %b[%j] {by = "one"}
  }
  tile.role 0 to 128 {
    %m = tile.await %a
    %n = tile.await %b
    tile.release %a : !tile.channel
    tile.release %b : !tile.channel
  }
}
