"""Says what would order two accesses that race."""

from __future__ import annotations

from tilewright.sim.check.clocks import Plane, Scope
from tilewright.sim.check.events import Actor
from tilewright.sim.check.pairs import Gap, Pair, noun
from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine.threads import widen

TENSOR_HANDOFF = (
    "tcgen05.fence::before_thread_sync, a barrier, then tcgen05.fence::after_thread_sync"
)


def advice(pair: Pair, gap: Gap) -> str:
    first, second = pair.earlier.actor, pair.later.actor
    barrier = TENSOR_HANDOFF if pair.region.space == "tensor" else _barrier(first, second, gap)
    if first.completion is None and not pair.unfinished(Plane.REACHED):
        return (
            "the signal between them orders no memory, being .relaxed or a copy's count of bytes: "
            "arrive with .release and wait with .acquire"
        )
    if first.completion is None and _only_neighbours_are_known(pair, gap):
        return "one lane signals for its warp, so put bar.warp.sync (__syncwarp) before the signal"
    if first.completion is None:
        return f"order them with {barrier}"
    awaited = first.completion.waits is not None
    if awaited and first.finished_in_own_view(pair.block.clocks.own, Plane.ORDERED):
        return f"its own threads awaited the {noun(pair.earlier)}; the others need {barrier}"
    advice = f"it may still be in flight: await it with {first.completion.awaited_by}"
    return advice + (f"; then the others need {barrier}" if pair.unissued() and awaited else "")


def _only_neighbours_are_known(pair: Pair, gap: Gap) -> bool:
    """Whether each earlier thread that is not accounted for has a lane in its warp that is."""
    first = pair.earlier.actor
    return all(
        not gap.culprits.earlier.bits
        & ~widen(first.issued(view.clock), first.threads.width, WARP_THREADS)
        for _, view in pair.block.clocks.views(gap.culprits.later.bits)
    )


def _barrier(first: Actor, second: Actor, gap: Gap) -> str:
    if first.scope is not None and second.scope is not None:
        needed = Scope.CLUSTER if first.block.cluster == second.block.cluster else Scope.GPU
        return f"a scope of at least .{needed.name.lower()} on both"
    if first.block.cluster != second.block.cluster:
        return "a release and an acquire at .gpu scope, or separate launches"
    if first.block is not second.block:
        return "barrier.cluster or an mbarrier"
    if (
        len(gap.culprits.earlier.warps) == 1
        and gap.culprits.earlier.warps == gap.culprits.later.warps
    ):
        return "bar.warp.sync: the lanes of a warp need not run in step"
    return "a barrier (bar.sync or an mbarrier) that includes both sides"
