// RUN: tile-opt %s --split-input-file --tile-lower --verify-diagnostics -o %t

tile.kernel @no_layout() threads(32) grid(1) {
  // expected-error @below {{`tile.undef` needs a layout for its result before it is lowered to threads}}
  %a = tile.undef : tensor<4xf32>
}

// -----

tile.kernel @no_offset() threads(32) grid(1) {
  // expected-error @below {{`tile.alloc` needs an offset}}
  %s = tile.alloc "s" : !tile.shared<4xf32>
}

// -----

tile.kernel @fragment() threads(32) grid(1) {
  // expected-error @below {{a fragment buffer cannot be lowered to threads}}
  %f = tile.alloc "f" : !tile.fragment<4xf32>
}

// -----

tile.kernel @copy(%x: !tile.global<4xf32>) threads(32) grid(1) {
  // expected-error @below {{`tile.copy` cannot be lowered to threads}}
  tile.copy %x to %x : !tile.global<4xf32>, !tile.global<4xf32>
}

// -----

#spread = #tile.layout<registers = [], threads = [64: d0*1]>
#whole = #tile.layout<registers = [64: d0*1], threads = [64: all]>
tile.kernel @exchange() threads(64) grid(1) {
  %a = tile.undef : tensor<64xf32, #spread>
  // expected-error @below {{`tile.convert` would move elements between threads}}
  %b = tile.convert %a : tensor<64xf32, #spread> -> tensor<64xf32, #whole>
}

// -----

#spread = #tile.layout<registers = [], threads = [32: d0*1]>
tile.kernel @extract() threads(32) grid(1) {
  %a = tile.undef : tensor<32xf32, #spread>
  // expected-error @below {{`tile.extract` needs a layout in which every thread holds the element}}
  %b = tile.extract %a[0] : tensor<32xf32, #spread>
}

// -----

tile.kernel @chosen_buffer(%x: !tile.global<4xf32>, %y: !tile.global<4xf32>, %which: i1) threads(32) grid(1) {
  // expected-error @below {{a buffer cannot be passed on by a loop, a branch or a select}}
  %z = arith.select %which, %x, %y : !tile.global<4xf32>
}

// -----

tile.kernel @fp8(%x: f8E5M2) threads(32) grid(1) {
  // expected-error @below {{`arith.addf` does not work on 8-bit floats}}
  %y = arith.addf %x, %x : f8E5M2
}

// -----

tile.kernel @ragged_range() threads(128) grid(1) {
  tile.role 16 to 80 {
    // expected-error @below {{threads 16 to 79 need a barrier, but are neither whole warps nor within one warp}}
    tile.sync
  }
}

// -----

tile.kernel @no_such_barrier() threads(128) grid(1) {
  %c16 = arith.constant 16 : i32
  // expected-error @below {{a named barrier's id is from 0 to 15}}
  tile.sync id %c16
}

// -----

tile.kernel @part_of_a_warp() threads(128) grid(1) {
  %c1 = arith.constant 1 : i32
  // expected-error @below {{a named barrier counts whole warps, not 48 threads}}
  tile.sync id %c1 {count = 48}
}

// -----

module attributes {tile.target = "sm_80"} {
  tile.kernel @too_old() threads(128) grid(1) {
    // expected-error @below {{`tile.cluster_sync` needs sm_90a or later, but the target is sm_80}}
    tile.cluster_sync
  }
}

// -----

module attributes {tile.target = "sm_100a"} {
  tile.kernel @too_new() threads(128) grid(1) {
    // expected-error @below {{wgmma needs sm_90a, but the target is sm_100a}}
    tile.mma_wait 0
  }
}

// -----

tile.kernel @too_many_ranges() threads(512) grid(1) {
  tile.role 0 to 64 { tile.sync }
  tile.role 32 to 96 { tile.sync }
  tile.role 64 to 128 { tile.sync }
  tile.role 96 to 160 { tile.sync }
  tile.role 128 to 192 { tile.sync }
  tile.role 160 to 224 { tile.sync }
  tile.role 192 to 256 { tile.sync }
  tile.role 224 to 288 { tile.sync }
  tile.role 256 to 320 { tile.sync }
  tile.role 288 to 352 { tile.sync }
  tile.role 320 to 384 { tile.sync }
  tile.role 352 to 416 { tile.sync }
  tile.role 384 to 448 { tile.sync }
  tile.role 416 to 480 { tile.sync }
  tile.role 448 to 512 { tile.sync }
  // A range that has a barrier already needs no other.
  tile.role 0 to 64 { tile.sync }
  // expected-error @below {{no named barrier is left for threads 0 to 95}}
  tile.role 0 to 96 { tile.sync }
}

// -----

#sums = #tile.layout<registers = [2: d1*1, 2: d0*8], threads = [4: d1*2, 8: d0*1]>
tile.kernel @exact_floats() threads(32) grid(1) {
  %a = tile.alloc "a" {offset = 0} : !tile.shared<16x8xf32>
  %b = tile.alloc "b" {offset = 512} : !tile.shared<8x8xf32>
  // expected-error @below {{tensor cores truncate float32 operands, which needs `tf32`}}
  %c = tile.gemm %a, %b via "mma" : !tile.shared<16x8xf32>, !tile.shared<8x8xf32> -> tensor<16x8xf32, #sums>
}

// -----

#rows = #tile.layout<registers = [8: d0*2], threads = [32: d1*1, 2: d0*1]>
tile.kernel @interleaved_warps(%x: !tile.global<16x32xf32> {tile.aligned}) threads(64) grid(1) {
  %s = tile.alloc "s" {offset = 0, swizzle = 128} : !tile.shared<2x1x8x32xf32>
  %a = tile.undef : tensor<16x32xf32, #rows>
  // expected-error @below {{the warps do not hold this tile in whole 8x32 boxes}}
  tile.write %a to %x through(%s : !tile.shared<2x1x8x32xf32>) : tensor<16x32xf32, #rows>, !tile.global<16x32xf32>
}

// -----

#sums = #tile.layout<registers = [2: d1*1, 2: d0*8], threads = [4: d1*2, 8: d0*1]>
tile.kernel @blocking_tcgen05() threads(32) grid(1) {
  %a = tile.alloc "a" {offset = 0} : !tile.shared<16x16xf16>
  %b = tile.alloc "b" {offset = 512} : !tile.shared<16x8xf16>
  // expected-error @below {{a tcgen05 product must become a `tile.tensor_mma`}}
  %c = tile.gemm %a, %b via "tcgen05" : !tile.shared<16x16xf16>, !tile.shared<16x8xf16> -> tensor<16x8xf32, #sums>
}
