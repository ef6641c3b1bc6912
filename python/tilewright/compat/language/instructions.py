"""TileLang's spellings of single tensor-core instructions."""

from __future__ import annotations

import re
from typing import Any

import tilewright.language as T
from tilewright.language.buffers import Buffer, Cell, cell_of
from tilewright.language.places import refusal
from tilewright.language.ptx.inline import address_in, names, one_of, run
from tilewright.language.scalars import Scalar, static_int
from tilewright.language.vectors import Vector

__all__ = ["ptx_ldmatrix", "ptx_mma", "warpgroup_arrive", "warpgroup_commit_batch"]

_TYPES = {
    "f16": (16, "fp16 float16"),
    "bf16": (16, "bfloat16"),
    "tf32": (32, "tfloat32"),
    "f32": (32, "fp32 float32"),
    "e4m3": (8, "float8_e4m3 float8_e4m3fn"),
    "e5m2": (8, "float8_e5m2"),
    "s4": (4, "int4"),
    "u4": (4, "uint4"),
    "s8": (8, "int8"),
    "u8": (8, "uint8"),
    "s32": (32, "int32"),
}
"""For each name in PTX, its bits and TileLang's other names."""
_WARP_BITS = 32 * 32

warpgroup_arrive, warpgroup_commit_batch = T.ptx.wgmma_fence, T.ptx.wgmma_commit


def _type(name: str) -> tuple[str, int]:
    for own, (bits, others) in _TYPES.items():
        if name in (own, *others.split()):
            return own, bits
    raise refusal(f"`mma` has no type {name!r}")


class _Words:
    """Neighbouring elements of a local buffer, as 32-bit registers."""

    def __init__(self, place: Any, offset: Any, count: int) -> None:
        first = cell_of(place, "an operand")
        if first.storage.space != "local":
            raise refusal("an operand must be a local buffer", Buffer(first.storage).describe())
        whole, self._each = Buffer(first.storage), max(32 // first.dtype.bits, 1)
        start = sum(i * step for i, step in zip(first.indices, whole.strides, strict=True)) + offset
        numbers = (start + n for n in range(count * self._each))
        self._cells = [whole.at(T.index_to_coordinates(n, whole.shape)) for n in numbers]

    def _groups(self) -> list[list[Cell]]:
        return [self._cells[n : n + self._each] for n in range(0, len(self._cells), self._each)]

    def read(self) -> list[Scalar]:
        groups = ([cell.read() for cell in group] for group in self._groups())
        return [T.reinterpret(Vector(g) if g[1:] else g[0], T.uint32) for g in groups]

    def write(self, words: list[Scalar]) -> None:
        for group, word in zip(self._groups(), words, strict=True):
            value: Any = T.reinterpret(word, group[0].dtype.with_lanes(len(group)))
            for cell, lane in zip(group, value.lanes if group[1:] else [value], strict=True):
                cell.write(lane)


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
    (a, a_bits), (b, b_bits), (c, c_bits) = map(_type, (A_dtype, B_dtype, C_dtype))
    m, n, k = map(int, sizes.groups())
    left = _Words(multiplicand_a, a_index, m * k * a_bits // _WARP_BITS).read()
    right = _Words(multiplicand_b, b_index, n * k * b_bits // _WARP_BITS).read()
    sums = _Words(accumulator, c_index, count := m * n * c_bits // _WARP_BITS)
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
    _Words(dst_access_ptr, 0, count).write(words)
