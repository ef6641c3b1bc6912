"""Runs the clusters of a grid.

Clusters run one after another, which keeps memory small. Another is started early only when all
that have started are waiting, and only while the GPU would have room for it.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tilewright.sim import limits
from tilewright.sim.check.doubts import Doubts
from tilewright.sim.check.events import Identity
from tilewright.sim.check.findings import Findings, Halt, Witness
from tilewright.sim.check.prerequisites import Prerequisites
from tilewright.sim.check.signals import Signals
from tilewright.sim.machine.barriers import ClusterBarrier
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.contacts import Contacts
from tilewright.sim.machine.journal import Journal
from tilewright.sim.machine.pointers import Pointers
from tilewright.sim.machine.shape import Shape
from tilewright.sim.machine.shuffle import Shuffle
from tilewright.sim.machine.trail import Trail
from tilewright.sim.machine.windows import Windows
from tilewright.sim.report import Dim3, plural

if TYPE_CHECKING:
    from tilewright.sim.machine.workers import Workers
    from tilewright.sim.names import Names
    from tilewright.sim.program import Program

_MAX_WAITERS_SHOWN = 12


class Cluster:
    def __init__(self, machine: Machine, index: Dim3) -> None:
        self.index: Dim3 = index
        self.serial = next(machine.serials)
        self.barrier = ClusterBarrier(self)
        self.has_released = False
        self.blocks: list[Block] = []
        for rank, block_index in enumerate(machine.shape.blocks_of(index)):
            identity = Identity(next(machine.serials), block_index, self.serial)
            self.blocks.append(Block(machine, self, identity, rank))


class _Idleness:
    """Tells when threads that poll will never get anywhere."""

    def __init__(self) -> None:
        self._changes, self._rounds = -1, 0
        self._state: object = None

    def is_final(self, changes: int, blocks: list[Block]) -> bool:
        """Called each time that no thread can run."""
        if changes != self._changes:
            self._changes, self._rounds, self._state = changes, 0, None
        self._rounds += 1
        # Looking ever less often, and at multiples of 12, finds short cycles at little cost.
        if self._rounds % 12 == 0 and (self._rounds // 12).bit_count() == 1:
            before, self._state = self._state, [block.snapshot() for block in blocks]
            if before == self._state:
                return True
        return self._rounds > limits.MAX_IDLE_ROUNDS


@dataclass(eq=False)
class Machine:
    program: Program
    shape: Shape
    windows: Windows
    names: Names
    step_limit: int
    pointers: Pointers
    findings: Findings
    trail: Trail
    signals: Signals = field(default_factory=Signals)
    doubts: Doubts = field(default_factory=Doubts)
    prerequisites: Prerequisites = field(default_factory=Prerequisites)
    journal: Journal = field(default_factory=Journal)
    contacts: Contacts = field(default_factory=Contacts)
    shuffle: Shuffle | None = None
    # Whether a thread read a value in memory twice, waiting for it to change.
    has_spun: bool = False
    prints: bool = True
    workers: Workers | None = None
    # Whether a block has done what other blocks, or their order, could have a part in.
    is_serial: bool = False
    serials: Iterator[int] = field(default_factory=itertools.count)
    now: int = 0
    # Counts whatever could end another thread's wait.
    changes: int = 0
    steps: int = 0
    blocks_finished: int = 0
    # Whether a finding ended the run.
    has_stopped: bool = False
    # Asked before work is taken up that nobody waits for. If it says so, the rest is left out.
    is_enough: Callable[[], bool] = bool
    # The clusters that were started or cancelled.
    taken: set[Dim3] = field(default_factory=set)
    _is_alone: bool = False
    _resident: list[Cluster] = field(default_factory=list)
    # The clusters that do not fit the GPU at the start.
    _later: Iterator[Dim3] = field(default_factory=lambda: iter(()))

    def tick(self) -> int:
        self.now += 1
        return self.now

    def run(self, clusters: Iterable[Dim3], on_progress: Callable[[], None]) -> None:
        try:
            self._run(iter(clusters), on_progress)
        except Halt:
            self.has_stopped = True

    def run_alone(self, cluster: Dim3, on_progress: Callable[[], None]) -> int:
        """Runs a cluster of a sample. Gives how many blocks it left waiting for other clusters."""
        self.workers = None
        self._is_alone, self.is_enough, before = True, bool, self.blocks_finished
        self.run([cluster], on_progress)
        return 0 if self.has_stopped else before + self.shape.cluster_blocks - self.blocks_finished

    def cancel_cluster(self) -> Dim3 | None:
        """Takes a cluster out of the queue, and gives its first block."""
        self.is_serial = True
        index = None if self.is_enough() else next(self._later, None)
        if index is None:
            return None
        self.taken.add(index)
        self.blocks_finished += self.shape.cluster_blocks
        return self.shape.blocks_of(index)[0]

    def _run(self, clusters: Iterator[Dim3], on_progress: Callable[[], None]) -> None:
        room = self.shape.resident_clusters(self.program.dynamic_offset)
        self._later = clusters = self.shuffle.waves(clusters, room) if self.shuffle else clusters
        queue = itertools.chain(list(itertools.islice(clusters, room)), clusters)
        upcoming, stalls, idleness = next(queue, None), 0, _Idleness()
        while self._resident or upcoming is not None:
            finished = self.blocks_finished
            if self._take_turns(on_progress):
                if self.shuffle and self.blocks_finished != finished:
                    # Those that waited for it get a look more, as they pause at what they see.
                    # Else clusters would start faster than a chain ends, and all would poll.
                    stalls = -1
                continue
            if not self._resident and self.is_enough():
                return
            stalls += 1
            is_stuck = idleness.is_final(self.changes, self._blocks())
            may_start = upcoming is not None and len(self._resident) < room
            # Pollers get one more look first, since they may be waiting for each other.
            is_eager = self.shuffle is not None and self.shuffle.wants_more(len(self._resident))
            is_eager |= self.shape.cooperative
            should_poll = not is_stuck and not (may_start and (stalls > 1 or is_eager))
            if should_poll and sum(block.stop_polling() for block in self._blocks()):
                continue
            if upcoming is None or not may_start:
                if self._is_alone and any(block.waiting.get("memory") for block in self._blocks()):
                    self._resident.clear()
                    return
                self._report_deadlock(is_full=upcoming is not None)
                raise Halt
            if self._resident or not (
                self.workers and self.workers.play(self, upcoming, on_progress)
            ):
                self._resident.append(Cluster(self, upcoming))
            else:
                on_progress()
            self.taken.add(upcoming)
            upcoming, stalls, idleness = next(queue, None), 0, _Idleness()

    def _blocks(self) -> list[Block]:
        return [block for cluster in self._resident for block in cluster.blocks]

    def _take_turns(self, on_progress: Callable[[], None]) -> bool:
        runnable = [block for block in self._blocks() if block.ready]
        for block in runnable:
            block.run()
            if not any(peer.live for peer in block.cluster.blocks):
                self._retire(block.cluster)
            on_progress()
        return bool(runnable)

    def _retire(self, cluster: Cluster) -> None:
        self._resident.remove(cluster)
        self.blocks_finished += len(cluster.blocks)
        self.contacts.steps[cluster.index] = sum(block.steps for block in cluster.blocks)
        for block in cluster.blocks:
            block.identity.sealed = not cluster.has_released
            self.signals.forget(block.shared.region)
            # A block is full of reference cycles, and holds megabytes that should go at once.
            vars(block.shared.region).clear()
            vars(block).clear()

    def _report_deadlock(self, is_full: bool) -> None:
        groups: dict[tuple[Block, object, str], int] = collections.defaultdict(int)
        witnesses: dict[tuple[Block, object, str], Witness] = {}
        rule = "deadlock"
        for block in self._blocks():
            for waiter in itertools.chain.from_iterable(block.waiting.values()):
                rule = rule if waiter.rule == "deadlock" else waiter.rule
                key = (block, waiter.op, waiter.reason())
                groups[key] |= waiter.bits
                role = f"waiting for {key[2]}"
                witnesses[key] = block.witness(role, block.subset(groups[key]), waiter.op)
        stuck = sum(bits.bit_count() for bits in groups.values())
        message = f"{plural(stuck, 'thread')} wait{'s' * (stuck == 1)} and none can go on"
        help = ""
        if is_full:
            help = (
                f"the other blocks cannot start until one of these exits: the GPU holds "
                f"{plural(len(self._blocks()), 'block')} on {plural(self.shape.sm_count, 'SM')}"
            )
        shown = list(witnesses.values())[:_MAX_WAITERS_SHOWN]
        self.findings.add(rule, message, shown, help)
