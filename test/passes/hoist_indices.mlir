// RUN: tile-opt %s --split-input-file --tile-hoist-indices --canonicalize | FileCheck %s

!x = !tile.global<?x64xf16>
!page = !tile.global<8x64xf16>
!part = !tile.shared<8x64xf16>

// CHECK-LABEL: @pages
// CHECK: %[[FIRST:.+]] = tile.load %arg1
// CHECK: scf.for {{.*}} iter_args(%[[PAGES:.+]] = %[[FIRST]])
// CHECK: %[[NEXT:.+]] = tile.load %arg1
// CHECK-COUNT-3: nvvm.shfl.sync idx %{{.+}}, %[[PAGES]],
// CHECK-NOT: tile.load
// CHECK: scf.yield %[[NEXT]]
tile.kernel @pages(%x: !x, %table: !tile.global<?x3xi32>, %n: i32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c2 = arith.constant 2 : i32
  %ring = tile.alloc "a" {tile.ring} : !tile.shared<1x8x64xf16>
  %full = tile.alloc_barriers "full" arrivals [1] : !tile.barriers<1>
  %to = tile.slice %ring[%c0, %c0, %c0] along [1, 2] : !tile.shared<1x8x64xf16> -> !part
  scf.for %k = %c0 to %n step %c1 : i32 {
    %p = tile.load %table[%k, %c0] : !tile.global<?x3xi32>
    %q = tile.load %table[%k, %c1] : !tile.global<?x3xi32>
    %r = tile.load %table[%k, %c2] : !tile.global<?x3xi32>
    %pq = arith.addi %p, %q : i32
    %from = tile.slice %x[%pq, %r] along [0, 1] : !x -> !page
    tile.tma_load %from to %to signal %full[%c0] : !page, !part, !tile.barriers<1>
  }
}

// -----

#rows = #tile.layout<registers = [8: d1*1, 2: d0*4], threads = [8: d1*8, 4: d0*1]>

// The first table is the same in each iteration. The loop writes the second.
// CHECK-LABEL: @rows
// CHECK: %[[ROWS:.+]] = tile.parallel (%{{.+}}) in [8]
// CHECK-NEXT: tile.load %arg1
// CHECK: scf.for
// CHECK-NOT: iter_args
// CHECK: tile.load %arg2
// CHECK: tile.parallel {{.*}} = %[[ROWS]]
tile.kernel @rows(%x: !tile.global<?x64xf16>, %order: !tile.global<8xi32>, %shift: !tile.global<1xi32>, %n: i32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %ring = tile.alloc "a" {tile.ring} : !tile.shared<1x8x64xf16>
  scf.for %k = %c0 to %n step %c1 : i32 {
    %by = tile.load %shift[%c0] : !tile.global<1xi32>
    tile.parallel (%i, %j) in [8, 64] attributes {layout = #rows} {
      %r = tile.load %order[%i] : !tile.global<8xi32>
      %row = arith.addi %r, %by : i32
      tile.async_move %x[%row, %j] to %ring[%c0, %i, %j] : !tile.global<?x64xf16>, !tile.shared<1x8x64xf16>
    }
    tile.store %k, %shift[%c0] : !tile.global<1xi32>
  }
}
