// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-stage-loads | FileCheck %s

// CHECK-LABEL: @beside_a_product
// CHECK: scf.for
// CHECK: %[[STAGE:.+]] = tile.alloc {{.*}} !tile.shared<64x64xf16>
// CHECK-NEXT: tile.copy %{{.+}} to %[[STAGE]]
// CHECK-NEXT: tile.read %[[STAGE]]
// CHECK: tile.read {{.*}} !tile.global<512x256xf16>
tile.kernel @beside_a_product(%x: !tile.global<?x256xf16> {tile.name = "x"}, %y: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %b = tile.alloc "b" : !tile.shared<64x64xf16>
  scf.for %k = %c0 to %n step %c1 : i32 {
    %window = tile.slice %x[%k, %c0] along [0, 1] : !tile.global<?x256xf16> -> !tile.global<64x64xf16>
    // expected-remark @+1 {{`x` goes through shared memory}}
    %a = tile.read %window : !tile.global<64x64xf16> -> tensor<64x64xf16>
    %d = tile.gemm %a, %b : tensor<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    tile.write %d to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
    %large = tile.slice %x[%k, %c0] along [0, 1] : !tile.global<?x256xf16> -> !tile.global<512x256xf16>
    // expected-remark @+1 {{its stages would take 524288 bytes}}
    %t = tile.read %large : !tile.global<512x256xf16> -> tensor<512x256xf16>
    %e = tile.extract %t[0, 0] : tensor<512x256xf16>
    %f = arith.extf %e : f16 to f64
    tile.print "%f", %f : f64
  } {tile.stages = 2}
}

// -----

// CHECK-LABEL: @no_product
// CHECK-NOT: tile.alloc
tile.kernel @no_product(%x: !tile.global<?x512xf32>, %y: !tile.global<512xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  scf.for %k = %c0 to %n step %c1 : i32 {
    tile.parallel (%i) in [512] {
      // expected-remark @+1 {{can hide its latency with more warps}}
      %v = tile.load %x[%k, %i] : !tile.global<?x512xf32>
      tile.store %v, %y[%i] : !tile.global<512xf32>
    }
  } {tile.stages = 2}
}
