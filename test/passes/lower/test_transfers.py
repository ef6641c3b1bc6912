"""Tiles go through memory in any layout without changing."""

import ml_dtypes
import numpy as np
import pytest

from tilewright_ir.layout import Digit, Layout, blocked

TYPES = {
    "i1": np.bool_,
    "i8": np.int8,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "i64": np.int64,
}


def accumulator(rows, columns, warps=4, copies=1):
    registers = [Digit(2, 1, 1), Digit(2, 0, 8), Digit(columns // 8, 1, 8)]
    threads = [Digit(4, 1, 2), Digit(8, 0, 1), Digit(warps, 0, 16), Digit(copies)]
    return Layout.of([*registers, Digit(-(-rows // (16 * warps)), 0, 16 * warps)], threads)


def values(shape, type):
    return (
        np.random.default_rng(0).integers(0, 2 if type == "i1" else 100, shape).astype(TYPES[type])
    )


def through_shared(shape, type, first, second, swizzle):
    box = f"{shape[0]}x{shape[1]}x{type}"
    a, b = (f"tensor<{box}, #tile.layout<{layout}>>" for layout in (first, second))
    return f"""
    tile.kernel @k(%x: !tile.global<{box}> {{tile.aligned}},
                   %y: !tile.global<{box}> {{tile.aligned}}) threads(128) grid(1) {{
      %s = tile.alloc "s" {{swizzle = {swizzle}, offset = 1024}} : !tile.shared<{box}>
      %a = tile.read %x : !tile.global<{box}> -> {a}
      tile.write %a to %s : {a}, !tile.shared<{box}>
      tile.sync
      %b = tile.read %s : !tile.shared<{box}> -> {b}
      tile.write %b to %y : {b}, !tile.global<{box}>
    }}"""


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("shape", [(7, 13), (40, 24), (3, 200)])
def test_ragged_tiles(run_ir, type, shape):
    x = values(shape, type)
    y = np.zeros_like(x)
    layouts = blocked(shape, 128, 8), blocked(shape, 128, 2, (0, 1))
    run_ir(through_shared(shape, type, *layouts, 0), x, y)
    np.testing.assert_array_equal(y, x)


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize(
    ("first", "second", "store", "load"),
    [
        (accumulator(64, 128), blocked((64, 128), 128, 8), "x4.shared", "ld.shared.v4"),
        (blocked((64, 128), 128, 8), accumulator(64, 128), "st.shared.v4", "ldmatrix"),
        (accumulator(128, 64).project((1, 0)), accumulator(64, 128, 2, 2), "x4.trans", "ldmatrix"),
        (accumulator(64, 128, 2, 2), accumulator(128, 64).project((1, 0)), "stmatrix", "x4.trans"),
    ],
)
def test_matrix_and_vector_instructions(run_ir, swizzle, first, second, store, load):
    x = np.arange(64 * 128, dtype=np.uint16).reshape(64, 128).view(np.float16)
    y = np.zeros_like(x)
    ptx = run_ir(through_shared(x.shape, "f16", first, second, swizzle), x, y, assemble=False)
    np.testing.assert_array_equal(y.view(np.uint16), x.view(np.uint16))
    assert store in ptx and load in ptx


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("type", ["f16", "bf16", "f32", "i64"])
def test_accumulating_adds_each_element_once(run_ir, type, target):
    layout = "registers = [8: d1*1], threads = [8: d1*8, 4: d0*1, 2: all]"
    tile = f"tensor<4x64x{type}, #tile.layout<{layout}>>"
    buffer = f"!tile.global<4x64x{type}>"
    x, y = values((4, 64), type), np.ones((4, 64), TYPES[type])
    text = f"""
    tile.kernel @k(%x: {buffer} {{tile.aligned}}, %y: {buffer} {{tile.aligned}})
        threads(64) grid(2) {{
      %a = tile.read %x : {buffer} -> {tile}
      tile.write %a to %y {{accumulate}} : {tile}, {buffer}
    }}"""
    run_ir(text, x, y, grid=(2,), target=target)
    np.testing.assert_array_equal(y, 2 * x + 1)


@pytest.mark.parametrize(("aligned", "columns"), [("tile.aligned", 40), ('tile.name = "x"', 37)])
@pytest.mark.parametrize("fill", [None, 7.0])
@pytest.mark.parametrize("start", [(-3, -8), (5, 16)])
def test_async_copies_fill_what_is_outside(run_ir, aligned, columns, fill, start):
    tile = f"tensor<24x32xf16, #tile.layout<{blocked((24, 32), 128, 8)}>>"
    attributes = aligned + ("" if fill is None else f", tile.fill = {fill} : f16")
    text = f"""
    tile.kernel @k(%x: !tile.global<?x?xf16> {{{attributes}}}, %y: !tile.global<24x32xf16>,
                   %row: i32, %chunk: i32) threads(128) grid(1) {{
      %c8 = arith.constant 8 : i32
      %column = arith.muli %chunk, %c8 : i32
      %s = tile.alloc "s" {{swizzle = 64, offset = 0}} : !tile.shared<24x32xf16>
      %w = tile.slice %x[%row, %column] along [0, 1]
          : !tile.global<?x?xf16> -> !tile.global<24x32xf16>
      tile.async_copy %w to %s : !tile.global<24x32xf16>, !tile.shared<24x32xf16>
      tile.async_wait 0
      tile.sync
      %b = tile.read %s : !tile.shared<24x32xf16> -> {tile}
      tile.write %b to %y : {tile}, !tile.global<24x32xf16>
    }}"""
    x, y = values((18, columns), "f16"), np.zeros((24, 32), np.float16)
    ptx = run_ir(text, x, y, np.int32(start[0]), np.int32(start[1] // 8), target="sm_80")
    padded = np.pad(x, 32, constant_values=fill or 0)
    np.testing.assert_array_equal(y, padded[32 + start[0] :, 32 + start[1] :][:24, :32])
    assert ("cp.async.ca" in ptx) == (columns == 40 and fill is None)


@pytest.mark.parametrize(
    ("type", "staging", "swizzle"),
    [
        ("f16", "2x16x64", 128),
        ("f16", "2x16x32", 64),
        ("f32", "1x16x32", 128),
        ("bf16", "3x16x16", 32),
    ],
)
@pytest.mark.parametrize("accumulate", [False, True])
def test_staged_writes_repeat_safely(run_ir, type, staging, swizzle, accumulate):
    tile = f"tensor<64x64x{type}, #tile.layout<{accumulator(64, 64)}>>"
    whole, window = f"!tile.global<170x64x{type}>", f"!tile.global<64x64x{type}>"
    slots = f"!tile.shared<4x{staging}x{type}>"
    text = f"""
    tile.kernel @k(%x: {whole} {{tile.aligned}}, %y: {whole} {{tile.aligned}})
        threads(128) grid(1) {{
      %c0 = arith.constant 0 : i32
      %c64 = arith.constant 64 : i32
      %c170 = arith.constant 170 : i32
      %s = tile.alloc "s" {{swizzle = {swizzle}, offset = 0}} : {slots}
      scf.for %i = %c0 to %c170 step %c64 : i32 {{
        %from = tile.slice %x[%i, %c0] along [0, 1] : {whole} -> {window}
        %to = tile.slice %y[%i, %c0] along [0, 1] : {whole} -> {window}
        %a = tile.read %from : {window} -> {tile}
        tile.write %a to %to through(%s : {slots}) {"{accumulate}" * accumulate}
            : {tile}, {window}
      }}
      tile.store_wait 0
    }}"""
    x, y = values((170, 64), type), np.ones((170, 64), TYPES[type])
    run_ir(text, x, y)
    np.testing.assert_array_equal(y, x + accumulate)


def test_addresses_beyond_those_that_llvm_sees(run_ir):
    tile = "tensor<200x32xi64, #tile.layout<registers = [200: d0*1], threads = [32: d1*1]>>"
    text = f"""
    tile.kernel @k(%x: !tile.global<?x?xi64>, %y: !tile.global<200x32xi64>, %row: i32)
        threads(32) grid(1) {{
      %c0 = arith.constant 0 : i32
      %w = tile.slice %x[%row, %c0] along [0, 1] : !tile.global<?x?xi64> -> !tile.global<200x32xi64>
      %a = tile.read %w : !tile.global<200x32xi64> -> {tile}
      tile.write %a to %y : {tile}, !tile.global<200x32xi64>
    }}"""
    x, y = values((190, 37), "i64"), np.ones((200, 32), np.int64)
    assert "mad.lo.s64" in run_ir(text, x, y, np.int32(-4), assemble=False)
    np.testing.assert_array_equal(y, np.pad(x, ((4, 6), (0, 0)))[:, :32])
