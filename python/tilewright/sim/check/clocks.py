"""Vector clocks: what each thread is known to come after.

Time is one counter for the whole run. A clock gives, for each thread, the latest time at which it
is known to have been. Clocks are immutable, and threads that know the same things share one: a
block has one clock after a barrier, and it splits only where threads synchronise differently. A
thread's knowledge of itself is kept apart, in `own`, so that it does not spoil the sharing.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine.threads import Threads, span, threads_of, widen
from tilewright.sim.ptx.types import Array

NEVER = np.iinfo(np.int32).max

# A block's serial number, and a barrier's address or name within it.
BarrierKey = tuple[int, int | str]


class Plane(enum.IntEnum):
    """A clock has one row of times for each strength of ordering."""

    # Happened earlier, though what it wrote may not be visible.
    REACHED = 0
    # Ordered if a lane that releases speaks for those with which it has just converged.
    CONVERGED = enum.auto()
    ORDERED = enum.auto()
    # Ordered by releases and acquires whose scope includes both sides.
    SCOPED = enum.auto()
    # Ordered with a proxy fence on the way.
    ASYNC_SHARED = enum.auto()
    ASYNC_GLOBAL = enum.auto()
    # Ordered with the releasing fence of the tensormap proxy on the way.
    TENSOR_MAP = enum.auto()
    # Followed in its own thread by tcgen05.fence::before_thread_sync.
    TENSOR = enum.auto()
    # Followed in its own thread by fence.mbarrier_init, which even a relaxed barrier passes on.
    MBARRIER_INIT = enum.auto()
    # The thread's cp.async copies, or its tcgen05 operations, issued up to this time are over.
    CP_ASYNC_DONE = enum.auto()
    TENSOR_DONE = enum.auto()
    # Those cp.async copies are over, and a proxy fence for shared memory has followed.
    CP_ASYNC_FENCED = enum.auto()


class Scope(enum.IntEnum):
    CTA = 0
    CLUSTER = 1
    GPU = 2


@dataclass(frozen=True, eq=False)
class Clock:
    """`times` maps a block to (planes, threads); `phases` a barrier to when it last completed."""

    times: Mapping[int, Array] = field(default_factory=dict)
    phases: Mapping[BarrierKey, int] = field(default_factory=dict)

    def join(self, other: Clock) -> Clock:
        if other is self or other is EMPTY:
            return self
        if self is EMPTY:
            return other
        if len(other.times) > len(self.times):
            return other.join(self)
        times, phases = dict(self.times), dict(self.phases)
        for block, theirs in other.times.items():
            ours = times.get(block, theirs)
            times[block] = theirs if ours is theirs else np.maximum(ours, theirs)
        for barrier, time in other.phases.items():
            if phases.get(barrier, 0) < time:
                phases[barrier] = time
        return Clock(times, phases)

    def with_phase(self, barrier: BarrierKey, time: int) -> Clock:
        return Clock(self.times, {**self.phases, barrier: time})

    def knows_phase(self, barrier: BarrierKey, time: int) -> bool:
        return self.phases.get(barrier, 0) >= time

    def fenced(self, planes: list[Plane]) -> Clock:
        """The clock after a proxy fence, which covers everything ordered before it."""
        times = {block: rows.copy() for block, rows in self.times.items()}
        for rows in times.values():
            rows[planes] = rows[Plane.ORDERED]
            if Plane.ASYNC_SHARED in planes:
                rows[Plane.CP_ASYNC_FENCED] = rows[Plane.CP_ASYNC_DONE]
        return Clock(times, self.phases)

    def without_writes(self) -> Clock:
        """Only how far threads and barriers have come, which is all that a relaxed signal tells."""
        times = {block: np.zeros(rows.shape, rows.dtype) for block, rows in self.times.items()}
        for block, rows in times.items():
            rows[Plane.REACHED] = self.times[block][Plane.REACHED]
        return Clock(times, self.phases)

    def unscoped(self) -> Clock:
        """The clock as it arrives through a release or an acquire of too narrow a scope."""
        times = {block: rows.copy() for block, rows in self.times.items()}
        for rows in times.values():
            rows[Plane.SCOPED] = 0
        return Clock(times, self.phases)


EMPTY = Clock()


class View(NamedTuple):
    """What a thread knows, and what its fences hold in store."""

    clock: Clock = EMPTY
    # The clock at the last release fence of each scope, which a relaxed write passes on.
    released: tuple[Clock, ...] = (EMPTY,) * len(Scope)
    # What relaxed reads saw at each scope, which an acquire fence turns into knowledge.
    observed: tuple[Clock, ...] = (EMPTY,) * len(Scope)
    # The clock at the last tcgen05.fence::after_thread_sync.
    tensor: Clock = EMPTY
    # What the relaxed cluster barriers so far would have told, had they released.
    unreleased: Clock = EMPTY


class BlockClocks:
    """The clocks of one block's threads."""

    def __init__(self, serial: int, width: int, start: int) -> None:
        self._serial, self._width = serial, width
        self._parts: dict[View, int] = {View(): span(0, width)}
        self.own = np.zeros((len(Plane), width), np.int32)
        self.own[Plane.MBARRIER_INIT] = start
        self._fence_times = np.zeros((len(Scope), width), np.int32)
        # For sets of threads: when their lanes last ran an instruction as one, and what each knew.
        self._meetings: dict[int, tuple[int, dict[View, int]]] = {}

    def views(self, bits: int) -> Iterator[tuple[int, View]]:
        """Splits a set of threads by what they know."""
        return ((part & bits, view) for view, part in self._parts.items() if part & bits)

    def converge(self, bits: int, now: int) -> None:
        """Notes that in each warp these lanes meet. To PTX that orders no memory."""
        self._meetings[bits] = now, self._parts

    def converged_views(self, bits: int) -> Iterator[tuple[int, View]]:
        """Like `views`, but each lane also knows what the lanes that it met knew then."""
        for part, view in self.views(bits):
            for warp in threads_of(part, self._width).groups(WARP_THREADS):
                clock, lanes = view.clock, widen(warp.bits, self._width, WARP_THREADS)
                for met, (_, parts) in self._meetings.items():
                    for other, knowers in parts.items() if not warp.bits & ~met else ():
                        clock = clock.join(other.clock) if knowers & met & lanes else clock
                yield warp.bits, view._replace(clock=clock)

    def update(self, bits: int, change: Callable[[View], View]) -> None:
        parts: dict[View, int] = {}
        for view, part in self._parts.items():
            if part & ~bits:
                parts[view] = parts.get(view, 0) | part & ~bits
            if part & bits:
                changed = change(view)
                parts[changed] = parts.get(changed, 0) | part & bits
        self._parts = parts

    def acquire(self, bits: int, clock: Clock) -> None:
        if clock is not EMPTY:
            self.update(bits, lambda view: view._replace(clock=view.clock.join(clock)))

    def adopt(self, bits: int, clock: Clock) -> None:
        """Acquires a clock to which these threads have just released, so that they share it.

        They pool what they observed too, so that a fence after the barrier acquires it.
        """
        observed = View().observed
        for _, view in self.views(bits):
            if view.observed != observed:
                observed = tuple(map(Clock.join, observed, view.observed))
        self.update(bits, lambda view: view._replace(clock=clock, observed=observed))

    def pass_relaxed_barrier(self, bits: int, unreleased: Clock) -> None:
        self.update(bits, lambda view: view._replace(unreleased=unreleased))

    def release(self, threads: Threads, now: int) -> Clock:
        """Everything that these threads have done or know of."""
        rows = self.own * threads.mask
        rows[: Plane.SCOPED + 1] = threads.mask * now
        if others := widen(threads.bits, self._width, WARP_THREADS) & ~threads.bits:
            self._speak_for(others, threads.bits, rows)
        clock = Clock({self._serial: rows})
        for _, view in self.views(threads.bits):
            clock = clock.join(view.clock)
        return clock

    def _speak_for(self, others: int, speakers: int, rows: Array) -> None:
        """Adds what other lanes did, and fenced, before they last met one that releases."""
        until = rows[Plane.CONVERGED]
        for met, (time, _) in self._meetings.items():
            if lanes := met & others & widen(met & speakers, self._width, WARP_THREADS):
                np.maximum(until, time, out=until, where=threads_of(lanes, self._width).mask)
        fences = self.own[Plane.SCOPED + 1 : Plane.MBARRIER_INIT]
        np.copyto(rows[Plane.SCOPED + 1 : Plane.MBARRIER_INIT], fences, where=fences <= until)

    def release_relaxed(self, threads: Threads, scope: Scope) -> Clock:
        """What a relaxed write passes on: only what came before a fence."""
        fenced = self._fence_times[scope] * threads.mask
        if not fenced.any():
            return EMPTY
        rows = np.minimum(self.own, fenced)
        rows[: Plane.SCOPED + 1] = fenced
        clock = Clock({self._serial: rows})
        for _, view in self.views(threads.bits):
            clock = clock.join(view.released[scope])
        return clock

    def release_inits(self, threads: Threads) -> Clock:
        rows = np.zeros_like(self.own)
        rows[Plane.MBARRIER_INIT] = self.own[Plane.MBARRIER_INIT] * threads.mask
        return Clock({self._serial: rows})

    def cause(self, threads: Threads, now: int) -> Clock:
        """What anything that these threads set off comes after, with no promise about memory."""
        return self.release(threads, now).without_writes()

    def completed(self, threads: Threads, plane: Plane, now: int) -> Clock:
        """What an arrival tells that waited for these threads' asynchronous work."""
        clock = self.cause(threads, now)
        clock.times[self._serial][plane, threads.select] = now
        return clock

    def observe(self, bits: int, scope: Scope, clock: Clock) -> None:
        def change(view: View) -> View:
            seen = (c.join(clock) if s == scope else c for s, c in enumerate(view.observed))
            return view._replace(observed=tuple(seen))

        if clock is not EMPTY:
            self.update(bits, change)

    def acquire_fence(self, threads: Threads, scope: Scope) -> None:
        def change(view: View) -> View:
            clock = view.clock
            for seen in view.observed[: scope + 1]:
                clock = clock.join(seen)
            observed = (EMPTY,) * (scope + 1) + view.observed[scope + 1 :]
            return view._replace(clock=clock, observed=observed)

        self.update(threads.bits, change)

    def release_fence(self, threads: Threads, scope: Scope, now: int) -> None:
        def change(view: View) -> View:
            return view._replace(released=(view.clock,) * (scope + 1) + view.released[scope + 1 :])

        self._fence_times[: scope + 1, threads.index] = now
        self.update(threads.bits, change)

    def stamp(self, threads: Threads, plane: Plane, now: int) -> None:
        """Notes a fence that covers only each thread's own earlier work."""
        self.own[plane, threads.index] = now

    def tensor_fence(self, threads: Threads) -> None:
        self.update(threads.bits, lambda view: view._replace(tensor=view.clock))

    def proxy_fence(self, threads: Threads, planes: list[Plane], now: int) -> None:
        for plane in planes:
            self.stamp(threads, plane, now)
        self.update(threads.bits, lambda view: view._replace(clock=view.clock.fenced(planes)))
