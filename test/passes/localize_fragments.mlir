// RUN: tile-opt %s --verify-diagnostics --tile-localize-fragments | FileCheck %s

// CHECK-LABEL: @array_in_each_thread
// CHECK: tile.alloc "own" : !tile.local<4xi32>
// CHECK: tile.alloc "common" : !tile.fragment<32xi32>
tile.kernel @array_in_each_thread(%n: i32) threads(32) grid(1) {
  %t = tile.thread_id
  %own = tile.alloc "own" : !tile.fragment<4xi32>
  %common = tile.alloc "common" : !tile.fragment<32xi32>
  // expected-remark @+1 {{each thread has its own `own`}}
  tile.store %t, %own[%n] : !tile.fragment<4xi32>
  tile.store %t, %common[%t] : !tile.fragment<32xi32>
}
