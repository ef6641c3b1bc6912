// RUN: tile-opt %s --tile-raise-copies | FileCheck %s

// The first loop is a window. The others gather, stride and transpose.
// CHECK-LABEL: @windows
// CHECK: %[[FROM:.+]] = tile.slice %arg0{{.*}} along [0, 1] {{.*}} -> !tile.global<32x64xf16>
// CHECK: tile.copy %[[FROM]] to %a
// CHECK-COUNT-3: tile.parallel
tile.kernel @windows(%x: !tile.global<?x64xf16>, %order: !tile.global<32xi32>, %n: i32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %a = tile.alloc "a" : !tile.shared<32x64xf16>
  scf.for %k = %c0 to %n step %c1 : i32 {
    tile.parallel (%j, %i) in [64, 32] {
      %r = arith.addi %k, %i : i32
      %v = tile.load %x[%r, %j] : !tile.global<?x64xf16>
      tile.store %v, %a[%i, %j] : !tile.shared<32x64xf16>
    }
    tile.parallel (%i, %j) in [32, 64] {
      %r = tile.load %order[%i] : !tile.global<32xi32>
      %v = tile.load %x[%r, %j] : !tile.global<?x64xf16>
      tile.store %v, %a[%i, %j] : !tile.shared<32x64xf16>
    }
    tile.parallel (%i, %j) in [32, 64] {
      %r = arith.addi %i, %i : i32
      %v = tile.load %x[%r, %j] : !tile.global<?x64xf16>
      tile.store %v, %a[%i, %j] : !tile.shared<32x64xf16>
    }
    tile.parallel (%i, %j) in [32, 64] {
      %v = tile.load %x[%j, %i] : !tile.global<?x64xf16>
      tile.store %v, %a[%i, %j] : !tile.shared<32x64xf16>
    }
  } {tile.stages = 2}
}
