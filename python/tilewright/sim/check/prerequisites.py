"""Dependent launch: until griddepcontrol.wait, the kernels launched before may still be running."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tilewright.sim.check.clocks import EMPTY
from tilewright.sim.check.events import Access, Effect, Identity, overlaps
from tilewright.sim.check.pairs import noun
from tilewright.sim.machine.threads import Threads

if TYPE_CHECKING:
    from tilewright.sim.machine.block import Block
    from tilewright.sim.machine.memory import Region

# To the clocks, the end of those kernels is a phase of a barrier.
_END = -1, "prerequisites"
_OVER = EMPTY.with_phase(_END, 1)
# Marks what a later launch leaves in the shadows of an earlier one by asking them.
_LATER_LAUNCH = Identity(-1, (0, 0, 0), -1)


@dataclass(eq=False)
class Footprint:
    """The global memory that a launch accessed, with the shadows that say how."""

    kernel: str
    regions: list[Region]
    # If it never let the next kernel start early, its reads are over. Its writes may not be.
    has_triggered: bool
    owners: list[object]


@dataclass(eq=False)
class Prerequisites:
    running: Sequence[Footprint] = ()
    # The blocks that let the next kernel start.
    triggered: set[int] = field(default_factory=set)
    # Whether a block waited before it did so. Then the next kernel starts after those are over.
    shields_next: bool = False

    def trigger(self, block: Block) -> None:
        self.triggered.add(block.identity.serial)

    def wait(self, block: Block, threads: Threads) -> None:
        self.shields_next |= block.identity.serial not in self.triggered
        if self.running:
            block.clocks.acquire(threads.bits, _OVER)

    def check(self, block: Block, region: Region, access: Access) -> None:
        views = block.clocks.views(access.actor.threads.bits)
        early = sum(bits for bits, view in views if not view.clock.knows_phase(_END, 1))
        if not early:
            return
        is_early = block.subset(early).mask[access.lanes].any(axis=1)
        query = dataclasses.replace(access.actor, block=_LATER_LAUNCH, scope=None)
        for footprint in self.running:
            for theirs in footprint.regions:
                shift = region.host_address - theirs.host_address
                if theirs.shadow is None or not -len(region.data) < shift < len(theirs.data):
                    continue
                starts = access.starts + shift
                rows = is_early & (starts >= 0) & (starts + access.width <= len(theirs.data))
                if not rows.any():
                    continue
                later = Access(query, access.effect, starts[rows], access.width, access.lanes[rows])
                for earlier in theirs.shadow.record(later):
                    if earlier.actor.block is not _LATER_LAUNCH:
                        ours, others = overlaps(later, earlier)
                        at = max(later.starts[ours[0]], earlier.starts[others[0]]) - shift
                        _judge(block, footprint, earlier, access, early, region.describe(int(at)))


def _judge(
    block: Block, footprint: Footprint, earlier: Access, later: Access, early: int, place: str
) -> None:
    if earlier.actor.scope is not None and later.actor.scope is not None:
        # The two kernels signal through memory, and what a flag guards is not followed.
        if earlier.effect is Effect.UPDATE and later.actor.op.writes:
            block.clocks.acquire(early, _OVER)
    elif earlier.effect is not Effect.READ or footprint.has_triggered:
        block.report(
            "dependent-launch",
            f"a {noun(later)} of {place} is not ordered after a {noun(earlier)} by "
            f"{footprint.kernel}, which may still be running",
            block.subset(early),
            role=noun(later),
            others=[earlier.actor.witness(f"{noun(earlier)} in {footprint.kernel}")],
            help="this is a dependent launch: put griddepcontrol.wait (T.pdl_sync) before it",
        )
