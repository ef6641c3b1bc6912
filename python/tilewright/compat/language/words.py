"""A thread's registers, as TileLang's instructions name them: by a buffer and an offset."""

from __future__ import annotations

from typing import Any

import tilewright.language as T
from tilewright.language.buffers import Buffer, Cell, cell_of
from tilewright.language.places import refusal
from tilewright.language.scalars import Scalar
from tilewright.language.vectors import Vector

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


def operand_type(name: str) -> tuple[str, int]:
    """Its name in PTX, and its bits."""
    for own, (bits, others) in _TYPES.items():
        if name in (own, *others.split()):
            return own, bits
    raise refusal(f"the tensor cores have no type {name!r}")


class Words:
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
