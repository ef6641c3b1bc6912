// RUN: tile-opt %s --split-input-file --tile-forward-tiles | FileCheck %s

!buffer = !tile.shared<64x64xf16>
!tile = tensor<64x64xf16>
!sums = tensor<64x64xf32>

// CHECK-LABEL: @read_back
// CHECK-NOT: "stop"
// CHECK: %[[P:.*]] = tile.read %arg0
// CHECK-NEXT: scf.if
// CHECK-NEXT: tile.gemm %[[P]],
// CHECK: tile.write %[[P]] to %arg0
tile.kernel @read_back(%x: !tile.global<64x64xf16>, %live: i1) threads(128) grid(1) {
  %b = tile.alloc "b" : !buffer
  %stop = tile.alloc "stop" : !buffer
  %p = tile.read %x : !tile.global<64x64xf16> -> !tile
  tile.write %p to %stop : !tile, !buffer
  scf.if %live {
    %d = tile.gemm %stop, %b : !buffer, !buffer -> !sums
  }
  %again = tile.read %stop : !buffer -> !tile
  tile.write %again to %x : !tile, !tile.global<64x64xf16>
}

// Both warpgroups need every row, and a loop would keep the tile in registers throughout.
// CHECK-LABEL: @needed_in_memory
// CHECK: tile.gemm %rows,
// CHECK: tile.gemm %kept,
tile.kernel @needed_in_memory(%x: !tile.global<64x64xf16>, %n: i32) threads(256) grid(1) {
  %b = tile.alloc "b" : !buffer
  %rows = tile.alloc "rows" : !buffer
  %p = tile.read %x : !tile.global<64x64xf16> -> !tile
  tile.write %p to %rows : !tile, !buffer
  %d = tile.gemm %rows, %b : !buffer, !buffer -> !sums
  tile.role 0 to 128 {
    %kept = tile.alloc "kept" : !buffer
    %q = tile.read %x : !tile.global<64x64xf16> -> !tile
    tile.write %q to %kept : !tile, !buffer
    scf.for %k = %n to %n step %n : i32 {
      %e = tile.gemm %kept, %b : !buffer, !buffer -> !sums
    }
  }
}

// CHECK-LABEL: @too_few_registers
// CHECK: tile.gemm %wide,
tile.kernel @too_few_registers(%x: !tile.global<64x512xf16>) threads(128) grid(1) {
  %b = tile.alloc "b" : !tile.shared<512x256xf16>
  %wide = tile.alloc "wide" : !tile.shared<64x512xf16>
  %p = tile.read %x : !tile.global<64x512xf16> -> tensor<64x512xf16>
  tile.write %p to %wide : tensor<64x512xf16>, !tile.shared<64x512xf16>
  %d = tile.gemm %wide, %b : !tile.shared<64x512xf16>, !tile.shared<512x256xf16> -> tensor<64x256xf32>
}

// The second copy stays: after the barrier, other threads may change the buffer.
// CHECK-LABEL: @copies
// CHECK: tile.alloc
// CHECK-NEXT: tile.gemm %a, %a
// CHECK-NEXT: %[[HELD:.*]] = tile.read %a
// CHECK: tile.gemm %[[HELD]], %a
tile.kernel @copies() threads(128) grid(1) {
  %a = tile.alloc "a" : !buffer
  %first = tile.read %a : !buffer -> !tile
  %named = tile.name %first "held" : !tile
  %d = tile.gemm %named, %a : !tile, !buffer -> !sums
  %second = tile.read %a : !buffer -> !tile
  tile.sync
  %e = tile.gemm %second, %a : !tile, !buffer -> !sums
}
