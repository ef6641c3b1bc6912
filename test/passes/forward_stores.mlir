// RUN: tile-opt %s --split-input-file --tile-forward-stores | FileCheck %s

// CHECK-LABEL: @passed_on
// CHECK-NOT: "stop"
// CHECK: %[[D:.*]] = tile.gemm
// CHECK-NEXT: tile.write %[[D]] to %arg0
tile.kernel @passed_on(%y: !tile.global<64x64xf32>) threads(128) grid(1) {
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %stop = tile.alloc "stop" : !tile.shared<64x64xf32>
  %d = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
  tile.write %d to %stop : tensor<64x64xf32>, !tile.shared<64x64xf32>
  tile.copy %stop to %y : !tile.shared<64x64xf32>, !tile.global<64x64xf32>
}

// -----

// CHECK-LABEL: @changed_on_the_way
// CHECK: tile.copy %stop
tile.kernel @changed_on_the_way(%y: !tile.global<64x64xf32>, %i: i32, %v: f32) threads(128) grid(1) {
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %stop = tile.alloc "stop" : !tile.shared<64x64xf32>
  %d = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
  tile.write %d to %stop : tensor<64x64xf32>, !tile.shared<64x64xf32>
  tile.store %v, %stop[%i, %i] : !tile.shared<64x64xf32>
  tile.copy %stop to %y : !tile.shared<64x64xf32>, !tile.global<64x64xf32>
}

// -----

// The store to a window becomes a write. The transposed one is no window, and stays.
// CHECK-LABEL: @element_stores
// CHECK: %[[TILE:.*]] = tile.parallel
// CHECK: tile.store %{{.*}}, %arg1
// CHECK: %[[WINDOW:.*]] = tile.slice %arg0
// CHECK-NEXT: tile.write %[[TILE]] to %[[WINDOW]]
tile.kernel @element_stores(%y: !tile.global<?x64xf32>, %z: !tile.global<64x64xf32>, %top: i32) threads(128) grid(1) {
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %d = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
  tile.parallel (%i, %j) in [64, 64] ins(%e = %d[%i, %j] : tensor<64x64xf32>) {
    %row = arith.addi %top, %i : i32
    tile.store %e, %y[%row, %j] : !tile.global<?x64xf32>
    tile.store %e, %z[%j, %i] : !tile.global<64x64xf32>
  }
}

// -----

// `stmatrix` can transpose.
// CHECK-LABEL: @to_shared_memory
// CHECK: %[[TILE:.*]] = tile.parallel (%[[I:.*]], %[[J:.*]]) in {{.*}} outs([%[[J]], %[[I]]]
// CHECK: tile.write %[[TILE]] to %s
tile.kernel @to_shared_memory() threads(128) grid(1) {
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %s = tile.alloc "s" : !tile.shared<64x64xf16>
  %d = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf16>
  tile.parallel (%i, %j) in [64, 64] ins(%e = %d[%i, %j] : tensor<64x64xf16>) {
    tile.store %e, %s[%j, %i] : !tile.shared<64x64xf16>
  }
}

// -----

// The loop may as well run over the buffer. Only `stmatrix` stores the result well, so it stops there.
// CHECK-LABEL: @transposed_on_the_way
// CHECK: %[[TILE:.*]] = tile.parallel
// CHECK: tile.write %[[TILE]] to %stop
// CHECK-NEXT: tile.copy %stop to %arg0
tile.kernel @transposed_on_the_way(%y: !tile.global<32x64xf16>) threads(128) grid(1) {
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %b = tile.alloc "b" : !tile.shared<64x32xf16>
  %stop = tile.alloc "stop" : !tile.shared<32x64xf16>
  %d = tile.gemm %a, %b : !tile.shared<64x64xf16>, !tile.shared<64x32xf16> -> tensor<64x32xf16>
  tile.parallel (%i, %j) in [32, 64] ins(%e = %d[%j, %i] : tensor<64x32xf16>) {
    tile.store %e, %stop[%i, %j] : !tile.shared<32x64xf16>
  }
  tile.copy %stop to %y : !tile.shared<32x64xf16>, !tile.global<32x64xf16>
}
