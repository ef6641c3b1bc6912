// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-select-gemms --tile-infer-layouts --tile-select-swizzles --tile-select-copies --tile-form-fetches \
// RUN:   --tile-schedule --tile-expand-loops --tile-simplify | FileCheck %s

// The peeled product needs no cleared accumulator. Each slot is released one iteration late.
// CHECK-LABEL: @over_the_back_edge
// CHECK: tile.gemm %{{[0-9]+}}, %{{[0-9]+}} via "wgmma" {in_flight
// CHECK-NOT: tile.release
// CHECK: %[[END:.*]] = scf.for
// CHECK: tile.gemm {{.*}} into {{.*}}in_flight
// CHECK-NEXT: tile.mma_wait 1
// CHECK-NEXT: tile.release
// CHECK: tile.mma_wait 0
// CHECK-NEXT: tile.settle %[[END]]
// CHECK-NEXT: tile.release
tile.kernel @over_the_back_edge(%x: !tile.global<64x?xf16> {tile.aligned}, %y: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant 0.0 : f32
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %start = tile.splat %zero : tensor<64x64xf32>
  // expected-remark @+1 {{run while the next iteration starts}}
  %end = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start) -> tensor<64x64xf32> : i32 {
    %column = arith.muli %k, %c64 : i32
    %from = tile.slice %x[%c0, %column] along [0, 1] : !tile.global<64x?xf16> -> !tile.global<64x64xf16>
    tile.copy %from to %a : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
    %next = tile.gemm %a, %a into %acc {transpose_b} : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    scf.yield %next : tensor<64x64xf32>
  } {tile.stages = 2}
  tile.write %end to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
}

// -----

// Holding the only slot over the back edge would starve the next fetch.
// CHECK-LABEL: @one_stage
// CHECK: scf.for
// CHECK: tile.gemm
// CHECK-NEXT: tile.mma_wait 0
// CHECK-NEXT: tile.settle
// CHECK-NEXT: tile.release
tile.kernel @one_stage(%x: !tile.global<64x?xf16> {tile.aligned}, %y: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant 0.0 : f32
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %start = tile.splat %zero : tensor<64x64xf32>
  // expected-remark @+1 {{`a` has too few stages}}
  %end = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start) -> tensor<64x64xf32> : i32 {
    %column = arith.muli %k, %c64 : i32
    %from = tile.slice %x[%c0, %column] along [0, 1] : !tile.global<64x?xf16> -> !tile.global<64x64xf16>
    tile.copy %from to %a : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
    %next = tile.gemm %a, %a into %acc {transpose_b} : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    scf.yield %next : tensor<64x64xf32>
  } {tile.stages = 1}
  tile.write %end to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
}

// -----

// Each wait sinks to the first use of its result, or to the first write of its operand.
// CHECK-LABEL: @waits_sink
// CHECK: %[[FIRST:.*]] = tile.gemm %a, %a
// CHECK-NEXT: %[[SECOND:.*]] = tile.gemm %b, %b
// CHECK-NEXT: tile.mma_wait 1
// CHECK-NEXT: %[[DONE:.*]] = tile.settle %[[FIRST]]
// CHECK-NEXT: tile.write %[[DONE]]
// CHECK-NEXT: tile.store %{{.*}}, %a[
// CHECK-NEXT: tile.mma_wait 0
// CHECK-NEXT: tile.settle %[[SECOND]]
// CHECK-NEXT: tile.store %{{.*}}, %b[
tile.kernel @waits_sink(%y: !tile.global<64x64xf32>, %z: !tile.global<64x64xf32>, %i: i32, %v: f16) threads(128) grid(1) {
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %b = tile.alloc "b" : !tile.shared<64x64xf16>
  %first = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
  %second = tile.gemm %b, %b : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
  tile.write %first to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
  tile.store %v, %a[%i, %i] : !tile.shared<64x64xf16>
  tile.store %v, %b[%i, %i] : !tile.shared<64x64xf16>
  tile.write %second to %z : tensor<64x64xf32>, !tile.global<64x64xf32>
}

// -----

// No wgmma stays in flight over an mma.sync, even one that it does not depend on.
// CHECK-LABEL: @waits_before_mma_sync
// CHECK: tile.gemm %a, %a via "wgmma"
// CHECK-NEXT: tile.mma_wait 0
// CHECK: tile.gemm %b, %b via "mma"
tile.kernel @waits_before_mma_sync(%y: !tile.global<64x64xf32>, %z: !tile.global<32x32xf32>) threads(128) grid(1) {
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %b = tile.alloc "b" : !tile.shared<32x32xf16>
  %first = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
  %second = tile.gemm %b, %b : !tile.shared<32x32xf16>, !tile.shared<32x32xf16> -> tensor<32x32xf32>
  tile.write %first to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
  tile.write %second to %z : tensor<32x32xf32>, !tile.global<32x32xf32>
}

// -----

// A write that one MMA already hides is not held up by the start of the next.
// CHECK-LABEL: @write_beside_an_mma
// CHECK: scf.for
// CHECK: tile.gemm %a, %a
// CHECK-NEXT: tile.gemm %a, %b
// CHECK: tile.write
// CHECK: tile.gemm %b, %b
tile.kernel @write_beside_an_mma(%x: !tile.global<64x?xf16> {tile.aligned}, %y: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant 0.0 : f32
  %start = tile.splat %zero : tensor<64x64xf32>
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %b = tile.alloc "b" : !tile.shared<64x64xf16>
  %end:2 = scf.for %k = %c0 to %n step %c1 iter_args(%one = %start, %two = %start) -> (tensor<64x64xf32>, tensor<64x64xf32>) : i32 {
    %old = tile.read %y : !tile.global<64x64xf32> -> tensor<64x64xf32>
    %term = tile.gemm %a, %a into %old : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %first = tile.gemm %a, %b into %one : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    tile.write %term to %y {accumulate} : tensor<64x64xf32>, !tile.global<64x64xf32>
    %second = tile.gemm %b, %b into %two : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    scf.yield %first, %second : tensor<64x64xf32>, tensor<64x64xf32>
  }
  tile.write %end#0 to %y {accumulate} : tensor<64x64xf32>, !tile.global<64x64xf32>
  tile.write %end#1 to %y {accumulate} : tensor<64x64xf32>, !tile.global<64x64xf32>
}

// -----

// One that nothing hides is.
// CHECK-LABEL: @write_beside_nothing
// CHECK: scf.for
// CHECK: tile.gemm %a, %a
// CHECK-NEXT: tile.gemm %a, %b
// CHECK-NEXT: tile.gemm %b, %b
// CHECK: tile.write
tile.kernel @write_beside_nothing(%x: !tile.global<64x?xf16> {tile.aligned}, %y: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant 0.0 : f32
  %start = tile.splat %zero : tensor<64x64xf32>
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %b = tile.alloc "b" : !tile.shared<64x64xf16>
  %end:2 = scf.for %k = %c0 to %n step %c1 iter_args(%one = %start, %two = %start) -> (tensor<64x64xf32>, tensor<64x64xf32>) : i32 {
    %old = tile.read %y : !tile.global<64x64xf32> -> tensor<64x64xf32>
    %term = tile.gemm %a, %a into %old : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    tile.write %term to %y {accumulate} : tensor<64x64xf32>, !tile.global<64x64xf32>
    %first = tile.gemm %a, %b into %one : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %second = tile.gemm %b, %b into %two : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    scf.yield %first, %second : tensor<64x64xf32>, tensor<64x64xf32>
  }
  tile.write %end#0 to %y {accumulate} : tensor<64x64xf32>, !tile.global<64x64xf32>
  tile.write %end#1 to %y {accumulate} : tensor<64x64xf32>, !tile.global<64x64xf32>
}

// -----

// A ring of one slot goes back as soon as its own MMA is over.
// CHECK-LABEL: @one_slot_each
// CHECK: scf.for
// CHECK: tile.gemm
// CHECK: tile.gemm
// CHECK: tile.mma_wait 1
// CHECK: tile.release %a
// CHECK: tile.mma_wait 0
// CHECK: tile.release %b
tile.kernel @one_slot_each(%x: !tile.global<64x?xf16> {tile.aligned}, %y: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant 0.0 : f32
  %start = tile.splat %zero : tensor<64x64xf32>
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %b = tile.alloc "b" : !tile.shared<64x64xf16>
  // expected-remark @+2 {{`a` has too few stages}}
  // expected-remark @+1 {{`b` has too few stages}}
  %end:2 = scf.for %k = %c0 to %n step %c1 iter_args(%one = %start, %two = %start) -> (tensor<64x64xf32>, tensor<64x64xf32>) : i32 {
    %column = arith.muli %k, %c64 : i32
    %from = tile.slice %x[%c0, %column] along [0, 1] : !tile.global<64x?xf16> -> !tile.global<64x64xf16>
    tile.copy %from to %a : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
    tile.copy %from to %b : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
    %first = tile.gemm %a, %a into %one : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %second = tile.gemm %b, %b into %two : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    scf.yield %first, %second : tensor<64x64xf32>, tensor<64x64xf32>
  } {tile.stages = 1}
  tile.write %end#0 to %y {accumulate} : tensor<64x64xf32>, !tile.global<64x64xf32>
  tile.write %end#1 to %y {accumulate} : tensor<64x64xf32>, !tile.global<64x64xf32>
}
