// RUN: tile-opt %s --tile-mark-time --split-input-file --verify-diagnostics | FileCheck %s

// Marks stand inside the roles, so that those stay neighbours. One follows each wait at once, and
// none parts the loads that share a barrier. Each warpgroup and the producer get a lane.
// CHECK-LABEL: @roles
// CHECK: tile.ptx ".reg .b32 %next_mark;{{.*}}%x, 0;{{.*}}%x, 128;{{.*}}%x, 256;
// CHECK: tile.role 0 to 256
// CHECK-NEXT: scf.for
// CHECK-NEXT: {1, %time}
// CHECK-NEXT: tile.wait
// CHECK-NEXT: {2, %time}
// CHECK-NEXT: tile.arrive
// CHECK-NEXT: }
// CHECK-NEXT: }
// CHECK-NEXT: tile.role 256 to 288
// CHECK-NEXT: {3, %time}
// CHECK-NEXT: tile.tma_load
// CHECK-NEXT: tile.tma_load
// CHECK-NEXT: }
// CHECK-NEXT: red.global.max.u64
tile.kernel @roles(%x: !tile.global<64x64xf16> {tile.aligned}, %n: i32,
                   %marks: !tile.global<1024x2xi32> {tile.records = 2}) threads(288) grid(4) {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %b = tile.alloc "b" : !tile.shared<64x64xf16>
  %full = tile.alloc_barriers "full" arrivals [1, 256] : !tile.barriers<2>
  tile.role 0 to 256 {
    scf.for %k = %zero to %n step %one : i32 {
      tile.wait %full[%zero] parity %k : !tile.barriers<2>
      tile.arrive %full[%one] : !tile.barriers<2>
    }
  }
  tile.role 256 to 288 {
    tile.tma_load %x to %a signal %full[%zero] : !tile.global<64x64xf16>, !tile.shared<64x64xf16>, !tile.barriers<2>
    tile.tma_load %x to %b signal %full[%zero] {arrive} : !tile.global<64x64xf16>, !tile.shared<64x64xf16>, !tile.barriers<2>
  }
}

// -----

// A loop that is unrolled for its loads is one site, and so is one that polls. A region starts a site.
// CHECK-LABEL: @loops
// CHECK: {1, %time}
// CHECK-NEXT: scf.for
// CHECK-NOT: tile.ptx
// CHECK: scf.yield
// CHECK: {2, %time}
// CHECK-NEXT: scf.while
// CHECK-NOT: tile.ptx
// CHECK: scf.yield
// CHECK: {3, %time}
// CHECK-NEXT: tile.store
// CHECK-NEXT: tile.store
// CHECK-NEXT: {4, %time}
// CHECK-NEXT: tile.store
tile.kernel @loops(%x: !tile.global<64xi32>, %marks: !tile.global<1024x2xi32> {tile.records = 1})
    threads(32) grid(1) {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %eight = arith.constant 8 : i32
  %sum = scf.for %k = %zero to %eight step %one iter_args(%before = %zero) -> i32 : i32 {
    %value = tile.load %x[%k] : !tile.global<64xi32> loc("load")
    %after = arith.addi %before, %value : i32
    scf.yield %after : i32
  }
  scf.while : () -> () {
    %flag = tile.atomic "load" %x[%zero] {order = "acquire"} : !tile.global<64xi32>
    %unset = arith.cmpi eq, %flag, %zero : i32
    scf.condition(%unset)
  } do {
    scf.yield
  }
  tile.store %sum, %x[%zero] : !tile.global<64xi32>
  tile.store %sum, %x[%one] : !tile.global<64xi32>
  tile.store %sum, %x[%eight] : !tile.global<64xi32> loc("last")
}

// -----

// CHECK-LABEL: @no_records
// CHECK-NOT: tile.ptx
tile.kernel @no_records(%x: !tile.global<1024x2xi32>) threads(64) grid(1) {
  tile.sync
}

// -----

// expected-error @below {{the records have no room for the marks of 2 threads in each block}}
tile.kernel @small(%marks: !tile.global<264x2xi32> {tile.records = 1}) threads(256) grid(1) {
  tile.sync
}

// -----

// expected-error @below {{the records are a fixed number of rows of two `i32`}}
tile.kernel @flat(%marks: !tile.global<1024xi32> {tile.records = 1}) threads(32) grid(1) {
  tile.sync
}
