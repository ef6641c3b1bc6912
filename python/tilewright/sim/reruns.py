"""Runs a launch again from its start: in other orders, and as a trial of a race in doubt.

The results of the launch stay those of its first run.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence

from tilewright.sim import trials
from tilewright.sim.check.doubts import Doubt
from tilewright.sim.check.findings import Findings, Halt, Witness, key_at, key_of
from tilewright.sim.flow.polling import comes_again
from tilewright.sim.machine.op import Op
from tilewright.sim.machine.scheduler import Machine
from tilewright.sim.machine.shuffle import Shuffle
from tilewright.sim.program import Program
from tilewright.sim.report import Dim3
from tilewright.sim.rules import RULES

Rerun = Callable[[Program, Findings, Shuffle | None, set[Dim3] | None], Machine]

_LOCKING = re.compile(r"\.(cas|exch)\b")
_MAX_LOAD_TRIALS = 4
_DROPPED = "the threads that race drop what they read, with this input; "
_ROUNDED = (
    "the threads hold copies of one sum, which differ only in how an fma rounded them; "
    "the result may change in its last bits from run to run"
)


class _Notes(Findings):
    """The first of each finding that the launch does not have yet."""

    def __init__(self, known: Findings, stops: bool) -> None:
        self._known, self._stops = known, stops
        self.new: dict[Hashable, tuple[str, str, Sequence[Witness], str]] = {}

    def repeats(self, rule: str, ops: Iterable[Op]) -> bool:
        return self._known.has(key := key_at(rule, ops)) or key in self.new

    def add(
        self, rule: str, message: str, witnesses: Sequence[Witness], help: str = "", count: int = 1
    ) -> None:
        if not self._known.has(key := key_of(rule, witnesses)):
            self.new.setdefault(key, (rule, message, witnesses, help))
            if self._stops and RULES[rule].severity == "error":
                raise Halt


class Reruns:
    def __init__(self, first: Machine, rerun: Rerun) -> None:
        self._first, self._rerun, self._is_undone = first, rerun, False
        self._has_spun = first.has_spun
        self._judged: set[Hashable] = set()

    def finish(self, orders: int | None) -> int:
        """Adds what further runs find to the first one's findings. Gives how many orders ran."""
        first, tried = self._first, 1
        try:
            self._judge(first, "")
            while tried < (orders or self._orders_needed()) and self._may_differ():
                tried += 1
                self._try_order(tried)
        except Halt:
            pass  # There are errors enough.
        finally:
            if self._is_undone:
                first.journal.swap()
        return tried

    def _orders_needed(self) -> int:
        """The third order makes blocks contend, which takes a kernel in which they can wait."""
        program, ran = self._first.program, self._first.trail.ran
        can_wait = self._has_spun or any(
            _LOCKING.search(op.opcode) or comes_again(op, program.ops)
            for op in program.ordered_reads
            if ran[op.index]
        )
        return 3 if can_wait else 2

    def _may_differ(self) -> bool:
        """Whether a thread has used a value that depends on who came first."""
        first = self._first
        if first.has_stopped or first.findings.errors or not first.journal.is_complete:
            return False
        reads = [op for op in first.program.ordered_reads if first.trail.ran[op.index]]
        return any(op.opcode.startswith("atom") or len(first.taken) > 1 for op in reads)

    @functools.cached_property
    def _representatives(self) -> set[Dim3] | None:
        """None if they are all the clusters, or some were cancelled and so left no trace."""
        taken, contacts = self._first.taken, self._first.contacts
        chosen = contacts.representatives() if len(contacts.steps) == len(taken) else taken
        return chosen if len(chosen) < len(taken) else None

    def _try_order(self, order: int) -> None:
        first = self._first
        if some := self._representatives:
            # What these find may come from the absence of the others, so all run to confirm it.
            notes = _Notes(first.findings, stops=True)
            machine = self._run(first.program, notes, order, some)
            if not notes.new and self._judged.issuperset(machine.doubts):
                return
        notes = _Notes(first.findings, stops=False)
        machine = self._run(first.program, notes, order)
        where = f"this shows only with the blocks and atomics in {machine.shuffle}"
        for rule, message, witnesses, help in notes.new.values():
            first.findings.add(rule, message, witnesses, _joined(help, where))
        self._judge(machine, where)

    def _run(
        self, program: Program, notes: _Notes, order: int, only: set[Dim3] | None = None
    ) -> Machine:
        if not self._is_undone:
            self._first.journal.swap()
            self._is_undone = True
        machine = self._rerun(program, notes, Shuffle(order) if order > 1 else None, only)
        self._has_spun |= machine.has_spun
        return machine

    def _judge(self, machine: Machine, where: str) -> None:
        doubts = {key: each for key, each in machine.doubts.items() if key not in self._judged}
        self._judged.update(doubts)
        loads = [each for each in doubts.values() if each.loads]
        order, dropped = machine.shuffle.number if machine.shuffle else 1, []
        exact = machine.doubts
        if not machine.has_stopped and self._first.journal.is_complete:
            dropped = self._dropped(loads, order)
            if len(loads) < len(doubts):
                notes = _Notes(self._first.findings, stops=False)
                trial = self._run(machine.program.altered(trials.unfused), notes, order)
                exact = exact if trial.has_stopped else trial.doubts
        for key, doubt in doubts.items():
            rule, help = doubt.rule, doubt.help
            if any(doubt is each for each in dropped):
                rule, help = "dropped-load", _DROPPED + help
            elif not doubt.loads and key not in exact:
                rule, help = "rounded-stores", _ROUNDED
            help = _joined(help, where)
            self._first.findings.add(rule, doubt.message, doubt.witnesses, help, doubt.count)

    def _dropped(self, doubts: list[Doubt], order: int) -> list[Doubt]:
        """Makes what the racing threads load undefined, and sees whether that is ever used."""
        for _ in range(_MAX_LOAD_TRIALS if doubts else 0):
            racers: dict[int, int] = {}
            for op, bits in (pair for each in doubts for pair in each.loads.items()):
                racers[op.index] = racers.get(op.index, 0) | bits
            notes = _Notes(self._first.findings, stops=True)
            if not self._run(
                trials.poisoned(self._first.program, racers), notes, order
            ).has_stopped:
                return doubts
            used = {each.op.place for note in notes.new.values() for each in note[2]}
            left = [each for each in doubts if used.isdisjoint(op.place for op in each.loads)]
            if not 0 < len(left) < len(doubts):
                break
            doubts = left
        return []


def _joined(*parts: str) -> str:
    return "; ".join(filter(None, parts))
