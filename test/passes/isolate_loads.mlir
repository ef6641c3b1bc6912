// RUN: tile-opt %s --split-input-file --tile-isolate-loads | FileCheck %s

// The rows come from their tensor, the inner loop joins the outer, and the table goes.
// CHECK-LABEL: @rows_from_a_table
// CHECK-NOT: tile.copy
// CHECK: tile.parallel (%[[I:.+]], %[[J:.+]]) in [32, 64]
// CHECK-NEXT: %[[ROW:.+]] = tile.load %arg1[%[[I]]]
// CHECK-NEXT: tile.load %arg0[%[[ROW]], %[[J]]]
tile.kernel @rows_from_a_table(%x: !tile.global<?x64xf16>, %order: !tile.global<32xi32>, %n: i32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %rows = tile.alloc "rows" : !tile.shared<32xi32>
  %a = tile.alloc "a" : !tile.shared<32x64xf16>
  tile.copy %order to %rows : !tile.global<32xi32>, !tile.shared<32xi32>
  scf.for %k = %c0 to %n step %c1 : i32 {
    tile.parallel (%i) in [32] {
      %r = tile.load %rows[%i] : !tile.shared<32xi32>
      scf.for %j = %c0 to %c64 step %c1 : i32 {
        %v = tile.load %x[%r, %j] : !tile.global<?x64xf16>
        tile.store %v, %a[%i, %j] : !tile.shared<32x64xf16>
      }
    }
  } {tile.stages = 2}
}

// -----

// CHECK-LABEL: @converts_before_a_break
// CHECK-NOT: tile.pipelined
// CHECK: tile.parallel
// CHECK-NEXT: tile.load %arg0
// CHECK-NEXT: arith.truncf
// CHECK-NEXT: tile.store
// CHECK: tile.stages = 3
tile.kernel @converts_before_a_break(%x: !tile.global<64xf32>, %more: i1) threads(32) grid(1) {
  %a = tile.alloc "a" : !tile.shared<64xf16>
  scf.while : () -> () {
    %again = tile.pipelined %more stages 3
    scf.condition(%again)
  } do {
    %wide = tile.read %x : !tile.global<64xf32> -> tensor<64xf32>
    %narrow = tile.parallel (%i) in [64] ins(%v = %wide[%i] : tensor<64xf32>) outs([%i] : tensor<64xf16>) {
      %h = arith.truncf %v : f32 to f16
      tile.yield %h : f16
    }
    tile.write %narrow to %a : tensor<64xf16>, !tile.shared<64xf16>
    scf.yield
  }
}

// -----

// The tensor may have changed since the table was loaded.
// CHECK-LABEL: @stale_table
// CHECK: tile.load %rows
tile.kernel @stale_table(%x: !tile.global<?x64xf16>, %order: !tile.global<32xi32>, %n: i32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %rows = tile.alloc "rows" : !tile.shared<32xi32>
  %a = tile.alloc "a" : !tile.shared<32x64xf16>
  tile.copy %order to %rows : !tile.global<32xi32>, !tile.shared<32xi32>
  tile.store %n, %order[%c0] : !tile.global<32xi32>
  scf.for %k = %c0 to %n step %c1 : i32 {
    tile.parallel (%i, %j) in [32, 64] {
      %r = tile.load %rows[%i] : !tile.shared<32xi32>
      %v = tile.load %x[%r, %j] : !tile.global<?x64xf16>
      tile.store %v, %a[%i, %j] : !tile.shared<32x64xf16>
    }
  } {tile.stages = 2}
}
