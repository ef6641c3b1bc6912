"""Lets the loads of pipelined loops run ahead."""

from __future__ import annotations

from itertools import takewhile

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import RING, STAGES
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import buffer_type, element_of, shape_of, space_of

from ...analysis.buffers import label_of, swizzle_of
from ...analysis.effects import accesses
from ...analysis.fetches import by_threads, pipelined_loop, stages_of
from ...analysis.loads import Fill, Loads, Obstacle, filled_by, loaders_in, movers_in
from ...analysis.structure import (
    Op,
    enclosing,
    holders_of,
    identity,
    origin,
    threads_of,
    users,
    walk,
)
from ...base import KernelPass
from ...edit import after, at_start, before, erase_dead, same_view, set_attribute

_COST_IN_ORDER = 0.5
"""A loop that waits for each load keeps about this share of its speed."""


class FormFetches(KernelPass):
    """Turns the loads of loops with `tile.stages` into a `tile.fetch` and a `tile.release`.

    ```mlir
    tile.copy %top to %a_top                 %slot = tile.fetch %ring { ^bb0(%into):
    tile.parallel { ... store to %a }   ->     tile.copy %top to %into_top
    tile.gemm %a, %b                           tile.parallel { ... store to %into } }
                                             tile.gemm %slot, %b
                                             tile.release %ring
    ```

    It needs `via` on each copy. Copies and parallel loops, under any scalar control, make one fetch
    if together they replace a buffer that no later iteration needs, from memory that does not
    change, at positions that follow from the index and what is known before the loop. Each such
    buffer gets a ring with a slot for each stage. A load outside the loops, such as a peeled one,
    uses its buffer's ring too, or if it is by TMA gets a ring of one slot.
    """

    name = "tile-form-fetches"

    def apply(self, kernel: tile.KernelOp) -> None:
        loops = [op for op in walk(kernel) if STAGES in op.attributes]
        if not loops:
            return
        loads, free = Loads(kernel), list[Fill]()
        judged: set[int] = set()
        shared = [op.result for op in walk(kernel, tile.AllocOp) if space_of(op.result) == "shared"]
        for fill in (fill for b in shared for fill in loads.fills_of(b) if fill.reads_memory):
            judged.update(map(identity, fill.movers))
            if obstacle := loads.why_in_order(fill) or _why_no_ring(fill):
                _decline(fill.movers[0], fill.buffer, obstacle)
            elif fill.stages or not enclosing(fill.statements[0], tile.RoleOp):
                free.append(fill)
        for loop in (loop for loop in loops if pipelined_loop(loop) is None):
            for op in (op for op in loaders_in(loop) if identity(op) not in judged):
                _explain_stray(op)
        if not (pipelined := {fill.buffer for fill in free if fill.stages}):
            return
        chosen = [f for f in free if f.buffer in pipelined or not any(map(by_threads, f.movers))]
        chosen.sort(key=lambda fill: not fill.stages)
        rings = {b: _new_ring(kernel, b, chosen) for b in dict.fromkeys(f.buffer for f in chosen)}
        for fill in chosen:
            _form(fill, rings[fill.buffer], chosen)
        for mover in (mover for fill in chosen for mover in fill.movers):
            mover.erase()
        erase_dead(kernel)


def _explain_stray(op: Op) -> None:
    """It is part of no fill."""
    buffer = next(access.root for access in accesses(op, "shared") if access.writes)
    if filled_by(op) is None:
        reason = "its loop also uses fragments, other buffers or the thread's index"
        help = "load in a T.Parallel loop of its own, which reads only tensors and scalars"
    else:
        reason = f"it may fill only part of `{label_of(buffer)}`, whose rest must be kept"
        help = "set each element once in each iteration, with zeros where there is nothing to load"
    _decline(op, buffer, Obstacle(reason, help))


def _decline(op: Op, buffer: ir.Value, obstacle: Obstacle) -> None:
    if stages_of(op):
        obstacle.report(op, label_of(buffer), _COST_IN_ORDER)


def _why_no_ring(fill: Fill) -> Obstacle | None:
    """The two ends of a ring are fixed ranges of threads."""
    own = threads_of(fill.statements[0])
    if enclosing(fill.statements[0], tile.RoleOp) is None:
        return None
    if not own.in_units_of(WARP_THREADS):
        return Obstacle(f"{own} are not whole warps", "let whole warps load it")
    if any(threads_of(op) != own for op in users(fill.buffer)):
        return Obstacle("other threads use it too", "give each range of threads its own buffer")
    return None


def _form(fill: Fill, ring: ir.Value, chosen: list[Fill]) -> None:
    """Leaves its movers, as others count on their places. The slot goes back before the next."""
    buffer, first = fill.buffer, fill.movers[0]
    with before(fill.statements[-1]), first.location:
        fetch = tile.FetchOp(buffer.type, ring)
        block = fetch.region.blocks.append(buffer.type)
        with ir.InsertionPoint(block):
            copies = [statement.clone() for statement in fill.statements]
            tile.yield_([])
    for mover in [op for copy in copies for op in movers_in(copy) or ()]:
        if filled_by(mover) != buffer:
            mover.erase()
    _redirect([fetch], buffer, block.arguments[0])
    later = holders_of(other.statements[0] for other in chosen if other.buffer == buffer)
    reach = takewhile(lambda op: identity(op) not in later, fill.reach)
    last = _redirect(list(reach), buffer, fetch.result)
    with after(fetch if last is None else last), first.location:
        tile.release(ring)


def _new_ring(kernel: tile.KernelOp, buffer: ir.Value, fills: list[Fill]) -> ir.Value:
    slots = max(fill.stages for fill in fills if fill.buffer == buffer) or 1
    ring = buffer_type("shared", (slots, *shape_of(buffer)), element_of(buffer))
    with at_start(kernel), origin(buffer).location:
        alloc = tile.AllocOp(ring, label_of(buffer), swizzle=swizzle_of(buffer) or 0)
    set_attribute(alloc, RING)
    return alloc.result


def _redirect(statements: list[Op], buffer: ir.Value, slot: ir.Value) -> Op | None:
    """Makes the statements use `slot` for `buffer`, and returns the last one that does."""
    last = None
    for statement in statements:
        for access in (a for a in accesses(statement, "shared") if a.root == buffer):
            with before(access.op):
                view = same_view(access.buffer, slot)
            access.op.operation.replace_uses_of_with(access.buffer, view)
            last = statement
    return last
