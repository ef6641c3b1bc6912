// RUN: tile-opt %s --split-input-file --verify-diagnostics --mlir-print-local-scope \
// RUN:   --tile-expand-thread-copies --tile-expand-tma-copies | FileCheck %s

!far = !tile.global<256xf16>
!near = !tile.shared<256xf16>

// CHECK-LABEL: @by_threads
// CHECK: tile.parallel {{.*}}registers = [8: d0*1], threads = [32: d0*8]
// CHECK-NEXT: %[[V:.*]] = tile.load
// CHECK-NEXT: tile.store %[[V]]
// CHECK: %[[ALL:.*]] = tile.read
// CHECK-NEXT: tile.write %[[ALL]]
// CHECK-NOT: tile.copy
tile.kernel @by_threads(%x: !far, %n: i32) threads(32) grid(1) {
  %s = tile.alloc "s" : !near
  tile.copy %x to %s via "threads" : !far, !near
  %shifted = tile.slice %x[%n] along [0] : !far -> !far
  tile.copy %x to %shifted via "threads" : !far, !far
}

// -----

!far = !tile.global<256xf16>
!near = !tile.shared<256xf16>

// The third load takes over the bytes of the first.
// CHECK-LABEL: @neighbouring_loads
// CHECK-NOT: tile.parallel
// CHECK: tile.tma_load {{.*}} signal %[[FIRST:[a-z_0-9]*]][
// CHECK-NEXT: tile.tma_load {{.*}} signal %[[FIRST]][
// CHECK-NEXT: tile.commit %[[FIRST]]
// CHECK-NEXT: tile.await %[[FIRST]]
// CHECK-NOT: tile.release
// CHECK: tile.tma_load {{.*}}tile.bulk
// CHECK: tile.await
tile.kernel @neighbouring_loads(%x: !far) threads(32) grid(1) {
  %a = tile.alloc "a" {offset = 0} : !near
  %b = tile.alloc "b" {offset = 512} : !near
  %c = tile.alloc "c" {offset = 0} : !near
  tile.copy %x to %a via "tma" : !far, !near
  tile.copy %x to %b via "tma" : !far, !near
  tile.copy %x to %c via "bulk" : !far, !near
}

// -----

!far = !tile.global<256xf16>
!near = !tile.shared<256xf16>

// A slow thread must not miss a round, and cannot if all meet in each.
// CHECK-LABEL: @load_in_a_loop
// CHECK: tile.await %loaded
// CHECK-NEXT: tile.release %loaded
// CHECK: tile.sync
// CHECK-NOT: tile.release
tile.kernel @load_in_a_loop(%x: !far, %n: i32) threads(64) grid(1) {
  %a = tile.alloc "a" {offset = 0} : !near
  scf.for %k = %n to %n step %n : i32 {
    tile.copy %x to %a via "tma" : !far, !near
  }
  scf.for %k = %n to %n step %n : i32 {
    tile.sync
    tile.copy %x to %a via "tma" : !far, !near
  }
}

// -----

!far = !tile.global<256xf16>
!near = !tile.shared<256xf16>

// CHECK-LABEL: @stores
// CHECK: tile.tma_store
// CHECK-NEXT: tile.store_wait 0 {source_only}
// CHECK-NEXT: tile.tma_store
// CHECK-NEXT: tile.store_wait 0{{$}}
tile.kernel @stores(%unread: !far, %read: !far, %n: i32) threads(32) grid(1) {
  %s = tile.alloc "s" {offset = 0} : !near
  tile.copy %s to %unread via "tma" : !near, !far
  tile.copy %s to %read via "tma" : !near, !far
  %v = tile.load %read[%n] : !far
}

// -----

tile.kernel @not_placed(%x: !tile.global<256xf16>) threads(32) grid(1) {
  // expected-error @+1 {{`s` has no place in shared memory yet}}
  %s = tile.alloc "s" : !tile.shared<256xf16>
  tile.copy %x to %s via "tma" : !tile.global<256xf16>, !tile.shared<256xf16>
}
