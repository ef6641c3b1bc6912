// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-insert-barriers | FileCheck %s

!cells = !tile.shared<256xi32>

// One barrier orders the read after the write, and one the next write after the read.
// CHECK-LABEL: @around_a_loop
// CHECK-NOT: tile.sync
// CHECK: scf.for
// CHECK-NEXT: tile.sync
// CHECK-NEXT: tile.store
// CHECK-NEXT: tile.sync
// CHECK-NEXT: tile.load
tile.kernel @around_a_loop(%n: i32) threads(64) grid(1) {
  %t = tile.thread_id
  %s = tile.alloc "s" {offset = 0} : !cells
  scf.for %k = %n to %n step %n : i32 {
    // expected-remark @+1 {{a barrier for threads 0 to 63 comes first, because `s` was read at}}
    tile.store %k, %s[%t] : !cells
    // expected-remark @+1 {{because `s` was written at}}
    %v = tile.load %s[%n] : !cells
  }
}

// -----

!cells = !tile.shared<256xi32>

// A thread's own element, the other half of a buffer, and atomics that commute.
// CHECK-LABEL: @none_needed
// CHECK-NOT: tile.sync
tile.kernel @none_needed(%n: i32, %x: !tile.global<8xi32>) threads(64) grid(1) {
  %t = tile.thread_id
  %c64 = arith.constant 64 : i32
  %s = tile.alloc "s" {offset = 0} : !cells
  tile.store %n, %s[%t] : !cells
  %own = tile.load %s[%t] : !cells
  %beyond = tile.load %s[%c64] : !cells
  %first = tile.atomic "add" %x[%n], %own : !tile.global<8xi32>, i32
  %second = tile.atomic "add" %x[%t], %beyond : !tile.global<8xi32>, i32
}

// -----

!cells = !tile.shared<256xi32>

// CHECK-LABEL: @shared_bytes_before_a_loop
// CHECK: tile.sync
// CHECK-NEXT: scf.for
// CHECK-NOT: tile.sync
tile.kernel @shared_bytes_before_a_loop(%n: i32) threads(64) grid(1) {
  %t = tile.thread_id
  %early = tile.alloc "early" {offset = 0} : !cells
  %late = tile.alloc "late" {offset = 512} : !cells
  %v = tile.load %early[%t] : !cells
  // expected-remark @+1 {{because `early` was read at}}
  scf.for %k = %n to %n step %n : i32 {
    tile.store %v, %late[%t] : !cells
  }
}

// -----

!cells = !tile.shared<256xi32>

// CHECK-LABEL: @fence_before_tma
// CHECK: tile.store
// CHECK-NEXT: tile.proxy_fence
// CHECK-NEXT: tile.sync
// CHECK-NEXT: tile.copy
tile.kernel @fence_before_tma(%x: !tile.global<256xi32>) threads(256) grid(1) {
  %t = tile.thread_id
  %s = tile.alloc "s" {offset = 0} : !cells
  tile.store %t, %s[%t] : !cells
  // expected-remark @+1 {{because `s` was written at}}
  tile.copy %s to %x via "tma" : !cells, !tile.global<256xi32>
}

// -----

// Each round fills another slot, and every thread sees it land.
// CHECK-LABEL: @tma_load_in_a_loop
// CHECK-NOT: tile.sync
tile.kernel @tma_load_in_a_loop(%x: !tile.global<64xi32>) threads(64) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c4 = arith.constant 4 : i32
  %s = tile.alloc "s" {offset = 0} : !tile.shared<4x64xi32>
  scf.for %k = %c0 to %c4 step %c1 : i32 {
    %slot = tile.slice %s[%k, %c0] along [1] : !tile.shared<4x64xi32> -> !tile.shared<64xi32>
    tile.copy %x to %slot via "tma" : !tile.global<64xi32>, !tile.shared<64xi32>
  }
}

// -----

// CHECK-LABEL: @before_a_release
// CHECK: tile.sync
// CHECK-NEXT: tile.role
tile.kernel @before_a_release(%x: !tile.global<64xi32>, %flag: !tile.global<i32>) threads(64) grid(1) {
  %t = tile.thread_id
  tile.store %t, %x[%t] : !tile.global<64xi32>
  // expected-remark @+1 {{because it publishes `argument 0`}}
  tile.role 0 to 1 {
    %old = tile.atomic "add" %flag[], %t {order = "release"} : !tile.global<i32>, i32
  }
}

// -----

!cells = !tile.shared<256xi32>

// Between the roles, the barrier would keep the second from the arrival that the first waits for.
// CHECK-LABEL: @roles_that_wait
// CHECK: tile.sync
// CHECK-NEXT: tile.role 0 to 32
// CHECK-NOT: tile.sync
tile.kernel @roles_that_wait(%n: i32) threads(64) grid(1) {
  %t = tile.thread_id
  %table = tile.alloc "table" {offset = 0} : !cells
  %message = tile.alloc "message" {offset = 1024} : !cells
  %sent = tile.alloc_barriers "sent" arrivals [32] : !tile.barriers<1>
  tile.store %t, %table[%t] : !cells
  // expected-remark @+1 {{because `table` was written at}}
  tile.role 0 to 32 {
    tile.wait %sent[%n] parity %n : !tile.barriers<1>
    %v = tile.load %message[%n] : !cells
  }
  tile.role 32 to 64 {
    %v = tile.load %table[%n] : !cells
    tile.store %v, %message[%t] : !cells
    tile.arrive %sent[%n] : !tile.barriers<1>
  }
}

// -----

!cells = !tile.shared<256xi32>

// CHECK-LABEL: @turned_off
// CHECK-NOT: tile.sync
// CHECK: tile.store %{{.*}}, %own
// CHECK-NEXT: tile.sync
module attributes {tile.disable = ["barriers"]} {
  tile.kernel @turned_off(%n: i32) threads(64) grid(1) {
    %t = tile.thread_id
    %authors = tile.alloc "authors" {offset = 0} : !cells
    %own = tile.alloc "own" {offset = 1024, tile.scratch} : !cells
    tile.store %t, %authors[%t] : !cells
    %v = tile.load %authors[%n] : !cells
    tile.store %v, %own[%t] : !cells
    // expected-remark @+1 {{because `own` was written at}}
    %w = tile.load %own[%n] : !cells
  }
}

// -----

tile.kernel @no_such_barrier(%n: i32) threads(64) grid(1) {
  %t = tile.thread_id
  %s = tile.alloc "s" {offset = 0} : !tile.shared<64xi32>
  tile.role 0 to 40 {
    tile.store %t, %s[%t] : !tile.shared<64xi32>
    // expected-error @+2 {{this needs a barrier, and the hardware has none for threads 0 to 39}}
    // expected-note @+1 {{`s` was written at}}
    %v = tile.load %s[%n] : !tile.shared<64xi32>
  }
}

// -----

#rows = #tile.layout<registers = [2: d1*1, 2: d0*8, 8: d1*8], threads = [4: d1*2, 8: d0*1, 8: d0*16]>
!weights = !tile.shared<128x64xf16>
!values = !tile.shared<64x64xf16>

// Each warpgroup multiplies the rows that it wrote. What all need is ordered before the turn.
// CHECK-LABEL: @own_rows
// CHECK: tile.proxy_fence
// CHECK-NEXT: tile.sync{{$}}
// CHECK-NEXT: tile.await
// CHECK: tile.write
// CHECK-NEXT: tile.proxy_fence
// CHECK: tile.sync id %{{.*}} {count = 128
// CHECK-NEXT: tile.gemm
tile.kernel @own_rows(%n: i32, %h: f16) threads(256) grid(1) {
  %turn = tile.channel "turn" depth 2 {scope = "turns"}
  %p = tile.alloc "p" {offset = 0, swizzle = 128} : !weights
  %v = tile.alloc "v" {offset = 16384, swizzle = 128} : !values
  %t = tile.undef : tensor<128x64xf16, #rows>
  tile.store %h, %v[%n, %n] : !values
  // expected-remark @+1 {{a barrier for threads 0 to 255 comes first, because `v` was written}}
  %mine = tile.await %turn
  tile.write %t to %p : tensor<128x64xf16, #rows>, !weights
  // expected-remark @+1 {{a barrier within each warpgroup comes first, because `p` was written}}
  %d = tile.gemm %p, %v via "wgmma" : !weights, !values -> tensor<128x64xf32, #rows>
  tile.release %turn : !tile.channel
}

// -----

!ring = !tile.shared<2x64xi32>

// The channel orders one slot's uses before the next one's, but not those of one slot.
// CHECK-LABEL: @slots
// CHECK: tile.await
// CHECK-NEXT: tile.slice
// CHECK-NEXT: tile.store
// CHECK-NEXT: tile.sync
// CHECK-NEXT: tile.load
// CHECK-NOT: tile.sync
tile.kernel @slots(%n: i32) threads(96) grid(1) {
  %c0 = arith.constant 0 : i32
  %ring = tile.alloc "ring" {offset = 0, tile.ring} : !ring
  %slots = tile.channel "ring" depth 2 of %ring : !ring
  tile.role 0 to 64 {
    scf.for %k = %n to %n step %n : i32 {
      %full = tile.await %slots
      %slot = tile.slice %ring[%full, %c0] along [1] : !ring -> !tile.shared<64xi32>
      tile.store %k, %slot[%c0] : !tile.shared<64xi32>
      // expected-remark @+1 {{a barrier for threads 0 to 63 comes first}}
      %v = tile.load %slot[%c0] : !tile.shared<64xi32>
      tile.release %slots : !tile.channel
    }
  }
  tile.role 64 to 96 {
    scf.for %k = %n to %n step %n : i32 {
      %free = tile.acquire %slots
      tile.store %k, %ring[%free, %k] : !ring
      tile.commit %slots[%free]
    }
  } {tile.role = "producer"}
}

// -----

!ring = !tile.shared<2x64xi32>

// Only the threads that await a slot know that its fill has landed, even if none reads it.
// CHECK-LABEL: @unread_slot
// CHECK: tile.await
// CHECK-NOT: tile.sync
// CHECK: tile.store
// CHECK: tile.await
// CHECK: tile.sync
// CHECK-NEXT: tile.store
tile.kernel @unread_slot(%n: i32) threads(64) grid(1) {
  %ring = tile.alloc "ring" {offset = 0, tile.ring} : !ring
  %own = tile.alloc "own" {offset = 0} : !tile.shared<64xi32>
  %other = tile.alloc "other" {offset = 1024, tile.ring} : !ring
  %shared = tile.alloc "shared" {offset = 1024} : !tile.shared<64xi32>
  %slots = tile.channel "ring" depth 2 of %ring : !ring
  %others = tile.channel "other" depth 2 of %other : !ring
  tile.role 32 to 64 {
    %full = tile.await %slots
    tile.store %n, %own[%n] : !tile.shared<64xi32>
    %next = tile.await %others
  }
  // expected-remark @+1 {{a barrier for threads 0 to 63 comes first}}
  tile.store %n, %shared[%n] : !tile.shared<64xi32>
}
