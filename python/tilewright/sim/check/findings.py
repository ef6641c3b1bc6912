"""Collects findings and folds repeats."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from tilewright.sim.limits import MAX_FINDINGS
from tilewright.sim.machine.op import Op
from tilewright.sim.machine.threads import Threads
from tilewright.sim.report import Dim3, Finding, Site


class Halt(Exception):
    """Ends a run after a finding from which it cannot go on."""


@dataclass(frozen=True)
class Witness:
    """Some threads at an instruction."""

    role: str
    op: Op
    block: Dim3
    threads: Threads

    def site(self) -> Site:
        op, threads = self.op, self.threads
        return Site(
            self.role, op.opcode, op.ptx_line, op.source, self.block, threads.warps, str(threads)
        )


def key_of(rule: str, witnesses: Sequence[Witness]) -> Hashable:
    return key_at(rule, (witness.op for witness in witnesses))


def key_at(rule: str, ops: Iterable[Op]) -> Hashable:
    """Findings of one rule at the same source lines count as one."""
    return rule, frozenset(op.place for op in ops)


class Findings:
    """`review` sees each new finding at once, and gives it back as the report is to have it."""

    def __init__(self, review: Callable[[Finding], Finding]) -> None:
        self._review, self.errors = review, 0
        self._first: dict[Hashable, Finding] = {}
        self._counts: dict[Hashable, int] = {}

    def has(self, key: Hashable) -> bool:
        return key in self._first

    def repeats(self, rule: str, ops: Iterable[Op]) -> bool:
        """Counts a finding if it is known already, so that it need not be worded again."""
        key = key_at(rule, ops)
        if is_known := key in self._first:
            self._counts[key] += 1
        return is_known

    def add(
        self, rule: str, message: str, witnesses: Sequence[Witness], help: str = "", count: int = 1
    ) -> None:
        key = key_of(rule, witnesses)
        self._counts[key] = self._counts.get(key, 0) + count
        if key in self._first:
            return
        sites = tuple(witness.site() for witness in witnesses)
        self._first[key] = finding = self._review(Finding.of(rule, message, sites, help))
        if finding.severity == "error" and not finding.waiver:
            self.errors += 1
            if self.errors == MAX_FINDINGS:
                self.add("too-many-errors", f"the run stopped after {MAX_FINDINGS} errors", ())
                raise Halt

    def collect(self) -> list[Finding]:
        return [dataclasses.replace(f, count=self._counts[k]) for k, f in self._first.items()]
