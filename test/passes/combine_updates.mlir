// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-combine-updates | FileCheck %s

// CHECK-LABEL: @regular
// CHECK: tile.parallel (%{{.*}}) in [512]
// CHECK-NOT: !tile.global
// CHECK: tile.reshape {{.*}} -> tensor<128x4xi32>
// CHECK: tile.reduce {{.*}} axis 1
// CHECK: tile.parallel (%{{.*}}) in [128]
// CHECK: tile.store {{.*}} : !tile.global<128xi32>
tile.kernel @regular(%x: !tile.global<128xi32>) threads(128) grid(1) {
  %c4 = arith.constant 4 : i32
  tile.parallel (%i) in [512] {
    %k = arith.floordivsi %i, %c4 : i32
    %old = tile.load %x[%k] : !tile.global<128xi32>
    %new = arith.addi %old, %i : i32
    tile.store %new, %x[%k] : !tile.global<128xi32>
  }
}

// -----

// CHECK-LABEL: @irregular
// CHECK: tile.atomic "add"
// CHECK: scf.while
// CHECK: arith.muli
// CHECK: tile.atomic "cas"
tile.kernel @irregular(%x: !tile.global<128xi32>, %y: !tile.global<128xi32>, %n: i32) threads(128) grid(1) {
  tile.parallel (%i) in [512] {
    %k = arith.floordivsi %i, %n : i32
    %old = tile.load %x[%k] : !tile.global<128xi32>
    %new = arith.addi %old, %i : i32
    tile.store %new, %x[%k] : !tile.global<128xi32>
    %factor = tile.load %y[%k] : !tile.global<128xi32>
    %product = arith.muli %factor, %i : i32
    tile.store %product, %y[%k] : !tile.global<128xi32>
  }
}

// -----

// CHECK-LABEL: @ordered
// CHECK: tile.parallel (%{{.*}}) in [128]
// CHECK: scf.for
// CHECK-NEXT: tile.load
tile.kernel @ordered(%x: !tile.global<128xi32>) threads(128) grid(1) {
  tile.parallel (%i, %j) in [128, 4] {
    %old = tile.load %x[%i] : !tile.global<128xi32>
    %new = arith.subi %j, %old : i32
    tile.store %new, %x[%i] : !tile.global<128xi32>
  }
}

// -----

// CHECK-LABEL: @apart
// CHECK-NEXT: tile.parallel (%{{.*}}) in [128]
// CHECK-NEXT: arith.addi
// CHECK-NEXT: tile.load
// CHECK-NEXT: arith.addi
// CHECK-NEXT: tile.store
tile.kernel @apart(%x: !tile.global<?xi32>, %n: i32) threads(128) grid(1) {
  tile.parallel (%i) in [128] {
    %k = arith.addi %i, %n : i32
    %old = tile.load %x[%k] : !tile.global<?xi32>
    %new = arith.addi %old, %i : i32
    tile.store %new, %x[%k] : !tile.global<?xi32>
  }
}

// -----

tile.kernel @dependent(%x: !tile.global<128xi32>) threads(128) grid(1) {
  %c1 = arith.constant 1 : i32
  tile.parallel (%i) in [127] {
    %k = arith.addi %i, %c1 : i32
    // expected-error @+2 {{that another iteration of the parallel loop writes}}
    // expected-note @+1 {{it is written at}}
    %next = tile.load %x[%k] : !tile.global<128xi32>
    tile.store %next, %x[%i] : !tile.global<128xi32>
  }
}
