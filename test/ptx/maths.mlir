// RUN: tile-opt %s --split-input-file --tile-lower --emit-ptx | FileCheck %s

// CHECK: .version 8.8
// CHECK: .target sm_90a
// CHECK-LABEL: .entry exact(
// CHECK: .maxntid 1, 1, 1
// CHECK: ex2.approx.f32
// CHECK: div.rn.f32
// CHECK: sqrt.rn.f32
tile.kernel @exact(%x: f32, %y: !tile.global<f32>) threads(1) grid(1) {
  %a = math.exp2 %x : f32
  %b = arith.divf %a, %x : f32
  %c = math.sqrt %b : f32
  tile.store %c, %y[] : !tile.global<f32>
}

// -----

// CHECK-LABEL: .entry fast(
// CHECK: fma.rn.f32
// CHECK-NOT: mul
// CHECK: ex2.approx.ftz.f32
// CHECK: rcp.approx.ftz.f32
// CHECK: tanh.approx.f32
module attributes {tile.fast_math} {
  tile.kernel @fast(%x: f32, %scale: f32, %y: !tile.global<f32>) threads(1) grid(1) {
    %scaled = arith.mulf %x, %scale : f32
    %shifted = arith.addf %scaled, %x : f32
    %a = math.exp2 %shifted : f32
    %b = arith.divf %x, %a : f32
    %c = math.tanh %b : f32
    tile.store %c, %y[] : !tile.global<f32>
  }
}

// -----

// CHECK-LABEL: .entry pairs(
// CHECK: ld.global.nc.v2.b32
// CHECK: cvt.rn.bf16x2.f32
// CHECK: max.bf16x2
// CHECK: cvt.rn.satfinite.e4m3x2.f32
// CHECK: st.global.b16
tile.kernel @pairs(%x: !tile.global<2xf32> {tile.aligned}, %floor: bf16, %y: !tile.global<2xf8E4M3FN> {tile.aligned}) threads(1) grid(1) {
  tile.parallel (%i) in [2] attributes {layout = #tile.layout<registers = [2: d0*1], threads = []>} {
    %a = tile.load %x[%i] : !tile.global<2xf32>
    %b = arith.truncf %a : f32 to bf16
    %c = arith.maxnumf %b, %floor : bf16
    %d = arith.extf %c : bf16 to f32
    %e = arith.truncf %d : f32 to f8E4M3FN
    tile.store %e, %y[%i] : !tile.global<2xf8E4M3FN>
  }
}

// -----

// Floor division of what cannot be negative needs no correction, and locals become registers.
// CHECK-LABEL: .entry indices(
// CHECK-NOT: .local
// CHECK-NOT: selp
// CHECK: st.global.b32
tile.kernel @indices(%y: !tile.global<128xi32>) threads(128) grid(1) {
  %c3 = arith.constant 3 : i32
  %i = tile.thread_id
  %cell = tile.alloc "cell" : !tile.local<4xi32>
  %third = arith.floordivsi %i, %c3 : i32
  tile.store %third, %cell[%c3] : !tile.local<4xi32>
  %a = tile.load %cell[%c3] : !tile.local<4xi32>
  tile.store %a, %y[%i] : !tile.global<128xi32>
}

// -----

// A pair may be half undefined.
// CHECK-LABEL: .entry half_defined(
// CHECK: st.global.b32
!pair = tensor<2xf16, #tile.layout<registers = [2: d0*1], threads = []>>
tile.kernel @half_defined(%y: !tile.global<2xf16> {tile.aligned}) threads(1) grid(1) {
  %one = arith.constant 1.0 : f16
  %empty = tile.undef : !pair
  %some = tile.insert %one, %empty[1] : !pair
  tile.write %some to %y : !pair, !tile.global<2xf16>
}

// -----

// Unrolling makes the indices of a local buffer constant, however long the loop.
// CHECK-LABEL: .entry unrolled(
// CHECK-NOT: .local
// CHECK-NOT: bra
// CHECK: ret;
tile.kernel @unrolled(%x: !tile.global<200xf32>) threads(1) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c199 = arith.constant 199 : i32
  %c200 = arith.constant 200 : i32
  %held = tile.alloc "held" : !tile.local<200xf32>
  scf.for %i = %c0 to %c200 step %c1 : i32 {
    %a = tile.load %x[%i] : !tile.global<200xf32>
    tile.store %a, %held[%i] : !tile.local<200xf32>
  } {tile.unroll}
  scf.for %i = %c0 to %c200 step %c1 : i32 {
    %j = arith.subi %c199, %i : i32
    %a = tile.load %held[%j] : !tile.local<200xf32>
    tile.store %a, %x[%i] : !tile.global<200xf32>
  } {tile.unroll}
}
