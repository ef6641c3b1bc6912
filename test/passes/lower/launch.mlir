// RUN: tile-opt %s --split-input-file --tile-lower | FileCheck %s

// A persistent kernel gets its logical grid as a parameter.
// CHECK: blocks_per_sm = 2 : i64
// CHECK-SAME: dependent_launch = false
// CHECK-SAME: {argument = 1 : i64, box = [], dim = 0 : i64, kind = "pointer"
// CHECK-SAME: {argument = 0 : i64, box = [], dim = 1 : i64, kind = "grid"
// CHECK-SAME: persistent = true
// CHECK-SAME: written = [1]
// CHECK: llvm.func @walker(%{{.*}}: !llvm.ptr<1> {llvm.align = 4 : i64}, %{{.*}}: i32)
tile.kernel @walker(%unused: !tile.global<8xi32>, %y: !tile.global<8xi32>) threads(32) grid(4, ?) attributes {tile.blocks_per_sm = 2} {
  %worker = tile.worker_id
  %rows = tile.grid_size 1
  tile.store %rows, %y[%worker] : !tile.global<8xi32>
}

// -----

// The kernel before may still write, so no load may move above the wait.
// CHECK: dependent_launch = true
// CHECK: nvvm.griddepcontrol wait
// CHECK-NOT: invariant
tile.kernel @early(%x: !tile.global<i32>, %y: !tile.global<i32>) threads(1) grid(1) {
  nvvm.griddepcontrol wait
  %a = tile.load %x[] : !tile.global<i32>
  tile.store %a, %y[] : !tile.global<i32>
}

// -----

// On sm_80 no kernel starts early.
// CHECK: dependent_launch = false
// CHECK: llvm.func @in_order
// CHECK-NOT: nvvm.griddepcontrol
module attributes {tile.target = "sm_80"} {
  tile.kernel @in_order() threads(1) grid(1) {
    nvvm.griddepcontrol wait
    nvvm.griddepcontrol launch_dependents
  }
}
