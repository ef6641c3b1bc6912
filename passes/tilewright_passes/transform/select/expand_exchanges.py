"""Moves elements between threads through shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.builders import empty_parallel
from tilewright_ir.diagnostics import remark
from tilewright_ir.layout import Digit, Layout, register_moves
from tilewright_ir.types import (
    buffer_type,
    element_of,
    layout_of,
    shape_of,
    tile_type,
)

from ...analysis.buffers import SCRATCH
from ...analysis.pieces import Piece, locate, pieces_of, room_at, room_bytes
from ...analysis.reductions import Split, split_digits
from ...analysis.structure import body, threads_of, walk
from ...base import KernelPass
from ...edit import before, erase_dead, replace, scratch_like, set_attribute, when

_GROUPS_PER_THREAD = 8
"""With more partial results than this, lanes share them and shuffle once more."""


@dataclass(frozen=True)
class ExpandExchanges(KernelPass):
    """Writes out as shared-memory accesses what registers and shuffles cannot do.

    It needs layouts. Afterwards each `tile.convert` and `tile.reshape` only renames registers, and
    each `tile.reduce` stays within a warp. Later passes place the buffers and order the accesses
    like any others. A tile too large for the shared memory that is left is converted in pieces.
    """

    name = "tile-expand-exchanges"

    def apply(self, kernel: tile.KernelOp) -> None:
        erase_dead(kernel)
        room = room_bytes(kernel)
        for op in walk(kernel, tile.ReduceOp):
            split = split_digits(layout_of(op.operands[0]), op.axis.value, threads_of(op))
            if split.groups > 1 and len(shape_of(op.results[0])) < len(shape_of(op.operands[0])):
                _reduce_in_two_steps(op, split)
        for op in walk(kernel, tile.ReshapeOp):
            _reshape_in_registers(op)
        for op in walk(kernel, tile.ConvertOp):
            shape = shape_of(op.value)
            if register_moves(layout_of(op.value), layout_of(op.result), shape) is None:
                _convert_in_memory(op, room_at(op, room))


def _reshape_in_registers(op: tile.ReshapeOp) -> None:
    """Converts before and after it as needed, so that each element keeps its register."""
    old, new = shape_of(op.value), shape_of(op.result)
    source, target = layout_of(op.value), layout_of(op.result)
    if (moved := source.reshaped(old, new)) is not None:
        target = moved
    elif (moved := target.reshaped(new, old)) is not None:
        source = moved
    else:
        size = "x".join(map(str, old))
        remark(op, "conversion", f"a {size} tile changes shape through shared memory")
        with before(op):
            buffer = scratch_like(op.value, "reshaped tile")
            tile.write(op.value, buffer)
            view = tile.reinterpret(buffer_type("shared", new, element_of(buffer)), buffer, [])
            result = tile.read(op.result.type, view)
        replace(op, [result])
        return

    def held_as(value: ir.Value, layout: Layout) -> ir.Value:
        kind = tile_type(shape_of(value), element_of(value), layout)
        return value if value.type == kind else tile.convert(kind, value)

    with before(op):
        reshaped = tile.reshape(
            tile_type(new, element_of(op.value), target), held_as(op.value, source)
        )
        result = held_as(reshaped, layout_of(op.result))
    replace(op, [result])


def _convert_in_memory(op: tile.ConvertOp, most_bytes: int) -> None:
    shape, layout = shape_of(op.value), layout_of(op.result)
    text = f"a {'x'.join(map(str, shape))} tile changes threads through shared memory"
    pieces = pieces_of(op.value, most_bytes)
    remark(op, "conversion", text if len(pieces) == 1 else f"{text}, in {len(pieces)} pieces")
    with before(op):
        if len(pieces) == 1:
            moved = _exchanged(op.value, layout, "layout conversion")
        else:
            moved = _exchanged_in_pieces(op.value, layout, pieces)
    replace(op, [moved])


def _exchanged_in_pieces(value: ir.Value, layout: Layout, pieces: list[Piece]) -> ir.Value:
    shape, element = shape_of(value), element_of(value)
    alloc = tile.AllocOp(
        buffer_type("shared", [len(side) for side in pieces[0]], element), "layout conversion"
    )
    set_attribute(alloc, SCRATCH)
    dims, moved_type = range(len(shape)), tile_type(shape, element, layout)
    moved = tile.undef(moved_type)
    for piece in pieces:
        sender = empty_parallel(shape, [(value, dims)], [], layout_of(value).without_copies(shape))
        with ir.InsertionPoint(body(sender)):
            *point, own = body(sender).arguments
            inside, position = locate(point, piece)
            with when(inside):
                tile.store(own, alloc.result, position)
            tile.yield_([])
        receiver = empty_parallel(shape, [(moved, dims)], [(moved_type, dims)], layout)
        with ir.InsertionPoint(body(receiver)):
            *point, old = body(receiver).arguments
            inside, position = locate(point, piece)
            choice = scf.IfOp(inside, [element], has_else=True)
            with ir.InsertionPoint(choice.then_block):
                scf.YieldOp([tile.load(alloc.result, position)])
            with ir.InsertionPoint(choice.else_block):
                scf.YieldOp([old])
            tile.yield_(list(choice.results))
        moved = receiver.results[0]
    return moved


def _exchanged(value: ir.Value, layout: Layout, label: str) -> ir.Value:
    buffer = scratch_like(value, label)
    tile.write(value, buffer)
    return tile.read(tile_type(shape_of(value), element_of(value), layout), buffer)


def _reduce_in_two_steps(op: tile.ReduceOp, split: Split) -> None:
    remark(op, "conversion", f"{split.groups} partial results meet in shared memory")
    axis, shape = op.axis.value, list(shape_of(op.operands[0]))
    shape[axis] = split.groups
    layout = _gathering_layout(layout_of(op.operands[0]), axis, split)
    with before(op):
        partial = op.clone()
        for number, result in enumerate(partial.results):
            result.set_type(tile_type(shape, element_of(result), split.partial_layout))
            op.operands[number] = _exchanged(result, layout, "partial results")


def _gathering_layout(source: Layout, axis: int, split: Split) -> Layout:
    """Each group of threads that shuffles can reach gets all the partial results of its rows."""
    digits: list[Digit] = []
    place = lanes = 1
    for digit in source.thread_digits:
        if digit.along(axis):
            near = 1
            while place * near in split.lane_masks and digit.size % (2 * near) == 0:
                if split.groups <= _GROUPS_PER_THREAD * lanes * near:
                    break
                near *= 2
            digits += [Digit(near, axis, lanes), Digit(digit.size // near)]
            lanes *= near
        else:
            digits.append(digit)
        place *= digit.size
    own = Digit(-(-split.groups // lanes), axis, lanes)
    return Layout.of([own, *split.partial_layout.register_digits], digits)
