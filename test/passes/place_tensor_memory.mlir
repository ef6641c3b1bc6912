// RUN: tile-opt %s --target sm_100a --split-input-file --tile-place-tensor-memory --tile-acquire-tensor-memory --tile-insert-barriers | FileCheck %s

#wide = #tile.layout<registers = [2: d1*1, 2: d0*8, 16: d1*8], threads = [4: d1*2, 8: d0*1, 4: d0*32, 2: d0*16]>
!tile = tensor<128x128xf32, #wide>
!sums = !tile.tmem<128x128xf32>

// CHECK-LABEL: @take_turns
// CHECK: %[[BASE:.+]] = tile.tensor_acquire 128
// CHECK: tile.tensor_view "first" %[[BASE]] offset 0
// CHECK: tile.tensor_view "second" %[[BASE]] offset 0
// CHECK: tile.write
// CHECK-NEXT: tile.read
// CHECK-NEXT: tile.sync
// CHECK-NEXT: tile.write
// CHECK-NEXT: tile.tensor_free 128 at %[[BASE]]
tile.kernel @take_turns() threads(256) grid(1) {
  %first = tile.alloc "first" : !sums
  %second = tile.alloc "second" : !sums
  %t = tile.undef : !tile
  tile.write %t to %first : !tile, !sums
  %u = tile.read %first : !sums -> !tile
  tile.write %u to %second : !tile, !sums
}

// -----

#narrow = #tile.layout<registers = [2: d1*1, 2: d0*8, 8: d1*8], threads = [4: d1*2, 8: d0*1, 4: d0*16]>
!a = !tile.tmem<64x64xf16>

// CHECK-LABEL: @live_together
// CHECK: tile.tensor_acquire 128
// CHECK: tile.tensor_view "a" %{{.+}} offset 64
// CHECK: tile.write
// CHECK-NEXT: tile.sync
// CHECK-NEXT: tile.role 32 to 64
tile.kernel @live_together(%keep: i1) threads(128) grid(1) {
  %a = tile.alloc "a" : !a
  %b = tile.alloc "b" : !tile.shared<64x64xf16>
  %d = tile.alloc "d" : !tile.tmem<64x64xf32>
  %t = tile.undef : tensor<64x64xf16, #narrow>
  tile.write %t to %a : tensor<64x64xf16, #narrow>, !a
  tile.role 32 to 64 {
    tile.tensor_mma %a, %b into %d if %keep : !a, !tile.shared<64x64xf16>, !tile.tmem<64x64xf32>
  }
}

// -----

// CHECK-LABEL: @unused
// CHECK-NOT: tile.tensor_acquire
tile.kernel @unused() threads(128) grid(1) {
  %d = tile.alloc "d" : !tile.tmem<64x64xf32>
}
