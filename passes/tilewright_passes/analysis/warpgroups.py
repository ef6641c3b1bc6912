"""Which warpgroup touches each element, so that those which exchange nothing need not meet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from mlir import ir

from tilewright_ir import tile
from tilewright_ir.layout import Layout, Table
from tilewright_ir.linear import Int
from tilewright_ir.targets import WARPGROUP_THREADS
from tilewright_ir.types import layout_from, layout_of, shape_of

from .affine import Bounds
from .buffers import window_of
from .effects import ELEMENT_OPS, Access
from .mma import plan_mma
from .structure import attribute, body, enclosing


@dataclass(frozen=True)
class Spread:
    """The elements of `base` that an access touches, with one entry for each thread and element."""

    base: ir.Value
    groups: Table
    coordinates: dict[int, tuple[Int, Table]]
    """For the dimensions that can be followed, what all entries share and what each adds."""

    def keeps_apart_with(self, other: Spread) -> bool:
        """Whether no element is touched by two warpgroups, in the two accesses together."""
        if self.base != other.base:
            return False
        groups = np.concatenate([self.groups, other.groups])
        elements = np.zeros_like(groups)
        # Leaving a dimension out only makes more elements seem the same.
        for dim in self.coordinates.keys() & other.coordinates.keys():
            (start, ours), (their_start, theirs) = self.coordinates[dim], other.coordinates[dim]
            if not (shift := their_start - start).terms:
                both = np.concatenate([ours, theirs + int(shift.const)])
                elements = elements * (np.ptp(both) + 1) + both - both.min()
        order = np.argsort(elements)
        return not (np.diff(groups[order])[np.diff(elements[order]) == 0]).any()


def spread_of(access: Access, bounds: Bounds, varies: Callable[[ir.Value], bool]) -> Spread | None:
    """None if no layout says who does it. Coordinates with a value that `varies` are left out."""
    op, window = access.op, window_of(access.buffer)
    forms = [bounds.form(index) for index in window.start]
    loop = enclosing(op, tile.ParallelOp)
    if isinstance(op, ELEMENT_OPS) and loop is not None:
        layout, shape = layout_from(loop.layout), tuple(loop.shape)
        variables = list(body(loop).arguments)[: len(shape)]
        for dim, index in zip(window.dims, op.indices, strict=True):
            forms[dim] += bounds.form(index)
        steps = [[int(form.terms.get(v, 0)) for v in variables] for form in forms]
        forms = [form.split(lambda value: value in variables)[1] for form in forms]
    elif (found := _tile_layout(access)) is not None:
        layout, shape = found, shape_of(access.buffer)
        steps = [[int(dim == own) for own in window.dims] for dim in range(len(forms))]
    else:
        return None
    points = layout.thread_offsets(len(shape))[:, None] + layout.register_offsets(len(shape))
    inside = (points < np.array(shape)).all(axis=-1)
    coordinates = {
        dim: (form, points[inside] @ np.array(steps[dim], np.int64))
        for dim, form in enumerate(forms)
        if not any(map(varies, form.terms))
    }
    return Spread(window.base, np.nonzero(inside)[0] // WARPGROUP_THREADS, coordinates)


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
