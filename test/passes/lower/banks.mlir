// RUN: tile-opt %s --tile-lower --remarks --verify-diagnostics -o %t

#rows = #tile.layout<registers = [4: d1*1, 8: d1*4], threads = [32: d0*1]>
#columns = #tile.layout<registers = [32: d0*1], threads = [32: d1*1]>

tile.kernel @banks() threads(32) grid(1) {
  %plain = tile.alloc "plain" {offset = 0} : !tile.shared<32x32xf32>
  %swizzled = tile.alloc "swizzled" {offset = 4096, swizzle = 128} : !tile.shared<32x32xf32>
  %c0 = arith.constant 0 : i32
  %i = tile.thread_id
  // expected-remark @below {{this access to `plain` has 32-way bank conflicts, at 4 bytes for each thread}}
  %x = tile.load %plain[%i, %c0] : !tile.shared<32x32xf32>
  // expected-remark @below {{this access to `plain` has 8-way bank conflicts, at 16 bytes for each thread}}
  %a = tile.read %plain : !tile.shared<32x32xf32> -> tensor<32x32xf32, #rows>

  // A swizzle, neighbouring lanes and a broadcast have none.
  %b = tile.read %swizzled : !tile.shared<32x32xf32> -> tensor<32x32xf32, #rows>
  %c = tile.read %plain : !tile.shared<32x32xf32> -> tensor<32x32xf32, #columns>
  %y = tile.load %plain[%c0, %c0] : !tile.shared<32x32xf32>
}
