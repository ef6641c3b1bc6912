// RUN: tile-opt %s --split-input-file --tile-fragment-views --canonicalize | FileCheck %s

// CHECK-LABEL: @window
// CHECK-SAME: %[[OUT:[a-z0-9]*]]: !tile.global<16xf32>, %[[AT:[a-z0-9]*]]: i32
// CHECK: %[[F:.*]] = tile.alloc "f"
// CHECK-NOT: tile.slice
// CHECK: tile.parallel (%[[I:.*]]) in [64]
// CHECK: %[[OLD:.*]] = arith.subi %[[I]], %[[AT]]
// CHECK: scf.if
// CHECK-NEXT: %[[V:.*]] = tile.load %[[F]][%[[I]]]
// CHECK-NEXT: tile.store %[[V]], %[[OUT]][%[[OLD]]]
tile.kernel @window(%out: !tile.global<16xf32>, %at: i32) threads(32) grid(1) {
  %f = tile.alloc "f" : !tile.fragment<64xf32>
  %part = tile.slice %f[%at] along [0] : !tile.fragment<64xf32> -> !tile.fragment<16xf32>
  tile.copy %part to %out : !tile.fragment<16xf32>, !tile.global<16xf32>
}

// -----

// CHECK-LABEL: @reshaped
// CHECK: %[[F:.*]] = tile.alloc "f"
// CHECK-NOT: tile.reinterpret
// CHECK: %[[TWIN:.*]] = tile.alloc "f, reshaped" : !tile.fragment<8x8xf32>
// CHECK: tile.copy %{{.*}} to %[[TWIN]]
// CHECK-NEXT: %[[SQUARE:.*]] = tile.read %[[TWIN]]
// CHECK-NEXT: %[[FLAT:.*]] = tile.reshape %[[SQUARE]]
// CHECK-NEXT: tile.write %[[FLAT]] to %[[F]]
tile.kernel @reshaped(%x: !tile.global<8x8xf32>) threads(32) grid(1) {
  %f = tile.alloc "f" : !tile.fragment<64xf32>
  %view = tile.reinterpret %f : !tile.fragment<64xf32> -> !tile.fragment<8x8xf32>
  tile.copy %x to %view : !tile.global<8x8xf32>, !tile.fragment<8x8xf32>
}

// -----

// Two offsets into one fragment, an offset that differs between threads, and another type.
// CHECK-LABEL: @left_for_staging
// CHECK-COUNT-2: tile.parallel (%{{.*}}) in [16]
// CHECK: tile.reinterpret
tile.kernel @left_for_staging(%x: !tile.global<64xi32>, %at: i32) threads(32) grid(1) {
  %f = tile.alloc "f" : !tile.fragment<64xf32>
  %t = tile.thread_id
  tile.parallel (%i) in [16] {
    %j = arith.addi %i, %at : i32
    %v = tile.load %f[%j] : !tile.fragment<64xf32>
    tile.store %v, %f[%i] : !tile.fragment<64xf32>
  }
  tile.parallel (%i) in [16] {
    %j = arith.addi %i, %t : i32
    %v = arith.sitofp %i : i32 to f32
    tile.store %v, %f[%j] : !tile.fragment<64xf32>
  }
  %bits = tile.reinterpret %f : !tile.fragment<64xf32> -> !tile.fragment<64xi32>
  tile.copy %bits to %x : !tile.fragment<64xi32>, !tile.global<64xi32>
}

// -----

// CHECK-LABEL: @neighbours
// CHECK: %[[PAIRS:.*]] = tile.reshape {{.*}} -> tensor<32x2xf32>
// CHECK-NEXT: tile.unstack %[[PAIRS]] axis 1
// CHECK: tile.parallel (%[[I:.*]]) in [32]
// CHECK-NEXT: %[[EVEN:.*]] = tile.load %{{.*}}[%[[I]]]
// CHECK-NEXT: tile.store %[[EVEN]], %{{.*}}[%[[I]]]
// CHECK: %[[JOINED:.*]] = tile.stack
// CHECK-NEXT: tile.reshape %[[JOINED]]
tile.kernel @neighbours() threads(32) grid(1) {
  %c1 = arith.constant 1 : i32
  %f = tile.alloc "f" : !tile.fragment<64xf32>
  tile.parallel (%i) in [32] {
    %even = arith.addi %i, %i : i32
    %odd = arith.addi %even, %c1 : i32
    %x = tile.load %f[%even] : !tile.fragment<64xf32>
    tile.store %x, %f[%odd] : !tile.fragment<64xf32>
  }
}
