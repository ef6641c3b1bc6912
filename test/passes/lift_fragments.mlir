// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-lift-fragments | FileCheck %s

// CHECK-LABEL: @short_loop
// CHECK: %[[F:.*]] = tile.alloc "f"
// CHECK: %[[OLD:.*]] = tile.read %[[F]]
// CHECK: %[[NEW:.*]] = tile.parallel (%[[I:.*]]) in [64] ins(%{{.*}} = %[[OLD]][%[[I]]]
// CHECK: %[[END:.*]] = arith.constant 40
// CHECK: arith.cmpi slt, %[[I]], %[[END]]
// CHECK: scf.if
// CHECK: tile.write %[[NEW]] to %[[F]]
tile.kernel @short_loop() threads(32) grid(1) {
  %f = tile.alloc "f" : !tile.fragment<64xi32>
  tile.parallel (%i) in [40] {
    tile.store %i, %f[%i] : !tile.fragment<64xi32>
  }
}

// -----

// CHECK-LABEL: @elements_and_copies
// CHECK: %[[V:.*]] = tile.extract %{{.*}}[1]
// CHECK: tile.insert %[[V]], %{{.*}}[2]
// CHECK-NOT: tile.copy
tile.kernel @elements_and_copies(%x: !tile.global<4xi32>) threads(32) grid(1) {
  %c1 = arith.constant 1 : i32
  %c2 = arith.constant 2 : i32
  %f = tile.alloc "f" : !tile.fragment<4xi32>
  %v = tile.load %f[%c1] : !tile.fragment<4xi32>
  tile.store %v, %f[%c2] : !tile.fragment<4xi32>
  tile.copy %f to %x : !tile.fragment<4xi32>, !tile.global<4xi32>
}

// -----

// CHECK-LABEL: @no_fragment
// CHECK: tile.parallel (%{{.*}}) in [4] {
// CHECK-NEXT: tile.store
// CHECK: tile.copy
tile.kernel @no_fragment(%x: !tile.global<4xi32>) threads(32) grid(1) {
  %s = tile.alloc "s" : !tile.shared<4xi32>
  tile.parallel (%i) in [4] {
    tile.store %i, %s[%i] : !tile.shared<4xi32>
  }
  tile.copy %s to %x : !tile.shared<4xi32>, !tile.global<4xi32>
}

// -----

tile.kernel @unstaged(%n: i32) threads(32) grid(1) {
  %f = tile.alloc "f" : !tile.fragment<4xi32>
  // expected-error @+1 {{registers cannot serve this access to `f`}}
  tile.store %n, %f[%n] : !tile.fragment<4xi32>
}

// -----

#pairs = #tile.layout<registers = [2: d0*1], threads = [32: d0*2]>
#halves = #tile.layout<registers = [2: d0*32], threads = [32: d0*1]>
tile.kernel @contradiction() threads(32) grid(1) {
  %f = tile.alloc "f" {layout = #pairs} : !tile.fragment<64xi32>
  tile.parallel (%i) in [64] attributes {layout = #halves} {
    // expected-error @+3 {{Layout infer conflict: thread 0 of this loop writes `f[32]`, which it does not own}}
    // expected-note @+2 {{the loop's layout is registers = [2: d0*32]}}
    // expected-note @+1 {{`f` has registers = [2: d0*1]}}
    tile.store %i, %f[%i] : !tile.fragment<64xi32>
  }
}
