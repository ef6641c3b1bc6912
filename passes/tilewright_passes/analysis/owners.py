"""Which thread touches each element, so that those which exchange nothing need not meet."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.layout import Layout, Table
from tilewright_ir.linear import Int
from tilewright_ir.types import layout_from, layout_of, shape_of

from ..records import record
from .affine import Bounds
from .buffers import is_at_address, window_of
from .collisions import Collisions
from .effects import ELEMENT_OPS, Access
from .mma import plan_mma
from .slices import backward_slice
from .structure import Op, ancestors, attribute, enclosing, threads_of, users
from .tables import Spread, Tables

_MAX_ENTRIES = 1 << 18


class _Coordinate(NamedTuple):
    """At each entry it is `start`, plus that of `table`, plus some multiple of `grain`."""

    start: Int
    table: Table
    grain: int


@record
class Owners:
    """The elements of `base` that an access touches, with one entry for each thread and element."""

    base: ir.Value
    threads: Table
    coordinates: list[_Coordinate]

    def keeps_apart_with(self, other: Owners, size: int) -> bool:
        """Whether each element that both touch belongs to one group of that many threads."""
        if self.base != other.base:
            return False
        groups = np.concatenate([self.threads, other.threads]) // size
        if not len(groups):
            return True
        elements = np.zeros_like(groups)
        # A remainder only makes more elements seem the same.
        for ours, theirs in zip(self.coordinates, other.coordinates, strict=True):
            shift = theirs.start - ours.start
            both = np.concatenate([ours.table, theirs.table + int(shift.const)])
            if modulus := math.gcd(ours.grain, theirs.grain, shift.sum.divisor):
                both %= modulus
            elements = elements * (np.ptp(both) + 1) + both - both.min()
        order = np.argsort(elements)
        starts = np.flatnonzero(np.diff(elements[order], prepend=elements.min() - 1))
        mixed = [
            np.minimum.reduceat(each, starts) < np.maximum.reduceat(each, starts)
            for each in (groups[order], order < len(self.threads))
        ]
        return not (mixed[0] & mixed[1]).any()


def owners_of(
    access: Access, scope: Op, bounds: Bounds, varies: Callable[[ir.Value], bool]
) -> Owners | None:
    """Of all that it does while `scope` runs once. None if nothing says who does it."""
    op, window, threads = access.op, window_of(access.buffer), threads_of(access.op)
    if is_at_address(window.base):
        return None
    forms = [bounds.form(index) for index in window.start]
    steps, loop, mask = [Spread.of(0)] * len(forms), enclosing(op, tile.ParallelOp), np.array(True)
    if isinstance(op, ELEMENT_OPS):
        for dim, index in zip(window.dims, op.indices, strict=True):
            forms[dim] += bounds.form(index)
        scope = _with_counters(scope, [v for form in forms for v in form.terms if varies(v)])
        tables = Tables(threads if loop is None else loop, region=scope)
        layout, shape = None if loop is None else layout_from(loop.layout), tables.shape
        mask = Collisions(tables, scope).reached_at(op)
    elif shape_of(access.buffer) and (layout := _tile_layout(access)) is not None:
        shape, tables = shape_of(access.buffer), Tables(threads)
        for dim, axis in zip(window.dims, np.indices(shape, np.int64, sparse=True), strict=True):
            steps[dim] = Spread(axis)
    else:
        return None
    starts = []
    for dim, form in enumerate(forms):
        varying, start = form.split(varies)
        starts.append(start)
        for value, factor in varying.terms.items():
            term = tables.spread(value)
            if not isinstance(op, ELEMENT_OPS):
                term = Spread(np.array(0), loose=term.divisor)
            steps[dim] += term * factor
    owners, points = _points(layout, shape)
    whole = np.broadcast_shapes(shape, *(step.table.shape for step in steps), mask.shape)
    if math.prod(whole) // math.prod(shape) * len(owners) > _MAX_ENTRIES:
        return None
    runs = np.broadcast_to(mask, whole)[(..., *points)]
    coordinates = [
        _Coordinate(start, np.broadcast_to(step.table, whole)[(..., *points)][runs], step.grain)
        for start, step in zip(starts, steps, strict=True)
    ]
    return Owners(
        window.base, np.broadcast_to(owners + threads.first, runs.shape)[runs], coordinates
    )


def _with_counters(scope: Op, terms: list[ir.Value]) -> Op:
    """It, or the outermost loop around it whose trips must be listed to list these values."""
    sources = backward_slice(terms)
    loops = [op for op in ancestors(scope) if isinstance(op, scf.ForOp)]
    counted = (op for op in loops if any(use in sources for use in users(op.induction_variable)))
    return [scope, *counted][-1]


def _points(layout: Layout | None, shape: tuple[int, ...]) -> tuple[Table, Table]:
    """Each thread beside each of its points, as rank x entries. With no layout, it is its point."""
    if layout is None:
        return np.arange(shape[0]), np.arange(shape[0])[None]
    points = layout.thread_offsets(len(shape))[:, None] + layout.register_offsets(len(shape))
    inside = (points < np.array(shape)).all(axis=-1)
    return np.nonzero(inside)[0], points[inside].T


def _tile_layout(access: Access) -> Layout | None:
    op = access.op
    if isinstance(op, tile.ReadOp):
        return layout_of(op.result)
    if isinstance(op, tile.WriteOp) and op.staging is None:
        return layout_of(op.value)
    if isinstance(op, tile.GemmOp) and attribute(op, "via") == "wgmma" and op.a != op.b:
        plan = plan_mma(op)
        return plan.a_layout if access.buffer == op.a else plan.b_layout
    return None
