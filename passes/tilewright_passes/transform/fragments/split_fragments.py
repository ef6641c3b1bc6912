"""Gives a parallel loop the parts of a fragment as fragments of their own, to index plainly."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.layout import blocked
from tilewright_ir.types import buffer_type, element_of, shape_of, tile_type

from ...analysis.affine import Bounds
from ...analysis.buffers import label_of, views_of
from ...analysis.code_size import code_size
from ...analysis.conversions import MAX_GATHERED
from ...analysis.effects import Access, accesses, accesses_by_root
from ...analysis.fragments import loop_dims
from ...analysis.parts import Parts, parts_of
from ...analysis.structure import (
    Op,
    body,
    following,
    identity,
    is_within,
    threads_of,
    trip_count,
    users,
    walk,
)
from ...edit import after, before, read, replace, show_index
from ..control.unroll import unroll

_MAX_OPS = 2048
"""That unrolling may make of one loop."""
_MAX_INSTRUCTIONS = 16384
_RUN = 4

_Position = tuple[int, ...]
_Plan = tuple[tile.ParallelOp, list[Access], Parts]


def split_fragments(kernel: tile.KernelOp) -> None:
    """Unrolls the serial loops whose counters choose among the parts, and then splits."""
    plans = list(_plans(kernel))
    needed = {identity(loop) for *_, parts in plans for loop in parts.loops}
    if needed:
        for loop in reversed(walk(kernel, scf.ForOp)):
            if (
                identity(loop) in needed
                and len(walk(loop)) * (trips := trip_count(loop) or 0) <= _MAX_OPS
            ):
                unroll(loop, trips)
        plans = list(_plans(kernel))
    latest: dict[ir.Value, _Split] = {}
    for loop, found, parts in plans:
        if not parts.loops:
            fragment = found[0].root
            if fragment not in latest or not latest[fragment].reaches(loop, parts):
                latest[fragment] = _Split.before(loop, fragment, parts)
            latest[fragment].serve(loop, found, parts)


def _plans(kernel: tile.KernelOp) -> Iterator[_Plan]:
    bounds = Bounds()
    for loop in walk(kernel, tile.ParallelOp):
        if loop.layout is not None:
            continue
        by_root = accesses_by_root(loop, "fragment")
        extents = dict(zip(body(loop).arguments, loop.shape, strict=False))
        for fragment, found in by_root.items():
            if all(a.buffer != fragment or _covers(a.op, loop) for a in found):
                continue
            # Parts are written back together, which would undo the stores of other threads.
            if len({threads_of(op) for view in views_of(fragment) for op in users(view)}) > 1:
                continue
            parts = parts_of(found, extents, bounds)
            if parts and _gains(loop, found, parts, by_root) and _fits(loop, fragment, parts):
                yield loop, found, parts


def _covers(access: Op, loop: tile.ParallelOp) -> bool:
    """Whether its indices are the loop's variables, and those reach all of the fragment."""
    if (dims := loop_dims(access, loop)) is None:
        return False
    pairs = zip(dims, shape_of(access.buffer), strict=True)
    return all(dim < 0 or loop.shape[dim] >= size for dim, size in pairs)


def _gains(
    loop: tile.ParallelOp, found: list[Access], parts: Parts, by_root: dict[ir.Value, list[Access]]
) -> bool:
    fragment = found[0].root
    if not parts.axes or not parts.variables:
        is_read = not any(access.writes for access in found)
        return is_read and any(is_within(serial, loop) for serial in parts.loops)
    dims = [axis.dim for axis in parts.axes if axis.variable is not None]
    is_window = len(set(parts.offsets)) == 1 and len(set(dims)) == len(dims)
    is_window &= all(axis.stride == 1 for axis in parts.axes if axis.variable is not None)
    is_window &= not any(is_within(serial, loop) for serial in parts.loops)
    is_window &= math.prod(shape_of(fragment)) == parts.count * math.prod(loop.shape)
    others = (a for root, own in by_root.items() if root != fragment for a in own)
    # A window with only memory on the other side needs no parts: a guard serves it in any layout.
    # It also serves small fragments, which are not worth unrolling the loops around it for.
    least = math.prod(shape_of(fragment) if parts.loops else loop.shape)
    return not is_window or any(a.writes or math.prod(shape_of(a.root)) >= least for a in others)


def _fits(loop: tile.ParallelOp, fragment: ir.Value, parts: Parts) -> bool:
    """Whether a thread can hold its share of every part, and the code stays short."""
    threads, variables = threads_of(loop).count, list(body(loop).arguments)
    layout = blocked(tuple(loop.shape), threads, _RUN)
    held = parts.count * layout.project([variables.index(v) for v in parts.variables]).registers
    if held > max(MAX_GATHERED, math.prod(shape_of(fragment)) // threads):
        return False
    outermost = max((loop, *parts.loops), key=lambda op: len(walk(op)))
    trips = math.prod(trip_count(serial) or 1 for serial in parts.loops)
    is_short = trips * len(walk(outermost)) <= _MAX_OPS and not walk(outermost, tile.GemmOp)
    is_short &= trips * code_size(outermost).instructions <= _MAX_INSTRUCTIONS
    return parts.count <= MAX_GATHERED and (is_short or not parts.loops)


@dataclass
class _Split:
    """The parts of a fragment, which loops in a row share."""

    fragment: ir.Value
    shape: tuple[int, ...]
    fixed: list[int]
    buffers: dict[_Position, ir.Value]
    last: Op
    """The latest statement that uses them."""
    joining: list[Op] = field(default_factory=list)
    """The ops that write them back."""

    @staticmethod
    def before(loop: tile.ParallelOp, fragment: ir.Value, parts: Parts) -> _Split:
        buffers = {}
        with before(loop):
            tiles: dict[_Position, ir.Value] = {(): _reshaped(read(fragment), parts.shape)}
            for axis in reversed(parts.fixed):
                tiles = {
                    (number, *position): part
                    for position, whole in tiles.items()
                    for number, part in enumerate(_unstacked(whole, axis))
                }
            for position, part in tiles.items():
                kind = buffer_type("fragment", shape_of(part), element_of(part))
                buffers[position] = tile.alloc(kind, f"part of {label_of(fragment)}")
                tile.write(part, buffers[position])
        return _Split(fragment, parts.shape, parts.fixed, buffers, loop)

    def reaches(self, loop: tile.ParallelOp, parts: Parts) -> bool:
        later = following(self.joining[-1] if self.joining else self.last)
        if (parts.shape, parts.fixed) != (self.shape, self.fixed) or loop not in later:
            return False
        between = later[: later.index(loop)]
        return not any(a.root == self.fragment for op in between for a in accesses(op))

    def serve(self, loop: tile.ParallelOp, found: list[Access], parts: Parts) -> None:
        for access, offset in zip(found, parts.offsets, strict=True):
            op, part = access.op, self.buffers[parts.position(offset)]
            with before(op):
                sizes = zip(offset, shape_of(self.fragment), strict=True)
                if not all(0 <= form.const < size for form, size in sizes):
                    show_index(self.fragment, op.indices)
                if access.writes:
                    tile.store(op.value, part, parts.variables)
                results = [tile.load(part, parts.variables) for _ in op.results]
            replace(op, results)
        self.last = loop
        for op in reversed(self.joining):
            op.move_after(loop)
        if not self.joining and any(access.writes for access in found):
            with after(loop):
                end = tile.WriteOp(
                    _reshaped(self._stacked(()), shape_of(self.fragment)), self.fragment
                )
            later = following(loop)
            self.joining = later[: later.index(end) + 1]

    def _stacked(self, start: _Position) -> ir.Value:
        """The tile of all parts whose positions start so."""
        if len(start) == len(self.fixed):
            return read(self.buffers[start])
        axis = self.fixed[len(start)]
        parts = [self._stacked((*start, number)) for number in range(self.shape[axis])]
        shape, axis = list(shape_of(parts[0])), axis - len(start)
        shape.insert(axis, len(parts))
        return tile.stack(tile_type(shape, element_of(parts[0])), parts, axis)


def _reshaped(value: ir.Value, shape: tuple[int, ...]) -> ir.Value:
    kind = tile_type(shape, element_of(value))
    return value if value.type == kind else tile.reshape(kind, value)


def _unstacked(whole: ir.Value, axis: int) -> list[ir.Value]:
    shape = list(shape_of(whole))
    count = shape.pop(axis)
    return list(tile.UnstackOp([tile_type(shape, element_of(whole))] * count, whole, axis).results)
