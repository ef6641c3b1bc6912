"""Named barriers, warp barriers and the cluster barrier."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tilewright.sim.check.clocks import EMPTY, Clock, Scope, without_writes
from tilewright.sim.limits import NAMED_BARRIERS, WARP_THREADS
from tilewright.sim.machine.op import Op
from tilewright.sim.machine.threads import Threads, widen
from tilewright.sim.ptx.types import Array

if TYPE_CHECKING:
    from tilewright.sim.machine.block import Block
    from tilewright.sim.machine.scheduler import Cluster


_ALL_LANES = 2**WARP_THREADS - 1

# Gives some threads of a bar.red the votes of all.
OnVotes = Callable[[Threads, list[bool]], None]


@dataclass
class _Round:
    """One use of a named barrier. `count` is None if it takes the whole block."""

    count: int | None
    arrivals: dict[Op, int] = field(default_factory=dict)
    arrived: int = 0
    waiting: int = 0
    # Threads that arrived without waiting and then came again to wait, which counts twice.
    twice: int = 0
    clock: Clock = EMPTY
    votes: list[bool] = field(default_factory=list)
    voters: list[tuple[Threads, OnVotes]] = field(default_factory=list)


class NamedBarriers:
    """The sixteen barriers of a block. They count warps: one arrives when all its lanes have."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._rounds: dict[int, _Round] = {}
        self._completed_at: dict[int, int] = {}
        block.on_thread_exit.append(self._advance_all)

    def arrive(
        self,
        number: int,
        count: int | None,
        threads: Threads,
        waits: bool,
        votes: Array | None = None,
        on_votes: OnVotes | None = None,
    ) -> None:
        block = self._block
        if not 0 <= number < NAMED_BARRIERS:
            block.halt(
                "invalid-operand", f"there is no barrier {number}: ids go from 0 to 15", threads
            )
        if count is not None and (count <= 0 or count % WARP_THREADS):
            message = f"barrier {number} is given {count} threads, not a positive multiple of 32"
            block.halt("invalid-operand", message, threads)
        current = self._rounds.get(number) or _Round(count)
        again = current.twice | current.arrived & threads.bits
        total = self._counted(current.arrived | threads.bits) + self._counted(again)
        for group in threads.groups(WARP_THREADS) if count and total > count else (threads,):
            current = self._rounds.setdefault(number, _Round(count))
            primed = current.arrived & group.bits & ~current.twice if waits and count else 0
            self._check(number, current, count, group, primed)
            current.twice |= primed
            current.arrived |= group.bits
            current.arrivals[block.op] = current.arrivals.get(block.op, 0) | group.bits
            current.clock = current.clock.join(block.clocks.release(group, block.machine.now))
            if votes is not None and on_votes is not None:
                current.votes += votes[group.select].tolist()
                current.voters.append((group, on_votes))
            if waits:
                current.waiting |= group.bits
                block.wait(("barrier", number), group.bits, lambda: self._why(number), retry=False)
            self._advance(number)

    def _check(
        self, number: int, current: _Round, count: int | None, threads: Threads, primed: int
    ) -> None:
        block = self._block

        def report(rule: str, message: str, help: str = "") -> None:
            others = [
                block.witness("earlier arrival", block.subset(bits), op)
                for op, bits in current.arrivals.items()
            ]
            block.report(rule, message, threads, others=others[:1], help=help)

        if (count or block.width) != (current.count or block.width):
            counts = f"{current.count or 'all'} threads and then for {count or 'all'}"
            report("barrier-count", f"barrier {number} is asked to wait for {counts}")
        if current.arrived & threads.bits & ~primed:
            report("barrier-reuse", f"threads arrive twice at barrier {number} before it completes")
        elif block.op.opcode.startswith("bar.") or ".aligned" in block.op.opcode:
            elsewhere = current.arrived & ~current.arrivals.get(block.op, 0) & ~primed
            if elsewhere & widen(threads.bits, block.width, WARP_THREADS):
                message = f"the lanes of a warp reach barrier {number} at different instructions"
                report("divergence", message, "use barrier.sync without .aligned")
        key, time = (block.identity.serial, f"bar {number}"), self._completed_at.get(number, 0)
        if block.clocks.knowledge.ignorant(threads, key, time):
            message = f"this arrival at barrier {number} could be counted in its previous use"
            help = "check the thread count, or give each group of warps its own barrier id"
            report("barrier-reuse", message, help)

    def _counted(self, arrived: int) -> int:
        """The threads that the hardware counts: 32 for each warp whose live lanes all arrived."""
        block = self._block
        if not arrived or not block.subset(arrived).neighbours:
            return arrived.bit_count()
        stragglers = widen(block.live & ~arrived, block.width, WARP_THREADS)
        return (widen(arrived, block.width, WARP_THREADS) & ~stragglers).bit_count()

    def _advance_all(self) -> None:
        for number in list(self._rounds):
            self._advance(number)

    def _advance(self, number: int) -> None:
        block, current = self._block, self._rounds[number]
        if current.count is None or (current.count == block.width and not current.twice):
            if block.live & ~current.arrived:
                return
            # Threads that have exited count as having arrived.
            if exited := block.threads.bits & ~block.live:
                gone = block.clocks.release(block.subset(exited), block.machine.now)
                current.clock = current.clock.join(gone)
        elif self._counted(current.arrived) + self._counted(current.twice) < current.count:
            return
        del self._rounds[number]
        self._completed_at[number] = time = block.machine.tick()
        key = (block.identity.serial, f"bar {number}")
        block.clocks.adopt(current.waiting, current.clock.with_phase(key, time))
        for voters, on_votes in current.voters:
            on_votes(voters, current.votes)
        block.wake(("barrier", number))

    def _why(self, number: int) -> str:
        current = self._rounds[number]
        expected = current.count or self._block.live.bit_count()
        arrived = current.arrived.bit_count() + current.twice.bit_count()
        return f"barrier {number}, where {arrived} of {expected} have arrived"


class WarpBarriers:
    """bar.warp.sync. The lanes of a member mask may reach it at different instructions."""

    def __init__(self, block: Block) -> None:
        self._block = block
        # For each set of members, those that are waiting.
        self._arrived: dict[int, int] = {}
        block.on_thread_exit.append(self._advance_all)

    def sync(self, lane_mask: int, threads: Threads) -> int:
        """Returns the threads that must wait."""
        if lane_mask == _ALL_LANES and not threads.neighbours and not self._arrived:
            self._block.clocks.sync_warps(threads, self._block.machine.now)
            return 0
        lanes, left = sum(1 << 8 * i for i in range(WARP_THREADS) if lane_mask >> i & 1), 0
        for warp in threads.groups(WARP_THREADS):
            members = lanes << 8 * WARP_THREADS * warp.warps[0]
            self._arrived[members] = self._arrived.get(members, 0) | warp.bits
            if not self._advance(members):
                reason = "the rest of the member mask"
                left |= self._block.wait(("warp", members), warp.bits, reason.__str__, retry=False)
        return left

    def _advance_all(self) -> None:
        for members in list(self._arrived):
            self._advance(members)

    def _advance(self, members: int) -> bool:
        block = self._block
        if members & block.live & ~self._arrived[members]:
            return False
        arrived = self._arrived.pop(members)
        block.clocks.adopt(arrived, block.clocks.release(block.subset(arrived), block.machine.now))
        block.wake(("warp", members))
        return True


class ClusterBarrier:
    """barrier.cluster, which counts every thread of the cluster that has not exited."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # By rank: the threads that arrived in this round, and in the last but have not waited.
        self._arrived: dict[int, int] = {}
        self._cleared: dict[int, int] = {}
        self._gathering = self._completed = EMPTY
        # What relaxed arrivals did not release: so far, and by the end of the last round.
        self._withheld = self._unreleased = EMPTY
        self.relaxed_at: Op | None = None

    def arrive(self, block: Block, threads: Threads, releases: bool) -> None:
        arrived, clocks = self._arrived.get(block.rank, 0), block.clocks
        if threads.bits & (arrived | self._cleared.get(block.rank, 0)):
            message = "threads arrive at the cluster barrier twice with no wait between"
            block.report("barrier-reuse", message, threads)
        clock = clocks.release(threads, block.machine.now)
        if not releases:
            self._withheld, self.relaxed_at = self._withheld.join(clock), block.op
            clock = without_writes(clock).join(clocks.release_relaxed(threads, Scope.CLUSTER))
            clock = clock.join(clocks.release_inits(threads))
        self._arrived[block.rank] = arrived | threads.bits
        self._gathering = self._gathering.join(clock)
        block.machine.changes += 1
        self.advance()

    def wait(self, block: Block, threads: Threads) -> int:
        cleared = threads.bits & self._cleared.get(block.rank, 0)
        if cleared:
            self._cleared[block.rank] &= ~cleared
            block.clocks.acquire(cleared, self._completed)
            if self._unreleased is not EMPTY:
                block.clocks.pass_relaxed_barrier(cleared, self._unreleased)
        return block.wait("cluster barrier", threads.bits & ~cleared, self._why)

    def advance(self) -> None:
        blocks = self._cluster.blocks
        if not self._arrived or any(b.live & ~self._arrived.get(b.rank, 0) for b in blocks):
            return
        self._cleared, self._arrived = self._arrived, {}
        self._completed, self._gathering = self._gathering, EMPTY
        self._unreleased = self._withheld
        for block in blocks:
            block.wake("cluster barrier")

    def _why(self) -> str:
        arrived = sum(bits.bit_count() for bits in self._arrived.values())
        expected = sum(block.live.bit_count() for block in self._cluster.blocks)
        return f"the cluster barrier, where {arrived} of {expected} have arrived"
