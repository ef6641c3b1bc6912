"""Loads the indices of a fill before they are needed."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, nvvm, scf

from tilewright_ir import tile
from tilewright_ir.attributes import WORK_LOOP
from tilewright_ir.builders import constant, empty_parallel
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import integer, is_tile, layout_from, space_of, tile_type

from ...analysis.affine import Bounds
from ...analysis.buffers import is_ring, root_of
from ...analysis.effects import accesses, own_effects
from ...analysis.fetches import counters_of, inputs_of
from ...analysis.instructions import Effect
from ...analysis.loads import Loads
from ...analysis.slices import backward_slice
from ...analysis.sources import is_speculable, sources_within, steering_within
from ...analysis.structure import (
    LOOPS,
    Op,
    body,
    enclosing,
    identity,
    is_defined_in,
    is_same,
    ops,
    origin,
    parent,
    terminator,
    threads_of,
    walk,
)
from ...base import KernelPass
from ...edit import ValueMap, at_start, before, clone, erase_dead, rebuilt, replace, set_yield

_MOST_INDICES = 16
"""A thread that copies has few registers, and holds each index for two iterations."""
_FEWEST_SHARED = 3
"""With fewer indices, shuffles cost more than the loads that they save."""


class HoistIndices(KernelPass):
    """Moves the loads that say where and whether a slot is filled out of the way of that fill.

    ```mlir
    scf.for %k {                             %first = tile.load %table[0 + %lane]
      %p0 = tile.load %table[4 * %k]         scf.for %k iter_args(%pages = %first) {
      ...                               ->     %next = tile.load %table[4 * (%k + 1) + %lane]
      %p3 = tile.load %table[4 * %k + 3]       %p0 = nvvm.shfl.sync idx %pages, 0
      ... tile.tma_load ... }                  ... tile.tma_load ...; scf.yield %next }
    ```

    The rows of a gather become a tile of their own, and neighbouring scalars one load by the lanes
    of a warp. Each then leaves the loop if it is invariant, and otherwise runs one iteration ahead.
    It needs fills that have been started.
    """

    name = "tile-hoist-indices"

    def apply(self, kernel: tile.KernelOp) -> None:
        fills: dict[int, list[Op]] = {}
        for op in walk(kernel, tile.TmaLoadOp | tile.ParallelOp):
            loop = enclosing(op, LOOPS)
            if loop is not None and WORK_LOOP not in loop.attributes and _fills_a_slot(op):
                fills.setdefault(identity(loop), []).append(op)
        loads = None
        for own in fills.values():
            loop = enclosing(own[0], LOOPS)
            assert loop is not None
            found = _index_loads(loop, list(map(_with_rows_as_inputs, own)))
            if found:
                loads = Loads(kernel)
                _hoist(loop, [op for op in found if _can_move(op, loop, loads)], loads)
        if loads is not None:
            erase_dead(kernel)


def _fills_a_slot(op: Op) -> bool:
    if isinstance(op, tile.TmaLoadOp):
        return is_ring(root_of(op.target))
    if op.operands or op.results:
        return False
    found = accesses(op, "shared")
    return bool(found) and all(access.writes and is_ring(access.root) for access in found)


def _with_rows_as_inputs(op: Op) -> Op:
    """Gives each index that a parallel loop loads a loop of its own, on the same threads."""
    if not isinstance(op, tile.ParallelOp) or accesses(op, "local"):
        return op
    counters, layout, inputs = counters_of(op), layout_from(op.layout), []
    for load in reversed(walk(op, tile.LoadOp)):
        if load not in steering_within(op)[0]:
            continue
        steps, used = sources_within([load.result], op)
        dims = [dim for dim, counter in enumerate(counters) if counter in used]
        rows, shape = layout.project(dims), [op.shape[dim] for dim in dims]
        if len(dims) < len(used) or rows.registers > _MOST_INDICES:
            continue
        if not dims or not all(map(is_speculable, steps)):
            continue
        with before(op):
            result = tile_type(shape, load.result.type, rows), range(len(dims))
            own = empty_parallel(shape, outputs=[result], layout=rows)
            known = dict(zip((counters[dim] for dim in dims), counters_of(own), strict=True))
            with ir.InsertionPoint(body(own)):
                tile.yield_(_again([load.result], op, known))
        inputs.append((own.results[0], dims))
        replace(load, [body(op).add_argument(load.result.type, load.location)])
    if not inputs:
        return op
    op.attributes["maps"] = ir.ArrayAttr.get([ir.DenseI64ArrayAttr.get(d) for _, d in inputs])
    new = rebuilt(op, [value for value, _ in inputs], [])
    op.erase()
    return new


def _index_loads(loop: Op, fills: list[Op]) -> list[Op]:
    far = [value for value in inputs_of(*fills) if space_of(value) != "shared"]
    steering = backward_slice(far, fills)
    return [
        op
        for op in walk(loop, tile.LoadOp | tile.ParallelOp)
        if op in steering and is_same(enclosing(op, LOOPS), loop) and accesses(op, "global")
    ]


def _can_move(op: Op, loop: Op, loads: Loads) -> bool:
    """Whether it may run at the start of a loop's iteration, or before a branch."""
    steps, arguments = sources_within(op.results, loop)
    scalars = [inner for step in steps for inner in _scalars_of(step)]
    if not all(map(is_speculable, scalars)) or any(origin(each) != loop for each in arguments):
        return False
    if is_tile(op.results[0]) and threads_of(op) != threads_of(loop):
        return False
    reads = (access for step in steps for access in accesses(step))
    if any(loads.why_unsteady(access.op, access.root) for access in reads):
        return False
    waits = walk(loop, nvvm.GriddepcontrolOp | tile.PtxOp)
    return not any(Effect.LAUNCH in own_effects(each) for each in waits)


def _scalars_of(step: Op) -> list[Op]:
    return ops(body(step)) if isinstance(step, tile.ParallelOp) else [step]


def _again(values: list[ir.Value], scope: Op, known: ValueMap) -> list[ir.Value]:
    """Emits what computes the values within `scope`, from those that are known."""
    needed = set(map(identity, sources_within(values, scope)[0]))
    for op in walk(scope):
        if identity(op) in needed:
            clone(op, known)
    return [known[value] for value in values]


def _hoist(loop: Op, found: list[Op], loads: Loads) -> None:
    moving = [op for op in found if sources_within(op.results, loop)[1]]
    for op in (op for op in found if op not in moving):
        # Above a branch, it is under way together with the load that decides that branch.
        scope = loop
        while isinstance(branch := parent(scope), scf.IfOp) and _can_move(op, branch, loads):
            scope = branch
        with before(scope):
            op.results[0].replace_all_uses_with(*_again([op.results[0]], scope, {}))
    if not isinstance(loop, scf.ForOp):
        return
    counter = loop.induction_variable
    moving = [op for op in moving if sources_within(op.results, loop)[1] == [counter]]
    if values := [op.results[0] for op in _joined_by_lanes(loop, moving)]:
        _carry(loop, values)


def _joined_by_lanes(loop: scf.ForOp, loads: list[Op]) -> list[Op]:
    """Replaces loads that lie within a warp's width of each other by one, and shuffles."""
    bounds, families, kept = Bounds(), dict[object, list[tuple[int, Op]]](), []
    for op in loads:
        is_word = isinstance(op, tile.LoadOp) and op.result.type == integer(32) and op.indices
        if is_word and all(threads_of(each).in_units_of(WARP_THREADS) for each in (op, loop)):
            *rows, last = map(bounds.form, op.indices)
            key = op.buffer, *((f.const, *f.terms.items()) for f in rows), *last.terms.items()
            families.setdefault(key, []).append((int(last.const), op))
        else:
            kept.append(op)
    for family in families.values():
        (least, first), offsets = min(family, key=lambda each: each[0]), {n for n, _ in family}
        if len(offsets) < _FEWEST_SHARED or max(offsets) - least >= WARP_THREADS:
            kept += [op for _, op in family]
            continue
        with before(loop):
            lane = arith.andi(tile.thread_id(), constant(WARP_THREADS - 1))
            lane = arith.minui(lane, constant(max(offsets) - least))
        with at_start(loop), first.location:
            given = list(first.operands)
            inner = [value for value in given if is_defined_in(value, loop)]
            known: ValueMap = {loop.induction_variable: loop.induction_variable}
            _again(inner, loop, known)
            buffer, *rows, last = (known.get(value, value) for value in given)
            lane = lane if last.type == lane.type else arith.extui(last.type, lane)
            kept.append(tile.LoadOp(buffer, [*rows, arith.addi(last, lane)]))
        for offset, op in family:
            with before(op):
                op.result.replace_all_uses_with(_from_lane(kept[-1].result, offset - least))
    return kept


def _from_lane(value: ir.Value, lane: int) -> ir.Value:
    mask, clamp = constant(-1), constant(WARP_THREADS - 1)
    return nvvm.shfl_sync(value.type, mask, value, constant(lane), clamp, nvvm.ShflKind.idx)


def _carry(loop: scf.ForOp, values: list[ir.Value]) -> None:
    """Each iteration computes the values of the next. What the last computes is not used."""
    counter = loop.induction_variable
    with before(loop):
        first = _again(values, loop, {counter: loop.lowerBound})
    with at_start(loop):
        following = _again(values, loop, {counter: arith.addi(counter, loop.step)})
    for value in values:
        value.replace_all_uses_with(loop.body.add_argument(value.type, value.location))
    set_yield(loop.body, [*terminator(loop.body).operands, *following])
    types = [value.type for value in (*loop.results, *values)]
    longer = rebuilt(loop, [*loop.operands, *first], types)
    replace(loop, list(longer.results)[: len(loop.results)])
