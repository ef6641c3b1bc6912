// RUN: tile-opt %s --split-input-file --tile-fold-partials | FileCheck %s

#wide = #tile.layout<registers = [8: d0*1], threads = [32: d0*8]>
#one = #tile.layout<registers = [], threads = [32: all]>
!wide = tensor<256xf32, #wide>

// CHECK-LABEL: @accumulates
// CHECK: %[[START:.*]] = tile.reduce {{.*}} -> tensor<32xf32,
// CHECK: %[[END:.*]] = scf.for {{.*}} = %[[START]]) -> (tensor<32xf32,
// CHECK: tile.reduce {{.*}} -> tensor<32xf32,
// CHECK: scf.yield
// CHECK: tile.reduce %[[END]]
tile.kernel @accumulates(%x: !tile.global<256xf32>, %y: !tile.global<f32>, %n: i32, %v: f32) threads(32) grid(1) {
  %c1 = arith.constant 1 : i32
  %start = tile.read %x : !tile.global<256xf32> -> !wide
  %end = scf.for %k = %c1 to %n step %c1 iter_args(%old = %start) -> !wide : i32 {
    %new = tile.parallel (%i) in [256] ins(%e = %old[%i] : !wide) outs([%i] : !wide) attributes {layout = #wide} {
      %sum = arith.addf %e, %v : f32
      tile.yield %sum : f32
    }
    scf.yield %new : !wide
  }
  %total = tile.reduce %end from %v axis 0 : !wide from f32 -> tensor<f32, #one> {
  ^bb0(%a: f32, %b: f32):
    %c = arith.addf %a, %b : f32
    tile.yield %c : f32
  } {tile.any_order}
  tile.write %total to %y : tensor<f32, #one>, !tile.global<f32>
}

// CHECK-LABEL: @decays
// CHECK-NOT: tensor<32xf32
tile.kernel @decays(%x: !tile.global<256xf32>, %y: !tile.global<f32>, %n: i32, %v: f32) threads(32) grid(1) {
  %c1 = arith.constant 1 : i32
  %start = tile.read %x : !tile.global<256xf32> -> !wide
  %end = scf.for %k = %c1 to %n step %c1 iter_args(%old = %start) -> !wide : i32 {
    %new = tile.parallel (%i) in [256] ins(%e = %old[%i] : !wide) outs([%i] : !wide) attributes {layout = #wide} {
      %less = arith.mulf %e, %v : f32
      %sum = arith.addf %less, %v : f32
      tile.yield %sum : f32
    }
    scf.yield %new : !wide
  }
  %total = tile.reduce %end from %v axis 0 : !wide from f32 -> tensor<f32, #one> {
  ^bb0(%a: f32, %b: f32):
    %c = arith.addf %a, %b : f32
    tile.yield %c : f32
  } {tile.any_order}
  tile.write %total to %y : tensor<f32, #one>, !tile.global<f32>
}
