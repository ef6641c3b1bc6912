// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-expand-exchanges | FileCheck %s

!pairs = tensor<64xf32, #tile.layout<registers = [2: d0*1], threads = [2: all, 32: d0*2]>>
!halves = tensor<64xf32, #tile.layout<registers = [], threads = [2: d0*32, 32: d0*1]>>

// CHECK-LABEL: @between_threads
// CHECK: %[[V:.*]] = tile.read
// CHECK-NEXT: %[[S:.*]] = tile.alloc "layout conversion" {tile.scratch} : !tile.shared<64xf32>
// CHECK-NEXT: tile.write %[[V]] to %[[S]]
// CHECK-NEXT: %[[MOVED:.*]] = tile.read %[[S]]
// CHECK-NEXT: tile.write %[[MOVED]]
tile.kernel @between_threads(%x: !tile.global<64xf32>) threads(64) grid(1) {
  %v = tile.read %x : !tile.global<64xf32> -> !pairs
  // expected-remark @+1 {{a 64 tile changes threads through shared memory}}
  %moved = tile.convert %v : !pairs -> !halves
  tile.write %moved to %x : !halves, !tile.global<64xf32>
}

// -----

!whole = tensor<64xf32, #tile.layout<registers = [64: d0*1], threads = [32: all]>>
!first = tensor<64xf32, #tile.layout<registers = [2: d0*32, 32: d0*1], threads = [32: all]>>
!folded = tensor<2x32xf32, #tile.layout<registers = [2: d0*1, 32: d1*1], threads = [32: all]>>

// CHECK-LABEL: @within_threads
// CHECK-NOT: tile.alloc
// CHECK: tile.convert
// CHECK-NEXT: tile.reshape
// CHECK-NEXT: tile.write
tile.kernel @within_threads(%x: !tile.global<64xf32>, %y: !tile.global<2x32xf32>) threads(32) grid(1) {
  %v = tile.read %x : !tile.global<64xf32> -> !whole
  %renamed = tile.convert %v : !whole -> !first
  %folded = tile.reshape %renamed : !first -> !folded
  tile.write %folded to %y : !folded, !tile.global<2x32xf32>
}

// -----

!flat = tensor<30xf32, #tile.layout<registers = [], threads = [32: d0*1]>>
!folded = tensor<5x6xf32, #tile.layout<registers = [2: d0*4], threads = [8: d1*1, 4: d0*1]>>

// CHECK-LABEL: @padded_reshape
// CHECK: %[[S:.*]] = tile.alloc "reshaped tile"
// CHECK: %[[VIEW:.*]] = tile.reinterpret %[[S]]
// CHECK-NEXT: tile.read %[[VIEW]]
tile.kernel @padded_reshape(%x: !tile.global<30xf32>, %y: !tile.global<5x6xf32>) threads(32) grid(1) {
  %v = tile.read %x : !tile.global<30xf32> -> !flat
  // expected-remark @+1 {{a 30 tile changes shape through shared memory}}
  %folded = tile.reshape %v : !flat -> !folded
  tile.write %folded to %y : !folded, !tile.global<5x6xf32>
}

// -----

!runs = tensor<4096xf32, #tile.layout<registers = [32: d0*1], threads = [128: d0*32]>>
!dealt = tensor<4096xf32, #tile.layout<registers = [32: d0*128], threads = [128: d0*1]>>

// CHECK-LABEL: @in_pieces
// CHECK: tile.alloc "layout conversion" {tile.scratch} : !tile.shared<2048xf32>
// CHECK-COUNT-4: tile.parallel
// CHECK-NOT: tile.parallel
tile.kernel @in_pieces(%x: !tile.global<4096xf32>) threads(128) grid(1) {
  %ballast = tile.alloc "ballast" : !tile.shared<55x1024xf32>
  %v = tile.read %x : !tile.global<4096xf32> -> !runs
  %c0 = arith.constant 0 : i32
  %one = arith.constant 1.0 : f32
  tile.store %one, %ballast[%c0, %c0] : !tile.shared<55x1024xf32>
  // expected-remark @+1 {{through shared memory, in 2 pieces}}
  %moved = tile.convert %v : !runs -> !dealt
  tile.write %moved to %x : !dealt, !tile.global<4096xf32>
}

// -----

!row = tensor<1x128xf32, #tile.layout<registers = [], threads = [128: d1*1]>>
!sum = tensor<1xf32, #tile.layout<registers = [], threads = [128: all]>>

// CHECK-LABEL: @across_warps
// CHECK: %[[PARTS:.*]] = tile.reduce {{.*}} -> tensor<1x4xf32
// CHECK: tile.write %[[PARTS]] to %[[S:.*]] :
// CHECK-NEXT: %[[ALL:.*]] = tile.read %[[S]]
// CHECK-NEXT: tile.reduce %[[ALL]]
tile.kernel @across_warps(%x: !tile.global<1x128xf32>, %y: !tile.global<1xf32>, %zero: f32) threads(128) grid(1) {
  %v = tile.read %x : !tile.global<1x128xf32> -> !row
  // expected-remark @+1 {{4 partial results meet in shared memory}}
  %sum = tile.reduce %v from %zero axis 1 : !row from f32 -> !sum {
  ^bb0(%a: f32, %b: f32):
    %c = arith.addf %a, %b : f32
    tile.yield %c : f32
  }
  tile.write %sum to %y : !sum, !tile.global<1xf32>
}

// -----

!pairs = tensor<64xf32, #tile.layout<registers = [2: d0*1], threads = [32: d0*2]>>
!halves = tensor<64xf32, #tile.layout<registers = [2: d0*32], threads = [32: d0*1]>>

// CHECK-LABEL: @within_a_warp
// CHECK-NOT: tile.alloc
// CHECK: tile.convert
tile.kernel @within_a_warp(%x: !tile.global<64xf32>) threads(32) grid(1) {
  %v = tile.read %x : !tile.global<64xf32> -> !pairs
  // expected-remark @+1 {{a 64 tile changes threads within each warp, by 3 shuffles}}
  %moved = tile.convert %v : !pairs -> !halves
  tile.write %moved to %x : !halves, !tile.global<64xf32>
}
