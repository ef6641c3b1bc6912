"""A thread block: its state, and the loop that runs its threads.

Threads at the same instruction run it together, whichever warps they are in. That is one of the
orders that the hardware allows; the checker's clocks stand in for all the others.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from tilewright.sim.check import lifetime
from tilewright.sim.check.clocks import BlockClocks, Scope
from tilewright.sim.check.events import Actor, Completion, Identity, Unit
from tilewright.sim.check.findings import Halt, Witness
from tilewright.sim.check.lending import Lending
from tilewright.sim.check.reuse import Reuse
from tilewright.sim.limits import RESERVED_SHARED_BYTES, WARP_THREADS
from tilewright.sim.machine.memory import RANK_SHIFT, SPACE_BASE, Region, Window
from tilewright.sim.machine.op import Op
from tilewright.sim.machine.registers import Operand, Origin, Registers
from tilewright.sim.machine.threads import Threads, span, threads_of
from tilewright.sim.ptx.types import Array

if TYPE_CHECKING:
    from tilewright.sim.machine.access import Piece, Rows
    from tilewright.sim.machine.scheduler import Cluster, Machine

_State = TypeVar("_State")
_STEPS_PER_TURN = 20_000
# What threads wait on until the rest of their warp has come or has exited.
CONVERGENCE = "convergence"
_GUARDS = "decides whether an instruction runs"


@dataclass(slots=True)
class Waiter:
    """Threads stopped at `op`. If they are `polling`, they go on once nothing else can."""

    op: Op
    bits: int
    resume_at: int
    reason: Callable[[], str]
    polling: bool = False
    # What it is to wait here for ever.
    rule: str = "deadlock"


class Block:
    def __init__(self, machine: Machine, cluster: Cluster, identity: Identity, rank: int) -> None:
        self.machine, self.cluster, self.identity, self.rank = machine, cluster, identity, rank
        self.program, count = machine.program, machine.shape.block_threads
        self.width = -(-count // WARP_THREADS) * WARP_THREADS
        self.threads = threads_of(span(0, count), self.width)
        self.live = self.threads.bits
        self.registers = Registers(self.program.registers, self.width)
        self.clocks = BlockClocks(identity.serial, self.width, machine.tick())
        self.lending = Lending(self)
        self.local_names: dict[range, Callable[[int], str]] = {}
        self.shared, self.local = self._shared_window(), self._local_window()
        # Where rows that are used again and again lie in the shared memory.
        self.located: dict[Rows, tuple[Piece, Piece]] = {}
        self.ready = {self.program.start: self.live}
        self.waiting: dict[Hashable, list[Waiter]] = {}
        self.op = self.program.ops[self.program.start]
        self.steps = 0
        self._first = 0
        # Uses of this block's shared memory that are not known to be over, as an ordered set.
        self.visitors: dict[Actor, None] = {}
        self.visitor_limit = 256
        # Called when any thread exits, and when the last one does.
        self.on_thread_exit: list[Callable[[], None]] = []
        self.on_exit: list[Callable[[], None]] = [lambda: lifetime.check_exit(self)]
        self._states: dict[Callable[[Block], Any], Any] = {}
        self.registers.load_specials(self)

    def _shared_window(self) -> Window:
        machine, size = self.machine, self.program.dynamic_offset + self.machine.shape.shared_bytes
        suffix = f" in block {self.identity.index}" if machine.shape.cluster_blocks > 1 else ""
        region = Region.unwritten("shared", size, lambda at: machine.names.shared(at) + suffix)
        region.owner = self
        region.reuse = Reuse.of(machine.names.labels, self.program, size)
        origin = SPACE_BASE["shared"] + (self.rank << RANK_SHIFT)
        specials = self.program.registers.specials
        low = origin + RESERVED_SHARED_BYTES
        if any(register.name.startswith("%reserved_smem") for register in specials):
            # Only a kernel that asks where the reserve is may use it. It starts as zeros.
            low = origin
            region.rows(RESERVED_SHARED_BYTES)[0] = region.rows(RESERVED_SHARED_BYTES, True)[0] = 0
        return Window("shared memory" + suffix, region, origin, low, origin + size)

    def _local_window(self) -> Window:
        size, base = self.program.local_bytes, SPACE_BASE["local"]
        names = self.local_names

        def describe(offset: int) -> str:
            at = offset % size
            named = (name(at - span.start) for span, name in names.items() if at in span)
            return next(named, f"byte {at} of local memory")

        region = Region.unwritten("local", size * self.width, describe)
        return Window("local memory", region, base, base, base + size)

    def state(self, kind: Callable[[Block], _State]) -> _State:
        """The block's one instance of the state that a family of instructions keeps."""
        state: _State | None = self._states.get(kind)
        if state is None:
            state = self._states[kind] = kind(self)
        return state

    # Running

    @property
    def time(self) -> int:
        """What a clock reads: the instructions that all blocks have run before this one."""
        self.machine.is_serial = True
        return self.machine.steps + self.op.index - self._first

    def run(self) -> None:
        """Runs threads until all wait or have exited, or the block's turn is over."""
        ready, rank = self.ready, self.program.ranks.__getitem__
        end = self.steps + _STEPS_PER_TURN
        while ready and self.steps < end:
            pc = min(ready, key=rank)
            threads = threads_of(ready.pop(pc), self.width)
            self._run_straight(pc, threads)
            if self.steps > self.machine.step_limit:
                limit = self.machine.step_limit
                message = f"a block was still running after the limit of {limit:,} steps"
                help = "if this is no endless loop, raise step_limit (--step-limit)"
                self.halt("step-limit", message, threads, help)

    def _run_straight(self, pc: int, threads: Threads) -> None:
        """Runs threads to the end of their basic block, or until they part or meet others."""
        program, ready, self._first = self.program, self.ready, pc
        ops, stretches, starts = program.ops, program.stretches, program.starts_block
        left, ran = 0, self.machine.trail.ran
        while True:
            if stretch := stretches[pc]:
                if stretch.watched:
                    self.lending.touch(stretch.watched, stretch.named, threads)
                if doubts := stretch.code.run(self.registers, threads):
                    self._report_guards(pc, doubts)
                if not ran[pc]:
                    ran[pc : stretch.end] = b"\1" * (stretch.end - pc)
                pc, self.op = stretch.end, ops[stretch.end - 1]
            else:
                self.op = op = ops[pc]
                active = threads if op.guard is None else self._guarded(op.guard, threads)
                if active.bits:
                    ran[pc] = 1
                    if program.watched[pc]:
                        self.lending.touch((op,), op.reads + op.writes, active)
                    left = op.step(self, active) or 0
                pc += 1
            if left or pc in ready or starts[pc]:
                break
        self.steps += pc - self._first
        self.machine.steps += pc - self._first
        if left is not threads.bits:
            self.resume(pc, threads.bits & ~left if left else threads.bits)

    def _report_guards(self, pc: int, doubts: list[tuple[int, int, Origin | int]]) -> None:
        for place, bits, origin in doubts:
            self.op = self.program.ops[pc + place]
            self.report_undefined(_GUARDS, self.registers.as_origin(origin), self.subset(bits))

    def _guarded(self, guard: Operand, threads: Threads) -> Threads:
        chosen = self.registers.where(guard, threads)
        return chosen or threads.where(self.defined(guard, threads, _GUARDS))

    def resume(self, pc: int, bits: int) -> None:
        if bits:
            self.ready[pc] = self.ready[pc] | bits if pc in self.ready else bits

    def wait(
        self,
        key: Hashable,
        bits: int,
        reason: Callable[[], str],
        *,
        retry: bool = True,
        polling: bool = False,
        rule: str = "deadlock",
    ) -> int:
        """Stops threads until `wake(key)`. They then `retry` this instruction or go past it."""
        if bits:
            waiter = Waiter(self.op, bits, self.op.index + (not retry), reason, polling, rule)
            self.waiting.setdefault(key, []).append(waiter)
        return bits

    def wake(self, key: Hashable) -> None:
        for waiter in self.waiting.pop(key, ()):
            self.resume(waiter.resume_at, waiter.bits)

    def stop_polling(self) -> bool:
        """Lets every polling thread go past its instruction. Says whether there was one."""
        found = False
        for key, waiters in list(self.waiting.items()):
            self.waiting[key] = [waiter for waiter in waiters if not waiter.polling]
            for waiter in waiters:
                if waiter.polling:
                    self.resume(waiter.op.index + 1, waiter.bits)
                    found = True
        return found

    def snapshot(self) -> object:
        """Where the threads of a waiting block are, and a digest of their registers."""
        places = {(w.op.index, w.bits) for waiters in self.waiting.values() for w in waiters}
        return places, self.registers.digest()

    def exit(self, threads: Threads) -> int:
        self.live &= ~threads.bits
        self.machine.changes += 1
        self.wake(CONVERGENCE)
        for callback in self.on_thread_exit if self.live else self.on_exit:
            callback()
        self.cluster.barrier.advance()
        return threads.bits

    # Checking

    def subset(self, bits: int) -> Threads:
        return threads_of(bits, self.width)

    def actor(
        self,
        threads: Threads,
        unit: Unit = Unit.THREAD,
        completion: Completion | None = None,
        *,
        collective: bool = False,
        scope: Scope | None = None,
        pipeline: object = None,
    ) -> Actor:
        """This execution of the current instruction."""
        time = self.machine.tick()
        return Actor(
            self.op, self.identity, threads, time, unit, completion, collective, scope, pipeline
        )

    def defined(self, operand: Operand, threads: Threads, use: str = "is an operand") -> Array:
        """Reads an operand that steers the machine, and reports it if it is undefined."""
        self.check_defined(operand, threads, use)
        return self.registers.read(operand)

    def check_defined(self, operand: Operand, threads: Threads, use: str) -> None:
        if bits := self.registers.undefined_threads(operand, threads):
            self.report_undefined(use, self.registers.origin(operand), self.subset(bits))

    def uniform(self, operand: Operand, threads: Threads) -> int:
        """Reads an operand on which the threads must agree."""
        if (value := self.registers.uniform(operand, threads)) is not None:
            return value
        values = self.defined(operand, threads)[threads.select]
        if len(values) > 1 and np.count_nonzero(values != values[0]):
            message = (
                f"an operand of {self.op.opcode} must be the same in all these threads, and is not"
            )
            self.report("divergence", message, threads)
        return int(values[0])

    def witness(self, role: str, threads: Threads, op: Op | None = None) -> Witness:
        return Witness(role, op or self.op, self.identity.index, threads)

    def report(
        self,
        rule: str,
        message: str,
        threads: Threads,
        *,
        role: str = "here",
        others: Sequence[Witness] = (),
        help: str = "",
    ) -> None:
        """Reports a finding at the current instruction."""
        witnesses = [*others, self.witness(role, threads)]
        self.machine.findings.add(rule, message, witnesses, help)

    def report_undefined(self, use: str, origin: Origin, threads: Threads) -> None:
        message = f"an uninitialized value {use}; it comes from {origin.what}"
        others = [origin.witness] if origin.witness else []
        self.report("uninitialized-use", message, threads, role="use", others=others)

    def halt(self, rule: str, message: str, threads: Threads, help: str = "") -> NoReturn:
        """Reports a finding that ends the run."""
        self.report(rule, message, threads, help=help)
        raise Halt
