// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-version-loops | FileCheck %s

// CHECK-LABEL: @known_ahead
// CHECK: scf.while
// CHECK: %[[END:.*]] = scf.while
// CHECK: scf.for %{{.*}} to %[[END]]
// CHECK: %[[SUM:.*]] = tile.gemm
// CHECK-NOT: scf.if
// CHECK: tile.gemm {{.*}} into %[[SUM]]
// CHECK: scf.if
// CHECK: tile.gemm
// CHECK: scf.if
// CHECK: tile.gemm
tile.kernel @known_ahead(%live: !tile.global<?xi32>, %y: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %flags = tile.alloc "flags" : !tile.shared<64xi32>
  %start = tile.read %y : !tile.global<64x64xf32> -> tensor<64x64xf32>
  // expected-remark @+1 {{get their own loop}}
  %end = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start) -> tensor<64x64xf32> : i32 {
    %sum = tile.gemm %a, %a into %acc via "wgmma" : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %flag = tile.load %live[%k] : !tile.global<?xi32>
    %wanted = arith.cmpi ne, %flag, %c0 : i32
    %next = scf.if %wanted -> tensor<64x64xf32> {
      %more = tile.gemm %a, %a into %sum via "wgmma" {transpose_b} : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
      scf.yield %more : tensor<64x64xf32>
    } else {
      scf.yield %sum : tensor<64x64xf32>
    }
    scf.yield %next : tensor<64x64xf32>
  }
  tile.write %end to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
}

// -----

// Shared memory may change before the iteration comes.
// CHECK-LABEL: @not_known_ahead
// CHECK-NOT: scf.while
tile.kernel @not_known_ahead(%live: !tile.global<?xi32>, %y: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %flags = tile.alloc "flags" : !tile.shared<64xi32>
  %start = tile.read %y : !tile.global<64x64xf32> -> tensor<64x64xf32>
  %end = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start) -> tensor<64x64xf32> : i32 {
    %sum = tile.gemm %a, %a into %acc via "wgmma" : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %flag = tile.load %flags[%k] : !tile.shared<64xi32>
    %wanted = arith.cmpi ne, %flag, %c0 : i32
    %next = scf.if %wanted -> tensor<64x64xf32> {
      %more = tile.gemm %a, %a into %sum via "wgmma" {transpose_b} : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
      scf.yield %more : tensor<64x64xf32>
    } else {
      scf.yield %sum : tensor<64x64xf32>
    }
    scf.yield %next : tensor<64x64xf32>
  }
  tile.write %end to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
}

// -----

// Threads that disagree would run the MMA in different loops.
// CHECK-LABEL: @differs_by_thread
// CHECK-NOT: scf.while
tile.kernel @differs_by_thread(%y: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c1000 = arith.constant 1000 : i32
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %t = tile.thread_id
  %some = arith.cmpi slt, %t, %n : i32
  %start = tile.read %y : !tile.global<64x64xf32> -> tensor<64x64xf32>
  %end = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start) -> tensor<64x64xf32> : i32 {
    %sum = tile.gemm %a, %a into %acc via "wgmma" : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    scf.if %some {
      scf.for %i = %c0 to %c1000 step %c1 : i32 { tile.print "%d", %i : i32 }
    }
    scf.yield %sum : tensor<64x64xf32>
  }
  tile.write %end to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
}
