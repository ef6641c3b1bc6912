// RUN: tile-opt %s --split-input-file --verify-diagnostics --tile-count-ahead | FileCheck %s

// CHECK-LABEL: @ended_by_a_table
// CHECK: %[[END:.*]]:2 = scf.while
// CHECK-NOT: tile.gemm
// CHECK: %[[SUM:.*]]:2 = scf.for %{{.*}} = %c0_i32 to %[[END]]#0
// CHECK: tile.gemm
// CHECK: tile.stages = 2
// CHECK: tile.write %[[SUM]]#1
tile.kernel @ended_by_a_table(%ids: !tile.global<?xi32>, %y: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %true = arith.constant true
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %start = tile.read %y : !tile.global<64x64xf32> -> tensor<64x64xf32>
  %end:2 = scf.while (%k = %c0, %on = %true, %acc = %start) : (i32, i1, tensor<64x64xf32>) -> (i32, tensor<64x64xf32>) {
    %inside = arith.cmpi slt, %k, %n : i32
    %goes = arith.andi %inside, %on : i1
    %marked = tile.pipelined %goes stages 2
    scf.condition(%marked) %k, %acc : i32, tensor<64x64xf32>
  } do {
  ^bb0(%k: i32, %acc: tensor<64x64xf32>):
    %half = tile.gemm %a, %a into %acc : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %sum = tile.gemm %a, %a into %half : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %id = tile.load %ids[%k] : !tile.global<?xi32>
    %on = arith.cmpi sge, %id, %c0 : i32
    %next = arith.addi %k, %c1 : i32
    scf.yield %next, %on, %sum : i32, i1, tensor<64x64xf32>
  }
  tile.write %end#1 to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
}

// -----

// CHECK-LABEL: @table_changes
// CHECK-NOT: scf.for
tile.kernel @table_changes(%ids: !tile.global<?xi32>, %y: !tile.global<64x64xf32>, %n: i32) threads(128) grid(1) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %true = arith.constant true
  %a = tile.alloc "a" : !tile.shared<64x64xf16>
  %start = tile.read %y : !tile.global<64x64xf32> -> tensor<64x64xf32>
  // expected-remark @+1 {{iterations do not overlap, as the value at}}
  %end:2 = scf.while (%k = %c0, %on = %true, %acc = %start) : (i32, i1, tensor<64x64xf32>) -> (i32, tensor<64x64xf32>) {
    %inside = arith.cmpi slt, %k, %n : i32
    %goes = arith.andi %inside, %on : i1
    %marked = tile.pipelined %goes stages 2
    scf.condition(%marked) %k, %acc : i32, tensor<64x64xf32>
  } do {
  ^bb0(%k: i32, %acc: tensor<64x64xf32>):
    %half = tile.gemm %a, %a into %acc : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %sum = tile.gemm %a, %a into %half : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
    %id = tile.load %ids[%k] : !tile.global<?xi32>
    tile.store %k, %ids[%id] : !tile.global<?xi32>
    %on = arith.cmpi sge, %id, %c0 : i32
    %next = arith.addi %k, %c1 : i32
    scf.yield %next, %on, %sum : i32, i1, tensor<64x64xf32>
  }
  tile.write %end#1 to %y : tensor<64x64xf32>, !tile.global<64x64xf32>
}
