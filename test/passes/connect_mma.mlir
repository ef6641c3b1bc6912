// RUN: tile-opt %s --target sm_100a --split-input-file --tile-connect-mma --canonicalize | FileCheck %s
// RUN: tile-opt %s --target sm_100a --split-input-file --tile-connect-mma --tile-split-roles --canonicalize | FileCheck %s --check-prefix=SPLIT

#held = #tile.layout<registers = [2: d1*1, 2: d0*8, 8: d1*8], threads = [4: d1*2, 8: d0*1, 4: d0*16]>
!s = !tile.shared<64x64xf16>
!ring = !tile.shared<2x64x64xf16>
!sums = !tile.tmem<64x64xf32>

// CHECK-LABEL: @runs_ahead
// CHECK: tile.alloc "accumulator" {{.*}} !tile.tmem<2x64x64xf32>
// CHECK-NEXT: %[[SUMS:.*]] = tile.channel "accumulator" depth 2
// CHECK-NOT: inputs
// CHECK: tile.acquire %[[SUMS]] {tile.role = "mma"}
// CHECK: tile.tensor_mma {{.*}} {tile.role = "mma"}
// CHECK-NEXT: tile.commit %[[SUMS]]{{.*}} {tile.role = "mma"}
// CHECK: tile.await %[[SUMS]]{{$}}
// CHECK: tile.read
// CHECK-NEXT: tile.release %[[SUMS]]

// SPLIT-LABEL: @runs_ahead
// SPLIT-SAME: threads(192)
// SPLIT: %[[A:.*]] = tile.channel "a"
// SPLIT: tile.role 0 to 128
// SPLIT-NOT: {{%a_|tensor_mma}}
// SPLIT: tile.role 128 to 160
// SPLIT: tile.tma_load
// SPLIT: tile.role 160 to 192
// SPLIT: tile.await %[[A]]
// SPLIT: tile.tensor_mma
// SPLIT-NEXT: tile.release %[[A]] {by = "mma"}
// SPLIT: tile.await %products
tile.kernel @runs_ahead(%x: !tile.global<64x64xf16> {tile.aligned}, %out: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) attributes {tile.shared_bytes = 16384} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %false = arith.constant false
  %ring = tile.alloc "a" {offset = 0, swizzle = 128, tile.ring} : !ring
  scf.for %k = %c0 to %n step %c1 : i32 {
    %a = tile.fetch %ring {tile.role = "producer"} : !ring -> !s {
    ^bb0(%into: !s):
      tile.copy %x to %into via "tma" : !tile.global<64x64xf16>, !s
    }
    %sums = tile.alloc "accumulator" {tile.scratch} : !sums
    tile.tensor_mma %a, %a into %sums if %false {blocking, tile.role = "mma"} : !s, !s, !sums
    tile.release %ring : !ring
    %tile = tile.read %sums : !sums -> tensor<64x64xf32, #held>
    tile.write %tile to %out : tensor<64x64xf32, #held>, !tile.global<64x64xf32>
  }
}

// -----

#held = #tile.layout<registers = [2: d1*1, 2: d0*8, 8: d1*8], threads = [4: d1*2, 8: d0*1, 4: d0*16]>
!s = !tile.shared<64x64xf16>
!ring = !tile.shared<2x64x64xf16>
!sums = !tile.tmem<64x64xf32>

// The threads provide an operand, which they may change as soon as the product has ended.
// CHECK-LABEL: @waits_for_the_threads
// CHECK: !tile.tmem<1x64x64xf32>
// CHECK: tile.commit %inputs
// CHECK-NEXT: tile.await %inputs {tile.role = "mma"}
// CHECK-NEXT: tile.tensor_mma
// CHECK-NEXT: tile.release %inputs {tile.role = "mma"}
// CHECK-NEXT: tile.drain %inputs
// CHECK: tile.sync

// SPLIT-LABEL: @waits_for_the_threads
tile.kernel @waits_for_the_threads(%x: !tile.global<64x64xf16> {tile.aligned}, %out: !tile.global<64x64xf32>) threads(128) grid(1) attributes {tile.shared_bytes = 24576} {
  %false = arith.constant false
  %ring = tile.alloc "a" {offset = 0, swizzle = 128, tile.ring} : !ring
  %b = tile.alloc "b" {offset = 16384, swizzle = 128} : !s
  %a = tile.fetch %ring {tile.role = "producer"} : !ring -> !s {
  ^bb0(%into: !s):
    tile.copy %x to %into via "tma" : !tile.global<64x64xf16>, !s
  }
  %sums = tile.alloc "accumulator" {tile.scratch} : !sums
  tile.tensor_mma %a, %b into %sums if %false {blocking, tile.role = "mma"} : !s, !s, !sums
  tile.release %ring : !ring
  tile.sync
  %tile = tile.read %sums : !sums -> tensor<64x64xf32, #held>
  tile.write %tile to %out : tensor<64x64xf32, #held>, !tile.global<64x64xf32>
}

// -----

!s = !tile.shared<64x64xf16>

// CHECK-LABEL: @no_producer
// CHECK: tile.tensor_mma %a, %a into %sums if %{{[a-z0-9]+}} :
// CHECK-NEXT: tile.acquire %product
// CHECK-NEXT: tile.commit %product
// CHECK-NEXT: tile.await %product
// CHECK-NEXT: tile.release %product

// SPLIT-LABEL: @no_producer
// SPLIT-NOT: tile.role
tile.kernel @no_producer(%keep: i1) threads(128) grid(1) {
  %a = tile.alloc "a" : !s
  %sums = tile.alloc "sums" : !tile.tmem<64x64xf32>
  tile.tensor_mma %a, %a into %sums if %keep {blocking} : !s, !s, !tile.tmem<64x64xf32>
}
