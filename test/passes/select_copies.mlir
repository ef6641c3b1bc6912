// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-select-copies | FileCheck %s

!far = !tile.global<256xf32>
!near = !tile.shared<256xf32>

// CHECK-LABEL: @rows
// CHECK: tile.copy {{.*}} via "bulk"
// CHECK: tile.copy {{.*}} via "tma"
// CHECK: tile.copy {{.*}} via "threads"
// CHECK: tile.copy {{.*}} via "tma"
// CHECK-COUNT-3: tile.copy {{.*}} via "threads"
tile.kernel @rows(%x: !tile.global<1000xf32> {tile.aligned}, %y: !far, %n: i32) threads(32) grid(4) {
  %c0 = arith.constant 0 : i32
  %c256 = arith.constant 256 : i32
  %b = tile.block_id 0
  %start = arith.muli %b, %c256 : i32
  %anywhere = arith.muli %n, %c256 : i32
  %s = tile.alloc "s" {swizzle = 0} : !near
  %inside = tile.slice %x[%c0] along [0] : !tile.global<1000xf32> -> !far
  %tail = tile.slice %x[%start] along [0] : !tile.global<1000xf32> -> !far
  %odd = tile.slice %x[%b] along [0] : !tile.global<1000xf32> -> !far
  %signed = tile.slice %x[%anywhere] along [0] : !tile.global<1000xf32> -> !far
  // expected-remark @+1 {{one bulk copy}}
  tile.copy %s to %inside : !near, !far
  // expected-remark @+1 {{TMA, with a tensor map}}
  tile.copy %s to %tail : !near, !far
  // expected-remark @+1 {{its start along a row of `argument 0` may not be a multiple of 16 bytes}}
  tile.copy %odd to %s : !far, !near
  // expected-remark @+1 {{TMA, with a tensor map}}
  tile.copy %s to %signed : !near, !far
  tile.role 0 to 1 {
    // expected-remark @+1 {{a TMA store cannot start at a negative position}}
    tile.copy %s to %signed : !near, !far
  }
  // expected-remark @+1 {{the address or a run-time stride of `argument 1` is not a multiple of 16 bytes}}
  tile.copy %y to %s : !far, !near
  tile.copy %inside to %s via "threads" : !far, !near
}

// -----

module attributes {tile.disable = ["tma"]} {
  tile.kernel @turned_off(%x: !tile.global<256xf32> {tile.aligned}) threads(32) grid(1) {
    %s = tile.alloc "s" {swizzle = 0} : !tile.shared<256xf32>
    // expected-remark @+1 {{the threads copy, because TMA is turned off}}
    tile.copy %x to %s : !tile.global<256xf32>, !tile.shared<256xf32>
  }
}

// -----

module attributes {tile.target = "sm_80"} {
  tile.kernel @no_tma(%x: !tile.global<256xf32> {tile.aligned}) threads(32) grid(1) {
    %s = tile.alloc "s" {swizzle = 0} : !tile.shared<256xf32>
    // expected-error @+2 {{TMA cannot make this copy}}
    // expected-note @+1 {{sm_80 has no TMA}}
    tile.tma_store %s to %x : !tile.shared<256xf32>, !tile.global<256xf32>
  }
}

// -----

tile.kernel @every_broken_rule(%x: !tile.global<8x6xf16> {tile.name = "x"}, %row: i64) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %s = tile.alloc "s" {swizzle = 0} : !tile.shared<4x12xf16>
  %part = tile.slice %x[%row : i64, %c0] along [0, 1] : !tile.global<8x6xf16> -> !tile.global<4x12xf16>
  // expected-error @+6 {{TMA cannot make this copy}}
  // expected-note @+5 {{the address or a run-time stride of `x` is not a multiple of 16 bytes}}
  // expected-note @+4 {{dimension 0 of `x` has a stride of 12 bytes, not a positive multiple of 16}}
  // expected-note @+3 {{its position in `x` may not fit 32 bits}}
  // expected-note @+2 {{rows of `x` have 12 bytes, and a store is clipped only at multiples of 16}}
  // expected-note @+1 {{the 4x12 part of `s` cannot be cut into at most 64 dense boxes}}
  tile.tma_store %s to %part : !tile.shared<4x12xf16>, !tile.global<4x12xf16>
}

// -----

!far = !tile.global<64xf32>
!near = !tile.shared<64xf32>

tile.kernel @more_broken_rules(%x: !tile.global<40xf32> {tile.aligned, tile.name = "x", tile.strides = array<i64: 2>, tile.fill = 1.0 : f32}, %n: i32) threads(32) grid(1) {
  %c0 = arith.constant 0 : i32
  %s = tile.alloc "s" {swizzle = 0} : !tile.shared<128xf32>
  %from = tile.slice %x[%c0] along [0] : !tile.global<40xf32> -> !far
  %to = tile.slice %s[%n] along [0] : !tile.shared<128xf32> -> !near
  // expected-error @+4 {{TMA cannot make this copy}}
  // expected-note @+3 {{it does not run along a contiguous last dimension of `x`}}
  // expected-note @+2 {{TMA fills with zeros, but `x` has another padding value}}
  // expected-note @+1 {{its start in `s` may not be 128-byte aligned}}
  tile.copy %from to %to via "tma" : !far, !near
}
