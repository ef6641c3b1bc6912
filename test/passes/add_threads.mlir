// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-add-threads | FileCheck %s

// CHECK-LABEL: @would_spill
// CHECK-SAME: threads(256)
// expected-remark @+1 {{the block gets 256 threads}}
tile.kernel @would_spill(%x: !tile.global<128x256xf32>) threads(128) grid(1000) {
  %t = tile.read %x : !tile.global<128x256xf32> -> tensor<128x256xf32>
  tile.write %t to %x : tensor<128x256xf32>, !tile.global<128x256xf32>
}

// -----

// CHECK-LABEL: @fits
// CHECK-SAME: threads(128)
tile.kernel @fits(%x: !tile.global<128x128xf32>) threads(128) grid(1000) {
  %t = tile.read %x : !tile.global<128x128xf32> -> tensor<128x128xf32>
  tile.write %t to %x : tensor<128x128xf32>, !tile.global<128x128xf32>
}

// -----

// CHECK-LABEL: @alone_on_its_sm
// CHECK-SAME: threads(256)
// expected-remark @+1 {{it has an SM to itself}}
tile.kernel @alone_on_its_sm(%x: !tile.global<128x128xf32>) threads(128) grid(8) {
  %t = tile.read %x : !tile.global<128x128xf32> -> tensor<128x128xf32>
  tile.write %t to %x : tensor<128x128xf32>, !tile.global<128x128xf32>
}

// -----

// CHECK-LABEL: @counts_its_threads
// CHECK-SAME: threads(128)
// expected-remark @+1 {{no more can join}}
tile.kernel @counts_its_threads(%x: !tile.global<128x256xf32>, %y: !tile.global<?xi32>) threads(128) grid(1000) {
  %t = tile.read %x : !tile.global<128x256xf32> -> tensor<128x256xf32>
  %me = tile.thread_id
  tile.store %me, %y[%me] : !tile.global<?xi32>
  tile.write %t to %x : tensor<128x256xf32>, !tile.global<128x256xf32>
}
