// RUN: tile-opt %s --split-input-file --tile-promote | FileCheck %s

// CHECK-LABEL: @fragment_through_a_loop
// CHECK-NOT: tile.alloc
// CHECK: %[[FIRST:.*]] = tile.name %{{.*}} "sums"
// CHECK: %[[LAST:.*]] = scf.for {{.*}} iter_args(%[[OLD:.*]] = %[[FIRST]])
// CHECK: tile.write %[[OLD]] to
// CHECK: %[[NEW:.*]] = tile.name %{{.*}} "sums"
// CHECK: scf.yield %[[NEW]]
// CHECK: tile.write %[[LAST]] to
tile.kernel @fragment_through_a_loop(%x: !tile.global<8xf32>, %n: i32, %v: f32) threads(32) grid(1) {
  %sums = tile.alloc "sums" : !tile.fragment<8xf32>
  %fill = tile.splat %v : tensor<8xf32>
  tile.write %fill to %sums : tensor<8xf32>, !tile.fragment<8xf32>
  scf.for %k = %n to %n step %n : i32 {
    %old = tile.read %sums : !tile.fragment<8xf32> -> tensor<8xf32>
    tile.write %old to %x : tensor<8xf32>, !tile.global<8xf32>
    %new = tile.read %x : !tile.global<8xf32> -> tensor<8xf32>
    tile.write %new to %sums : tensor<8xf32>, !tile.fragment<8xf32>
  }
  %last = tile.read %sums : !tile.fragment<8xf32> -> tensor<8xf32>
  tile.write %last to %x : tensor<8xf32>, !tile.global<8xf32>
}

// -----

// Threads outside the role keep the old value.
// CHECK-LABEL: @variable_through_a_role
// CHECK-SAME: %[[A:[a-z0-9]*]]: i32, %[[B:[a-z0-9]*]]: i32
// CHECK: %[[INSIDE:.*]] = tile.role 0 to 32 -> i32
// CHECK-NEXT: tile.yield %[[B]]
// CHECK: %[[MERGED:.*]] = arith.select %{{.*}}, %[[INSIDE]], %[[A]]
// CHECK: tile.print "%d", %[[MERGED]]
tile.kernel @variable_through_a_role(%a: i32, %b: i32) threads(64) grid(1) {
  %v = tile.alloc "v" : !tile.local<i32>
  tile.store %a, %v[] : !tile.local<i32>
  tile.role 0 to 32 {
    tile.store %b, %v[] : !tile.local<i32>
  }
  %now = tile.load %v[] : !tile.local<i32>
  tile.print "%d", %now : i32
}

// -----

// CHECK-LABEL: @stay_in_memory
// CHECK: tile.alloc "carried"
// CHECK: tile.alloc "array"
// CHECK: tile.alloc "indexed"
tile.kernel @stay_in_memory(%n: i32) threads(32) grid(1) {
  %carried = tile.alloc "carried" : !tile.local<i32>
  %array = tile.alloc "array" : !tile.local<2xi32>
  %indexed = tile.alloc "indexed" : !tile.fragment<8xi32>
  tile.parallel (%i) in [64] {
    tile.store %i, %carried[] : !tile.local<i32>
  }
  tile.store %n, %array[%n] : !tile.local<2xi32>
  tile.store %n, %indexed[%n] : !tile.fragment<8xi32>
}
