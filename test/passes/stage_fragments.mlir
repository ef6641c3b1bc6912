// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-stage-fragments | FileCheck %s

// The copies stand outside the loop, which has no other use of the fragment.
// CHECK-LABEL: @run_time_index
// CHECK: %[[F:.*]] = tile.alloc "f" : !tile.fragment
// CHECK: %[[S:.*]] = tile.alloc "f" {tile.scratch} : !tile.shared<64xi32>
// CHECK-NEXT: tile.copy %[[F]] to %[[S]]
// CHECK-NEXT: scf.for
// CHECK-NEXT: tile.store %{{.*}}, %[[S]]
// CHECK: tile.copy %[[S]] to %[[F]]
tile.kernel @run_time_index(%x: !tile.global<64xi32>, %n: i32) threads(32) grid(1) {
  %f = tile.alloc "f" : !tile.fragment<64xi32>
  tile.copy %x to %f : !tile.global<64xi32>, !tile.fragment<64xi32>
  // expected-remark @+1 {{`f` goes through shared memory, because it is indexed at run time}}
  scf.for %k = %n to %n step %n : i32 {
    tile.store %k, %f[%k] : !tile.fragment<64xi32>
  }
}

// -----

// CHECK-LABEL: @no_regular_use
// CHECK-NOT: !tile.fragment
tile.kernel @no_regular_use() threads(32) grid(1) {
  %own = tile.alloc "own" : !tile.fragment<8x8xi32>
  %row = tile.alloc "row" : !tile.fragment<8xi32>
  tile.parallel (%i, %j) in [8, 8] {
    // expected-remark @+1 {{`own` lives in shared memory, because one iteration reads what another writes}}
    %v = tile.load %own[%j, %i] : !tile.fragment<8x8xi32>
    tile.store %v, %own[%i, %j] : !tile.fragment<8x8xi32>
    // expected-remark @+1 {{`row` lives in shared memory, because several iterations write one element}}
    tile.store %i, %row[%i] : !tile.fragment<8xi32>
  }
}

// -----

// CHECK-LABEL: @one_for_each_role
// CHECK-NOT: !tile.shared
// CHECK: tile.role 0 to 32
// CHECK-NEXT: tile.copy %{{.*}} to %[[FIRST:[a-z_0-9]*]] :
// CHECK: tile.role 32 to 64
// CHECK-NOT: to %[[FIRST]] :
tile.kernel @one_for_each_role(%x: !tile.global<64xi32>) threads(64) grid(1) {
  %f = tile.alloc "f" : !tile.fragment<64xi32>
  tile.role 0 to 32 {
    tile.copy %x to %f : !tile.global<64xi32>, !tile.fragment<64xi32>
  }
  tile.role 32 to 64 {
    tile.copy %x to %f : !tile.global<64xi32>, !tile.fragment<64xi32>
  }
}

// -----

// CHECK-LABEL: @handed_from_role_to_role
// CHECK-NOT: !tile.fragment
tile.kernel @handed_from_role_to_role(%x: !tile.global<64xi32>) threads(64) grid(1) {
  %f = tile.alloc "f" : !tile.fragment<64xi32>
  tile.role 0 to 32 {
    // expected-remark @+1 {{because more than one range of threads uses it}}
    tile.copy %x to %f : !tile.global<64xi32>, !tile.fragment<64xi32>
  }
  tile.role 32 to 64 {
    tile.copy %f to %x : !tile.fragment<64xi32>, !tile.global<64xi32>
  }
}

// -----

// A transpose of another fragment, a broadcast, and a constant index into a small fragment.
// CHECK-LABEL: @registers_serve
// CHECK-NOT: !tile.shared
tile.kernel @registers_serve() threads(32) grid(1) {
  %c1 = arith.constant 1 : i32
  %a = tile.alloc "a" : !tile.fragment<8x8xi32>
  %b = tile.alloc "b" : !tile.fragment<8x8xi32>
  %row = tile.alloc "row" : !tile.fragment<8xi32>
  tile.store %c1, %row[%c1] : !tile.fragment<8xi32>
  tile.parallel (%i, %j) in [8, 8] {
    %v = tile.load %a[%j, %i] : !tile.fragment<8x8xi32>
    %w = tile.load %row[%j] : !tile.fragment<8xi32>
    %sum = arith.addi %v, %w : i32
    tile.store %sum, %b[%i, %j] : !tile.fragment<8x8xi32>
  }
}

// -----

// CHECK-LABEL: @indexed_by_thread
// CHECK: tile.alloc "common" {tile.scratch} : !tile.shared<32xi32>
tile.kernel @indexed_by_thread() threads(32) grid(1) {
  %t = tile.thread_id
  %common = tile.alloc "common" : !tile.fragment<32xi32>
  // expected-remark @+1 {{`common` lives in shared memory}}
  tile.store %t, %common[%t] : !tile.fragment<32xi32>
}

// -----

// Widened to 48 columns, the loop would have 48 times its iterations.
// CHECK-LABEL: @one_column_in_an_outer_product
// CHECK: tile.alloc "f" {tile.scratch} : !tile.shared<100x48xi32>
// CHECK-NOT: !tile.shared<100x1x72xi32>
tile.kernel @one_column_in_an_outer_product(%x: !tile.global<100x48xi32>) threads(256) grid(1) {
  %f = tile.alloc "f" : !tile.fragment<100x48xi32>
  %g = tile.alloc "g" : !tile.fragment<100x1x72xi32>
  tile.copy %x to %f : !tile.global<100x48xi32>, !tile.fragment<100x48xi32>
  // expected-remark @+1 {{`f` goes through shared memory, because the loop covers little of it}}
  tile.parallel (%i, %j, %k) in [100, 1, 72] {
    %v = tile.load %f[%i, %j] : !tile.fragment<100x48xi32>
    tile.store %v, %g[%i, %j, %k] : !tile.fragment<100x1x72xi32>
  }
}
