"""When each shared buffer needs its bytes, and which are done before others start."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import WORK_LOOP
from tilewright_ir.targets import WARP_THREADS

from ..records import record
from .buffers import views_of
from .dependences import precedes
from .effects import is_collective
from .fetches import pipelined_loop
from .hazards import may_signal, polls, waits_for_others
from .structure import (
    LOOPS,
    Op,
    Threads,
    ancestors,
    attribute,
    enclosing,
    identity,
    int_of,
    is_same,
    is_within,
    origin,
    parent,
    threads_inside,
    threads_of,
    users,
    walk,
)
from .tensor_memory import PRODUCT_OPS, stretch


@record
class Mark:
    """A place in program order, as some threads pass it."""

    position: float
    threads: Threads
    is_access: bool = True
    """If so, a barrier can tell other threads of it. If not, only these threads have waited."""


@record
class Lifetime:
    starts: frozenset[Mark]
    ends: frozenset[frozenset[Mark]]
    """For each use, the marks at any of which it is known to be over."""
    cycle: int | None = None
    """The outermost loop, or the persistent kernel, that runs all of it again."""
    loop: int | None = None
    """The innermost loop of the author's that does."""

    def holds(self, position: int) -> bool:
        first = min(mark.position for mark in self.starts)
        return first <= position and any(all(position <= m.position for m in e) for e in self.ends)


def uses_of(buffer: ir.Value) -> list[Op]:
    """The ops that touch it through any view, and those on its channels."""
    found = [op for view in views_of(buffer) for op in users(view)]
    found += [op for each in found if isinstance(each, tile.ChannelOp) for op in users(each.result)]
    return [
        op for op in found if not isinstance(op, tile.SliceOp | tile.ReinterpretOp | tile.ChannelOp)
    ]


def scope_of(rings: Iterable[ir.Value], ahead: bool = True) -> list[Op]:
    """The statements in which rings are used: whole pipelined loops, if they are filled `ahead`."""
    uses = [op for ring in rings for op in uses_of(ring)]
    fills = (op for op in uses if isinstance(op, tile.FetchOp | tile.AcquireOp) and ahead)
    return stretch([*uses, *(loop for op in fills if (loop := pipelined_loop(op)) is not None)])


class Lifetimes:
    """Judges one kernel, for as long as that does not change.

    Program order is the order in time, since barriers will make it so, unless the author has roles
    wait for each other. Then a use is over only for its own threads, for those that a barrier can
    safely hold, and for those that wait on an mbarrier which is signalled after it.
    """

    def __init__(self, kernel: tile.KernelOp, persistent: bool) -> None:
        self.ops, self._everyone = walk(kernel), threads_inside(kernel)
        self._cycle = identity(kernel) if persistent else None
        self._position = {identity(op): number for number, op in enumerate(self.ops)}
        self._has_collectives: dict[int, bool] = {}
        has_roles = any(isinstance(op, tile.RoleOp) for op in self.ops)
        self._waits = [op for op in self.ops if has_roles and (waits_for_others(op) or polls(op))]
        self._side_by_side = bool(self._waits)
        start = Mark(-math.inf, self._everyone)
        self.forever = Lifetime(frozenset([start]), frozenset([frozenset()]))

    def position(self, op: Op) -> int:
        return self._position[identity(op)]

    def of_statements(self, statements: Sequence[Op]) -> Lifetime:
        first, last = self._marks(statements[0])[0], self._marks(statements[-1])[1]
        loops = [op for op in ancestors(statements[0]) if isinstance(op, LOOPS)]
        cycle = self._cycle or next(map(identity, reversed(loops)), None)
        loop = next((identity(op) for op in loops if WORK_LOOP not in op.attributes), None)
        return Lifetime(frozenset([first]), frozenset([frozenset([last])]), cycle, loop)

    def of_staging(self, writes: Sequence[Op]) -> Lifetime:
        """Nothing waits for the stores of staged writes before the kernel ends."""
        if self._cycle or any(isinstance(o, LOOPS) for op in writes for o in ancestors(op)):
            return self.forever
        starts = (self._marks(self._whole(op, None), op)[0] for op in writes)
        return replace(self.forever, starts=frozenset(starts))

    def of_buffer(self, buffer: ir.Value) -> Lifetime:
        uses = uses_of(buffer)
        if any(isinstance(op, tile.WriteOp) and is_same(op.staging, buffer) for op in uses):
            return self.of_staging(uses)
        alloc, starts, ends = origin(buffer), set[Mark](), set[frozenset[Mark]]()
        for use in uses:
            by_hand = self._side_by_side or _is_started_by_hand(use)
            if isinstance(use, tile.AddressOp | tile.TicketOp) or (by_hand and self._cycle):
                return self.forever
            outlasts = by_hand or self._flies_round(use)
            first, last = self._marks(self._whole(use, None if outlasts else alloc), use)
            is_remote = any(name in use.attributes for name in ("multicast", "pair"))
            starts.add(replace(first, position=-math.inf) if by_hand and is_remote else first)
            ends.update(map(frozenset, self._ends(use, last)))
        own = self.of_statements([alloc])
        return replace(own, starts=frozenset(starts), ends=frozenset(ends)) if uses else own

    def precedes(self, first: Lifetime, second: Lifetime) -> bool:
        """Whether, within one round of their cycle, the first is over before the second starts."""
        return all(
            any(self._is_before(mark, start) for mark in end)
            for end in first.ends
            for start in second.starts
        )

    def _is_before(self, end: Mark, start: Mark) -> bool:
        if end.position >= start.position or end.threads == start.threads:
            return end.position < start.position
        if not end.is_access:
            return end.threads.holds(start.threads)
        # A barrier would keep threads from any later signal that a role before it may wait for.
        if start.threads.holds(end.threads):
            return self._last_signal(start.threads) < start.position
        is_first = all(end.position < self.position(op) for op in self._waits)
        is_safe = is_first or self._last_signal(end.threads) < end.position
        return end.threads.holds(start.threads) and is_safe

    @cached_property
    def _signals(self) -> list[Mark]:
        return [Mark(self.position(op), threads_of(op)) for op in self.ops if may_signal(op)]

    def _last_signal(self, threads: Threads) -> float:
        return max((m.position for m in self._signals if m.threads.overlaps(threads)), default=-1)

    def _whole(self, use: Op, alloc: Op | None) -> Op:
        """The outermost op around a use within which buffers cannot take turns, or the use."""
        around = (op for op in ancestors(use) if alloc is None or not is_within(alloc, op))
        return [use, *filter(self._is_undivided, around)][-1]

    def _is_undivided(self, op: Op) -> bool:
        """Whether it may carry contents from round to round, or can hold no barrier."""
        if not isinstance(op, scf.IfOp):
            return isinstance(op, (*LOOPS, tile.ParallelOp)) and WORK_LOOP not in op.attributes
        if identity(op) not in self._has_collectives:
            self._has_collectives[identity(op)] = any(map(is_collective, walk(op)))
        return not self._has_collectives[identity(op)]

    def _marks(self, statement: Op, use: Op | None = None) -> tuple[Mark, Mark]:
        """Its start and its end, for the threads of `use`."""
        threads = threads_of(use or statement) if self._side_by_side else self._everyone
        last = statement
        while inner := [b for region in last.regions for b in region.blocks if len(b.operations)]:
            last = inner[-1].operations[len(inner[-1].operations) - 1]
        return Mark(self.position(statement), threads), Mark(self.position(last), threads)

    def _end_of(self, wait: Op, is_access: bool = True) -> Mark:
        return replace(self._marks(self._whole(wait, None), wait)[1], is_access=is_access)

    def _ends(self, use: Op, own: Mark) -> list[list[Mark]]:
        """All of these must have passed, each at one of its marks."""
        if isinstance(use, tile.TmaLoadOp):
            # A block may not end with a load in flight, so one of these waits is for it.
            others = users(use.barriers)
            waits = [op for op in others if isinstance(op, tile.WaitOp)]
            if not waits or any(isinstance(op, tile.AddressOp) for op in others):
                return [[]]
            kinds = tile.ArriveOp | tile.TensorCommitOp
            return [[self._end_of(wait), *self._relayed(wait, kinds)] for wait in waits]
        if isinstance(use, PRODUCT_OPS) and _is_started_by_hand(use):
            return [self._relayed(use, tile.TensorCommitOp)]
        if _group_wait_of(use) is not None:
            if (drain := self._drain_of(use)) is None:
                return [[]]
            use, own = drain, replace(own, position=max(own.position, self.position(drain)))
        return [[own, *(self._relayed(use, tile.ArriveOp) if self._side_by_side else ())]]

    def _drain_of(self, start: Op) -> Op | None:
        """The first wait for all groups of its kind that is certain to follow it."""
        waits = self._followers(start, _group_wait_of(start))
        return next((op for op in waits if not op.pending.value), None)

    def _flies_round(self, use: Op) -> bool:
        """Whether it may still be in flight in the next iteration of its loop."""
        if _group_wait_of(use) is None or (loop := enclosing(use, LOOPS)) is None:
            return False
        return (drain := self._drain_of(use)) is None or not is_within(drain, loop)

    def _followers(self, op: Op, kinds: Any) -> Iterable[Op]:
        """The later ops of these kinds that the threads of `op` are certain to reach."""
        for later in self.ops[self.position(op) + 1 :]:
            if isinstance(later, kinds) and threads_of(later).holds(threads_of(op)):
                block = parent(later)
                if isinstance(block, tile.KernelOp) or is_within(op, block):
                    yield later

    def _relayed(self, op: Op, kinds: Any) -> list[Mark]:
        """The waits that cannot pass before the threads of `op` have signalled after it."""
        signals = (s for s in self._followers(op, kinds) if threads_of(s) == threads_of(op))
        return [self._end_of(wait, False) for signal in signals for wait in _waits_for(signal)]


def _is_started_by_hand(op: Op) -> bool:
    if isinstance(op, PRODUCT_OPS):
        return "blocking" not in op.attributes
    return isinstance(op, tile.TmaLoadOp | tile.TmaStoreOp | tile.AsyncCopyOp)


def _group_wait_of(op: Op) -> type | None:
    """The kind of op that waits for it, if it only starts a group."""
    if isinstance(op, tile.GemmOp):
        return tile.MmaWaitOp if op.in_flight else None
    return {tile.AsyncCopyOp: tile.AsyncWaitOp, tile.TmaStoreOp: tile.StoreWaitOp}.get(type(op))


def _waits_for(signal: Op) -> list[Op]:
    """The waits that are certain to run, and to need this arrival or commit."""
    index, others = int_of(signal.index), users(signal.barriers)
    if index is None or any(isinstance(op, tile.AddressOp | tile.TmaLoadOp) for op in others):
        return []
    others = [op for op in others if int_of(op.index) in (index, None)]
    waits = [op for op in others if isinstance(op, tile.WaitOp)]
    signals = [op for op in others if not isinstance(op, tile.WaitOp)]
    counts = [_arrivals(op) for op in signals]
    if 0 in counts or sum(counts) != list(origin(signal.barriers).arrivals)[index]:
        return []
    waits = [op for op in waits if int_of(op.index) == index]
    if not any(isinstance(outer, LOOPS) for op in signals for outer in ancestors(op)):
        always = (op for op in waits if all(isinstance(o, tile.RoleOp) for o in ancestors(op)))
        return [op for op in always if int_of(op.parity) == 0]
    # Each round has a phase of its own, and one wait, which the round cannot end without.
    if len(signals) == len(waits) == 1 and is_within(signal, parent(waits[0])):
        between = (op for op in ancestors(signal) if not is_within(waits[0], op))
        if all(isinstance(op, tile.RoleOp) for op in between) and precedes(signal, waits[0]):
            return waits
    return []


def _arrivals(signal: Op) -> int:
    """How many it makes. Zero if they do not stand for all of its own threads."""
    if isinstance(signal, tile.TensorCommitOp):
        return int(bool(signal.pair) or not signal.everywhere)
    if signal.block is not None or signal.everywhere or signal.after_copies:
        return 0
    threads = threads_of(signal).count
    return {None: threads, "warp": threads // WARP_THREADS}.get(attribute(signal, "once_per"), 0)
