// RUN: tile-opt %s --tile-pass-tickets | FileCheck %s

// CHECK-LABEL: @two_roles
// CHECK: %[[TICKETS:.*]] = tile.channel "tickets" depth 2
// CHECK: tile.role 0 to 128
// CHECK-NEXT: %[[FULL:.*]] = tile.await %[[TICKETS]]
// CHECK-NEXT: tile.load %slots[%[[FULL]]]
// CHECK-NEXT: tile.release %[[TICKETS]]
// CHECK: tile.role 128 to 256
// CHECK-NEXT: tile.role 128 to 160
// CHECK: tile.acquire %[[TICKETS]]
// CHECK: tile.role 128 to 129
// CHECK: tile.atomic "add"
// CHECK: scf.if
// CHECK-NEXT: tile.atomic "store"
// CHECK: tile.commit %[[TICKETS]]
// CHECK: tile.await %[[TICKETS]]
tile.kernel @two_roles(%counter: !tile.global<1xi32>, %count: i32) threads(256) grid(?) {
  %slots = tile.alloc "slots" : !tile.shared<2xi32>
  tile.role 0 to 128 {
    %n = tile.ticket %counter of %count through %slots : !tile.global<1xi32>, !tile.shared<2xi32>
  }
  tile.role 128 to 256 {
    %n = tile.ticket %counter of %count through %slots : !tile.global<1xi32>, !tile.shared<2xi32>
  } {tile.role = "producer"}
}

// CHECK-LABEL: @authors_own_ticket
// CHECK-NOT: tile.channel
tile.kernel @authors_own_ticket(%counter: !tile.global<1xi32>, %zero: i32) threads(32) grid(?) {
  %n = tile.atomic "add" %counter[%zero], %zero : !tile.global<1xi32>, i32
}
