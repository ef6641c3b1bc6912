// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-inline-cuda | FileCheck %s

// CHECK-LABEL: @arithmetic
// CHECK: llvm.inline_asm "{{.*}}mul.hi.u32
// CHECK-NOT: tile.call
tile.kernel @arithmetic(%x: !tile.global<i32>, %a: i32) threads(32) grid(1) {
  %y = tile.call "__umulhi"(%a, %a) ["unsigned", "unsigned", "unsigned"] : (i32, i32) -> i32
  tile.store %y, %x[] : !tile.global<i32>
}

// -----

// Only the element that changes is stored again.
// CHECK-LABEL: @through_a_pointer
// CHECK-NOT: tile.load
// CHECK: %[[NEW:.*]] = tile.ptx "{{.*}}ld.global
// CHECK: tile.store %[[NEW]]
// CHECK-NOT: tile.store
tile.kernel @through_a_pointer(%x: !tile.global<i32>) threads(32) grid(1) {
  tile.cuda_source "__device__ void get(int *to, int *from) { to[1] = *from; }"
  %c1 = arith.constant 1 : i32
  %row = tile.alloc "row" : !tile.local<4xi32>
  %to = tile.address %row[%c1] : !tile.local<4xi32> -> i32
  %from = tile.address %x[] : !tile.global<i32> -> i64
  tile.call "get"(%to, %from) ["int*", "int*"] : (i32, i64) -> ()
}

// -----

// CHECK-LABEL: @never_called
// CHECK-NOT: tile.cuda_source
tile.kernel @never_called() threads(32) grid(1) {
  tile.cuda_source "not C++"
}

// -----

tile.kernel @too_few_types(%a: i32) threads(32) grid(1) {
  // expected-error @below {{needs a type for each operand and result}}
  tile.call "f"(%a) [] : (i32) -> ()
}

// -----

tile.kernel @address_of_a_register() threads(32) grid(1) {
  %v = tile.alloc "v" : !tile.local<i32>
  // expected-error @below {{names registers, which have no address}}
  %p = tile.address %v[] : !tile.local<i32> -> i32
  tile.ptx "ld.local.b32 %r, [$0];"(%p) : (i32) -> ()
}
