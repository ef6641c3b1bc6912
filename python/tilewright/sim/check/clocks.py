"""Vector clocks: what each thread is known to come after.

Time is one counter for the whole run. A clock gives, for each thread, the latest time at which it
is known to have been. Clocks are immutable, and threads that know the same things share one: a
block has one clock after a barrier, and it splits only where threads synchronise differently. A
thread's knowledge of itself is kept apart, in `own`, so that it does not spoil the sharing.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tilewright.sim import _core
from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine.threads import Threads, span, threads_of, widen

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


Clock = _core.Clock
EMPTY = Clock()


def _set_of(planes: Iterable[int]) -> int:
    return sum(1 << plane for plane in planes)


def _sources(changes: Mapping[Plane, Plane | None]) -> bytes:
    """For `Clock.rearranged`, from the plane that each changed one takes its times from, if any."""
    return bytes(255 if (it := changes.get(plane, plane)) is None else it for plane in Plane)


_ALL = _set_of(Plane)
_REACHED, _CONVERGED = _set_of([Plane.REACHED]), _set_of([Plane.CONVERGED])
_ORDERINGS = _set_of(range(Plane.SCOPED + 1))
_FENCES = _set_of(range(Plane.SCOPED + 1, Plane.MBARRIER_INIT))
_WITHOUT_WRITES = _sources({plane: None for plane in Plane if plane is not Plane.REACHED})
_UNSCOPED = _sources({Plane.SCOPED: None})


def without_writes(clock: Clock) -> Clock:
    """Only how far threads and barriers have come, which is all that a relaxed signal tells."""
    return clock.rearranged(_WITHOUT_WRITES)


def unscoped(clock: Clock) -> Clock:
    """The clock as it arrives through a release or an acquire of too narrow a scope."""
    return clock.rearranged(_UNSCOPED)


@functools.cache
def _fenced(*planes: Plane) -> bytes:
    """A proxy fence covers everything ordered before it."""
    copies = {Plane.CP_ASYNC_FENCED: Plane.CP_ASYNC_DONE} if Plane.ASYNC_SHARED in planes else {}
    return _sources(dict.fromkeys(planes, Plane.ORDERED) | copies)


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
        self.knowledge = _core.Partition([(threads_of(span(0, width), width), View())])
        self._has_observed = False
        self.own = np.zeros((len(Plane), width), np.int32)
        self.own[Plane.MBARRIER_INIT] = start
        self._fence_times = np.zeros((len(Scope), width), np.int32)
        self._has_fenced = [0] * len(Scope)
        # For sets of threads: when their lanes last ran an instruction as one, and what each knew.
        self._meetings: dict[int, tuple[int, _core.Partition]] = {}

    def views(self, bits: int) -> list[tuple[int, View]]:
        """Splits a set of threads by what they know."""
        return self.knowledge.split(threads_of(bits, self._width))

    def converge(self, bits: int, now: int) -> None:
        """Notes that in each warp these lanes meet. To PTX that orders no memory."""
        self._meetings[bits] = now, self.knowledge

    def converged_since(self, time: int) -> int:
        """The threads of the warps that have met, with all their lanes, since then."""
        found = 0
        for met, (then, _) in self._meetings.items():
            if then >= time:
                found |= met & ~widen(span(0, self._width) & ~met, self._width, WARP_THREADS)
        return found

    def converged_views(self, bits: int) -> Iterator[tuple[int, View]]:
        """Like `views`, but each lane also knows what the lanes that it met knew then."""
        for part, view in self.views(bits):
            for warp in threads_of(part, self._width).groups(WARP_THREADS):
                clock, lanes = view.clock, widen(warp.bits, self._width, WARP_THREADS)
                for met, (_, then) in self._meetings.items():
                    if not warp.bits & ~met:
                        clock = then.joined(warp.subset(met & lanes), clock, b"")
                yield warp.bits, view._replace(clock=clock)

    def update(self, bits: int, change: Callable[[View], View]) -> None:
        self.knowledge = self.knowledge.changed(threads_of(bits, self._width), change)

    def acquire(self, bits: int, clock: Clock) -> None:
        if clock is not EMPTY:
            self.knowledge = self.knowledge.acquired(threads_of(bits, self._width), clock)

    def adopt(self, bits: int, clock: Clock) -> None:
        """Acquires a clock to which these threads have just released, so that they share it.

        They pool what they observed too, so that a fence after the barrier acquires it.
        """
        if self._has_observed:
            observed = View().observed
            for _, view in self.views(bits):
                observed = tuple(map(Clock.join, observed, view.observed))
            self.update(bits, lambda view: view._replace(observed=observed))
        self.knowledge = self.knowledge.adopted(threads_of(bits, self._width), clock)

    def sync_warps(self, threads: Threads, now: int) -> None:
        """A barrier within each of these whole warps."""
        if self._has_observed:
            for warp in threads.groups(WARP_THREADS):
                self.adopt(warp.bits, self.release(warp, now))
        else:
            own = self._serial, now, _ORDERINGS, self.own
            self.knowledge = self.knowledge.with_warps_synced(threads, *own)

    def pass_relaxed_barrier(self, bits: int, unreleased: Clock) -> None:
        self.update(bits, lambda view: view._replace(unreleased=unreleased))

    def release(self, threads: Threads, now: int) -> Clock:
        """Everything that these threads have done or know of."""
        clock = Clock.of(self._serial, threads, now, _ORDERINGS, self.own, _ALL)
        clock = self.knowledge.joined(threads, clock, b"")
        # A lane also speaks for what others did, and fenced, before they last met it.
        if others := threads.neighbours:
            for met, (time, _) in self._meetings.items():
                if lanes := met & others & widen(met & threads.bits, self._width, WARP_THREADS):
                    silent = threads_of(lanes, self._width)
                    clock = clock.join(
                        Clock.of(self._serial, silent, time, _CONVERGED, self.own, _FENCES)
                    )
        return clock

    def release_relaxed(self, threads: Threads, scope: Scope) -> Clock:
        """What a relaxed write passes on: only what came before a fence."""
        if not self._has_fenced[scope] & threads.bits:
            return EMPTY
        fenced = self._fence_times[scope]
        rows = np.minimum(self.own, fenced)
        rows[: Plane.SCOPED + 1] = fenced
        clock = Clock.of(self._serial, threads, NEVER, 0, rows, _ALL)
        for _, view in self.views(threads.bits):
            clock = clock.join(view.released[scope])
        return clock

    def release_inits(self, threads: Threads) -> Clock:
        return Clock.of(self._serial, threads, NEVER, 0, self.own, 1 << Plane.MBARRIER_INIT)

    def cause(self, threads: Threads, now: int) -> Clock:
        """What anything that these threads set off comes after, with no promise about memory."""
        clock = Clock.of(self._serial, threads, now, _REACHED, self.own, 0)
        return self.knowledge.joined(threads, clock, _WITHOUT_WRITES)

    def completed(self, threads: Threads, plane: Plane, now: int) -> Clock:
        """What an arrival tells that waited for these threads' asynchronous work."""
        done = Clock.of(self._serial, threads, now, 1 << plane, self.own, 0)
        return self.cause(threads, now).join(done)

    def observe(self, bits: int, scope: Scope, clock: Clock) -> None:
        def change(view: View) -> View:
            seen = (c.join(clock) if s == scope else c for s, c in enumerate(view.observed))
            return view._replace(observed=tuple(seen))

        if clock is not EMPTY:
            self._has_observed = True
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

        self._fence_times[: scope + 1, threads.select] = now
        for narrower in range(scope + 1):
            self._has_fenced[narrower] |= threads.bits
        self.update(threads.bits, change)

    def stamp(self, threads: Threads, plane: Plane, now: int) -> None:
        """Notes a fence that covers only each thread's own earlier work."""
        self.own[plane, threads.select] = now

    def tensor_fence(self, threads: Threads) -> None:
        self.update(threads.bits, lambda view: view._replace(tensor=view.clock))

    def proxy_fence(self, threads: Threads, planes: list[Plane], now: int) -> None:
        for plane in planes:
            self.stamp(threads, plane, now)
        sources = _fenced(*planes)
        self.update(threads.bits, lambda view: view._replace(clock=view.clock.rearranged(sources)))
