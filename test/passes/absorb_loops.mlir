// RUN: tile-opt %s --tile-absorb-loops | FileCheck %s

!fragment = !tile.fragment<64x8xf32>

// CHECK-LABEL: @inside_and_around
// CHECK: tile.parallel (%[[I:.*]], %[[J:.*]]) in [64, 8]
// CHECK-NEXT: tile.store %{{.*}}, %f[%[[I]], %[[J]]]
// CHECK: tile.parallel (%[[K:.*]], %[[L:.*]]) in [8, 64]
// CHECK-NEXT: tile.store %{{.*}}, %f[%[[L]], %[[K]]]
// CHECK-NOT: scf.for
tile.kernel @inside_and_around(%x: f32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %f = tile.alloc "f" : !fragment
  tile.parallel (%i) in [64] {
    scf.for %j = %c0 to %c8 step %c1 : i32 {
      tile.store %x, %f[%i, %j] : !fragment
    }
  }
  scf.for %j = %c0 to %c8 step %c1 : i32 {
    tile.parallel (%i) in [64] {
      tile.store %x, %f[%i, %j] : !fragment
    }
  }
}

// The last store wins, and the order of a sum shows in its rounding.
// CHECK-LABEL: @ordered
// CHECK-COUNT-2: scf.for
tile.kernel @ordered(%out: !tile.global<64xf32>) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %f = tile.alloc "f" : !fragment
  %sums = tile.alloc "sums" : !tile.fragment<64xf32>
  tile.parallel (%i) in [64] {
    scf.for %j = %c0 to %c8 step %c1 : i32 {
      %x = tile.load %f[%i, %j] : !fragment
      tile.store %x, %out[%i] : !tile.global<64xf32>
    }
  }
  tile.parallel (%i) in [64] {
    scf.for %j = %c0 to %c8 step %c1 : i32 {
      %x = tile.load %f[%i, %j] : !fragment
      %old = tile.load %sums[%i] : !tile.fragment<64xf32>
      %new = arith.addf %old, %x : f32
      tile.store %new, %sums[%i] : !tile.fragment<64xf32>
    }
  }
}
