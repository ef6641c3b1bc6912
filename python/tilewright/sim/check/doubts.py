"""Races that may be harmless, held back until a trial run has shown whether they are."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tilewright.sim.check.findings import Witness, key_of
from tilewright.sim.machine.op import Op


@dataclass
class Doubt:
    rule: str
    message: str
    witnesses: Sequence[Witness]
    help: str
    count: int = 0
    # The loads that race, each with its racing threads. With none, stores race with each other.
    loads: dict[Op, int] = field(default_factory=dict)


class Doubts(dict[Hashable, Doubt]):
    def add(
        self,
        rule: str,
        message: str,
        witnesses: Sequence[Witness],
        help: str,
        load: Witness | None = None,
    ) -> None:
        doubt = self.setdefault(key_of(rule, witnesses), Doubt(rule, message, witnesses, help))
        doubt.count += 1
        if load is not None:
            doubt.loads[load.op] = doubt.loads.get(load.op, 0) | load.threads.bits
