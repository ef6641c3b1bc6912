"""Addresses in tensor memory, and moving tiles between it and registers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from tilewright_ir.builders import enum_attr
from tilewright_ir.diagnostics import KernelError
from tilewright_ir.linear import Int
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.tensor_layout import LANES, QUARTER_LANES, STRIP_ROWS, TensorLayout

from ..analysis.tensor_memory import transfer_layout
from .engine import Lowering
from .nodes import Node
from .registers import Scalar, Tile
from .transfer import Elements
from .upstream import pointer_to, vector_of
from .views import Memory, Place, View

_LANE_STEP = 1 << 16
_MAX_WORDS = 32
"""Longer instructions gain nothing, and need longer runs of neighbouring registers."""


@dataclass(eq=False)
class TensorMemory(Memory):
    """Its offsets are whole addresses: the lane in the upper half, the column in the lower."""

    start: Int
    layout: TensorLayout

    space = "tmem"
    address_space = 6

    def locate(self, cx: Lowering, index: Sequence[Int], bits: int) -> Place:
        ints, layout = cx.ints, self.layout
        row = Int()
        for position, size in zip(index[:-1], layout.shape[:-1], strict=True):
            row = row * size + position
        block, lane = ints.quotient(row, layout.block_rows), ints.remainder(row, layout.block_rows)
        if layout.block_rows < LANES:
            lane += ints.quotient(lane, STRIP_ROWS) * (QUARTER_LANES - STRIP_ROWS)
        column = ints.quotient(index[-1], layout.per_cell)
        if layout.is_folded:
            lane += ints.quotient(column, layout.block_columns) * STRIP_ROWS
            column = ints.remainder(column, layout.block_columns)
        return Place(self.start + lane * _LANE_STEP + block * layout.block_columns + column, True)

    def pointer(self, cx: Lowering, offset: Int) -> ir.Value:
        return tensor_pointer(cx, offset)


def tensor_pointer(cx: Lowering, address: Int) -> ir.Value:
    return cx.emit.pure(
        "llvm.inttoptr", pointer_to(TensorMemory.address_space), cx.ints.value(address)
    )


def fence(cx: Lowering, side: str) -> None:
    """The fence that goes `before` or `after` a barrier between threads."""
    cx.emit.op("nvvm.tcgen05.fence", kind=enum_attr("Tcgen05FenceKindAttr", side))


def read(cx: Lowering, node: Node, view: View, elements: Elements) -> list[Scalar]:
    emit, loaded = cx.emit, []
    fence(cx, "after")
    for piece in _pieces(cx, node, view, elements):
        type = vector_of(piece.words, "i32")
        vector = emit.op("nvvm.tcgen05.ld", [piece.pointer], [type], shape=piece.shape).result
        loaded.append(cx.registers.unpack(vector, piece.words, "i32"))
    _finish(cx, "load")
    words = [word for piece_words in loaded for word in cx.registers.pinned(piece_words, "i32")]
    return cx.registers.from_words(words, view.memory.element)


def write(cx: Lowering, node: Node, view: View, elements: Elements, scalars: Tile) -> None:
    """Stores the first copy of each element."""
    emit, per_word, done = cx.emit, 4 // view.memory.element_bytes, 0
    with emit.when(cx.range.holds_first_copy(elements.layout, cx.range.warp * WARP_THREADS)):
        fence(cx, "after")
        for piece in _pieces(cx, node, view, elements):
            part = scalars[done : done + piece.words * per_word]
            vector = cx.registers.pack(cx.registers.words(part, view.memory.element), "i32")
            emit.op("nvvm.tcgen05.st", [piece.pointer, vector], shape=piece.shape)
            done += len(part)
        _finish(cx, "store")


def _finish(cx: Lowering, kind: str) -> None:
    cx.emit.op("nvvm.tcgen05.wait", kind=enum_attr("Tcgen05WaitKindAttr", kind))
    fence(cx, "before")


class _Piece(NamedTuple):
    """One load or store, of the registers that follow the last one's."""

    pointer: ir.Value
    shape: ir.Attribute
    words: int


def _pieces(cx: Lowering, node: Node, view: View, elements: Elements) -> Iterator[_Piece]:
    memory, (layout, offsets, _, _) = view.memory, elements
    assert isinstance(memory, TensorMemory)
    if layout != (needed := transfer_layout(node.op)):
        raise KernelError(
            node.op.location,
            "tensor memory cannot move a tile in this layout",
            [f"it has {layout}", f"it needs {needed}"],
            "run the earlier stages first",
        )
    # A grain is 16 rows of 4 cells of narrow elements, or of 8 cells of wide ones.
    grain_registers = 2 * memory.layout.run
    grain_words = grain_registers // memory.layout.per_cell
    shape = enum_attr("Tcgen05LdStShapeAttr", f"shape_16x{64 * grain_words}b")
    top, left = cx.range.coordinates(layout, 2, cx.range.warp * WARP_THREADS)
    grains, most = offsets[::grain_registers], _MAX_WORDS // grain_words
    if memory.layout.is_folded:
        # No instruction may reach across the fold.
        aligned = math.gcd(memory.layout.block_columns, (view.start[-1] + left).divisor)
        most = math.gcd(most, aligned // memory.layout.column_grain)
    while grains:
        row, column = grains[0]
        in_row = sum(other == row for other, _ in grains)
        count = min(1 << in_row.bit_length() - 1, most)
        yield _Piece(view.pointer(cx, [top + row, left + column]), shape, count * grain_words)
        grains = grains[count:]
