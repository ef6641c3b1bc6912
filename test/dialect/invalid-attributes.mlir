// RUN: tile-opt %s --split-input-file --verify-diagnostics

module attributes {tile.target = "sm_80", tile.sm_count = 4, tile.disable = ["tma"]} {
  tile.kernel @declared(%x: !tile.global<?x4xf32> {tile.aligned, tile.fill = 1.0 : f32, tile.large = array<i64: 0>},
                        %n: i32 {tile.size, tile.large}) threads(32) grid(1) attributes {tile.large} {
    scf.for %i = %n to %n step %n : i32 {
      %0 = arith.addi %i, %i {tile.role = "producer", tile.stage = 0, tile.order = 1, tile.turn} : i32
    } {tile.stages = 2}
  }
}

// -----

// expected-error @below {{has `tile.fastmath`, which is not declared}}
module attributes {tile.fastmath} {}

// -----

// expected-error @below {{has `tile.disable`, which must be a list of strings, not "tma"}}
module attributes {tile.disable = "tma"} {}

// -----

// expected-error @below {{has `tile.stages`, which belongs on: scf.for}}
tile.kernel @misplaced() threads(32) grid(1) attributes {tile.stages = 2} {}

// -----

// expected-error @below {{has `tile.stage`, which belongs on: statement}}
tile.kernel @no_statement() threads(32) grid(1) attributes {tile.stage = 0} {}

// -----

// expected-error @below {{has `tile.may_alias`, which must be a flag, not false}}
tile.kernel @flag() threads(32) grid(1) attributes {tile.may_alias = false} {}

// -----

tile.kernel @negative() threads(32) grid(1) {
  // expected-error @below {{has `tile.stage`, which must be a non-negative integer, not -1}}
  tile.sync {tile.stage = -1}
}

// -----

tile.kernel @word() threads(32) grid(1) {
  // expected-error @below {{has `tile.role`, which must be "producer" or "mma", not "consumer"}}
  tile.sync {tile.role = "consumer"}
}

// -----

tile.kernel @no_prefix() threads(32) grid(1) {
  // expected-error @below {{has `swizle`, which is not declared}}
  %a = tile.alloc "a" {swizle = 128} : !tile.shared<8x64xf16>
}

// -----

// expected-error @below {{has `aligned` on an argument, which is not declared}}
tile.kernel @argument(%x: !tile.global<4xf32> {aligned}) threads(32) grid(1) {}

// -----

// expected-error @below {{has `tile.aligned` on an argument, which belongs on: tensor argument}}
tile.kernel @scalar(%n: i32 {tile.aligned}) threads(32) grid(1) {}

// -----

// expected-error @below {{has `tile.fill` on an argument, which must be a number of the element type}}
tile.kernel @fill(%x: !tile.global<4xf16> {tile.fill = 1.0 : f32}) threads(32) grid(1) {}

// -----

// expected-error @below {{must be an array with a number for each dimension}}
tile.kernel @strides(%x: !tile.global<4x4xf16> {tile.strides = array<i64: 1>}) threads(32) grid(1) {}

// -----

// expected-error @below {{must be an array of the tensor's dimensions}}
tile.kernel @wide(%x: !tile.global<?xf16> {tile.wide = array<i64: 1>}) threads(32) grid(1) {}
