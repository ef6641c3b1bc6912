// RUN: %roundtrip | FileCheck %s

// CHECK-LABEL: tile.kernel @products(
// CHECK-SAME: %[[KEEP:[^:]+]]: i1, %[[I:[^:]+]]: i32
tile.kernel @products(%keep: i1, %i: i32) threads(128) grid(2) {
  %mailbox = tile.alloc "mailbox" : !tile.shared<1xi32>
  %a = tile.alloc "a" : !tile.shared<128x64xi8>
  %words = tile.alloc "words" : !tile.shared<128xi32>
  // CHECK: %[[BASE:.+]] = tile.tensor_acquire 512 through %mailbox {pair}
  // CHECK: %[[D:.+]] = tile.tensor_view "d" %[[BASE]] offset 0 : !tile.tmem<128x256xf32>
  // CHECK: %[[S:.+]] = tile.tensor_view "s" %[[BASE]] offset 256
  %base = tile.tensor_acquire 512 through %mailbox {pair} : !tile.shared<1xi32>
  %d = tile.tensor_view "d" %base offset 0 : !tile.tmem<128x256xf32>
  %s = tile.tensor_view "s" %base offset 256 : !tile.tmem<128x4xi32>
  // CHECK: tile.tensor_copy %words to %[[S]]
  // CHECK: tile.tensor_mma %a, %a into %[[D]] if %[[KEEP]] scales(%[[S]], %[[S]] : {{.*}}) from %[[I]]
  // CHECK: tile.tensor_commit %done[%[[I]]] {everywhere, pair}
  // CHECK: tile.tensor_free 512 at %[[BASE]] {pair}
  %done = tile.alloc_barriers "done" arrivals [1] : !tile.barriers<1>
  tile.tensor_copy %words to %s : !tile.shared<128xi32>, !tile.tmem<128x4xi32>
  tile.tensor_mma %a, %a into %d if %keep
      scales(%s, %s : !tile.tmem<128x4xi32>, !tile.tmem<128x4xi32>) from %i
      {pair, scale_blocks = array<i64: 16, 16>, transpose_b}
      : !tile.shared<128x64xi8>, !tile.shared<128x64xi8>, !tile.tmem<128x256xf32>
  tile.tensor_commit %done[%i] {everywhere, pair} : !tile.barriers<1>
  tile.tensor_free 512 at %base {pair}
}

// CHECK-LABEL: tile.kernel @instructions(
tile.kernel @instructions(%x: !tile.global<?x64xf16>, %v: f32) threads(32) grid(1) {
  // CHECK: %[[MAP:.+]] = tile.tensor_map %{{.+}} box [8, 64] swizzle 128
  // CHECK: tile.ptx "mov.b32 $1, $2;"(%{{.+}}, %[[MAP]]) {needs = "tma", tied = 1 : i64} : (f32, i64) -> (f32, i32)
  %map = tile.tensor_map %x box [8, 64] swizzle 128 : !tile.global<?x64xf16>
  %two:2 = tile.ptx "mov.b32 $1, $2;"(%v, %map) {needs = "tma", tied = 1} : (f32, i64) -> (f32, i32)
}
