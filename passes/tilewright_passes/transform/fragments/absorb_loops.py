"""Serial loops that only walk over a fragment become dimensions of the parallel loop."""

from __future__ import annotations

import math

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import FAST_MATH, MAY_ALIAS
from tilewright_ir.builders import empty_parallel
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import integer, is_scalar, shape_of, space_of

from ...analysis.affine import Bounds
from ...analysis.buffers import label_of, root_of
from ...analysis.collisions import Collisions, Site
from ...analysis.effects import Access, accesses, accesses_by_root, effects_within
from ...analysis.parts import counted_range, parts_of
from ...analysis.structure import (
    Op,
    body,
    is_defined_in,
    kernel_of,
    ops,
    parent,
    threads_of,
    walk,
)
from ...analysis.tables import Tables
from ...analysis.uniformity import Uniformity
from ...analysis.updates import commuting_updates
from ...base import KernelPass
from ...edit import move_to_end


class AbsorbLoops(KernelPass):
    """Joins a `tile.parallel` and a serial loop just inside or around it, which indexes a fragment.

    Each iteration can then run in the thread that holds its element, whatever the layout:

        tile.parallel (%i) in [64] {
          scf.for %j = 0 to 32 {            ->    tile.parallel (%i, %j) in [64, 32] {
            tile.load %fragment[%i, %j]             tile.load %fragment[%i, %j]

    The serial iterations must be independent, except for updates of a fragment whose order cannot
    be seen. With `tile.fast_math`, that includes floating-point sums and products.
    """

    name = "tile-absorb-loops"

    def apply(self, kernel: tile.KernelOp) -> None:
        pending = walk(kernel, tile.ParallelOp)
        for loop in pending:
            nests = ((loop, inner) for inner in ops(body(loop))[-2:-1])
            for outer, inner in (*nests, (parent(loop), loop)):
                serial = inner if outer == loop else outer
                fragment = _walked(loop, serial) if _is_nest(outer, inner, serial) else None
                if fragment is not None and _are_independent(outer, loop, serial):
                    text = f"its iterations run in the threads that hold `{label_of(fragment)}`"
                    remark(serial, "layout", text)
                    pending.append(_join(outer, inner, loop, serial))
                    break


def _is_nest(outer: Op, inner: Op, serial: Op) -> bool:
    """Whether `inner` ends `outer`, and what comes before it could run once for each iteration."""
    if not isinstance(serial, scf.ForOp) or outer.results or inner.results:
        return False
    counter, (*earlier, last, _) = serial.induction_variable, ops(body(outer))
    steps = counted_range(counter)
    if steps is None or steps != range(len(steps)) or counter.type != integer(32) or last != inner:
        return False
    if any(isinstance(op, tile.ParallelOp) and op.layout is not None for op in (outer, inner)):
        return False
    written = {access.root for access in accesses(outer) if access.writes}
    if any(access.root in written for op in earlier for access in accesses(op)):
        return False
    is_plain = all(not op.regions and list(map(is_scalar, op.results)) == [True] for op in earlier)
    return is_plain and not effects_within(outer)


def _walked(loop: tile.ParallelOp, serial: scf.ForOp) -> ir.Value | None:
    """A fragment that has an element for each iteration of the two loops."""
    extents = dict(zip(body(loop).arguments, loop.shape, strict=True))
    extents[serial.induction_variable] = len(counted_range(serial.induction_variable) or ())
    for fragment, found in accesses_by_root(loop, "fragment").items():
        if math.prod(shape_of(fragment)) >= math.prod(extents.values()):
            parts = parts_of(found, extents, Bounds())
            if parts and set(parts.variables) == {v for v, n in extents.items() if n > 1}:
                return fragment
    return None


def _are_independent(outer: Op, loop: tile.ParallelOp, serial: scf.ForOp) -> bool:
    kernel, by_root = kernel_of(loop), accesses_by_root(outer)
    written = {root for root, found in by_root.items() if any(access.writes for access in found)}
    tensors = {root for root in by_root if space_of(root) == "global"}
    if MAY_ALIAS in kernel.attributes and len(tensors) > 1 and tensors & written:
        return False
    uniformity = Uniformity(kernel)
    for op in walk(outer):
        given = (value for value in op.operands if not is_defined_in(value, outer))
        # The thread that runs an iteration changes, so it must bring nothing of its own.
        if any(space_of(v) == "local" or uniformity.varies(v, threads_of(loop)) for v in given):
            return False

    def is_shared(value: ir.Value) -> bool:
        if is_scalar(value):
            return not is_defined_in(value, outer)
        return space_of(value) != "local" and root_of(value) not in written

    collisions = Collisions(Tables(loop, is_shared, outer), outer)
    trips = collisions.tables.exact(serial.induction_variable)

    def is_unordered(root: ir.Value, found: list[Access]) -> bool:
        if is_defined_in(root, outer):
            return space_of(root) == "local"
        if not all(isinstance(a.op, tile.LoadOp | tile.StoreOp) for a in found):
            return False
        stores = [access.op for access in found if access.writes]
        if not collisions.may_meet(stores, [access.op for access in found], trips):
            return True
        sites = collisions.sites(found)
        return space_of(root) == "fragment" and len(sites) == 1 and _commutes(sites[0])

    return trips is not None and all(is_unordered(root, by_root[root]) for root in written)


def _commutes(site: Site) -> bool:
    if not (updates := commuting_updates(site)):
        return False
    is_fast = FAST_MATH in parent(kernel_of(updates[0].store)).attributes
    return is_fast or not updates[0].combiner.rounds


def _join(outer: Op, inner: Op, loop: tile.ParallelOp, serial: scf.ForOp) -> tile.ParallelOp:
    """The new loop has the variables of `outer`, then those of `inner`."""
    trips = len(counted_range(serial.induction_variable) or ())
    with ir.InsertionPoint(outer), loop.location:
        joined = empty_parallel([*loop.shape, trips] if outer == loop else [trips, *loop.shape])
        with ir.InsertionPoint(body(joined)):
            tile.yield_([])
    variables = [*body(outer).arguments, *body(inner).arguments]
    for old, new in zip(variables, body(joined).arguments, strict=True):
        old.replace_all_uses_with(new)
    move_to_end(ops(body(outer))[:-2] + ops(body(inner))[:-1], body(joined))
    outer.erase()
    return joined
