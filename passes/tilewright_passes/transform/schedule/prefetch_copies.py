"""Pipelines a loop that has no producer."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import integer

from ...analysis.buffers import label_of
from ...analysis.fetches import STAGES, stages_of
from ...analysis.loads import Loads
from ...analysis.slices import backward_slice
from ...analysis.structure import (
    Op,
    attribute,
    body,
    enclosing,
    identity,
    operands_within,
    ops,
    parent,
    threads_of,
    walk,
)
from ...base import KernelPass
from ...edit import (
    after,
    at_start,
    before,
    clone,
    erase_dead,
    flatten_slices,
    inherit_choices,
    new_barriers,
    slot_of,
    variable,
    when,
)
from ...steps import stepped
from ..loads.form_fetches import new_ring, redirect


@dataclass(frozen=True)
class PrefetchCopies(KernelPass):
    """Lets the author's own threads start each copy of a pipelined loop some iterations early.

    It takes the copies that `tile-form-fetches` left, if they stand directly in the loop and their
    position follows from its index. Each gets a ring. TMA loads signal an mbarrier for each slot,
    and other copies are `cp.async` groups. One barrier an iteration frees the oldest slot.
    """

    name = "tile-prefetch-copies"

    def apply(self, kernel: tile.KernelOp) -> None:
        targets = [op.target for op in walk(kernel, tile.CopyOp) if stages_of(op)]
        buffers = [b for b in dict.fromkeys(targets) if isinstance(b.owner, tile.AllocOp)]
        if not buffers:
            return
        loads, loops = Loads(kernel), dict[int, list[tuple[Op, list[Op]]]]()
        fills = [f for b in buffers for f in loads.fills_of(b) if f.stages and f.reads_memory]
        counts_groups = bool(walk(kernel, tile.AsyncCopyOp | tile.AsyncWaitOp))
        has_producer = bool(walk(kernel, tile.FetchOp))
        for fill in (fill for fill in fills if not loads.why_in_order(fill)):
            copy = fill.statements[0]
            if not isinstance(copy, tile.CopyOp) or copy.target != fill.buffer:
                continue
            reason = _why_not_early(copy, counts_groups)
            if not reason and has_producer:
                reason = "only some of the threads run it"
            name = label_of(copy.target)
            if reason:
                text = f"the copy to `{name}` stays in order, because {reason}"
                remark(copy, "pipeline", text, taken=False)
            else:
                ahead = stages_of(copy) - 1
                remark(copy, "pipeline", f"the threads start filling `{name}` {ahead} ahead")
                loops.setdefault(identity(parent(copy)), []).append((copy, fill.reach))
        for plan in loops.values():
            _prefetch(kernel, plan)
        erase_dead(kernel)


def _why_not_early(copy: Op, counts_groups: bool) -> str | None:
    loop = parent(copy)
    if STAGES not in loop.attributes or not isinstance(loop, scf.ForOp):
        return "it is nested in a branch or loop, and there is no producer"
    if stages_of(copy) < 2:
        return "the loop has one stage"
    if enclosing(copy, tile.RoleOp) and not threads_of(copy).in_units_of(WARP_THREADS):
        return f"{threads_of(copy)} are not whole warps"
    carried = set(list(body(loop).arguments)[1:])
    if any(op.regions or carried.intersection(operands_within(op)) for op in _position(copy)):
        return "its position does not follow from the loop's index alone"
    if attribute(copy, "via") == "threads":
        if counts_groups:
            return "the author counts the kernel's `cp.async` groups"
        if any(attribute(inner, STAGES) for inner in walk(loop, scf.ForOp)[1:]):
            return "an inner pipelined loop counts the `cp.async` groups"
    return None


def _position(copy: Op) -> list[Op]:
    """The statements of its loop that compute the window that `copy` reads."""
    needed = backward_slice([copy.source])
    return [op for op in ops(body(parent(copy))) if op in needed]


def _prefetch(kernel: tile.KernelOp, plan: list[tuple[Op, list[Op]]]) -> None:
    copies = [copy for copy, _ in plan]
    loop, stages, order = parent(copies[0]), stages_of(copies[0]), arith.CmpIPredicate
    rings = [new_ring(kernel, copy.target, stages) for copy in copies]
    grouped = sum(attribute(copy, "via") == "threads" for copy in copies)
    with at_start(kernel), loop.location:
        passed = variable("slot", integer(32))
        barriers = [
            None if attribute(copy, "via") == "threads" else new_barriers("loaded", stages, 1)
            for copy in copies
        ]

    def start(index: ir.Value, count: ir.Value, ahead: int) -> None:
        later, exists = stepped(loop, index, ahead)
        number = arith.remui(arith.addi(count, constant(ahead)), constant(stages))
        for copy, ring, barrier in zip(copies, rings, barriers, strict=True):
            # Groups are awaited by their number, so past the end a copy repeats the last real one.
            if barrier is None:
                window = _window_at(copy, arith.select(exists, later, index))
                tile.async_copy(window, slot_of(ring, number))
                continue
            with when(exists), copy.location:
                window, slot = _window_at(copy, later), slot_of(ring, number)
                load = tile.TmaLoadOp(window, slot, barrier, number, arrive=True)
            inherit_choices(load, copy)

    with before(loop), when(arith.cmpi(order.slt, loop.lowerBound, loop.upperBound)):
        tile.sync()
        for ahead in range(stages - 1):
            start(loop.lowerBound, tile.load(passed, []), ahead)
    with at_start(loop):
        count = tile.load(passed, [])
        if grouped:
            tile.async_wait(grouped * (stages - 2))
        tile.sync()
        start(loop.induction_variable, count, stages - 1)
        number, lap = arith.remui(count, constant(stages)), arith.divui(count, constant(stages))
        tile.store(arith.remui(arith.addi(count, constant(1)), constant(2 * stages)), passed, [])
    for (copy, reach), ring, barrier in zip(plan, rings, barriers, strict=True):
        with before(copy):
            if barrier is not None:
                tile.wait(barrier, number, lap)
            slot = slot_of(ring, number)
        redirect(reach, copy.target, slot)
        flatten_slices(slot)
    for copy in copies:
        copy.erase()
    if grouped:
        with after(loop):
            tile.async_wait(0)


def _window_at(copy: Op, index: ir.Value) -> ir.Value:
    values = {parent(copy).induction_variable: index}
    for op in _position(copy):
        clone(op, values)
    return values.get(copy.source, copy.source)
