"""Buffers whose elements are not those of the IR: vectors, and types of four bits.

Each has a carrier, which holds its lanes side by side or its elements two to a byte, the first in
the low half. Registers hold 4-bit values one to a byte, and so need no carrier.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright_ir.types import Space

from .buffers import Buffer, Cell, Element, Size, Storage
from .casts import cast
from .codes import bits_of, from_bits
from .dtypes import int32, uint8
from .places import refusal
from .scalars import apply, scalar, static
from .specs import TensorSpec
from .trace import current, segments
from .vectors import Ramp, Vector, spread


def carried(space: Space, spec: TensorSpec, make: Callable[[TensorSpec], Storage]) -> Storage:
    """The storage for `spec`. `make` makes one whose elements the IR has."""
    dtype, shape, strides = spec.dtype, spec.shape or (1,), spec.strides
    if dtype.lanes == 1 and (dtype.bits != 4 or space in ("local", "fragment")):
        return make(spec)
    if strides and static(strides[-1]) != 1:
        raise refusal(f"the rows of a tensor of {dtype} must be contiguous")

    def scaled(size: Size) -> Size:
        if dtype.lanes == 1 and (static(size) or 0) % 2:
            raise refusal(f"two {dtype} share a byte, so a row or a stride cannot have {size}")
        if dtype.lanes > 1 or isinstance(size, int):
            return size * dtype.lanes if dtype.lanes > 1 else size // 2
        # Unlike any other quotient, it tells a launch what the whole is.
        return apply("halved", size.dtype, [size], lambda _: scalar(size // 2).value)

    steps = strides and (*map(scaled, strides[:-1]), 1)
    own = TensorSpec(
        (*shape[:-1], scaled(shape[-1])), dtype.element if dtype.lanes > 1 else uint8, steps
    )
    carrier = carried(space, own, make)
    carrier.packs = dtype if dtype.lanes == 1 else None
    return Storage(space, spec.shape, dtype, carrier.name, strides=strides, carrier=carrier)


def first_in_carrier(cell: Cell) -> Cell:
    """Where the element starts."""
    assert cell.storage.carrier is not None
    *rest, last = cell.indices or (0,)
    lanes = cell.dtype.lanes
    return Cell(cell.storage.carrier, (*rest, last * lanes if lanes > 1 else last // 2))


def in_carrier(window: Buffer) -> Buffer | None:
    """The same bytes, if the window is known to start and end on whole ones."""
    storage, lanes = window.storage, window.dtype.lanes
    if storage.carrier is None or window.dims[-1:] != (len(window.start) - 1,):
        return None
    *rest, extent = window.shape
    if lanes == 1 and any(scalar(n).linear.divisor % 2 for n in (window.start[-1], extent)):
        return None
    start = first_in_carrier(Cell(storage, window.start)).indices
    shape = (*rest, extent * lanes if lanes > 1 else extent // 2)
    return Buffer(storage.carrier, start, window.dims, shape)


def read(cell: Cell) -> Any:
    first = first_in_carrier(cell)
    if cell.dtype.lanes > 1:
        return Vector(Lanes(first, Ramp(0, 1, cell.dtype.lanes)).read().lanes, cell)
    byte = cast(first.read(), int32) >> cast(cell.indices[-1] % 2, int32) * 4
    value = from_bits(cast(byte, uint8), cell.dtype)
    return Element(cell, value.value, value.linear)


def write(cell: Cell, value: Any) -> None:
    first = first_in_carrier(cell)
    if cell.dtype.lanes > 1:
        Lanes(first, Ramp(0, 1, cell.dtype.lanes)).write(value)
        return
    values = [bits_of(cast(value, cell.dtype)).value, cast(cell.indices[-1] % 2, int32).value]
    buffer, *indices = first.operands()
    current().accesses[-1] = cell, True  # Stores to the halves of one byte are independent.
    attributes = {"kind": "nibble", **segments([buffer], indices, values)}
    current().effect("tile.atomic", [buffer, *indices, *values], [uint8.mlir()], 0, attributes)


class Lanes:
    """The elements at the steps of a ramp from one cell on, as one vector."""

    def __init__(self, first: Cell, ramp: Ramp) -> None:
        if first.dtype.lanes > 1:
            raise refusal(f"a ramp cannot index a buffer of {first.dtype}")
        self._first, self._ramp = first, ramp

    def _at(self, lane: Size) -> Cell:
        *rest, last = self._first.indices
        return replace(self._first, indices=(*rest, last + lane * self._ramp.stride))

    def _in_registers(self) -> Sequence[Cell]:
        """The lanes' own cells, or those of a local buffer that one loop moves as a whole."""
        from .allocation import allocate

        lanes = range(self._ramp.lanes)
        if self._first.storage.space in ("local", "fragment"):
            return [self._at(lane) for lane in lanes]
        held = allocate("local", len(lanes), self._first.dtype)
        return [Cell(held, (lane,)) for lane in lanes]

    def _move(self, cells: Sequence[Cell], loads: bool) -> None:
        from .loops import vectorized

        if cells[0].storage is not self._first.storage:
            with vectorized(len(cells)) as lane:
                sides = Cell(cells[0].storage, (lane,)), self._at(lane)
                sides[not loads].write(sides[loads].read())

    def read(self) -> Vector:
        self._move(cells := self._in_registers(), loads=True)
        return Vector([cell.read() for cell in cells], self._first)

    def write(self, value: Any) -> None:
        lanes, cells = spread(value, self._ramp.lanes).lanes, self._in_registers()
        for cell, lane in zip(cells, lanes, strict=True):
            cell.write(lane)
        self._move(cells, loads=False)
