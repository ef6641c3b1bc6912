// RUN: tile-opt %s --split-input-file --tile-lower --canonicalize | FileCheck %s

// Roles that share no thread are the sides of one branch on the warp's number.
// CHECK-LABEL: llvm.func @exclusive
// CHECK-SAME: nvvm.maxnreg = 232 : i32, nvvm.maxntid = array<i32: 256, 1, 1>, nvvm.minctasm = 1
// CHECK: %[[WARP:.*]] = nvvm.shfl.sync idx
// CHECK: %[[LOW:.*]] = arith.cmpi slt, %[[WARP]], %c4_i32
// CHECK: scf.if %[[LOW]] {
// CHECK-NEXT: nvvm.setmaxregister increase 232
// CHECK-NEXT: nvvm.barrier id = %c1_i32 number_of_threads = %c128_i32
// CHECK-NEXT: } else {
// CHECK-NEXT: nvvm.setmaxregister decrease 40
// CHECK-NEXT: nvvm.barrier id = %c2_i32 number_of_threads = %c128_i32
// CHECK-NEXT: }
// CHECK-NEXT: nvvm.barrier0
tile.kernel @exclusive() threads(256) grid(1) {
  tile.role 0 to 128 {
    tile.set_registers 232 {increase}
    tile.sync
  }
  tile.role 128 to 256 {
    tile.set_registers 40
    tile.sync
  }
  tile.sync
}

// -----

// Roles that overlap run one after the other. Within a warp, a barrier names its lanes.
// CHECK-LABEL: llvm.func @overlapping
// CHECK: scf.if
// CHECK-NEXT: nvvm.bar.warp.sync %c65535_i32
// CHECK-NOT: else
// CHECK: scf.if
// CHECK-NEXT: nvvm.bar.warp.sync %c-256_i32
tile.kernel @overlapping() threads(64) grid(1) {
  tile.role 0 to 16 {
    tile.sync
  }
  tile.role 8 to 32 {
    tile.sync
  }
}

// -----

// CHECK-LABEL: llvm.func @by_id
// CHECK: nvvm.barrier.arrive id = %c2_i32 number_of_threads = %c96_i32
tile.kernel @by_id() threads(64) grid(1) {
  %c2 = arith.constant 2 : i32
  tile.sync id %c2 {count = 96, no_wait}
}
