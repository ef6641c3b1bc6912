// RUN: tile-opt %s --tile-restart-blocks | FileCheck %s

!far = !tile.global<256xf16>
!near = !tile.shared<256xf16>

// CHECK-LABEL: @own_mbarriers
// CHECK: tile.wait
// CHECK-NEXT: tile.proxy_fence
// CHECK-NEXT: tile.sync
// CHECK-NEXT: tile.role 0 to 1
// CHECK: mbarrier.inval{{.*}}mbarrier.init{{.*}}, 32;
// CHECK: mbarrier.inval{{.*}}mbarrier.init{{.*}}, 1;
// CHECK: }
// CHECK-NEXT: tile.sync
tile.kernel @own_mbarriers(%i: i32) threads(32) grid(1000) {
  %b = tile.alloc_barriers "b" arrivals [32, 1] : !tile.barriers<2>
  tile.walk "static" {
    tile.arrive %b[%i] : !tile.barriers<2>
    tile.wait %b[%i] parity %i : !tile.barriers<2>
  }
}

// CHECK-LABEL: @by_address
// CHECK: st.shared
// CHECK: tile.sync
// CHECK-NOT: tile.sync
tile.kernel @by_address(%i: i32) threads(32) grid(1000) {
  %s = tile.alloc "s" : !near
  tile.walk "static" {
    %p = tile.address %s[%i] : !near -> i32
    tile.ptx "st.shared.u32 [$0], 1;"(%p) : (i32) -> ()
  }
}

// The hazard analysis sees these buffers, so they need only the waits.
// CHECK-LABEL: @unawaited_copies
// CHECK: tile.tma_store
// CHECK-NEXT: cp.async.wait_all
// CHECK-NEXT: tile.store_wait 0 {source_only}
// CHECK-NEXT: }
tile.kernel @unawaited_copies(%x: !far, %y: !far) threads(32) grid(1000) {
  %s = tile.alloc "s" : !near
  %t = tile.alloc "t" : !near
  tile.walk "static" {
    tile.async_copy %x to %s : !far, !near
    tile.tma_store %t to %y : !near, !far
  }
}

// CHECK-LABEL: @only_a_clock
// CHECK: %clock
// CHECK-NEXT: }
tile.kernel @only_a_clock() threads(32) grid(1000) {
  tile.walk "static" {
    %time = tile.ptx "mov.u32 $0, %clock;"() : () -> i32
  }
}

// CHECK-LABEL: @one_tile_each
// CHECK: tile.wait
// CHECK-NEXT: }
tile.kernel @one_tile_each(%i: i32) threads(32) grid(1000) {
  %b = tile.alloc_barriers "b" arrivals [32] : !tile.barriers<1>
  tile.walk "hardware" {
    tile.wait %b[%i] parity %i : !tile.barriers<1>
  }
}
