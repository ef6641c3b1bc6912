"""TileLang's spellings of single tensor-core instructions."""

from __future__ import annotations

import re
from typing import Any

import tilewright.language as T
from tilewright.compat.language.words import Words, operand_type
from tilewright.language.places import refusal
from tilewright.language.ptx.inline import address_in, names, one_of, run
from tilewright.language.scalars import scalar, static_int
from tilewright.language.vectors import Vector

__all__ = ["pack_b16", "ptx_ldmatrix", "ptx_mma", "ptx_stmatrix"]

_WARP_BITS = 32 * 32


def ptx_mma(
    dtype: object,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: str,
    B_dtype: str,
    C_dtype: str,
    multiplicand_a: Any,
    a_index: Any,
    multiplicand_b: Any,
    b_index: Any,
    accumulator: Any,
    c_index: Any,
    saturate: Any = False,
) -> None:
    """One `mma.sync` on local buffers, each from an element's number on."""
    if not (sizes := re.fullmatch(r"m(16)n(8)k(\d\d?)", shape)) or (A_layout, B_layout) != (
        "row",
        "col",
    ):
        raise refusal(f"this takes m16n8k*, row and col, not {shape!r}, {A_layout!r}, {B_layout!r}")
    (a, a_bits), (b, b_bits), (c, c_bits) = map(operand_type, (A_dtype, B_dtype, C_dtype))
    m, n, k = map(int, sizes.groups())
    left = Words(multiplicand_a, a_index, m * k * a_bits // _WARP_BITS).read()
    right = Words(multiplicand_b, b_index, n * k * b_bits // _WARP_BITS).read()
    sums = Words(accumulator, c_index, count := m * n * c_bits // _WARP_BITS)
    starts = 2 * count, 2 * count + len(left)
    lists = names(0, count), names(starts[0], len(left)), names(starts[1], len(right))
    types = f"{'.satfinite' * bool(saturate)}.{c}.{a}.{b}.{c}".replace(
        ".f32.f32.f32", ".f32.tf32.tf32"
    )
    text = f"mma.sync.aligned.{shape}.row.col{types} {', '.join(lists)}, {lists[0]};"
    sums.write(run(text, [*sums.read(), *left, *right], None, [T.uint32] * count, count))


def ptx_ldmatrix(trans: Any, num: Any, src_access_ptr: Any, dst_access_ptr: Any) -> None:
    """Each lane names one row of 16 bytes, and gets a word of each of `num` matrices."""
    count = one_of(static_int(num, "the number of matrices"), (1, 2, 4), "the number of matrices")
    row = address_in("shared", src_access_ptr, "the source")
    name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * bool(trans)}.shared.b16"
    words = run(
        f"{name} {names(0, count)}, [${count}];", [row], None, [T.uint32] * count, ordered=True
    )
    Words(dst_access_ptr, 0, count).write(words)


def ptx_stmatrix(trans: Any, num: Any, dst_access_ptr: Any, *words: Any) -> None:
    """Each lane names one row of 16 bytes, and gives a word of each of `num` matrices."""
    count = one_of(static_int(num, "the number of matrices"), (1, 2, 4), "the number of matrices")
    if words and isinstance(words[-1], str):
        one_of(words[-1], ["m8n8"], "the shape of a matrix")
        words = words[:-1]
    if len(words) != count:
        raise refusal(f"{count} matrices take {count} words, not {len(words)}")
    row = address_in("shared", dst_access_ptr, "the destination")
    name = f"stmatrix.sync.aligned.m8n8.x{count}{'.trans' * bool(trans)}.shared.b16"
    operands = [row, *(T.reinterpret(word, T.uint32) for word in words)]
    run(f"{name} [$0], {names(1, count)};", operands, "tma")


def pack_b16(low: Any, high: Any) -> Any:
    return T.reinterpret(Vector([scalar(low), scalar(high)]), T.uint32)
