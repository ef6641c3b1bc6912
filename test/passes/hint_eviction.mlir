// RUN: tile-opt %s --tile-hint-eviction | FileCheck %s

!row = !tile.global<64xf16>
!slot = !tile.shared<64xf16>
!ring = !tile.shared<2x64xf16>

// Each block has its own part of the first. All share the second, pairs the third, and the author
// wants the fourth kept.
// CHECK-LABEL: @streams
// CHECK: tile.fetch %ring {evict = "first"}
// CHECK-COUNT-2: tile.fetch %ring :
// CHECK: tile.fetch %ring {evict = "normal"}
tile.kernel @streams(%x: !tile.global<?x?x64xf16>, %n: i32) threads(32) grid(?) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %block = tile.block_id 0
  %pair = arith.shrsi %block, %c1 : i32
  %ring = tile.alloc "ring" {tile.ring} : !ring
  scf.for %k = %c0 to %n step %c1 : i32 {
    %own = tile.slice %x[%block, %k, %c0] along [2] : !tile.global<?x?x64xf16> -> !row
    %all = tile.slice %x[%c0, %k, %c0] along [2] : !tile.global<?x?x64xf16> -> !row
    %two = tile.slice %x[%pair, %k, %c0] along [2] : !tile.global<?x?x64xf16> -> !row
    %a = tile.fetch %ring : !ring -> !slot {
    ^bb0(%into: !slot):
      tile.copy %own to %into via "tma" : !row, !slot
    }
    %b = tile.fetch %ring : !ring -> !slot {
    ^bb0(%into: !slot):
      tile.copy %all to %into via "tma" : !row, !slot
    }
    %c = tile.fetch %ring : !ring -> !slot {
    ^bb0(%into: !slot):
      tile.copy %two to %into via "tma" : !row, !slot
    }
    %d = tile.fetch %ring : !ring -> !slot {
    ^bb0(%into: !slot):
      tile.copy %own to %into via "tma" {evict = "normal"} : !row, !slot
    }
  } {tile.stages = 2}
}

// CHECK-LABEL: @writes_as_much
// CHECK: tile.fetch %ring :
tile.kernel @writes_as_much(%x: !tile.global<?x?x64xf16>, %y: !tile.global<?x?x64xf16>, %n: i32) threads(32) grid(?) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %block = tile.block_id 0
  %ring = tile.alloc "ring" {tile.ring} : !ring
  scf.for %k = %c0 to %n step %c1 : i32 {
    %from = tile.slice %x[%block, %k, %c0] along [2] : !tile.global<?x?x64xf16> -> !row
    %to = tile.slice %y[%block, %k, %c0] along [2] : !tile.global<?x?x64xf16> -> !row
    %a = tile.fetch %ring : !ring -> !slot {
    ^bb0(%into: !slot):
      tile.copy %from to %into via "tma" : !row, !slot
    }
    tile.copy %a to %to via "tma" : !slot, !row
  } {tile.stages = 2}
}
