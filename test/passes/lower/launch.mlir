// RUN: tile-opt %s --split-input-file --tile-lower | FileCheck %s

// A persistent kernel gets its logical grid as a parameter.
// CHECK: blocks_per_sm = 2 : i64
// CHECK-SAME: dependent_launch = false
// CHECK-SAME: {argument = 1 : i64, box = [], dim = 0 : i64, dims = [], kind = "pointer"
// CHECK-SAME: {argument = 0 : i64, box = [], dim = 1 : i64, dims = [], kind = "grid"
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

// -----

// Buffers that overlap name the lines that read them. Scratch names its readers' users too.
// CHECK: name = "own"{{.*}}read_at = {{\[\[}}"k.py", 1, 1]]
// CHECK-SAME: name = "scratch"{{.*}}read_at = {{\[\[}}"k.py", 3, 1], ["k.py", 4, 1]]
#rows = #tile.layout<registers = [4: d1*1, 8: d1*4], threads = [32: d0*1]>
tile.kernel @overlaid(%out: !tile.global<32x32xf32>) threads(32) grid(1) {
  %own = tile.alloc "own" {offset = 0} : !tile.shared<32x32xf32>
  %scratch = tile.alloc "scratch" {offset = 0, tile.scratch} : !tile.shared<32x32xf32>
  %a = tile.read %own : !tile.shared<32x32xf32> -> tensor<32x32xf32, #rows> loc("k.py":1:1)
  tile.write %a to %out : tensor<32x32xf32, #rows>, !tile.global<32x32xf32> loc("k.py":2:1)
  %c = tile.read %scratch : !tile.shared<32x32xf32> -> tensor<32x32xf32, #rows> loc("k.py":3:1)
  tile.write %c to %out : tensor<32x32xf32, #rows>, !tile.global<32x32xf32> loc("k.py":4:1)
}
