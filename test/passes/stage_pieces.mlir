// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-stage-pieces | FileCheck %s

// For each piece, one loop copies it to shared memory and one gathers from it.
// CHECK-LABEL: @gathers
// CHECK: tile.alloc "f" {tile.scratch} : !tile.shared<2048xi32>
// CHECK: %[[HELD:.*]] = tile.alloc "elements of f" : !tile.fragment<64xi32>
// CHECK-COUNT-2: tile.store %{{.*}}, %[[HELD]]
// CHECK: tile.parallel (%[[I:.*]]) in [64]
// CHECK: %[[V:.*]] = tile.load %[[HELD]][%[[I]]]
// CHECK-NEXT: tile.store %[[V]]
tile.kernel @gathers(%x: !tile.global<64xi32>) threads(128) grid(1) {
  %ballast = tile.alloc "ballast" : !tile.shared<55x1024xi32>
  %f = tile.alloc "f" : !tile.fragment<4096xi32>
  // expected-remark @+1 {{`f` goes through shared memory, in 2 pieces}}
  tile.parallel (%i) in [64] {
    %at = arith.muli %i, %i : i32
    %v = tile.load %f[%at] : !tile.fragment<4096xi32>
    tile.store %v, %x[%i] : !tile.global<64xi32>
  }
}

// -----

// The first fragment fits, and the loop changes what the index of the second is read from.
// CHECK-LABEL: @left_whole
// CHECK-NOT: tile.scratch
tile.kernel @left_whole(%x: !tile.global<64xi32>) threads(128) grid(1) {
  %ballast = tile.alloc "ballast" : !tile.shared<55x1024xi32>
  %small = tile.alloc "small" : !tile.fragment<1024xi32>
  %large = tile.alloc "large" : !tile.fragment<4096xi32>
  tile.parallel (%i) in [64] {
    %twice = arith.addi %i, %i : i32
    %first = tile.load %small[%twice] : !tile.fragment<1024xi32>
    tile.store %first, %x[%i] : !tile.global<64xi32>
    %at = tile.load %x[%i] : !tile.global<64xi32>
    %second = tile.load %large[%at] : !tile.fragment<4096xi32>
  }
}
