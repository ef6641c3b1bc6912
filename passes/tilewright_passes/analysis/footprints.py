"""Which elements an access touches, and from which threads."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.linear import Int
from tilewright_ir.types import layout_from, layout_of

from ..records import record
from .affine import Bounds
from .buffers import is_at_address, window_of
from .effects import ELEMENT_OPS, Access
from .structure import Op, body, definer, enclosing, int_of, is_defined_in, threads_of
from .uniformity import Uniformity

Interval = tuple[Int, Int]
"""Inclusive bounds in values that the whole range shares."""


@record
class Footprint:
    base: ir.Value | None
    intervals: tuple[Interval, ...]
    owners: Hashable = None
    """Two accesses with equal owners, not None, reach each element from the same one thread."""
    owner_terms: frozenset[ir.Value] = frozenset()

    def may_race(self, other: Footprint, bounds: Bounds) -> bool:
        """Whether different threads may touch one element of a shared root."""
        if self.base is None or other.base is None or self.base != other.base:
            return True
        if self.owners is not None and self.owners == other.owners:
            return False
        for ours, theirs in zip(self.intervals, other.intervals, strict=True):
            for high, low in ((ours[1], theirs[0]), (theirs[1], ours[0])):
                if bounds.minimum(low - high) > 0:
                    return False
        return True

    def in_earlier_iteration(self, loop: Op, bounds: Bounds) -> Footprint:
        """What it was in any earlier iteration of `loop`, in terms of the present one's values."""
        step = int_of(loop.step) if isinstance(loop, scf.ForOp) else None

        def moved(bound: Int, sign: int) -> Int:
            changing, rest = bound.split(lambda value: is_defined_in(value, loop))
            if step is not None and changing.terms.get(loop.induction_variable, 0) * sign > 0:
                walking, changing = changing.split(lambda v: v == loop.induction_variable)
                rest += walking - walking.terms[loop.induction_variable] * step
            return rest + sign * bounds.maximum(changing * sign)

        stable = not any(is_defined_in(value, loop) for value in self.owner_terms)
        intervals = tuple((moved(low, -1), moved(high, 1)) for low, high in self.intervals)
        return replace(self, intervals=intervals, owners=self.owners if stable else None)


ANYWHERE = Footprint(None, ())


def footprint(access: Access, statement: Op, bounds: Bounds, uniformity: Uniformity) -> Footprint:
    """The footprint of all that `access` does while `statement`, which holds it, runs once."""
    op, window, threads = access.op, window_of(access.buffer), threads_of(access.op)
    if is_at_address(window.base):
        return ANYWHERE
    forms = [bounds.form(index) for index in window.start]
    extents = list(window.extents)
    if isinstance(op, ELEMENT_OPS):
        extents = [1] * len(forms)
        for dim, index in zip(window.dims, op.indices, strict=True):
            forms[dim] += bounds.form(index)

    def varies(value: ir.Value) -> bool:
        return uniformity.varies(value, threads) or is_defined_in(value, statement)

    parts = [form.split(varies) for form in forms]
    intervals = []
    for (varying, shared), extent in zip(parts, extents, strict=True):
        low, high = bounds.minimum(varying), bounds.maximum(varying) + extent - 1
        intervals.append((shared + low, shared + high))
    pattern = _pattern(access, [varying for varying, _ in parts], window.dims)
    starts = tuple(shared for _, shared in parts)
    terms = frozenset(value for _, shared in parts for value in shared.terms)
    owners = None if pattern is None else (threads, pattern, starts)
    return Footprint(window.base, tuple(intervals), owners, terms)


def _pattern(access: Access, varying: list[Int], dims: tuple[int, ...]) -> Hashable:
    """How threads map to elements, if no two of them share one."""
    op = access.op
    if isinstance(op, tile.ReadOp | tile.WriteOp):
        if any(form.terms for form in varying) or access.is_async_proxy:
            return None
        layout = layout_of(op.result if isinstance(op, tile.ReadOp) else op.value)
        unit = tuple(((dims.index(d), 1),) if d in dims else () for d in range(len(varying)))
        return (layout, unit) if layout.replication == 1 else None
    if not isinstance(op, ELEMENT_OPS):
        return None
    loop = enclosing(op, tile.ParallelOp)
    if loop is None:
        by_thread = [all(isinstance(definer(v), tile.ThreadIdOp) for v in f.terms) for f in varying]
        factors = tuple(sum(form.terms.values()) for form in varying)
        return factors if all(by_thread) and any(factors) else None
    variables, layout = list(body(loop).arguments)[: len(loop.shape)], layout_from(loop.layout)
    if layout.replication > 1 or any(v not in variables for f in varying for v in f.terms):
        return None
    steps = tuple(
        tuple(sorted((variables.index(value), step) for value, step in form.terms.items()))
        for form in varying
    )
    told_apart = {dim for index in steps if _is_mixed_radix(index, loop) for dim, _ in index}
    one_each = all(dim in told_apart or size == 1 for dim, size in enumerate(loop.shape))
    return (layout, steps) if one_each else None


def _is_mixed_radix(index: tuple[tuple[int, int], ...], loop: tile.ParallelOp) -> bool:
    reach = 0
    for dim, step in sorted(index, key=lambda term: abs(term[1])):
        if abs(step) <= reach:
            return False
        reach += abs(step) * (loop.shape[dim] - 1)
    return True
