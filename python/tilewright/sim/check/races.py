"""Decides whether two conflicting accesses are ordered, and which rule they break if not."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from tilewright.sim.check import extents, tensormaps, volatile
from tilewright.sim.check.advice import TENSOR_HANDOFF, advice
from tilewright.sim.check.clocks import Plane
from tilewright.sim.check.events import Access, Actor, Effect, Unit
from tilewright.sim.check.lapses import find_lapse
from tilewright.sim.check.pairs import Gap, Pair, noun
from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine.threads import widen
from tilewright.sim.ptx.types import Array

if TYPE_CHECKING:
    from tilewright.sim.machine.block import Block
    from tilewright.sim.machine.memory import Region

_QUEUED_UNITS = {Unit.TENSOR_MMA, Unit.TENSOR_COPY}
_PROXY_PLANES = {"shared": Plane.ASYNC_SHARED, "global": Plane.ASYNC_GLOBAL}
# To look up the member of an enum takes as long as a call.
_ORDERED, _TENSOR_MAP = Plane.ORDERED, Unit.TENSOR_MAP
_UNORDERED = "is not ordered after"


def check(block: Block, region: Region, later: Access, unchanged: Array | None = None) -> None:
    """Records an access and reports what it races with.

    `unchanged` flags the rows of a store that hold the same bytes as before.
    """
    if region.shadow is None:
        return
    program, op = block.program, later.actor.op
    if region.space == "shared":
        if op in program.extents:
            extents.check(block, region, later, program.extents[op])
        if op in program.volatile_data:
            later = volatile.as_weak(later)
    elif region.space == "global" and block.machine.prerequisites.running:
        block.machine.prerequisites.check(block, region, later)
    known, unit = None, later.actor.unit
    # Other than these, no access breaks a rule with one that is plainly ordered and fenced.
    if region.space != "tensor" and unit is not _TENSOR_MAP and ".nc" not in op.opcode:
        proxy = _PROXY_PLANES[region.space] if unit.uses_async_proxy else -1
        known = block.clocks.knowledge, block.clocks.own, _ORDERED, proxy
    for earlier in region.shadow.record(later, known):
        if earlier.actor is later.actor:
            continue
        pair = Pair(block, region, earlier, later)
        if program.volatile_data and volatile.settles(pair):
            continue
        if region.space == "tensor":
            _check_tensor(pair)
        elif gap := pair.unfinished(Plane.ORDERED):
            _report_race(pair, gap, unchanged)
        else:
            _check_fences(pair)


def _report_race(pair: Pair, gap: Gap, unchanged: Array | None) -> None:
    first, second = pair.earlier.actor, pair.later.actor
    if (
        unchanged is not None
        and pair.earlier.effect is Effect.WRITE
        and first.unit is Unit.THREAD
        and unchanged[gap.culprits.later_rows].all()
    ):
        # Threads that hold copies of one value may all store it with the same instruction.
        if first.op is not second.op:
            help = "both store the same value with this input; " + advice(pair, gap)
            pair.report(gap, "same-value-stores", _UNORDERED, help)
    elif first.unit is Unit.WGMMA and second.unit is Unit.BULK_COPY and _some_warp_waited(pair):
        help = (
            "only some warps of the warpgroup are known to have waited for the wgmma; "
            "let each of the four release the buffer"
        )
        pair.report(gap, "partial-wgmma-release", _UNORDERED, help)
    elif lapse := find_lapse(pair):
        pair.report(gap, lapse.rule, _UNORDERED, lapse.help)
        _check_fences(lapse.granted)
    elif rest := _between_warps(pair, gap) if _is_read_before_meeting(pair, gap) else gap:
        _report_or_doubt(pair, rest)


def _is_read_before_meeting(pair: Pair, gap: Gap) -> bool:
    """Whether lanes overwrite what others of their warp loaded before the warp last converged.

    A warp's accesses leave in order, and Triton counts on that when one warp holds a whole row.
    """
    first, second = pair.earlier.actor, pair.later.actor
    if pair.earlier.effect is not Effect.READ or pair.region.space != "global":
        return False
    if first.block is not second.block or not first.unit is second.unit is Unit.THREAD:
        return False
    writers = widen(gap.culprits.later.bits, second.threads.width, WARP_THREADS)
    readers = gap.culprits.earlier.bits & writers
    return bool(readers) and not readers & ~pair.block.clocks.converged_since(first.time)


def _between_warps(pair: Pair, gap: Gap) -> Gap | None:
    if rest := dataclasses.replace(pair, by_warp=True).unfinished(Plane.ORDERED):
        return rest
    help = "only a shuffle or a vote stands between them; PTX asks for bar.warp.sync there"
    pair.report(gap, "warp-convergence", _UNORDERED, help)
    return None


def _report_or_doubt(pair: Pair, gap: Gap) -> None:
    """Triton gives spare threads copies of a tile, which they may drop, or round their own way."""
    first, second, machine = pair.earlier.actor, pair.later.actor, pair.block.machine
    message, witnesses = pair.describe(gap, _UNORDERED)
    finding = "data-race", message, witnesses, advice(pair, gap)
    if first.block is second.block and first.unit is second.unit is Unit.THREAD:
        load, store = witnesses[:: 1 if pair.earlier.effect is Effect.READ else -1]
        is_plain = first.scope is second.scope is None and store.op.opcode.startswith("st.")
        if is_plain and load.op is store.op and machine.program.sums_across_lanes:
            return machine.doubts.add(*finding)
        is_used = not machine.program.used.isdisjoint(load.op.writes)
        if is_plain and is_used and pair.region.space == "global":
            return machine.doubts.add(*finding, load)
    machine.findings.add(*finding)


def _some_warp_waited(pair: Pair) -> bool:
    first, second = pair.earlier.actor, pair.later.actor
    own = first.finished_in_own_view(pair.block.clocks.own, Plane.ORDERED)
    return all(
        first.finished(view.clock) & first.threads.bits
        or (first.block is second.block and own & bits)
        for bits, view in pair.block.clocks.views(second.threads.bits)
    )


def _check_fences(pair: Pair) -> None:
    first, second = pair.earlier.actor, pair.later.actor
    wrote = pair.earlier.effect is not Effect.READ
    if wrote and "nc" in second.op.opcode.split("."):
        if gap := pair.gap(lambda view: 0, lambda: 0):
            help = "ld.global.nc is only for data that the kernel never writes"
            pair.report(gap, "noncoherent-load", "uses a cache that may not have seen", help)
        return
    if second.unit is Unit.TENSOR_MAP:
        return tensormaps.check_fences(pair)
    if first.unit.uses_async_proxy or first.unit is Unit.TENSOR_MAP:
        return
    if second.unit.uses_async_proxy:
        if gap := pair.unfinished(_PROXY_PLANES[pair.region.space]):
            help = (
                f"run fence.proxy.async after the {noun(pair.earlier)} and before the barrier "
                "that leads to the asynchronous operation"
            )
            # CUTLASS and Triton omit the fence after reads and after cp.async. Triton also loads
            # over the bytes in which it built a tensor map, once that has been copied out.
            is_staged = (
                first.op.opcode.startswith("tensormap") and pair.later.effect is Effect.WRITE
            )
            is_needed = wrote and first.unit is Unit.THREAD and not is_staged
            rule = "proxy-fence" if is_needed else "proxy-fence-after-read"
            pair.report(gap, rule, "has no proxy fence after", help)
    elif (
        wrote
        and first.block is not second.block
        and pair.views is None
        and (gap := pair.unfinished(Plane.SCOPED))
    ):
        help = "give the arrive .release.cluster and the wait .acquire.cluster"
        fault = "is ordered only at CTA scope after another block made"
        pair.report(gap, "cluster-scope", fault, help)


def _check_tensor(pair: Pair) -> None:
    first, second = pair.earlier.actor, pair.later.actor
    if first.op.opcode.startswith("tcgen05.alloc") and first.block is not second.block:
        return  # A warp of the peer took part, and gave its block the address.
    share_a_queue = {first.unit, second.unit} <= _QUEUED_UNITS and not pair.unissued()
    if share_a_queue and _stays_in_issue_order(first, second):
        return
    if gap := pair.unfinished(Plane.ORDERED):
        if share_a_queue:
            # PTX promises order only for some pairs, but CUTLASS relies on it for all.
            pair.report(gap, "tcgen05-issue-order", _UNORDERED, advice(pair, gap))
        else:
            rule, help, _ = find_lapse(pair) or ("data-race", advice(pair, gap), None)
            pair.report(gap, rule, _UNORDERED, help)
    elif second.unit is not Unit.TENSOR_ALLOCATION and (
        gap := pair.unfinished(Plane.TENSOR, lambda view: view.tensor)
    ):
        # tcgen05.commit implies the first fence. CUTLASS and Triton omit both.
        needed = TENSOR_HANDOFF
        if first.unit in _QUEUED_UNITS:
            needed = "tcgen05.fence::after_thread_sync after the mbarrier wait"
        pair.report(gap, "tcgen05-fence", "has no tcgen05 fence after", f"use {needed}")


def _stays_in_issue_order(first: Actor, second: Actor) -> bool:
    if second.unit is not Unit.TENSOR_MMA:
        return False
    return first.unit is Unit.TENSOR_COPY or (
        first.unit is Unit.TENSOR_MMA and first.pipeline == second.pipeline
    )
