// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-form-fetches | FileCheck %s

// The slot is given back after its last use. A load outside the loop gets a ring of one slot.
// CHECK-LABEL: @streams
// CHECK-DAG: %[[RING:.*]] = tile.alloc "row" {{.*}}tile.ring} : !tile.shared<3x64xf32>
// CHECK-DAG: %[[ONCE:.*]] = tile.alloc "bias" {{.*}}tile.ring} : !tile.shared<1x64xf32>
// CHECK: tile.fetch %[[ONCE]]
// CHECK: scf.for
// CHECK: %[[SLOT:.*]] = tile.fetch %[[RING]]
// CHECK: tile.load %[[SLOT]]
// CHECK-NEXT: tile.release %[[RING]]
// CHECK: tile.release %[[ONCE]]
tile.kernel @streams(%x: !tile.global<8x64xf32>, %b: !tile.global<64xf32>, %y: !tile.global<8xf32>) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %row = tile.alloc "row" : !tile.shared<64xf32>
  %bias = tile.alloc "bias" : !tile.shared<64xf32>
  tile.copy %b to %bias via "tma" : !tile.global<64xf32>, !tile.shared<64xf32>
  scf.for %k = %c0 to %c8 step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [1] : !tile.global<8x64xf32> -> !tile.global<64xf32>
    tile.copy %from to %row via "tma" : !tile.global<64xf32>, !tile.shared<64xf32>
    %v = tile.load %row[%k] : !tile.shared<64xf32>
    %w = tile.load %bias[%k] : !tile.shared<64xf32>
    %sum = arith.addf %v, %w : f32
    tile.store %sum, %y[%k] : !tile.global<8xf32>
  } {tile.stages = 3}
}

// -----

// CHECK-LABEL: @stays_in_order
// CHECK-NOT: tile.fetch
tile.kernel @stays_in_order(%x: !tile.global<8x64xf32>, %y: !tile.global<8x64xf32>) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %late = tile.alloc "late" : !tile.shared<64xf32>
  %own = tile.alloc "own" : !tile.shared<64xf32>
  %half = tile.alloc "half" : !tile.shared<2x64xf32>
  %picked = tile.alloc "picked" : !tile.shared<64xf32>
  %order = tile.alloc "order" : !tile.shared<8xi32>
  scf.for %k = %c0 to %c8 step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [1] : !tile.global<8x64xf32> -> !tile.global<64xf32>
    %v = tile.load %late[%k] : !tile.shared<64xf32>
    // expected-remark @+1 {{may need it after its iteration has ended}}
    tile.copy %from to %late via "tma" : !tile.global<64xf32>, !tile.shared<64xf32>

    tile.store %v, %y[%k, %k] : !tile.global<8x64xf32>
    %written = tile.slice %y[%k, %c0] along [1] : !tile.global<8x64xf32> -> !tile.global<64xf32>
    // expected-remark @+1 {{the kernel may write}}
    tile.copy %written to %own via "tma" : !tile.global<64xf32>, !tile.shared<64xf32>

    %part = tile.slice %half[%k, %c0] along [1] : !tile.shared<2x64xf32> -> !tile.shared<64xf32>
    // expected-remark @+1 {{it may fill only part of `half`}}
    tile.copy %from to %part via "tma" : !tile.global<64xf32>, !tile.shared<64xf32>

    %n = tile.load %order[%k] : !tile.shared<8xi32>
    %chosen = tile.slice %x[%n, %c0] along [1] : !tile.global<8x64xf32> -> !tile.global<64xf32>
    // expected-remark @+1 {{where or whether it loads depends on the value computed at}}
    tile.copy %chosen to %picked via "tma" : !tile.global<64xf32>, !tile.shared<64xf32>
  } {tile.stages = 2}
}

// -----

// The last read may need either copy, so the inner one goes into the outer one's slot, in order.
// CHECK-LABEL: @nested_copies
// CHECK: %[[SLOT:.*]] = tile.fetch
// CHECK: scf.if
// CHECK-NEXT: tile.copy %{{.*}} to %[[SLOT]]
// CHECK: tile.release
tile.kernel @nested_copies(%x: !tile.global<64xf64>, %y: !tile.global<64xf64>, %n: i32, %again: i1) threads(32) grid(1) {
  %c1 = arith.constant 1 : i32
  %row = tile.alloc "row" : !tile.shared<64xf64>
  scf.for %k = %c1 to %n step %c1 : i32 {
    tile.copy %x to %row via "tma" : !tile.global<64xf64>, !tile.shared<64xf64>
    scf.if %again {
      // expected-remark @+1 {{the load of `row` stays in order}}
      tile.copy %y to %row via "tma" : !tile.global<64xf64>, !tile.shared<64xf64>
      %v = tile.load %row[%k] : !tile.shared<64xf64>
      tile.print "%f", %v : f64
    }
    %last = tile.load %row[%c1] : !tile.shared<64xf64>
    tile.print "%f", %last : f64
  } {tile.stages = 2}
}

// -----

// A peeled iteration takes a slot of the loop's ring, and gives it back before the loop.
// CHECK-LABEL: @peeled
// CHECK: %[[FIRST:.*]] = tile.fetch %[[RING:[a-z_0-9]+]]
// CHECK: tile.load %[[FIRST]]
// CHECK-NEXT: tile.release %[[RING]]
// CHECK: scf.for
// CHECK: %[[SLOT:.*]] = tile.fetch %[[RING]]
// CHECK: tile.load %[[SLOT]]
// CHECK-NEXT: tile.release %[[RING]]
// CHECK-NOT: tile.release
tile.kernel @peeled(%x: !tile.global<64xf64>, %y: !tile.global<64xf64>, %n: i32) threads(32) grid(1) {
  %c1 = arith.constant 1 : i32
  %row = tile.alloc "row" : !tile.shared<64xf64>
  tile.copy %x to %row via "tma" : !tile.global<64xf64>, !tile.shared<64xf64>
  %first = tile.load %row[%c1] : !tile.shared<64xf64>
  scf.for %k = %c1 to %n step %c1 : i32 {
    tile.copy %y to %row via "tma" : !tile.global<64xf64>, !tile.shared<64xf64>
    %v = tile.load %row[%k] : !tile.shared<64xf64>
    tile.print "%f %f", %first, %v : f64, f64
  } {tile.stages = 2}
}

// -----

// A copy and a gather together replace the buffer. Without the last row, they do not.
// CHECK-LABEL: @parts
// CHECK: tile.fetch
// CHECK-NEXT: ^bb0(%[[INTO:.+]]: !tile.shared<4x64xf32>)
// CHECK: tile.copy
// CHECK: tile.store %{{.+}}, %[[INTO]]
// CHECK: tile.release
// CHECK-NOT: tile.fetch
tile.kernel @parts(%x: !tile.global<8x64xf32>, %order: !tile.global<8xi32>, %y: !tile.global<4x64xf32>, %n: i32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %a = tile.alloc "a" : !tile.shared<4x64xf32>
  %b = tile.alloc "b" : !tile.shared<4x64xf32>
  scf.for %k = %c1 to %n step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [1] : !tile.global<8x64xf32> -> !tile.global<64xf32>
    %top = tile.slice %a[%c0, %c0] along [1] : !tile.shared<4x64xf32> -> !tile.shared<64xf32>
    tile.copy %from to %top via "tma" : !tile.global<64xf32>, !tile.shared<64xf32>
    tile.parallel (%i, %j) in [3, 64] {
      %r = tile.load %order[%i] : !tile.global<8xi32>
      %v = tile.load %x[%r, %j] : !tile.global<8x64xf32>
      %below = arith.addi %i, %c1 : i32
      tile.store %v, %a[%below, %j] : !tile.shared<4x64xf32>
    }
    tile.copy %a to %b via "threads" : !tile.shared<4x64xf32>, !tile.shared<4x64xf32>
    %w = tile.load %b[%c0, %c0] : !tile.shared<4x64xf32>
    // expected-remark @+1 {{it may fill only part of `b`}}
    tile.parallel (%i, %j) in [3, 64] {
      %v = tile.load %x[%i, %j] : !tile.global<8x64xf32>
      tile.store %v, %b[%i, %j] : !tile.shared<4x64xf32>
    }
    tile.copy %b to %y via "threads" : !tile.shared<4x64xf32>, !tile.global<4x64xf32>
  } {tile.stages = 2}
}

// -----

// An iteration that overwrites what it has loaded keeps its slot for that.
// CHECK-LABEL: @reused_slot
// CHECK: %[[SLOT:.+]] = tile.fetch
// CHECK-NOT: tile.fetch
// CHECK: tile.write %{{.+}} to %[[SLOT]]
// CHECK: tile.copy %[[SLOT]]
// CHECK-NEXT: tile.release
tile.kernel @reused_slot(%x: !tile.global<8x64xf32>, %y: !tile.global<64xf32>, %n: i32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %a = tile.alloc "a" : !tile.shared<64xf32>
  scf.for %k = %c0 to %n step %c1 : i32 {
    %from = tile.slice %x[%k, %c0] along [1] : !tile.global<8x64xf32> -> !tile.global<64xf32>
    tile.copy %from to %a via "tma" : !tile.global<64xf32>, !tile.shared<64xf32>
    %first = tile.load %a[%c0] : !tile.shared<64xf32>
    %all = tile.splat %first : tensor<64xf32>
    tile.write %all to %a : tensor<64xf32>, !tile.shared<64xf32>
    tile.copy %a to %y via "threads" : !tile.shared<64xf32>, !tile.global<64xf32>
  } {tile.stages = 2}
}
