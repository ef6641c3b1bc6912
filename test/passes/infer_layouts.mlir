// RUN: tile-opt %s --split-input-file --verify-diagnostics --mlir-print-local-scope \
// RUN:   --tile-infer-layouts | FileCheck %s

// With nothing to follow, threads take 16 bytes each along a row. The sums keep their threads.
// CHECK-LABEL: @spreads_evenly
// CHECK: tile.read {{.*}}registers = [4: d1*1, 2: d0*4], threads = [8: d1*4, 4: d0*1]
// CHECK-NOT: tile.convert
// CHECK: tile.write {{.*}}registers = [2: d0*4], threads = [8: all, 4: d0*1]
tile.kernel @spreads_evenly(%x: !tile.global<8x32xf32>, %y: !tile.global<8xf32>, %zero: f32) threads(32) grid(1) {
  %v = tile.read %x : !tile.global<8x32xf32> -> tensor<8x32xf32>
  %sums = tile.reduce %v from %zero axis 1 : tensor<8x32xf32> from f32 -> tensor<8xf32> {
  ^bb0(%a: f32, %b: f32):
    %c = arith.addf %a, %b : f32
    tile.yield %c : f32
  }
  // expected-remark @+1 {{`sums` has 2 elements a thread, 8 copies of each element}}
  %named = tile.name %sums "sums" : tensor<8xf32>
  tile.write %named to %y : tensor<8xf32>, !tile.global<8xf32>
}

// -----

!operand = !tile.shared<16x16xf16>

// The layout of the product reaches back to the read, and on through the reshape.
// CHECK-LABEL: @follows_a_product
// CHECK: tile.read {{.*}}threads = [4: d1*2, 8: d0*1]
// CHECK-NOT: tile.convert
// CHECK: tile.write {{.*}}threads = [4: d0*2, 8: d0*16]
tile.kernel @follows_a_product(%x: !tile.global<16x16xf32>, %y: !tile.global<256xf32>) threads(32) grid(1) {
  %a = tile.alloc "a" : !operand
  %old = tile.read %x : !tile.global<16x16xf32> -> tensor<16x16xf32>
  %new = tile.gemm %a, %a into %old via "mma" : !operand, !operand -> tensor<16x16xf32>
  %flat = tile.reshape %new : tensor<16x16xf32> -> tensor<256xf32>
  tile.write %flat to %y : tensor<256xf32>, !tile.global<256xf32>
}

// -----

#pairs = #tile.layout<registers = [2: d0*1], threads = [32: d0*2]>
#halves = #tile.layout<registers = [2: d0*32], threads = [32: d0*1]>

// CHECK-LABEL: @two_annotations_meet
// CHECK: %[[MOVED:.*]] = tile.convert {{.*}}[32: d0*2]>> -> {{.*}}[32: d0*1]
// CHECK-NOT: tile.name
// CHECK: tile.write %[[MOVED]]
tile.kernel @two_annotations_meet(%x: !tile.global<64xf32>) threads(32) grid(1) {
  %v = tile.read %x : !tile.global<64xf32> -> tensor<64xf32>
  // expected-remark @+1 {{because the layout of `a` is annotated}}
  %a = tile.name %v "a" {layout = #pairs} : tensor<64xf32>
  // expected-remark @+1 {{because the layout of `b` is annotated}}
  %b = tile.name %a "b" {layout = #halves} : tensor<64xf32>
  tile.write %b to %x : tensor<64xf32>, !tile.global<64xf32>
}

// -----

// A loop with effects runs each iteration once, so the second warp gets only padding.
// CHECK-LABEL: @annotations_for_other_threads
// CHECK: tile.parallel {{.*}}threads = [64: d0*1]
// CHECK: tile.parallel
tile.kernel @annotations_for_other_threads(%x: !tile.global<48xi32>) threads(64) grid(1) {
  tile.parallel (%i) in [32] attributes {layout = #tile.layout<registers = [], threads = [32: d0*1]>} {
    tile.store %i, %x[%i] : !tile.global<48xi32>
  }
  // expected-remark @+1 {{the layout of this loop is not used, because it is for 48 threads, and 64 run this}}
  tile.parallel (%i) in [48] attributes {layout = #tile.layout<registers = [], threads = [48: d0*1]>} {
    tile.store %i, %x[%i] : !tile.global<48xi32>
  }
}

// -----

tile.kernel @no_instruction() threads(32) grid(1) {
  %a = tile.alloc "a" : !tile.shared<16x16xf16>
  // expected-error @+1 {{this gemm has no instruction yet}}
  %d = tile.gemm %a, %a : !tile.shared<16x16xf16>, !tile.shared<16x16xf16> -> tensor<16x16xf32>
}

// -----

tile.kernel @crosses_into_a_role(%x: !tile.global<64xi32>, %y: !tile.global<64xi32>) threads(64) grid(1) {
  %v = tile.read %x : !tile.global<64xi32> -> tensor<64xi32>
  tile.role 0 to 32 {
    // expected-error @+2 {{this uses a tile that another range of threads holds}}
    // expected-note @+1 {{pass it through shared memory}}
    tile.write %v to %y : tensor<64xi32>, !tile.global<64xi32>
  }
}

// -----

// A second read is cheaper than an exchange.
// CHECK-LABEL: @reads_again
// CHECK-COUNT-2: tile.read
// CHECK-NOT: tile.convert
tile.kernel @reads_again(%y: !tile.global<64x64xf32>) threads(128) grid(1) {
  %s = tile.alloc "s" : !tile.shared<64x64xf32>
  // expected-remark @+1 {{this tile is read again in a second layout}}
  %v = tile.read %s : !tile.shared<64x64xf32> -> tensor<64x64xf32>
  %sum = tile.parallel (%i, %j) in [64, 64] ins(%a = %v[%i, %j] : tensor<64x64xf32>, %b = %v[%j, %i] : tensor<64x64xf32>) outs([%i, %j] : tensor<64x64xf32>) {
    %c = arith.addf %a, %b : f32
    tile.yield %c : f32
  }
  tile.write %sum to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
}
