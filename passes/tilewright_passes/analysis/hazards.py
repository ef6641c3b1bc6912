"""The accesses that no barrier has ordered yet, and which new ones they conflict with."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlir import ir
from mlir.dialects import nvvm

from tilewright_ir import tile
from tilewright_ir.diagnostics import spans
from tilewright_ir.types import space_of

from .affine import Bounds
from .buffers import SCRATCH, overlap, placement
from .effects import Access, changing_arguments, own_accesses
from .fetches import is_filling
from .footprints import ANYWHERE, Footprint, footprint
from .structure import (
    WORK_LOOP,
    Op,
    Threads,
    definer,
    identity,
    is_disabled,
    is_same,
    threads_of,
    walk,
)
from .uniformity import Uniformity

_MAX_AGE = 8
"""Older wgmma groups are not told apart."""
_MAX_PENDING = 128
"""Each access is compared with all that are pending, so no more are told apart."""


@dataclass(eq=False)
class Memory:
    """An allocation or an argument."""

    root: ir.Value
    is_global: bool
    is_scratch: bool
    placement: range

    def overlaps(self, other: Memory, may_alias: bool) -> bool:
        if self.is_global or other.is_global:
            return self is other or (may_alias and self.is_global and other.is_global)
        return overlap(self.placement, other.placement)


@dataclass(frozen=True, eq=False)
class Use:
    """All that one access does while `statement` runs once. Without one, it may be anywhere."""

    access: Access
    memory: Memory
    threads: Threads
    is_async_proxy: bool
    needs_fence: bool
    """Threads make it, and TMA or the tensor cores touch the same bytes."""
    statement: Op | None


@dataclass(frozen=True, eq=False)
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

    def joined(self, other: Status) -> Status:
        """What holds whichever of the two ways control came."""
        ours, theirs = self.ordered_for, other.ordered_for
        if ours is None or theirs is None:
            return Status(self.unfenced or other.unfenced)
        common = Threads(max(ours.first, theirs.first), min(ours.last, theirs.last))
        return Status(self.unfenced or other.unfenced, common)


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
        hazard: Status(False, status.ordered_for)
        if status.unfenced and is_covered(hazard.use)
        else status
        for hazard, status in pending.items()
    }


def after_barrier(pending: Pending, threads: Threads, is_whole_block: bool) -> Pending:
    kept = {}
    for hazard, status in pending.items():
        if hazard.age is not None or not threads.holds(hazard.use.threads):
            kept[hazard] = status
        elif not is_whole_block:
            kept[hazard] = Status(status.unfenced, hull(status.ordered_for or threads, threads))
    return kept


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


class Hazards:
    """Judges the accesses of one kernel whose shared buffers have been placed."""

    def __init__(self, kernel: tile.KernelOp) -> None:
        self.uniformity, self._bounds = Uniformity(kernel), Bounds()
        self._may_alias = "tile.may_alias" in kernel.attributes
        self.is_disabled = is_disabled(kernel, "barriers")
        self._memories: dict[ir.Value, Memory] = {}
        self._footprints: dict[tuple[Use, Loop | None], Footprint] = {}
        self._verdicts: dict[tuple[Use, Loop | None, Use], bool] = {}
        self._summaries: dict[Hashable, Use] = {}
        changing = changing_arguments(kernel)
        found = [
            (access, self._memory(access.root))
            for op in walk(kernel)
            for access in own_accesses(op)
            if not isinstance(op, tile.ReleaseOp)
            and (space_of(access.buffer) == "shared" or access.root in changing)
        ]
        asynchronous = {(memory, a.writes) for a, memory in found if a.is_async_proxy}
        self._uses: dict[int, list[Use]] = {}
        for access, memory in found:
            if not isinstance(access.op, tile.FetchOp) and not is_filling(access.op):
                is_async = access.is_async_proxy
                needs_fence = not is_async and any(
                    (writes or access.writes) and memory.overlaps(other, self._may_alias)
                    for other, writes in asynchronous
                )
                use = Use(access, memory, threads_of(access.op), is_async, needs_fence, access.op)
                self._uses.setdefault(identity(access.op), []).append(use)

    def uses_of(self, op: Op) -> list[Use]:
        """The accesses of `op` itself that can conflict with any."""
        return self._uses.get(identity(op), [])

    def summarised(self, pending: Pending) -> Pending:
        """If there are too many, like accesses to one memory become one that may be anywhere."""
        if len(pending) <= _MAX_PENDING or self.is_disabled:
            return pending
        return joined({}, ((h._replace(use=self._summary(h.use)), s) for h, s in pending.items()))

    def _summary(self, use: Use) -> Use:
        if use.statement is None or _is_awaited_load(use):
            return use
        kind = use.access.writes, commutes(use.access.op), _is_staging(use.access)
        key = use.memory, use.threads, use.is_async_proxy, use.needs_fence, kind
        return self._summaries.setdefault(key, replace(use, statement=None))

    def needs_barrier(self, earlier: Hazard, status: Status, later: Use) -> bool:
        use = earlier.use
        if earlier.age is not None or not (use.access.writes or later.access.writes):
            return False
        if not use.memory.overlaps(later.memory, self._may_alias):
            return False
        if self.is_disabled and _is_the_authors(earlier, later):
            return _reuses_mbarrier(use, later) and status.ordered_for is None
        if status.unfenced and later.is_async_proxy:
            return True
        if status.ordered_for is not None and status.ordered_for.holds(later.threads):
            return False
        key = use, earlier.earlier_in, later
        if key not in self._verdicts:
            self._verdicts[key] = self._may_race(*key)
        return self._verdicts[key]

    def _may_race(self, earlier: Use, loop: Loop | None, later: Use) -> bool:
        if earlier.threads == later.threads and later.threads.count == 1:
            return False
        if _is_awaited_load(earlier) and earlier.threads.holds(later.threads):
            return _reuses_mbarrier(earlier, later)
        if earlier.memory is not later.memory:
            return True
        if _orders_itself(earlier.access, later.access):
            return False
        return self._footprint(earlier, loop).may_race(self._footprint(later, None), self._bounds)

    def _footprint(self, use: Use, loop: Loop | None) -> Footprint:
        if (use, loop) not in self._footprints:
            if use.statement is None:
                found = ANYWHERE
            elif loop is None:
                found = footprint(use.access, use.statement, self._bounds, self.uniformity)
            else:
                found = self._footprint(use, None).in_earlier_iteration(loop.op, self._bounds)
            self._footprints[use, loop] = found
        return self._footprints[use, loop]

    def _memory(self, root: ir.Value) -> Memory:
        if root not in self._memories:
            if (alloc := definer(root)) is None:
                memory = Memory(root, True, False, range(0))
            else:
                memory = Memory(root, False, SCRATCH in alloc.attributes, placement(root))
            self._memories[root] = memory
        return self._memories[root]


def _is_the_authors(earlier: Hazard, later: Use) -> bool:
    """Whether the source has a place between the two for a barrier, and names their memory."""
    if earlier.use.memory.is_scratch and later.memory.is_scratch:
        return False
    if earlier.earlier_in is not None:
        return WORK_LOOP not in earlier.earlier_in.op.attributes
    location = later.access.op.location
    return not spans(location) or earlier.use.access.op.location != location


def _is_awaited_load(use: Use) -> bool:
    """Whether it is a TMA copy to shared memory, which each of its threads sees land."""
    op = use.access.op
    return use.is_async_proxy and isinstance(op, tile.CopyOp) and space_of(op.target) == "shared"


def _reuses_mbarrier(earlier: Use, later: Use) -> bool:
    """A TMA copy may go round again only when every thread has seen its last round land."""
    return earlier.access is later.access and _is_awaited_load(later) and later.threads.count > 1


def _orders_itself(earlier: Access, later: Access) -> bool:
    """Pairs on one buffer that need no barrier, whichever elements they touch."""
    first, second = earlier.op, later.op
    if _is_staging(earlier):
        return isinstance(second, tile.WriteOp) and is_same(second.staging, earlier.buffer)
    return commutes(first) is not None and commutes(first) == commutes(second)


def _is_staging(access: Access) -> bool:
    return isinstance(access.op, tile.WriteOp) and is_same(access.op.staging, access.buffer)


def waits_for_others(op: Op) -> bool:
    """Whether the author may make threads wait here for some that are elsewhere."""
    named = isinstance(op, tile.SyncOp) and op.id is not None
    return named or isinstance(op, tile.WaitOp | tile.PtxOp | nvvm.BarrierOp)


def commutes(op: Op) -> str | None:
    """The kind of an atomic update whose order among its like cannot be seen."""
    if isinstance(op, tile.WriteOp):
        return "add" if op.accumulate else None
    if not isinstance(op, tile.AtomicOp) or next(iter(op.result.uses), None) is not None:
        return None
    kind: str = op.kind.value
    return None if op.order is not None or kind in ("exchange", "cas", "store") else kind
