// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-select-gemms --tile-infer-layouts \
// RUN:   --tile-stage-writes | FileCheck %s

// Two writes to one tensor share a buffer, and the second waits for the first's stores.
// CHECK-LABEL: @staged
// CHECK: %[[STAGING:.*]] = tile.alloc {{.*}}swizzle = 128{{.*}} : !tile.shared<4x2x16x32xf32>
// CHECK: tile.write {{.*}} through(%[[STAGING]]
// CHECK-NEXT: tile.store_wait 0
// CHECK-NEXT: tile.write {{.*}} through(%[[STAGING]]
tile.kernel @staged(%y: !tile.global<64x64xf32> {tile.aligned}) threads(128) grid(1) {
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %d = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
  // expected-remark @+1 {{each warp stages 16 x 32 pieces for TMA}}
  tile.write %d to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
  tile.write %d to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
}

// -----

// CHECK-LABEL: @direct
// CHECK-NOT: through
tile.kernel @direct(%odd: !tile.global<64x64xf32>, %plain: !tile.global<64x64xf32> {tile.aligned}, %i: i32, %v: f32) threads(128) grid(1) {
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %d = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
  // expected-remark @+1 {{is not a multiple of 16 bytes}}
  tile.write %d to %odd : tensor<64x64xf32>, !tile.global<64x64xf32>
  // expected-remark @+1 {{before TMA has written it}}
  tile.write %d to %plain : tensor<64x64xf32>, !tile.global<64x64xf32>
  tile.store %v, %plain[%i, %i] : !tile.global<64x64xf32>
}

// -----

// A later access to a tile waits for the store.
// CHECK-LABEL: @reread
// CHECK: through
// CHECK: tile.store_wait
// CHECK: tile.read %arg0
tile.kernel @reread(%y: !tile.global<64x64xf32> {tile.aligned}, %z: !tile.global<64x64xf32> {tile.aligned}) threads(128) grid(1) {
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %d = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
  tile.write %d to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
  %rows = tile.read %y : !tile.global<64x64xf32> -> tensor<64x64xf32>
  tile.write %rows to %z : tensor<64x64xf32>, !tile.global<64x64xf32>
}

// -----

// A block takes only one side of the branch, so the plain store does not hold the other back.
// CHECK-LABEL: @either_or
// CHECK: through
tile.kernel @either_or(%y: !tile.global<64x64xf32> {tile.aligned}, %whole: i1, %i: i32, %v: f32) threads(128) grid(1) {
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %d = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
  scf.if %whole {
    tile.write %d to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
  } else {
    tile.store %v, %y[%i, %i] : !tile.global<64x64xf32>
  }
}
