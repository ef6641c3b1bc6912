"""Moves elements between threads through shared memory."""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import cached_property

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import SCRATCH
from tilewright_ir.builders import empty_parallel
from tilewright_ir.diagnostics import remark
from tilewright_ir.layout import Digit, Layout
from tilewright_ir.types import (
    buffer_type,
    element_bytes,
    element_of,
    is_tile,
    layout_of,
    shape_of,
    tile_type,
)

from ...analysis.affine import Bounds
from ...analysis.conversions import exchange_cost
from ...analysis.effects import is_effect_free
from ...analysis.mma import plan_mma
from ...analysis.operands import descriptor_spans
from ...analysis.pieces import SLACK_BYTES, Piece, locate, pieces_of, room_at, room_bytes
from ...analysis.reductions import Split, split_digits
from ...analysis.structure import (
    LOOPS,
    Op,
    ancestors,
    attribute,
    block_of,
    body,
    definer,
    following,
    identity,
    operands_within,
    threads_of,
    users,
    walk,
)
from ...analysis.work import body_cost, conversion_of, share_of_time
from ...base import KernelPass
from ...edit import before, erase_dead, replace, scratch_like, set_attribute, when

_GROUPS_PER_THREAD = 8
"""With more partial results than this, lanes share them and shuffle once more."""


class ExpandExchanges(KernelPass):
    """Writes out as shared-memory accesses what registers and shuffles cannot do, or cost more.

    It needs layouts. Afterwards each `tile.convert` and `tile.reduce` stays within a warp, and each
    `tile.reshape` only renames registers. A gemm reads its operand where the exchange leaves it:

        %a = tile.convert %p                tile.write %p to %buffer
        %d = tile.gemm %a, %b         ->    %d = tile.gemm %buffer, %b

    Later passes place the buffers and order the accesses like any others. A tile too large for the
    shared memory that is left is converted in pieces. Partial results are read after the next
    exchange's write, if nothing needs them sooner, so that one barrier serves both.
    """

    name = "tile-expand-exchanges"

    def apply(self, kernel: tile.KernelOp) -> None:
        erase_dead(kernel)
        exchanges = _Exchanges(kernel)
        for op in walk(kernel, tile.ReduceOp | tile.ReshapeOp):
            if isinstance(op, tile.ReshapeOp):
                _reshape_in_registers(op, exchanges)
                continue
            split = split_digits(layout_of(op.operands[0]), op.axis.value, threads_of(op))
            if split.groups > 1 and len(shape_of(op.results[0])) < len(shape_of(op.operands[0])):
                _reduce_in_two_steps(op, split, exchanges)
        for op in walk(kernel, tile.ConvertOp):
            _convert(op, exchanges)
        for read in exchanges.partial_reads:
            _put_off(read, exchanges.writes)


class _Exchanges:
    """Makes their buffers, and says what they cost."""

    def __init__(self, kernel: tile.KernelOp) -> None:
        self._kernel, self._spare_bytes = kernel, SLACK_BYTES
        self.writes: set[int] = set()
        self.partial_reads: list[Op] = []

    @cached_property
    def room(self) -> int:
        return room_bytes(self._kernel)

    @cached_property
    def _total(self) -> float:
        return body_cost(self._kernel)

    def report(self, op: Op, text: str, cost: float, way_out: str, taken: bool = False) -> None:
        share = share_of_time(cost, op, self._total)
        remark(op, "conversion", text, taken=taken, help=way_out, cost=share)

    def written(self, value: ir.Value, label: str, op: Op) -> ir.Value:
        """Emits a write of the tile to a new buffer, for `op`.

        Small ones stand outside the loops and keep their bytes throughout. They are written
        early, and the barrier of one exchange also lets the others be written again.
        """
        size = math.prod(shape_of(value)) * element_bytes(value)
        loops = [outer for outer in ancestors(op) if isinstance(outer, LOOPS)]
        is_kept = loops and size <= self._spare_bytes and room_at(op, self.room) > SLACK_BYTES
        self._spare_bytes -= size if is_kept else 0
        with ir.InsertionPoint(loops[-1]) if is_kept else nullcontext():
            buffer = scratch_like(value, label)
        write, source = tile.WriteOp(value, buffer), definer(value)
        if is_kept and source is not None and block_of(source) == block_of(op):
            write.move_after(source)
        self.writes.add(identity(write))
        return buffer


def _put_off(read: Op, writes: set[int]) -> None:
    """Moves the read, and the work on its few values, below the next of `writes`."""
    moved, values, most = [read], {read.result}, layout_of(read.result).registers
    for op in following(read):
        operands = operands_within(op)
        if not values.isdisjoint(operands):
            is_small = all(layout_of(v).registers <= most for v in operands if is_tile(v))
            if not (is_small and op.results and is_effect_free(op)):
                return
            moved.append(op)
            values.update(op.results)
        elif identity(op) in writes:
            for each in reversed(moved):
                each.move_after(op)
            return
        elif op.regions and not isinstance(op, tile.ParallelOp | tile.ReduceOp):
            return


def _reshape_in_registers(op: tile.ReshapeOp, exchanges: _Exchanges) -> None:
    """Converts before and after it as needed, so that each element keeps its register."""
    old, new = shape_of(op.value), shape_of(op.result)
    source, target = layout_of(op.value), layout_of(op.result)
    if (moved := source.reshaped(old, new)) is not None:
        target = moved
    elif (moved := target.reshaped(new, old)) is not None:
        source = moved
    else:
        text = f"a {_size(op.value)} tile changes shape through shared memory"
        cost = exchange_cost(source, target, element_bytes(op.value))
        exchanges.report(op, text, cost, "split dimensions at powers of two")
        with before(op):
            buffer = exchanges.written(op.value, "reshaped tile", op)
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


def _size(value: ir.Value) -> str:
    return "x".join(map(str, shape_of(value)))


def _convert(op: tile.ConvertOp, exchanges: _Exchanges) -> None:
    layout = layout_of(op.result)
    conversion = conversion_of(op.value, layout, op)
    if conversion.is_free:
        return
    text = f"a {_size(op.value)} tile changes threads"
    way_out = "index it alike wherever it is used, and give the gemms that it joins one `policy`"
    if (plan := conversion.warp_plan) and conversion.cost_in_warps <= conversion.cost_in_memory:
        if plan.shuffles:
            text += f" within each warp, by {plan.shuffles} shuffles"
            exchanges.report(op, text, conversion.cost, way_out, taken=True)
        return
    pieces = pieces_of(op.value, room_at(op, exchanges.room))
    text += " through shared memory" + f", in {len(pieces)} pieces" * (len(pieces) > 1)
    exchanges.report(op, text, conversion.cost, way_out)
    with before(op):
        if len(pieces) > 1:
            replace(op, [_exchanged_in_pieces(op.value, layout, pieces)])
            return
        buffer = exchanges.written(op.value, "layout conversion", op)
        gemm, *others = users(op.result)
        if others or not _reads_in_place(gemm, op, buffer):
            replace(op, [tile.read(op.result.type, buffer)])
            return
    if is_tile(gemm.a) and attribute(gemm, "policy") != "columns":
        # The warps have their shares, which would otherwise follow from where A is.
        set_attribute(gemm, "policy", "rows")
    replace(op, [buffer])


def _reads_in_place(gemm: Op, convert: tile.ConvertOp, buffer: ir.Value) -> bool:
    if not isinstance(gemm, tile.GemmOp) or gemm.in_flight or block_of(gemm) != block_of(convert):
        return False
    if convert.result not in (gemm.a, gemm.b):
        return False
    via = attribute(gemm, "via")
    return via == "mma" or (
        via == "wgmma" and bool(descriptor_spans(buffer, True, plan_mma(gemm), Bounds()))
    )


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


def _reduce_in_two_steps(op: tile.ReduceOp, split: Split, exchanges: _Exchanges) -> None:
    axis, shape = op.axis.value, list(shape_of(op.operands[0]))
    shape[axis] = split.groups
    layout = _gathering_layout(layout_of(op.operands[0]), axis, split)
    cost = exchange_cost(split.partial_layout, layout, element_bytes(op.operands[0]))
    way_out = "give each warp whole rows: take more rows or fewer threads, or the `FullRow` policy"
    exchanges.report(op, f"{split.groups} partial results meet in shared memory", cost, way_out)
    with before(op):
        partial = op.clone()
        buffers = []
        for result in partial.results:
            result.set_type(tile_type(shape, element_of(result), split.partial_layout))
            buffers.append(exchanges.written(result, "partial results", op))
        for number, buffer in enumerate(buffers):
            read = tile.ReadOp(tile_type(shape, element_of(buffer), layout), buffer)
            op.operands[number] = read.result
            exchanges.partial_reads.insert(0, read)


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
