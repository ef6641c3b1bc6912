"""Registers that an asynchronous instruction is still using.

LLVM copies such registers freely, for loop-carried values and tied operands, and ptxas removes the
copies. So a move is not a use: its result is simply on loan too.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilewright.sim.check.events import Actor, Unit
from tilewright.sim.machine.op import Op
from tilewright.sim.machine.registers import Register
from tilewright.sim.machine.threads import Threads, threads_of

if TYPE_CHECKING:
    from tilewright.sim.machine.block import Block

_MAX_PENDING = 1024


@dataclass(eq=False, slots=True)
class Loan:
    """Registers that `actor` reads, or writes, until the threads in `bits` wait for it."""

    actor: Actor
    bits: int
    registers: frozenset[Register]
    is_written: bool
    copies: set[Register]
    rule: str = "register-in-flight"

    def holds(self, named: Iterable[Register]) -> bool:
        return not (self.registers.isdisjoint(named) and self.copies.isdisjoint(named))


def watched_ops(ops: Sequence[Op]) -> list[bool]:
    """For each op, whether it names a register that is ever lent, or a copy of one."""
    neighbours: dict[Register, list[Register]] = {}
    for op in ops:
        if op.is_move:
            named = [r for r in op.reads + op.writes if r.constant is None]
            for register in named:
                neighbours.setdefault(register, []).extend(named)
    watched = {register for op in ops for register in op.lent}
    pending = list(watched)
    while pending:
        found = set(neighbours.get(pending.pop(), ())) - watched
        watched |= found
        pending += found
    return [not op.lent and not watched.isdisjoint(op.reads + op.writes) for op in ops]


class Lending:
    """The loans of one block, and the register writes that no wgmma.fence has followed yet."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self.loans: list[Loan] = []
        self._unfenced: dict[Register, tuple[int, Op]] = {}
        # Ops, with their threads, whose writes are not yet in that. Mostly a fence comes first.
        self._pending: list[tuple[Sequence[Op], int]] = []
        self._pending_threads = 0
        # The threads that ran wgmma.fence since they started, or last drained their wgmmas.
        self._fenced = 0
        self._ever_fenced = 0
        # The threads that computed with a wgmma's registers since their last fence.
        self._have_computed = 0

    def lend(
        self,
        actor: Actor,
        registers: frozenset[Register],
        is_written: bool,
        rule: str = "register-in-flight",
    ) -> Loan:
        self.loans.append(Loan(actor, actor.threads.bits, registers, is_written, set(), rule))
        return self.loans[-1]

    def settle(self, loans: Iterable[Loan], bits: int) -> None:
        others = ~bits
        for loan in loans:
            loan.bits &= others
        self.loans = [loan for loan in self.loans if loan.bits]

    def touch(self, ops: Sequence[Op], named: Iterable[Register], threads: Threads) -> None:
        """Checks ordinary instructions, which name these registers, for uses of those on loan."""
        if any(loan.bits & threads.bits and loan.holds(named) for loan in self.loans):
            for op in ops:
                for loan in self.loans:
                    if loan.bits & threads.bits and loan.holds(op.reads + op.writes):
                        self._block.op = op
                        self._touch(loan, op, threads)
        if self._block.program.has_wgmma:
            self._pending.append((ops, threads.bits))
            self._pending_threads |= threads.bits
            if threads.bits & ~self._have_computed and not all(op.is_move for op in ops):
                self._have_computed |= threads.bits
            if len(self._pending) > _MAX_PENDING:
                self._note_writes()

    def _note_writes(self) -> None:
        unfenced = self._unfenced
        for ops, threads in self._pending:
            for op in ops:
                bits, writer = threads, op
                if op.is_move and all(source.constant is None for source in op.reads):
                    inherited = [unfenced[source] for source in op.reads if source in unfenced]
                    bits, writer = (
                        (bits & inherited[0][0], inherited[0][1]) if inherited else (0, op)
                    )
                for register in op.writes:
                    before = unfenced.pop(register, (0, op))[0] & ~threads
                    if before | bits:
                        unfenced[register] = (before | bits, writer)
        self._pending, self._pending_threads = [], 0

    def _touch(self, loan: Loan, op: Op, threads: Threads) -> None:
        read = [r for r in op.reads if r in loan.registers or r in loan.copies]
        if op.is_move and read:
            loan.copies.update(op.writes)
            return
        loan.copies.difference_update(op.writes)
        if read and loan.is_written:
            self.report(loan, read[0], "read", threads)
            if loan.actor.unit is Unit.TENSOR_LOAD_STORE:
                # ptxas holds the reader until the load is over.
                assert loan.actor.completion is not None
                readers = threads_of(loan.bits & threads.bits, threads.width)
                loan.actor.completion.wait(readers, self._block.machine.tick())
                self.settle([loan], threads.bits)
        elif written := loan.registers.intersection(op.writes):
            self.report(loan, min(written, key=lambda r: r.id), "write", threads)

    def report(self, loan: Loan, register: Register, verb: str, threads: Threads) -> None:
        name, completion = loan.actor.op.opcode.split(".sync")[0], loan.actor.completion
        assert completion is not None
        block = self._block
        held = block.machine.names.register(
            register, loan.actor.op if loan.is_written else block.op
        )
        block.report(
            loan.rule,
            f"a {verb} of {held} while {name} may still be "
            f"{'writing' if loan.is_written else 'reading'} it",
            threads_of(loan.bits & threads.bits, threads.width),
            role=verb,
            others=[loan.actor.witness("in flight")],
            help=f"await it first with {completion.awaited_by}",
        )

    def fence(self, threads: Threads) -> None:
        self._fenced |= threads.bits
        self._ever_fenced |= threads.bits
        others = ~threads.bits
        self._pending_threads &= others
        self._have_computed &= others
        self._pending = [(ops, bits & others) for ops, bits in self._pending if bits & others]
        self._unfenced = {
            register: (rest, op)
            for register, (bits, op) in self._unfenced.items()
            if (rest := bits & others)
        }

    def lend_to_wgmma(
        self, actor: Actor, written: frozenset[Register], read: frozenset[Register], adds: bool
    ) -> list[Loan]:
        """Checks a wgmma against those in flight. Only a chain of one shape may share results."""
        threads = actor.threads
        self._check_fenced((written, read) if adds else (read,), threads)
        if not adds and threads.bits & self._have_computed & ~self._fenced & self._ever_fenced:
            # Whatever their names in PTX, ptxas gives the new results the registers of the old.
            message = "no wgmma.fence stands between this wgmma and the use of the last result"
            help = "run wgmma.fence before each new chain of wgmmas"
            self._block.report("late-wgmma-fence", message, threads, help=help)
        for loan in self.loans:
            is_chained = loan.is_written and loan.actor.pipeline == actor.pipeline
            if (is_chained and not read) or not loan.bits & threads.bits:
                continue
            if loan.is_written and (clash := read & loan.registers | read & loan.copies):
                self.report(loan, min(clash, key=lambda r: r.id), "read", threads)
            if not is_chained and (clash := written & loan.registers):
                self.report(loan, min(clash, key=lambda r: r.id), "write", threads)
        loans = [self.lend(actor, written, True)]
        return [*loans, self.lend(actor, read, False)] if read else loans

    def _check_fenced(self, used: Sequence[frozenset[Register]], threads: Threads) -> None:
        """Checks that a wgmma.fence stands between a wgmma and earlier writes of its registers."""
        block, help = self._block, "run wgmma.fence after the registers are written"
        if self._pending_threads & threads.bits:
            self._note_writes()
        unfenced = self._unfenced
        late = unfenced and [
            r for each in used for r in unfenced.keys() & each if unfenced[r][0] & threads.bits
        ]
        if late:
            register = min(late, key=lambda r: r.id)
            writer = self._unfenced[register][1]
            held = block.machine.names.register(register, writer, block.op)
            # LLVM may sink a write past the fence. ptxas then puts in a fence of its own.
            block.report(
                "wgmma-fence" if threads.bits & ~self._fenced else "late-wgmma-fence",
                f"no wgmma.fence stands between this wgmma and the write of {held}",
                threads,
                others=[block.witness("write", threads, writer)],
                help=help,
            )
        elif threads.bits & ~self._ever_fenced:
            message = "the first wgmma of a warpgroup has no wgmma.fence before it"
            block.report("wgmma-fence", message, threads, help=help)

    def drain(self, threads: Threads) -> None:
        self._fenced &= ~threads.bits
