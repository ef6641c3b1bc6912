"""Decides whether two conflicting accesses are ordered, and says what is missing if not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilewright.sim.check.clocks import Clock, Plane, Scope, View
from tilewright.sim.check.events import Access, Actor, Effect, Unit, overlaps
from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine.threads import Threads, threads_of, widen
from tilewright.sim.ptx.types import Array

if TYPE_CHECKING:
    from tilewright.sim.machine.block import Block
    from tilewright.sim.machine.memory import Region

_TENSOR_HANDOFF = (
    "tcgen05.fence::before_thread_sync, a barrier, then tcgen05.fence::after_thread_sync"
)
_QUEUED_UNITS = {Unit.TENSOR_MMA, Unit.TENSOR_COPY}


@dataclass(frozen=True)
class _Gap:
    """The threads and rows of two accesses between which some ordering is lacking."""

    earlier: Threads
    later: Threads
    later_rows: Array
    offset: int


@dataclass(frozen=True)
class _Pair:
    """Two accesses that share a byte, the later of which `block` is making now."""

    block: Block
    region: Region
    earlier: Access
    later: Access

    @functools.cached_property
    def _overlaps(self) -> tuple[Array, Array]:
        return overlaps(self.earlier, self.later)

    @functools.cached_property
    def _involved(self) -> tuple[int, int]:
        """If one access is a single row: the threads of each that may touch what the other does."""
        earlier, later = self.earlier, self.later
        if len(later.starts) == 1:
            return earlier.threads_touching(later), later.actor.threads.bits
        return earlier.actor.threads.bits, later.threads_touching(earlier)

    def gap(self, known: Callable[[View], int], own: Callable[[], int]) -> _Gap | None:
        """Finds threads of the later access that know too little of those of the earlier.

        `known` gives the earlier threads that a view accounts for, and `own` those that account
        for themselves.
        """
        first, second = self.earlier.actor, self.later.actor
        width = second.threads.width
        lacks = [
            (bits, missing)
            for bits, view in self.block.clocks.views(second.threads.bits)
            if (missing := first.threads.bits & ~known(view))
        ]
        if not lacks:
            return None
        if len(self.earlier.starts) == 1 or len(self.later.starts) == 1:
            earlier, later = self._involved
            if not any(bits & later and missing & earlier for bits, missing in lacks):
                return None
        selves = own() if first.block is second.block else 0
        if selves == first.threads.bits and self._is_private():
            return None
        rows, later_rows = self._overlaps
        a, b = self.earlier.lanes[rows][:, :, None], self.later.lanes[later_rows][:, None, :]
        group = WARP_THREADS if first.collective or second.collective else 1
        strangers = (a // group != b // group) | ~threads_of(selves, width).mask[a]
        if not np.count_nonzero(strangers):
            return None
        for bits, missing in lacks:
            bad = strangers & threads_of(missing, width).mask[a] & threads_of(bits, width).mask[b]
            if bad.any():
                hit = bad.any(axis=(1, 2))
                starts = self.earlier.starts[rows[hit]], self.later.starts[later_rows[hit]]
                return _Gap(
                    _culprits(first, np.broadcast_to(a, bad.shape)[bad]),
                    _culprits(second, np.broadcast_to(b, bad.shape)[bad]),
                    later_rows[hit],
                    int(np.maximum(*starts).min()),
                )
        return None

    def unfinished(self, plane: Plane, clock: Callable[[View], Clock] | None = None) -> _Gap | None:
        first, own = self.earlier.actor, self.block.clocks.own
        return self.gap(
            lambda view: first.finished(clock(view) if clock else view.clock, plane),
            lambda: first.finished_in_own_view(own, Plane.ORDERED if clock else plane),
        )

    def unissued(self) -> _Gap | None:
        first = self.earlier.actor
        return self.gap(lambda view: first.issued(view.clock), lambda: first.threads.bits)

    def _is_private(self) -> bool:
        """Whether each thread touches the bytes that it did before, and no other's."""
        earlier, later = self.earlier, self.later
        return (
            earlier.actor.threads is later.actor.threads
            and earlier.actor.unit is later.actor.unit is Unit.THREAD
            and earlier.width == later.width
            and np.array_equal(earlier.starts, later.starts)
            and np.array_equal(earlier.lanes, later.lanes)
            and bool((np.diff(later.starts) >= later.width).all())
        )

    def report(self, gap: _Gap, rule: str, fault: str, help: str) -> None:
        earlier, later = self.earlier, self.later
        message = (
            f"a {_noun(later)} of {self.region.describe(gap.offset)} {fault} "
            f"an earlier {_noun(earlier)}"
        )
        witnesses = (
            earlier.actor.witness(_noun(earlier), gap.earlier),
            later.actor.witness(_noun(later), gap.later),
        )
        self.block.machine.findings.add(rule, message, witnesses, help)


def check(block: Block, region: Region, later: Access, unchanged: Array | None = None) -> None:
    """Records an access and reports what it races with.

    `unchanged` flags the rows of a store that hold the same bytes as before.
    """
    if region.shadow is None:
        return
    for earlier in region.shadow.record(later):
        if earlier.actor is later.actor:
            continue
        pair = _Pair(block, region, earlier, later)
        if region.space == "tensor":
            _check_tensor(pair)
        elif gap := pair.unfinished(Plane.ORDERED):
            _report_race(pair, gap, unchanged)
        else:
            _check_fences(pair)


def _report_race(pair: _Pair, gap: _Gap, unchanged: Array | None) -> None:
    first, second = pair.earlier.actor, pair.later.actor
    fault = "is not ordered after"
    if (
        unchanged is not None
        and pair.earlier.effect is Effect.WRITE
        and first.unit is Unit.THREAD
        and unchanged[gap.later_rows].all()
    ):
        # Threads that hold copies of one value may all store it with the same instruction.
        if first.op is not second.op:
            help = "both store the same value with this input; " + _advice(pair, gap)
            pair.report(gap, "same-value-stores", fault, help)
    elif first.unit is Unit.WGMMA and second.unit is Unit.BULK_COPY and _some_warp_waited(pair):
        help = (
            "only some warps of the warpgroup are known to have waited for the wgmma; "
            "let each of the four release the buffer"
        )
        pair.report(gap, "partial-wgmma-release", fault, help)
    else:
        pair.report(gap, "data-race", fault, _advice(pair, gap))


def _some_warp_waited(pair: _Pair) -> bool:
    first, second = pair.earlier.actor, pair.later.actor
    own = first.finished_in_own_view(pair.block.clocks.own, Plane.ORDERED)
    return all(
        first.finished(view.clock) & first.threads.bits
        or (first.block is second.block and own & bits)
        for bits, view in pair.block.clocks.views(second.threads.bits)
    )


def _check_fences(pair: _Pair) -> None:
    first, second = pair.earlier.actor, pair.later.actor
    wrote = pair.earlier.effect is not Effect.READ
    if wrote and ".nc." in second.op.opcode:
        if gap := pair.gap(lambda view: 0, lambda: 0):
            help = "ld.global.nc is only for data that the kernel never writes"
            pair.report(gap, "noncoherent-load", "uses a cache that may not have seen", help)
        return
    if first.unit.uses_async_proxy:
        return
    if second.unit.uses_async_proxy:
        plane = Plane.ASYNC_SHARED if pair.region.space == "shared" else Plane.ASYNC_GLOBAL
        if gap := pair.unfinished(plane):
            help = (
                f"run fence.proxy.async after the {_noun(pair.earlier)} and before the barrier "
                "that leads to the asynchronous operation"
            )
            # CUTLASS and Triton omit the fence after reads and after cp.async.
            rule = (
                "proxy-fence" if wrote and first.unit is Unit.THREAD else "proxy-fence-after-read"
            )
            pair.report(gap, rule, "has no proxy fence after", help)
    elif wrote and first.block is not second.block and (gap := pair.unfinished(Plane.SCOPED)):
        help = "give the arrive .release.cluster and the wait .acquire.cluster"
        fault = "is ordered only at CTA scope after another block made"
        pair.report(gap, "cluster-scope", fault, help)


def _check_tensor(pair: _Pair) -> None:
    first, second = pair.earlier.actor, pair.later.actor
    share_a_queue = {first.unit, second.unit} <= _QUEUED_UNITS and not pair.unissued()
    if share_a_queue and _stays_in_issue_order(first, second):
        return
    if gap := pair.unfinished(Plane.ORDERED):
        # PTX promises order only for some pairs, but CUTLASS relies on it for all.
        rule = "tcgen05-issue-order" if share_a_queue else "data-race"
        pair.report(gap, rule, "is not ordered after", _advice(pair, gap))
    elif second.unit is not Unit.TENSOR_ALLOCATION and (
        gap := pair.unfinished(Plane.TENSOR, lambda view: view.tensor)
    ):
        # tcgen05.commit implies the first fence. CUTLASS and Triton omit both.
        needed = _TENSOR_HANDOFF
        if first.unit in _QUEUED_UNITS:
            needed = "tcgen05.fence::after_thread_sync after the mbarrier wait"
        pair.report(gap, "tcgen05-fence", "has no tcgen05 fence after", f"use {needed}")


def _stays_in_issue_order(first: Actor, second: Actor) -> bool:
    if second.unit is not Unit.TENSOR_MMA:
        return False
    return first.unit is Unit.TENSOR_COPY or (
        first.unit is Unit.TENSOR_MMA and first.pipeline == second.pipeline
    )


def _advice(pair: _Pair, gap: _Gap) -> str:
    first, second = pair.earlier.actor, pair.later.actor
    barrier = _TENSOR_HANDOFF if pair.region.space == "tensor" else _barrier(first, second, gap)
    if first.completion is None and _only_neighbours_are_known(pair, gap):
        return "one lane signals for its warp, so put bar.warp.sync (__syncwarp) before the signal"
    if first.completion is None:
        return f"order them with {barrier}"
    awaited = first.completion.waits is not None
    if awaited and first.finished_in_own_view(pair.block.clocks.own, Plane.ORDERED):
        return f"its own threads awaited the {_noun(pair.earlier)}; the others need {barrier}"
    advice = f"it may still be in flight: await it with {first.completion.awaited_by}"
    return advice + (f"; then the others need {barrier}" if pair.unissued() and awaited else "")


def _only_neighbours_are_known(pair: _Pair, gap: _Gap) -> bool:
    """Whether each earlier thread that is not accounted for has a lane in its warp that is."""
    first = pair.earlier.actor
    return all(
        not gap.earlier.bits & ~widen(first.issued(view.clock), first.threads.width, WARP_THREADS)
        for _, view in pair.block.clocks.views(gap.later.bits)
    )


def _barrier(first: Actor, second: Actor, gap: _Gap) -> str:
    if first.scope is not None and second.scope is not None:
        needed = Scope.CLUSTER if first.block.cluster == second.block.cluster else Scope.GPU
        return f"a scope of at least .{needed.name.lower()} on both"
    if first.block.cluster != second.block.cluster:
        return "a release and an acquire at .gpu scope, or separate launches"
    if first.block is not second.block:
        return "barrier.cluster or an mbarrier"
    if len(gap.earlier.warps) == 1 and gap.earlier.warps == gap.later.warps:
        return "bar.warp.sync: the lanes of a warp need not run in step"
    return "a barrier (bar.sync or an mbarrier) that includes both sides"


def _noun(access: Access) -> str:
    if access.actor.unit in (Unit.TENSOR_ALLOCATION, Unit.TENSOR_LOAD_STORE):
        return ".".join(access.actor.op.opcode.split(".")[:2])
    unit = {
        Unit.CP_ASYNC: "cp.async ",
        Unit.BULK_COPY: "bulk-copy ",
        Unit.WGMMA: "wgmma ",
        Unit.TENSOR_MMA: "tcgen05.mma ",
        Unit.TENSOR_COPY: "tcgen05.cp ",
    }.get(access.actor.unit, "")
    return unit + access.effect.value


def _culprits(actor: Actor, lanes: Array) -> Threads:
    if actor.collective:
        lanes = np.unique(lanes // WARP_THREADS)[:, None] * WARP_THREADS + np.arange(WARP_THREADS)
    return actor.threads.pick(lanes)
