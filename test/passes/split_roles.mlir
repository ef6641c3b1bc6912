// RUN: tile-opt %s --split-input-file --tile-select-gemms --tile-infer-layouts --tile-split-roles | FileCheck %s

// The author's threads keep their numbers. The producer has the loop and the copy, and no more.
// CHECK-LABEL: @one_warp_produces
// CHECK-SAME: threads(160)
// CHECK: %[[ROW:.*]] = tile.channel "row" depth 2 of
// CHECK: tile.role 0 to 128
// CHECK-NOT: tile.set_registers
// CHECK: tile.await %[[ROW]]
// CHECK: tile.print
// CHECK: tile.release %[[ROW]]
// CHECK: tile.role 128 to 160
// CHECK: scf.for
// CHECK-NEXT: %[[N:.*]] = tile.acquire %[[ROW]]
// CHECK: tile.tma_load {{.*}} signal %[[ROW]][%[[N]]]
// CHECK-NEXT: tile.commit %[[ROW]][%[[N]]] {by = "one"}
// CHECK-NOT: tile.print
tile.kernel @one_warp_produces(%x: !tile.global<64xf64>, %n: i32) threads(128) grid(1) {
  %c1 = arith.constant 1 : i32
  %ring = tile.alloc "row" {tile.ring} : !tile.shared<2x64xf64>
  scf.for %k = %c1 to %n step %c1 : i32 {
    %row = tile.fetch %ring {tile.role = "producer"} : !tile.shared<2x64xf64> -> !tile.shared<64xf64> {
    ^bb0(%into: !tile.shared<64xf64>):
      tile.copy %x to %into via "tma" : !tile.global<64xf64>, !tile.shared<64xf64>
    }
    %v = tile.load %row[%k] : !tile.shared<64xf64>
    tile.print "%f", %v : f64
    tile.release %ring : !tile.shared<2x64xf64>
  }
}

// -----

// A large accumulator takes the producer's registers. Partners in a cluster release each other's
// slots, and the producer outlives the last of those arrivals.
// CHECK-LABEL: @registers_move
// CHECK: %[[B:.*]] = tile.channel "b" {{.*}}scope = "cluster"
// CHECK: tile.role 0 to 256
// CHECK-NEXT: tile.set_registers 232 {increase}
// CHECK: tile.role 256 to 384
// CHECK-NEXT: tile.set_registers 40
// CHECK-NEXT: tile.role 256 to 288
// CHECK: tile.tma_load {{.*}}multicast
// CHECK: tile.drain %[[B]]
tile.kernel @registers_move(%x: !tile.global<256x64xf16>, %y: !tile.global<128x256xf32>) threads(256) grid(2) attributes {tile.cluster = 2} {
  %a = tile.alloc "a" {swizzle = 128} : !tile.shared<128x64xf16>
  %ring = tile.alloc "b" {swizzle = 128, tile.ring} : !tile.shared<1x256x64xf16>
  %b = tile.fetch %ring {multicast, tile.role = "producer"} : !tile.shared<1x256x64xf16> -> !tile.shared<256x64xf16> {
  ^bb0(%into: !tile.shared<256x64xf16>):
    tile.copy %x to %into via "tma" : !tile.global<256x64xf16>, !tile.shared<256x64xf16>
  }
  %c = tile.read %y : !tile.global<128x256xf32> -> tensor<128x256xf32>
  %other = tile.alloc "other" {swizzle = 128} : !tile.shared<256x64xf16>
  %d = tile.gemm %a, %other into %c {transpose_b} : !tile.shared<128x64xf16>, !tile.shared<256x64xf16> -> tensor<128x256xf32>
  tile.release %ring : !tile.shared<1x256x64xf16>
  tile.write %d to %y : tensor<128x256xf32>, !tile.global<128x256xf32>
}

// -----

// Without TMA a whole warpgroup copies.
// CHECK-LABEL: @threads_produce
// CHECK: tile.role 32 to 160
// CHECK: tile.async_move
// CHECK: tile.commit {{.*}}by = "copies"
module attributes {tile.target = "sm_80"} {
  tile.kernel @threads_produce(%x: !tile.global<64xf32>) threads(32) grid(1) {
    %ring = tile.alloc "row" {tile.ring} : !tile.shared<2x64xf32>
    %row = tile.fetch %ring {tile.role = "producer"} : !tile.shared<2x64xf32> -> !tile.shared<64xf32> {
    ^bb0(%into: !tile.shared<64xf32>):
      tile.copy %x to %into via "threads" : !tile.global<64xf32>, !tile.shared<64xf32>
    }
    tile.release %ring : !tile.shared<2x64xf32>
  }
}

// -----

// Only some threads wait for the kernel before, but the producer must in any case.
// It lets the next kernel start where all threads do.
// CHECK-LABEL: @dependent_launch
// CHECK: tile.role 128 to 160
// CHECK: nvvm.griddepcontrol launch_dependents
// CHECK-NEXT: nvvm.griddepcontrol wait
// CHECK-NOT: launch_dependents
// CHECK: tile.acquire
tile.kernel @dependent_launch(%x: !tile.global<64xf32>) threads(128) grid(1) {
  %ring = tile.alloc "row" {tile.ring} : !tile.shared<2x64xf32>
  nvvm.griddepcontrol launch_dependents
  tile.role 0 to 32 {
    nvvm.griddepcontrol wait
  }
  %row = tile.fetch %ring {tile.role = "producer"} : !tile.shared<2x64xf32> -> !tile.shared<64xf32> {
  ^bb0(%into: !tile.shared<64xf32>):
    tile.copy %x to %into via "tma" : !tile.global<64xf32>, !tile.shared<64xf32>
  }
  tile.release %ring : !tile.shared<2x64xf32>
}

// -----

// A fetch without a role stays with the author's threads.
// CHECK-LABEL: @nothing_to_produce
// CHECK-NOT: tile.role
// CHECK: tile.acquire
// CHECK: tile.commit
// CHECK-NEXT: tile.await
// CHECK: tile.release
// CHECK-NOT: tile.role
tile.kernel @nothing_to_produce(%x: !tile.global<64xf32>) threads(32) grid(1) {
  %ring = tile.alloc "row" {tile.ring} : !tile.shared<2x64xf32>
  %row = tile.fetch %ring : !tile.shared<2x64xf32> -> !tile.shared<64xf32> {
  ^bb0(%into: !tile.shared<64xf32>):
    tile.copy %x to %into via "tma" : !tile.global<64xf32>, !tile.shared<64xf32>
  }
  tile.release %ring : !tile.shared<2x64xf32>
}
