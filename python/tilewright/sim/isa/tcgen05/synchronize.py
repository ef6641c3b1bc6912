"""tcgen05.commit and the fences around barriers."""

from __future__ import annotations

from tilewright.sim.check import lifetime
from tilewright.sim.check.clocks import Plane
from tilewright.sim.isa.bulk import ranks_in
from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.isa.tcgen05.common import commit, group_blocks, take_group
from tilewright.sim.machine import mbarrier
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.memory import with_rank
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.threads import Threads


@rule("tcgen05.commit")
def _commit(d: Decoder) -> Step:
    d.ignore("b64")
    d.choice(("mbarrier::arrive::one",))
    # ptxas keeps only the low half of a generic address here, and Triton passes a shared one.
    d.ignore("shared::cluster")
    size, pointer = take_group(d), d.pointer("shared::cluster")
    mask = d.source("u16") if d.flag("multicast::cluster") else None

    def step(block: Block, threads: Threads) -> None:
        group_blocks(block, threads, size)
        for thread in threads.groups(1):
            # The arrival comes later, and its mbarrier must then still exist.
            arrival = commit(block, thread)
            address, now = pointer.uniform(block, thread), arrival.time
            block.clocks.stamp(thread, Plane.TENSOR, now)
            clock = block.clocks.release(thread, now)
            clock = clock.join(block.clocks.completed(thread, Plane.TENSOR_DONE, now))
            ranks = [] if mask is None else ranks_in(block, thread, mask)
            for target in [address] if mask is None else [with_rank(address, r) for r in ranks]:
                barrier = mbarrier.find(block, thread, pointer.space, target)
                lifetime.visit(block, arrival, barrier.owner)
                barrier.arrive(block, thread, 1, clock)

    return step


@rule("tcgen05.fence::before_thread_sync")
def _fence_before(d: Decoder) -> Step:
    return lambda block, threads: block.clocks.stamp(threads, Plane.TENSOR, block.machine.tick())


@rule("tcgen05.fence::after_thread_sync")
def _fence_after(d: Decoder) -> Step:
    return lambda block, threads: block.clocks.tensor_fence(threads)
