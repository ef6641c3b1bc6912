"""Tensor maps that a kernel builds. TMA caches maps, and reads them through their own proxy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilewright.sim.check.clocks import Clock, Plane
from tilewright.sim.check.events import Actor
from tilewright.sim.check.pairs import Pair
from tilewright.sim.machine.threads import Threads

if TYPE_CHECKING:
    from tilewright.sim.machine.block import Block
    from tilewright.sim.machine.memory import Region


class _Acquired(dict[tuple["Region", int], dict[int, tuple[Actor, Clock]]]):
    """For a map's place and some threads: their last acquiring fence, and what they knew then."""

    def __init__(self, block: Block) -> None:
        super().__init__()


def release(block: Block, threads: Threads) -> None:
    block.clocks.proxy_fence(threads, [Plane.TENSOR_MAP], block.machine.tick())


def acquire(block: Block, fence: Actor, region: Region, offset: int) -> None:
    fences = block.state(_Acquired).setdefault((region, offset), {})
    fences[fence.threads.bits] = fence, block.clocks.release(fence.threads, fence.time)


def check_fences(pair: Pair) -> None:
    """Checks a copy's read of a map against a write of that map which is ordered before it."""
    block, writer, user = pair.block, pair.earlier.actor, pair.later.actor
    if gap := pair.unfinished(Plane.TENSOR_MAP):
        help = (
            "run fence.proxy.tensormap::generic.release after the map is written, or copy it from "
            "shared memory with tensormap.cp_fenceproxy"
        )
        pair.report(gap, "tensormap-fence", "has no releasing tensormap fence after", help)
        return
    known = block.clocks.release(user.threads, block.machine.now)
    writers = pair.earlier.threads_touching(pair.later)
    fences = block.state(_Acquired).get((pair.region, int(pair.later.starts[0])), {})
    if not any(
        fence.issued(known, Plane.CONVERGED) & fence.threads.bits
        and not writers & ~writer.finished(then, Plane.TENSOR_MAP)
        for fence, then in fences.values()
    ) and (gap := pair.gap(lambda view: 0, lambda: 0)):
        help = (
            "run fence.proxy.tensormap::generic.acquire on the map's address in this block, "
            "after the release and before the copy"
        )
        pair.report(gap, "tensormap-fence", "has no acquiring tensormap fence after", help)
