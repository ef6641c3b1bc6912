// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-spill-barriers | FileCheck %s

// CHECK-LABEL: @any_id
// CHECK: %[[MEETING:.*]] = tile.channel "meeting" depth 1
// CHECK: tile.sync id
// CHECK: tile.commit %[[MEETING]]
// CHECK: tile.await %[[MEETING]]
// CHECK: tile.role 0 to 32
// CHECK-NEXT: tile.sync
tile.kernel @any_id(%id: i32) threads(128) grid(1) {
  tile.sync id %id {count = 64}
  // expected-remark @+1 {{threads 0 to 127 meet on an mbarrier, because every named barrier may be in use}}
  tile.sync
  // One warp needs no id.
  tile.role 0 to 32 { tile.sync }
}

// -----

// CHECK-LABEL: @ids_are_left
// CHECK-NOT: tile.channel
tile.kernel @ids_are_left(%any: i32) threads(128) grid(1) {
  %c7 = arith.constant 7 : i32
  %id = arith.andi %any, %c7 : i32
  tile.sync id %id {count = 64}
  tile.sync
  tile.role 0 to 64 { tile.sync }
}
