"""What a cluster did in another process, and how the launch takes that over.

A worker runs a cluster as if none of those since the fork had come before it. That is right if the
cluster shares no byte of global memory with an earlier one, unless both only read it. The launch's
own shadows tell, and then get its accesses, so the launch goes on as if it had run the cluster.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.sim import _core
from tilewright.sim.allocations import Allocations
from tilewright.sim.check.doubts import Doubts
from tilewright.sim.check.events import Access, Actor, Effect
from tilewright.sim.check.findings import Findings, Witness, key_at, key_of
from tilewright.sim.check.shadow import Known, Shadow
from tilewright.sim.machine.journal import Journal
from tilewright.sim.machine.memory import Region
from tilewright.sim.machine.op import Op
from tilewright.sim.machine.pointers import Pointers
from tilewright.sim.machine.trail import Trail
from tilewright.sim.ptx.types import Array
from tilewright.sim.report import Dim3
from tilewright.sim.rules import RULES

if TYPE_CHECKING:
    from tilewright.sim.machine.scheduler import Machine

# A worker copies each array that it writes.
_MAX_WRITTEN_BYTES = 256 << 20
_ACTOR_FIELDS = [field.name for field in dataclasses.fields(Actor) if field.name != "op"]


class Untold(Exception):
    """The cluster does something that a transcript cannot tell, so the launch must run it."""


@dataclass
class _Warning:
    rule: str
    message: str
    # Each has its op's index in place of the op.
    witnesses: list[tuple[Any, ...]]
    help: str
    count: int = 0


@dataclass
class Transcript:
    cluster: Dim3
    steps: int
    trail: Trail
    warnings: list[_Warning]
    has_triggered: bool
    shields_next: bool
    # The accesses to global memory are tuples of plain values, which are quick to unpickle. Their
    # starts, and the bytes and flags that the writes left, are each joined into one array.
    actors: list[tuple[Any, ...]]
    accesses: list[tuple[int, int, Effect, int, int, Array]]
    starts: Array
    written: Array

    def play(self, machine: Machine, regions: Sequence[Region]) -> bool:
        """Takes the cluster over, unless it met an earlier one. Says whether it did."""
        ops, at, accesses = machine.program.ops, 0, []
        actors = [Actor(ops[index], *fields) for index, *fields in self.actors]
        for number, actor, effect, count, width, lanes in self.accesses:
            region, starts, at = regions[number], self.starts[at : at + count], at + count
            assert region.shadow is not None
            if region.shadow.has_rival(starts, width, effect is not Effect.READ):
                return False
            accesses.append((region, Access(actors[actor], effect, starts, width, lanes)))
        self._play_accesses(machine, accesses, {actor.block for actor in actors})
        machine.steps += self.steps
        machine.blocks_finished += machine.shape.cluster_blocks
        machine.contacts.steps[self.cluster] = self.steps
        machine.trail.add(self.trail)
        machine.prerequisites.shields_next |= self.shields_next
        if self.has_triggered:
            machine.prerequisites.triggered.add(next(machine.serials))
        for each in self.warnings:
            witnesses = [Witness(role, ops[index], *rest) for role, index, *rest in each.witnesses]
            machine.findings.add(each.rule, each.message, witnesses, each.help, each.count)
        return True

    def _play_accesses(
        self, machine: Machine, accesses: list[tuple[Region, Access]], blocks: Iterable[Any]
    ) -> None:
        at = 0
        for block in blocks:
            block.sealed = False
        for region, access in accesses:
            assert region.shadow is not None
            region.shadow.record(access)
            if access.effect is not Effect.READ:
                machine.journal.keep(region, access.starts, access.width)
                for memory, starts in _targets(region, access):
                    size = len(starts) * access.width
                    _core.put_rows(
                        memory, starts, self.written[at : at + size].reshape(-1, access.width)
                    )
                    at += size
        for block in blocks:
            block.sealed = True


def _targets(region: Region, access: Access) -> list[tuple[Array, Array]]:
    """The memories that a write changes, each with the starts of its rows."""
    if region.fresh is None:
        return [(region.data, access.starts)]
    flags = region.fresh.written.view(np.uint8)
    return [(region.data, access.starts), (flags, access.starts - region.fresh_start)]


class _Warnings(Findings):
    def __init__(self) -> None:
        self.found: dict[Hashable, _Warning] = {}

    def repeats(self, rule: str, ops: Iterable[Op]) -> bool:
        if warning := self.found.get(key_at(rule, ops)):
            warning.count += 1
        return warning is not None

    def add(
        self, rule: str, message: str, witnesses: Sequence[Witness], help: str = "", count: int = 1
    ) -> None:
        if RULES[rule].severity == "error":
            raise Untold
        plain = [(each.role, each.op.index, each.block, each.threads) for each in witnesses]
        first = _Warning(rule, message, plain, help)
        self.found.setdefault(key_of(rule, witnesses), first).count += count


class _LoggingShadow(Shadow):
    """It starts empty, since the launch compares the cluster with earlier ones."""

    def __init__(self, size_bytes: int, number: int, log: list[tuple[int, Access]]) -> None:
        super().__init__(size_bytes)
        self._number, self._log = number, log

    def record(self, access: Access, known: Known | None = None) -> list[Access]:
        self._log.append((self._number, access))
        return super().record(access, known)


class _CopyOnWrite(Journal):
    """A fork does not make private what was mapped as shared, such as a memory-mapped file."""

    def __init__(self) -> None:
        self._copied: set[Region] = set()

    def keep(self, region: Region, starts: Array, width: int) -> None:
        if region not in self._copied:
            if len(region.data) > _MAX_WRITTEN_BYTES:
                raise Untold
            self._copied.add(region)
            region.detach()


def _no_memory(address: int, size_bytes: int) -> Array:
    raise Untold


class Transcriber:
    """Takes over a forked copy of a machine, and cuts it off from all outside the process."""

    def __init__(self, machine: Machine, regions: Sequence[Region], number: int) -> None:
        self._machine, self._regions = machine, regions
        machine.journal, machine.prints, machine.is_enough = _CopyOnWrite(), False, bool
        # Clocks know blocks by these numbers, so no two processes may give out the same.
        machine.serials, machine.workers = itertools.count(number + 1 << 40), None
        machine.windows.allocations = Allocations(machine.windows.opened)
        machine.pointers = Pointers(machine.windows, _no_memory)

    def run(self, cluster: Dim3) -> Transcript:
        machine, log, steps = self._machine, list[tuple[int, Access]](), self._machine.steps
        for number, region in enumerate(self._regions):
            region.shadow = _LoggingShadow(len(region.data), number, log)
        machine.findings, machine.doubts = (warnings := _Warnings()), Doubts()
        machine.trail = Trail(bytearray(len(machine.program.ops)))
        before, sources = machine.prerequisites, self._unset_sources()
        machine.prerequisites = dataclasses.replace(before, triggered=set(), shields_next=False)
        machine.run([cluster], lambda: None)
        if machine.has_stopped or machine.is_serial or machine.doubts:
            raise Untold
        if sources != self._unset_sources():
            raise Untold
        numbers = {actor: n for n, actor in enumerate(dict.fromkeys(a.actor for _, a in log))}
        written = [
            _core.take_rows(memory, starts, access.width).ravel()
            for number, access in log
            if access.effect is not Effect.READ
            for memory, starts in _targets(self._regions[number], access)
        ]
        return Transcript(
            cluster,
            machine.steps - steps,
            machine.trail,
            list(warnings.found.values()),
            bool(machine.prerequisites.triggered),
            machine.prerequisites.shields_next,
            [
                (actor.op.index, *(getattr(actor, name) for name in _ACTOR_FIELDS))
                for actor in numbers
            ],
            [(n, numbers[a.actor], a.effect, len(a.starts), a.width, a.lanes) for n, a in log],
            np.concatenate([np.zeros(0, np.int64), *(access.starts for _, access in log)]),
            np.concatenate([np.zeros(0, np.uint8), *written]),
        )

    def _unset_sources(self) -> list[str | None]:
        return [region.fresh.unset_source for region in self._regions if region.fresh]
