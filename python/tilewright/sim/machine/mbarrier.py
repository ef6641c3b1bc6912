"""mbarrier objects: phases, pending arrivals and byte counts."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tilewright.sim.check.clocks import EMPTY, Clock, Plane, Scope, unscoped, without_writes
from tilewright.sim.check.events import Actor, Completion, Effect, Identity
from tilewright.sim.check.findings import Halt
from tilewright.sim.limits import MAX_MBARRIER_COUNT
from tilewright.sim.machine import access
from tilewright.sim.machine.memory import SPACE_BASE
from tilewright.sim.machine.tensor_memory import TensorMemory
from tilewright.sim.machine.threads import Threads

if TYPE_CHECKING:
    from tilewright.sim.machine.block import Block

MBARRIER_BYTES = 8


class Mbarrier:
    def __init__(self, owner: Block, offset: int, count: int, init: Actor) -> None:
        self.owner, self.offset, self.count, self.init = owner, offset, count, init
        self.key = (owner.identity.serial, offset)
        self.phase = 0
        # Threads that are known to come after the initialization.
        self.users: set[tuple[Identity, Threads]] = set()
        self.pending = count
        self._expected_bytes = self._received_bytes = 0
        # What arrivals from this block and from others have released, so far and at the last flip.
        self._local = self._remote = self._local_done = self._remote_done = EMPTY
        # When the last two phases completed, the older first.
        self._completed_at = (0, 0)
        # The waits by parity that have passed during this phase.
        self._passed: list[Actor] = []

    def __str__(self) -> str:
        return f"the mbarrier at {self.owner.shared.region.describe(self.offset)}"

    def status(self) -> str:
        text = f"phase {self.phase} of {self}, which has {self.count - self.pending}"
        text += f" of {self.count} arrivals"
        if self._expected_bytes or self._received_bytes:
            text += f" and {self._received_bytes:,} of {self._expected_bytes:,} bytes"
        return text

    def expect_bytes(self, block: Block, threads: Threads, count: int) -> None:
        self._expected_bytes += count
        if abs(self._expected_bytes - self._received_bytes) > MAX_MBARRIER_COUNT:
            message = f"{self} would await more than {MAX_MBARRIER_COUNT:,} bytes"
            block.report("mbarrier-count", message, threads)

    def arrive(self, block: Block, threads: Threads, count: int, clock: Clock) -> None:
        self._check_phase_is_known(block, threads, "arrival")
        if count > self.pending:
            message = f"one arrival too many in {self.status()}"
            block.halt("mbarrier-count", message, threads, "check the count given to mbarrier.init")
        self.pending -= count
        self._receive(block, clock)

    def complete_bytes(self, block: Block, threads: Threads, count: int) -> None:
        self._check_phase_is_known(block, threads, "copy")
        self._received_bytes += count
        self._receive(block, block.clocks.cause(threads, block.machine.now))

    def track(self, actor: Actor, bits: int) -> None:
        """Makes the current phase tell its waiters that an asynchronous operation is over."""
        assert actor.completion is not None
        actor.completion.signals.append((bits, self.key, self.owner.machine.tick()))

    def _receive(self, block: Block, clock: Clock) -> None:
        if block is self.owner:
            self._local = self._local.join(clock)
        else:
            self._remote = self._remote.join(clock)
        block.machine.changes += 1
        self.advance()

    def advance(self) -> None:
        if self.pending or self._expected_bytes != self._received_bytes:
            return
        self._check_waits_are_over()
        time = self.owner.machine.tick()
        self.phase, self.pending = self.phase + 1, self.count
        if self.phase == 2:
            self.owner.machine.trail.wrapped.add(self.offset)
        self._expected_bytes = self._received_bytes = 0
        self._local_done, self._remote_done = self._local.with_phase(self.key, time), self._remote
        self._completed_at = (self._completed_at[1], time)
        self.owner.wake(self)

    def _check_waits_are_over(self) -> None:
        """Had a wait come after this phase's end, its parity would have named the next phase."""
        for wait in self._passed:
            known = wait.issued(self._local, Plane.REACHED) | wait.issued(
                self._remote, Plane.REACHED
            )
            if late := wait.threads.bits & ~known:
                self.owner.machine.findings.add(
                    "mbarrier-phase",
                    f"{self} could go on by another phase before this wait, which would then hang",
                    [wait.witness("wait", self.owner.subset(late))],
                    "make the next phase depend on every warp that waits for this one",
                )
        self._passed = []

    def check_unused(self, threads: Threads) -> None:
        """Checks that every wait is over before these threads invalidate or replace the barrier."""
        block = self.owner
        known = block.clocks.release(threads, block.machine.now)
        for wait in self._passed:
            if late := wait.threads.bits & ~wait.issued(known):
                block.report(
                    "mbarrier-inval",
                    f"{self} is invalidated while other warps may still wait on it",
                    threads,
                    others=[wait.witness("wait", block.subset(late))],
                    help="put bar.sync between the waits and this",
                )

    def _check_phase_is_known(self, block: Block, threads: Threads, what: str) -> None:
        if self._ignorant(block, threads, self._completed_at[1]):
            message = (
                f"this {what} could be counted in the previous phase of {self}: "
                "no wait for that phase comes before it"
            )
            help = "check the arrival and byte counts, and the wait that guards this buffer"
            block.report("mbarrier-phase", message, threads, help=help)

    def _ignorant(self, block: Block, threads: Threads, time: int) -> int:
        return block.clocks.knowledge.ignorant(threads, self.key, time)

    def observe(self, threads: Threads, scope: Scope, acquires: bool, by_parity: bool) -> None:
        """Gives threads whose wait has passed what the last phase released."""
        block, bits = self.owner, threads.bits
        block.machine.trail.waits.add((block.op.index, self.offset))
        # A parity names every second phase. Had these threads come sooner, an older one would have
        # let them through, so the wait tells them nothing.
        if by_parity and (early := self._ignorant(block, threads, self._completed_at[0])):
            message = f"this wait on {self} could pass two phases early"
            help = "wait for every phase in turn, and flip the parity after each"
            witnesses = block.subset(early)
            block.report("mbarrier-phase", message, witnesses, help=help)
            bits &= ~early
        if by_parity:
            self._passed.append(block.actor(threads, collective=True))
        remote = self._remote_done
        if scope is Scope.CTA and remote is not EMPTY:
            remote = unscoped(remote)
        clock = self._local_done.join(remote)
        if acquires:
            block.clocks.acquire(bits, clock)
        else:
            block.clocks.acquire(bits, without_writes(clock))
            block.clocks.observe(bits, Scope.CTA, clock)


class Mbarriers:
    """The mbarriers in one block's shared memory, by offset."""

    def __init__(self, block: Block) -> None:
        self.at: dict[int, Mbarrier] = {}


def locate(block: Block, actor: Actor, space: str, address: int) -> tuple[Block, access.Piece]:
    """The block in whose shared memory an mbarrier lies, and its bytes."""
    lanes = actor.threads.index
    rows = access.Rows.shared_by(space, np.array([address]), MBARRIER_BYTES, lanes, MBARRIER_BYTES)
    pieces = access.locate(block, actor, rows, Effect.WRITE)
    if not pieces:
        raise Halt
    owner = pieces[0].region.owner
    if owner is None:
        block.halt("invalid-operand", "an mbarrier must lie in shared memory", actor.threads)
    return owner, pieces[0]


def find(block: Block, threads: Threads, space: str, address: int) -> Mbarrier:
    """The mbarrier at an address, which must be initialized before this use in every order."""
    barrier = block.state(Mbarriers).at.get(SPACE_BASE[space] + address - block.shared.origin)
    if barrier is None:
        # The owner learns that this use is over from these threads, or from the barrier itself.
        completion = Completion("a wait on the mbarrier")
        actor = block.actor(threads, completion=completion)
        completion.wait(threads, actor.time)
        owner, piece = locate(block, actor, space, address)
        barrier = owner.state(Mbarriers).at.get(int(piece.starts[0]))
        if barrier is None:
            place = piece.region.describe(int(piece.starts[0]))
            help = "run mbarrier.init and a barrier first"
            block.halt(
                "mbarrier-state", f"there is no initialized mbarrier at {place}", threads, help
            )
        barrier.track(actor, threads.bits)
    shadow = barrier.owner.shared.region.shadow
    assert shadow is not None
    for half in (barrier.offset, barrier.offset + MBARRIER_BYTES - 1):
        writer = shadow.last_write(half)
        if writer is not None and writer.actor is not barrier.init:
            others = [writer.actor.witness("write")]
            message = f"{barrier} was overwritten while in use"
            block.report("mbarrier-state", message, threads, others=others)
    # What threads know only grows.
    if (block.identity, threads) not in barrier.users:
        _check_initialized(block, threads, barrier)
    return barrier


def _check_initialized(block: Block, threads: Threads, barrier: Mbarrier) -> None:
    init = barrier.init
    barrier.users.add((block.identity, threads))
    for bits, view in block.clocks.views(threads.bits):
        known = init.issued(view.clock)
        if not known & init.threads.bits:
            known = init.issued(view.clock, Plane.MBARRIER_INIT)
        strangers = bits & ~init.threads.bits if block is barrier.owner else bits
        if strangers and not known & init.threads.bits:
            barrier.users.discard((block.identity, threads))
            rule, help = "mbarrier-init", "put bar.sync between them"
            if init.issued(view.unreleased) & init.threads.bits:
                help = "the cluster barrier between them is .relaxed: put fence.mbarrier_init first"
                rule = "relaxed-barrier" if _have_met(block, strangers, barrier) else rule
            elif block is not barrier.owner:
                help = "put fence.mbarrier_init and barrier.cluster between them"
            block.report(
                rule,
                f"a use of {barrier} is not ordered after its initialization",
                block.subset(strangers),
                role="use",
                others=[init.witness("initialization")],
                help=help,
            )


def _have_met(block: Block, users: int, barrier: Mbarrier) -> bool:
    """Whether the users and the initializer are the two warps that allocated for a pair.

    CUTLASS leaves the fence out for the mbarrier at which they meet again to free those columns.
    """

    def allocated(side: Block, bits: int) -> bool:
        memory = side.state(TensorMemory)
        warps = (actor.threads.bits for _, actor in memory.allocations.values())
        return memory.cta_group == 2 and any(not bits & ~warp for warp in warps)

    owner, initializers = barrier.owner, barrier.init.threads.bits
    is_pair = block.rank ^ 1 == owner.rank
    return is_pair and allocated(block, users) and allocated(owner, initializers)
