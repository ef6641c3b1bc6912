"""The accesses that no barrier has ordered yet, and what barriers, fences and waits do to them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from tilewright_ir.diagnostics import place

from ..records import entity
from .buffers import label_of, overlap
from .effects import Access
from .structure import (
    Op,
    Threads,
)

_MAX_AGE = 8
"""Older wgmma groups are not told apart."""


@dataclass(eq=False)
class Memory:
    """An allocation or an argument."""

    root: ir.Value
    space: str | None
    is_scratch: bool = False
    placement: range = range(0)
    """Its bytes or columns. Empty for an argument, and before it has been placed."""

    @property
    def is_global(self) -> bool:
        return self.space == "global"

    def overlaps(self, other: Memory, may_alias: bool) -> bool:
        if self is other or self.space != other.space:
            return self is other
        return may_alias if self.is_global else overlap(self.placement, other.placement)


@entity
class Use:
    """All that one access does while `statement` runs once. Without one, it may be anywhere."""

    access: Access
    memory: Memory
    threads: Threads
    is_async_proxy: bool
    needs_fence: bool
    """Threads make it, and TMA or the tensor cores touch the same bytes."""
    statement: Op | None
    taking: Op | None
    """The op that gave the slot of a ring in which it lies."""

    def __str__(self) -> str:
        verb = "written" if self.access.writes else "read"
        return f"`{label_of(self.memory.root)}` was {verb} at {place(self.access.op)}"


@entity
class Loop:
    op: Op
    depth: int


class Hazard(NamedTuple):
    use: Use
    earlier_in: Loop | None = None
    """The outermost loop that has gone round since."""
    age: int | None = None
    """For an operand of a wgmma in flight, how many groups came after it."""


class Status(NamedTuple):
    unfenced: bool
    ordered_for: Threads | None = None
    ordered_in_warpgroups: bool = False

    def joined(self, other: Status) -> Status:
        """What holds whichever of the two ways control came."""
        ours, theirs = self.ordered_for, other.ordered_for
        common = None
        if ours is not None and theirs is not None:
            common = Threads(max(ours.first, theirs.first), min(ours.last, theirs.last))
        in_warpgroups = self.ordered_in_warpgroups and other.ordered_in_warpgroups
        return Status(self.unfenced or other.unfenced, common, in_warpgroups)


Pending = dict[Hazard, Status]
"""Never changed in place, since branches and loops share one."""


def hull(first: Threads, second: Threads) -> Threads:
    return Threads(min(first.first, second.first), max(first.last, second.last))


def joined(first: Pending, second: Iterable[tuple[Hazard, Status]]) -> Pending:
    both = dict(first)
    for hazard, status in second:
        if both.setdefault(hazard, status) != status:
            both[hazard] = both[hazard].joined(status)
    return both


def with_uses(pending: Pending, uses: Iterable[Use], age: int | None = None) -> Pending:
    return joined(pending, ((Hazard(use, None, age), Status(use.needs_fence)) for use in uses))


def after_fence(pending: Pending, threads: Threads, with_global: bool) -> Pending:
    def is_covered(use: Use) -> bool:
        return threads.holds(use.threads) and (with_global or not use.memory.is_global)

    return {
        hazard: status._replace(unfenced=False)
        if status.unfenced and is_covered(hazard.use)
        else status
        for hazard, status in pending.items()
    }


def after_barrier(pending: Pending, threads: Threads, is_whole_block: bool) -> Pending:
    kept = {}
    for hazard, status in pending.items():
        if hazard.age is not None or not threads.holds(hazard.use.threads):
            kept[hazard] = status
        elif status.unfenced or not is_whole_block:
            kept[hazard] = Status(
                status.unfenced, hull(status.ordered_for or threads, threads), True
            )
    return kept


def after_warpgroup_barriers(pending: Pending, threads: Threads) -> Pending:
    """Each warpgroup of the threads has met on its own."""
    return {
        hazard: status._replace(ordered_in_warpgroups=True)
        if hazard.age is None and threads.holds(hazard.use.threads)
        else status
        for hazard, status in pending.items()
    }


def after_group(pending: Pending, threads: Threads) -> Pending:
    """The threads have started one more wgmma group."""

    def aged(hazard: Hazard) -> Hazard:
        if hazard.age is None or not threads.holds(hazard.use.threads):
            return hazard
        return Hazard(hazard.use, hazard.earlier_in, min(hazard.age + 1, _MAX_AGE))

    return joined({}, ((aged(hazard), status) for hazard, status in pending.items()))


def after_mma_wait(pending: Pending, threads: Threads, unfinished: int) -> Pending:
    def retired(hazard: Hazard) -> Hazard:
        done = hazard.age is not None and hazard.age >= min(unfinished, _MAX_AGE)
        if done and threads.overlaps(hazard.use.threads):
            return Hazard(hazard.use, hazard.earlier_in)
        return hazard

    return joined({}, ((retired(hazard), status) for hazard, status in pending.items()))
