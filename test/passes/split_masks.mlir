// RUN: tile-opt %s --split-input-file --tile-split-masks --tile-simplify | FileCheck %s

// Only the last tile can be ragged.
// CHECK-LABEL: @ragged_end
// CHECK: scf.for %{{.*}} = %{{.*}} to %[[EDGE:.*]] step
// CHECK-NEXT: %[[PRODUCT:.*]] = tile.gemm
// CHECK-NEXT: tile.write %[[PRODUCT]]
// CHECK: scf.for %{{.*}} = %[[EDGE]] to
// CHECK: arith.select
tile.kernel @ragged_end(%y: !tile.global<64x64xf32>, %limit: i32) threads(128) grid(1) {
  %c1 = arith.constant 1 : i32
  %c63 = arith.constant 63 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant 0.0 : f32
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %first = arith.constant 0 : i32
  %rounded = arith.addi %limit, %c63 : i32
  %last = arith.floordivsi %rounded, %c64 : i32
  scf.for %k = %first to %last step %c1 : i32 {
    %product = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %kept = tile.parallel (%i, %j) in [64, 64] ins(%e = %product[%i, %j] : tensor<64x64xf32>) outs([%i, %j] : tensor<64x64xf32>) {
      %base = arith.muli %k, %c64 : i32
      %column = arith.addi %base, %j : i32
      %inside = arith.cmpi slt, %column, %limit : i32
      %masked = arith.select %inside, %e, %zero : f32
      tile.yield %masked : f32
    }
    tile.write %kept to %y {accumulate} : tensor<64x64xf32>, !tile.global<64x64xf32>
  }
}

// -----

// Here the mixed iteration comes first.
// CHECK-LABEL: @ragged_start
// CHECK: scf.for %{{.*}} = %{{.*}} to %[[EDGE:.*]] step
// CHECK: arith.select
// CHECK: scf.for %{{.*}} = %[[EDGE]] to
// CHECK-NEXT: %[[PRODUCT:.*]] = tile.gemm
// CHECK-NEXT: tile.write %[[PRODUCT]]
tile.kernel @ragged_start(%y: !tile.global<64x64xf32>, %limit: i32) threads(128) grid(1) {
  %c1 = arith.constant 1 : i32
  %c63 = arith.constant 63 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant 0.0 : f32
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %first = arith.floordivsi %limit, %c64 : i32
  %last = arith.constant 100 : i32
  scf.for %k = %first to %last step %c1 : i32 {
    %product = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %kept = tile.parallel (%i, %j) in [64, 64] ins(%e = %product[%i, %j] : tensor<64x64xf32>) outs([%i, %j] : tensor<64x64xf32>) {
      %base = arith.muli %k, %c64 : i32
      %column = arith.addi %base, %j : i32
      %inside = arith.cmpi sge, %column, %limit : i32
      %masked = arith.select %inside, %e, %zero : f32
      tile.yield %masked : f32
    }
    tile.write %kept to %y {accumulate} : tensor<64x64xf32>, !tile.global<64x64xf32>
  }
}

// -----

// A mask that is not linear in the index could change in any iteration.
// CHECK-LABEL: @not_linear
// CHECK: scf.for
// CHECK: arith.select
// CHECK-NOT: scf.for
tile.kernel @not_linear(%y: !tile.global<64x64xf32>, %limit: i32) threads(128) grid(1) {
  %c1 = arith.constant 1 : i32
  %c63 = arith.constant 63 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant 0.0 : f32
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %first = arith.constant 0 : i32
  %rounded = arith.addi %limit, %c63 : i32
  %last = arith.floordivsi %rounded, %c64 : i32
  scf.for %k = %first to %last step %c1 : i32 {
    %product = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %kept = tile.parallel (%i, %j) in [64, 64] ins(%e = %product[%i, %j] : tensor<64x64xf32>) outs([%i, %j] : tensor<64x64xf32>) {
      %base = arith.muli %k, %k : i32
      %column = arith.addi %base, %j : i32
      %inside = arith.cmpi slt, %column, %limit : i32
      %masked = arith.select %inside, %e, %zero : f32
      tile.yield %masked : f32
    }
    tile.write %kept to %y {accumulate} : tensor<64x64xf32>, !tile.global<64x64xf32>
  }
}

// -----

// A limit that each thread keeps in its own array cannot bound a loop of products.
// CHECK-LABEL: @limit_of_each_thread
// CHECK: scf.for %{{.*}} = %c0_i32 to %c4_i32
// CHECK-NOT: scf.for
// CHECK: arith.select
// CHECK-NOT: scf.for
tile.kernel @limit_of_each_thread(%y: !tile.global<64x64xf32>, %at: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c4 = arith.constant 4 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant 0.0 : f32
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %own = tile.alloc "own" : !tile.local<2xi32>
  %thread = tile.thread_id
  tile.store %thread, %own[%at] : !tile.local<2xi32>
  %limit = tile.load %own[%c0] : !tile.local<2xi32>
  scf.for %k = %c0 to %c4 step %c1 : i32 {
    %product = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %kept = tile.parallel (%i, %j) in [64, 64] ins(%e = %product[%i, %j] : tensor<64x64xf32>) outs([%i, %j] : tensor<64x64xf32>) {
      %base = arith.muli %k, %c64 : i32
      %column = arith.addi %base, %j : i32
      %inside = arith.cmpi slt, %column, %limit : i32
      %masked = arith.select %inside, %e, %zero : f32
      tile.yield %masked : f32
    }
    tile.write %kept to %y {accumulate} : tensor<64x64xf32>, !tile.global<64x64xf32>
  }
}

// -----

// An argument may be so large that the column wraps, so the loop without a mask may be left empty.
// CHECK-LABEL: @may_wrap
// CHECK: %[[SMALL:.*]] = arith.cmpi ule
// CHECK: arith.select %[[SMALL]]
// CHECK-COUNT-2: scf.for
tile.kernel @may_wrap(%y: !tile.global<64x64xf32>, %shift: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %limit = arith.constant 1000 : i32
  %zero = arith.constant 0.0 : f32
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  scf.for %k = %c0 to %c64 step %c1 : i32 {
    %product = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %kept = tile.parallel (%i, %j) in [64, 64] ins(%e = %product[%i, %j] : tensor<64x64xf32>) outs([%i, %j] : tensor<64x64xf32>) {
      %base = arith.muli %k, %c64 : i32
      %shifted = arith.addi %base, %shift : i32
      %column = arith.addi %shifted, %j : i32
      %inside = arith.cmpi slt, %column, %limit : i32
      %masked = arith.select %inside, %e, %zero : f32
      tile.yield %masked : f32
    }
    tile.write %kept to %y {accumulate} : tensor<64x64xf32>, !tile.global<64x64xf32>
  }
}

// -----

// The author's own test says which iterations need the mask.
// CHECK-LABEL: @under_a_branch
// CHECK: scf.for %{{.*}} = %{{.*}} to %[[EDGE:.*]] step
// CHECK: arith.cmpi slt
// CHECK: scf.if
// CHECK: scf.for %{{.*}} = %[[EDGE]] to
// CHECK-NOT: arith.cmpi slt
// CHECK: scf.if %false
// CHECK-NOT: scf.for
tile.kernel @under_a_branch(%y: !tile.global<64x64xf32>, %limit: i32, %first: i32, %flag: i1) threads(128) grid(1) {
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant 0.0 : f32
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %last = arith.constant 100 : i32
  scf.for %k = %first to %last step %c1 : i32 {
    %product = tile.gemm %a, %a : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %base = arith.muli %k, %c64 : i32
    %is_early = arith.cmpi slt, %base, %limit : i32
    %kept = scf.if %is_early -> tensor<64x64xf32> {
      %masked = tile.parallel (%i, %j) in [64, 64] ins(%e = %product[%i, %j] : tensor<64x64xf32>) outs([%i, %j] : tensor<64x64xf32>) {
        %column = arith.addi %base, %j : i32
        %inside = arith.cmpi sge, %column, %limit : i32
        %own = arith.select %inside, %e, %zero : f32
        tile.yield %own : f32
      }
      scf.yield %masked : tensor<64x64xf32>
    } else {
      scf.yield %product : tensor<64x64xf32>
    }
    tile.write %kept to %y {accumulate} : tensor<64x64xf32>, !tile.global<64x64xf32>
  }
}
