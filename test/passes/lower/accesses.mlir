// RUN: tile-opt %s --split-input-file --tile-lower --canonicalize | FileCheck %s

// Aligned runs move 16 bytes at a time, all loads come before the first use, and nothing is
// checked that the grid proves. Halves stay in pairs.
// CHECK-LABEL: llvm.func @double
// CHECK-NOT: arith.cmpi
// CHECK-COUNT-2: llvm.load %{{.*}} invariant {alignment = 16 : i64} : !llvm.ptr<1> -> vector<4xi32>
// CHECK-COUNT-8: arith.addf %{{.*}} : vector<2xf16>
// CHECK-COUNT-2: llvm.store %{{.*}} {alignment = 16 : i64} : vector<4xi32>, !llvm.ptr<1>
tile.kernel @double(%x: !tile.global<4x2048xf16> {tile.aligned}, %y: !tile.global<4x2048xf16> {tile.aligned}) threads(128) grid(4) {
  %row = tile.block_id 0
  tile.parallel (%i) in [2048] attributes {layout = #tile.layout<registers = [8: d0*1, 2: d0*1024], threads = [128: d0*8]>} {
    %a = tile.load %x[%row, %i] : !tile.global<4x2048xf16>
    %b = arith.addf %a, %a : f16
    tile.store %b, %y[%row, %i] : !tile.global<4x2048xf16>
  }
}

// -----

// Nothing is known of the address, so elements move alone. A written tensor is not invariant.
// CHECK-LABEL: llvm.func @unaligned
// CHECK-COUNT-4: llvm.load %{{[^ ]*}} {alignment = 4 : i64} : !llvm.ptr<1> -> f32
tile.kernel @unaligned(%x: !tile.global<512xf32>) threads(128) grid(1) {
  tile.parallel (%i) in [512] attributes {layout = #tile.layout<registers = [4: d0*1], threads = [128: d0*4]>} {
    %a = tile.load %x[%i] : !tile.global<512xf32>
    %b = arith.negf %a : f32
    tile.store %b, %x[%i] : !tile.global<512xf32>
  }
}

// -----

// The author's guard is the bounds check, and one comparison serves the whole run.
// CHECK-LABEL: llvm.func @guarded
// CHECK: %[[INSIDE:.*]] = arith.cmpi slt
// CHECK-NOT: arith.cmpi
// CHECK: scf.if %[[INSIDE]]
// CHECK-NOT: arith.cmpi
// CHECK: llvm.store %{{.*}} : vector<4xf32>
tile.kernel @guarded(%x: !tile.global<?xf32> {tile.aligned, tile.sizes = array<i64: 1>}, %n: i32 {tile.size}) threads(128) grid(1) {
  %one = arith.constant 1.0 : f32
  tile.parallel (%i) in [512] attributes {layout = #tile.layout<registers = [4: d0*1], threads = [128: d0*4]>} {
    %inside = arith.cmpi slt, %i, %n : i32
    scf.if %inside {
      tile.store %one, %x[%i] : !tile.global<?xf32>
    }
  }
}

// -----

// Offsets are widened before they are multiplied, unless the tensor is small.
// CHECK-LABEL: llvm.func @wide
// CHECK: %[[ROW:.*]] = arith.extui %{{.*}} : i32 to i64
// CHECK: arith.muli %[[ROW]], %{{.*}} : i64
// CHECK: llvm.getelementptr %{{.*}} : (!llvm.ptr<1>, i64)
// CHECK: llvm.getelementptr %{{.*}} : (!llvm.ptr<1>, i32)
tile.kernel @wide(%large: !tile.global<65536x65536xf32>, %small: !tile.global<65536xf32>) threads(1) grid(65536) {
  %i = tile.block_id 0
  %a = tile.load %large[%i, %i] : !tile.global<65536x65536xf32>
  tile.store %a, %small[%i] : !tile.global<65536xf32>
}

// -----

// So many points make a loop.
// CHECK-LABEL: llvm.func @long
// CHECK: scf.for %{{.*}} = %c0_i32 to %c64_i32
// CHECK-COUNT-8: llvm.store
// CHECK-NOT: llvm.store
tile.kernel @long(%x: !tile.global<65536xi32> {tile.aligned}) threads(32) grid(1) {
  tile.parallel (%i) in [65536] attributes {layout = #tile.layout<registers = [4: d0*1, 512: d0*128], threads = [32: d0*4]>} {
    tile.store %i, %x[%i] : !tile.global<65536xi32>
  }
}

// -----

// One thread makes a store that all would make alike.
// CHECK-LABEL: llvm.func @once
// CHECK: %[[THREAD:.*]] = nvvm.read.ptx.sreg.tid.x
// CHECK: %[[FIRST:.*]] = arith.cmpi eq, %[[THREAD]], %c0_i32
// CHECK: "@$2 st.global.b32 [$0], $1;"
// CHECK-SAME: %[[FIRST]] :
// CHECK: llvm.store
tile.kernel @once(%flag: !tile.global<i32>, %each: !tile.global<64xi32>, %n: i32) threads(64) grid(1) {
  %i = tile.thread_id
  tile.store %n, %flag[] : !tile.global<i32>
  tile.store %n, %each[%i] : !tile.global<64xi32>
}

// -----

// A vectorized loop runs in lockstep, unless its iterations meet in a variable.
// CHECK-LABEL: llvm.func @vectorized
// CHECK-NOT: scf.for
// CHECK: llvm.load %{{.*}} -> vector<4xf32>
// CHECK: scf.for
tile.kernel @vectorized(%x: !tile.global<4xf32> {tile.aligned}) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c4 = arith.constant 4 : i32
  %held = tile.alloc "held" : !tile.local<4xf32>
  scf.for %i = %c0 to %c4 step %c1 : i32 {
    %a = tile.load %x[%i] : !tile.global<4xf32>
    tile.store %a, %held[%i] : !tile.local<4xf32>
  } {tile.vectorized}
  scf.for %i = %c0 to %c4 step %c1 : i32 {
    %a = tile.load %held[%i] : !tile.local<4xf32>
    %b = tile.load %held[%c0] : !tile.local<4xf32>
    %c = arith.addf %a, %b : f32
    tile.store %c, %held[%c0] : !tile.local<4xf32>
  } {tile.vectorized}
}
