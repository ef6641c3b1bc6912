// RUN: tile-opt %s --tile-mask-lanes | FileCheck %s

// CHECK-LABEL: @short_warp
// CHECK: %[[LANES:.*]] = arith.constant 65535 : i32
// CHECK: tile.warp_reduce "add" %{{.*}} in %[[LANES]]
tile.kernel @short_warp() threads(16) grid(1) {
  %t = tile.thread_id
  %all = arith.constant -1 : i32
  %sum = tile.warp_reduce "add" %t in %all : i32
}

// CHECK-LABEL: @some_lanes
// CHECK: %[[LANES:.*]] = nvvm.vote.sync ballot
// CHECK: scf.if
// CHECK-NEXT: tile.warp_reduce "max" %{{.*}} in %[[LANES]]
tile.kernel @some_lanes(%n: i32) threads(64) grid(1) {
  %t = tile.thread_id
  %all = arith.constant -1 : i32
  %some = arith.cmpi slt, %t, %n : i32
  scf.if %some {
    %most = tile.warp_reduce "max" %t in %all : i32
  }
}

// CHECK-LABEL: @whole_warps
// CHECK: %[[ALL:.*]] = arith.constant -1 : i32
// CHECK-NOT: nvvm.vote.sync
// CHECK: tile.warp_reduce "max" %{{.*}} in %[[ALL]]
tile.kernel @whole_warps(%n: i32) threads(64) grid(1) {
  %t = tile.thread_id
  %all = arith.constant -1 : i32
  %c32 = arith.constant 32 : i32
  %warp = arith.floordivsi %t, %c32 : i32
  %some = arith.cmpi slt, %warp, %n : i32
  scf.if %some {
    %most = tile.warp_reduce "max" %t in %all : i32
  }
}
