// RUN: tile-opt %s --tile-lower --emit-ptx | FileCheck %s

// A message is bytes, whatever it says.
// CHECK-NOT: trap;
// CHECK: = {34, 125, 59, 10, 116, 114, 97, 112, 59, 36, 48}
// CHECK-NOT: trap;

// Names that PTX refuses or needs are changed, and stay apart.
// CHECK: .entry gr__e(
// CHECK: .loc [[FILE:[0-9]+]] 7 5
// CHECK: __assertfail
tile.kernel @"größe"(%holds: i1) threads(32) grid(1) {
  tile.assert %holds, "\"};\ntrap;$0" loc(callsite("my \"macro\".py":7:5 to 7:20 at "main.py":3:1))
}

// CHECK: .entry gr__e_{{[0-9]+}}(
tile.kernel @"gr--e"() threads(32) grid(1) {
}

// CHECK: .entry kernel_vprintf(
// CHECK: vprintf,
tile.kernel @vprintf(%n: i32, %x: f64) threads(32) grid(1) {
  tile.print "%d %f\n", %n, %x : i32, f64
}

// CHECK: .entry kernel_2d(
tile.kernel @"2d"() threads(32) grid(1) {
}

// CHECK: .file [[FILE]] "my \042macro\042.py"
