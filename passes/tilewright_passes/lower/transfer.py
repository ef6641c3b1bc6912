"""Moving a thread's elements of a tile between registers and memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from mlir import ir

from tilewright_ir.builders import enum_attr
from tilewright_ir.layout import Layout, Shape
from tilewright_ir.linear import Int
from tilewright_ir.shared_layout import CHUNK_BYTES
from tilewright_ir.targets import WARP_THREADS

from ..analysis.mma import ACCUMULATOR_LANES
from ..analysis.work import is_bound_by_arithmetic
from . import accesses
from .banks import BANK_BYTES, BANKS, remark_conflicts
from .emitter import Condition
from .engine import Lowering
from .nodes import Node
from .points import Offset, points_at
from .registers import Scalar, batches
from .upstream import i32, matrix_shape, struct_of
from .views import Place, SharedMemory, View

_MATRIX_ROWS = 8
_LANES_PER_ROW = 4


class Elements(NamedTuple):
    """Some registers of a tile that has the thread digits of `layout`."""

    layout: Layout
    offsets: Sequence[Offset]
    shape: Shape
    thread: Int
    """This thread's number in the layout."""


class _Matrices(NamedTuple):
    """One `ldmatrix` or `stmatrix`."""

    words: int
    offset: Int
    """That of the row which this lane names."""
    transposed: bool


def read(cx: Lowering, node: Node, view: View, elements: Elements) -> list[Scalar]:
    """Padding is zero, unless the memory has a fill value."""
    plan = _plan_matrices(cx, view, elements)
    if plan is None:
        places, reorder = _staggered(cx, node, view, elements)
        return reorder(accesses.load(cx, node, view.memory, places))
    words: list[Scalar] = []
    for matrices in plan:
        remark_conflicts(cx, node, view.memory, matrices.offset, CHUNK_BYTES)
        result = "i32" if matrices.words == 1 else struct_of(["i32"] * matrices.words)
        pointer = view.memory.pointer(cx, matrices.offset)
        attributes = {"num": i32(matrices.words), **_attributes(matrices)}
        whole = cx.emit.op("nvvm.ldmatrix", [pointer], [result], **attributes).result
        words += cx.registers.fields(whole, matrices.words, "i32")
    return cx.registers.from_words(words, view.memory.element)


def write(
    cx: Lowering, node: Node, view: View, elements: Elements, scalars: Sequence[Scalar]
) -> None:
    """Stores the first copy of each element."""
    guard = cx.range.holds_first_copy(elements.layout, elements.thread)
    by_warps = cx.target.has_tma and _copies_are_whole_warps(elements.layout)
    plan = _plan_matrices(cx, view, elements) if by_warps else None
    if plan is None:
        places, reorder = _staggered(cx, node, view, elements, guard)
        accesses.store(cx, node, view.memory, places, reorder(scalars))
        return
    groups = batches(scalars, 4 // view.memory.element_bytes)
    with cx.emit.when(guard):
        for matrices in plan:
            remark_conflicts(cx, node, view.memory, matrices.offset, CHUNK_BYTES)
            operands: list[ir.Value] = [view.memory.pointer(cx, matrices.offset)]
            for _ in range(matrices.words):
                operands += cx.registers.words(next(groups), view.memory.element)
            cx.emit.op("nvvm.stmatrix", operands, **_attributes(matrices))


def add(cx: Lowering, view: View, elements: Elements, scalars: Sequence[Scalar]) -> None:
    """Adds the first copy of each element atomically."""
    guard = cx.range.holds_first_copy(elements.layout, elements.thread)
    accesses.accumulate(cx, view.memory, _places(cx, view, elements, guard), scalars)


def takes_matrices(cx: Lowering, view: View, elements: Elements) -> bool:
    return _plan_matrices(cx, view, elements) is not None


def _places(cx: Lowering, view: View, elements: Elements, guard: Condition = True) -> list[Place]:
    layout, offsets, shape, thread = elements
    origin = cx.range.coordinates(layout, len(shape), thread)
    return [view.locate(cx, *point) for point in points_at(cx, origin, offsets, shape, guard)]


def _staggered(
    cx: Lowering, node: Node, view: View, elements: Elements, guard: Condition = True
) -> tuple[list[Place], Callable[[Sequence[Scalar]], list[Scalar]]]:
    """The places in an order without bank conflicts, and what maps registers to it or back.

    Of an accumulator of 32-bit elements, four rows of two chunks each are served together. A
    swizzle gives two of them the same chunks, so one of those starts in its other half. That costs
    a select for each element, which a loop that is bound by arithmetic cannot spare.
    """
    (layout, offsets, shape, thread), memory = elements, view.memory
    span = memory.layout.swizzle_bytes if isinstance(memory, SharedMemory) else 0
    half, numbers = span // 8, {offset: number for number, offset in enumerate(offsets)}
    if not (
        span > 2 * CHUNK_BYTES
        and memory.element_bytes == 4
        and view.is_innermost
        and len(shape) == 2
        and layout.thread_digits[:2] == ACCUMULATOR_LANES
        and layout.extent(1) <= shape[1]
        and all((row, column ^ half) in numbers for row, column in offsets)
        and not is_bound_by_arithmetic(node.op)
    ):
        return _places(cx, view, elements, guard), list
    ints, (top, left) = cx.ints, cx.range.coordinates(layout, 2, thread)
    turn = ints.remainder(ints.quotient(thread, _LANES_PER_ROW * BANKS * BANK_BYTES // span), 2)
    places = []
    for row, column in offsets:
        position = [top + row, left + column + turn * ((column ^ half) - column)]
        inside = cx.emit.both(guard, ints.less(position[0], Int(shape[0])))
        places.append(view.locate(cx, position, inside))

    def reorder(scalars: Sequence[Scalar]) -> list[Scalar]:
        is_turned = ints.equal(turn, Int(1))
        others = (scalars[numbers[row, column ^ half]] for row, column in offsets)
        pairs = zip(others, scalars, strict=True)
        return [cx.registers.select(is_turned, *pair, memory.element) for pair in pairs]

    return places, reorder


def _attributes(matrices: _Matrices) -> dict[str, ir.Attribute]:
    return {
        "layout": enum_attr("MMALayoutAttr", "col" if matrices.transposed else "row"),
        "shape": matrix_shape(8, 8),
        "eltType": enum_attr("LdStMatrixEltTypeAttr", "b16"),
    }


def _copies_are_whole_warps(layout: Layout) -> bool:
    place = 1
    for digit in layout.thread_digits:
        if not digit.stride and place % WARP_THREADS:
            return False
        place *= digit.size
    return True


@lru_cache(maxsize=256)
def _lanes_hold(layout: Layout, rank: int, per_word: int, transposed: bool) -> bool:
    """Whether every warp holds words as the matrix instructions deal them out."""
    table = layout.thread_offsets(rank).reshape(-1, _MATRIX_ROWS, _LANES_PER_ROW, rank)
    along_row = np.eye(rank, dtype=np.int64)[-1]
    if transposed:
        expected = table[:, :1] + np.arange(_MATRIX_ROWS)[:, None, None] * along_row
    else:
        expected = table[:, :, :1] + np.arange(_LANES_PER_ROW)[:, None] * per_word * along_row
    return bool((table == expected).all())


def _plan_matrices(cx: Lowering, view: View, elements: Elements) -> list[_Matrices] | None:
    """The matrix instructions that move these elements in order, if the layout suits them.

    One register of a warp is a matrix of eight 16-byte rows, whose addresses eight lanes give.
    """
    layout, offsets, shape, thread = elements
    memory, rank, ints = view.memory, len(shape), cx.ints
    if not (isinstance(memory, SharedMemory) and view.is_innermost and cx.range.is_whole_warps):
        return None
    per_word = 4 // memory.element_bytes
    if memory.element == "i1" or not per_word or len(offsets) % per_word:
        return None
    table = np.array(offsets).reshape(-1, per_word, rank)
    if (table.max(axis=(0, 1)) + layout.thread_offsets(rank).max(axis=0) >= shape).any():
        return None
    steps = table - table[:, :1]
    in_rows = (steps == np.arange(per_word)[:, None] * np.eye(rank, dtype=np.int64)[-1]).all()
    transposed = not (in_rows and _lanes_hold(layout, rank, per_word, False))
    if transposed and not (
        per_word == 2 and (steps == steps[0]).all() and _lanes_hold(layout, rank, 2, True)
    ):
        return None

    lane = cx.ids.lane
    row, matrix = ints.remainder(lane, _MATRIX_ROWS), ints.quotient(lane, _MATRIX_ROWS)
    holder = ints.quotient(row, 2) if transposed else row * _LANES_PER_ROW
    warp = ints.quotient(thread, WARP_THREADS)
    origin = cx.range.coordinates(layout, rank, warp * WARP_THREADS + holder)
    if transposed:
        origin = _moved(origin, ints.remainder(row, 2), steps[0, 1])

    plan, words = [], table[:, 0]
    while len(words):
        is_grid = len(words) >= 4 and (words[3] - words[2] == words[1] - words[0]).all()
        count = 4 if is_grid else min(len(words), 2)
        position = _moved(origin, Int(1), words[0])
        if count > 1:
            position = _moved(position, ints.remainder(matrix, 2), words[1] - words[0])
        if count > 2:
            position = _moved(position, ints.quotient(matrix, 2), words[2] - words[0])
        offset = view.locate(cx, position).offset
        if offset.divisor % CHUNK_BYTES:
            return None
        plan.append(_Matrices(count, offset, transposed))
        words = words[count:]
    return plan


def _moved(position: Sequence[Int], times: Int, step: np.ndarray) -> list[Int]:
    return [start + times * n for start, n in zip(position, step.tolist(), strict=True)]
