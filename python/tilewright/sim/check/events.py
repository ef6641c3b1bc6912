"""Memory accesses, as the checker remembers them.

They never change, but are not frozen, since making them would take three times as long.
"""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass, field

import numpy as np

from tilewright.sim import _core
from tilewright.sim.check.clocks import NEVER, BarrierKey, Clock, Plane, Scope
from tilewright.sim.check.findings import Witness
from tilewright.sim.machine.op import Op
from tilewright.sim.machine.registers import Origin
from tilewright.sim.machine.threads import Threads, to_bits
from tilewright.sim.ptx.types import Array
from tilewright.sim.report import Dim3


class Effect(enum.Enum):
    READ = "read"
    WRITE = "write"
    # An atomic, a reduction, or a volatile, relaxed or releasing store.
    UPDATE = "strong write"


class Unit(enum.Enum):
    """The part of the hardware that performs an access."""

    THREAD = enum.auto()
    CP_ASYNC = enum.auto()
    ST_ASYNC = enum.auto()
    BULK_COPY = enum.auto()
    # A bulk copy's read of its tensor map.
    TENSOR_MAP = enum.auto()
    WGMMA = enum.auto()
    TENSOR_ALLOCATION = enum.auto()
    TENSOR_LOAD_STORE = enum.auto()
    TENSOR_MMA = enum.auto()
    TENSOR_COPY = enum.auto()

    # Members are compared by identity, and Enum's own hash is a Python function.
    __hash__ = object.__hash__

    @functools.cached_property
    def uses_async_proxy(self) -> bool:
        return self in (Unit.BULK_COPY, Unit.WGMMA, Unit.TENSOR_MMA, Unit.TENSOR_COPY)


@dataclass(eq=False)
class Identity:
    """What is kept of a block after it has exited."""

    serial: int
    index: Dim3
    cluster: int
    # Whether its cluster has exited without releasing anything, so that nothing can come after it.
    sealed: bool = False


@dataclass(eq=False, slots=True)
class Completion:
    """The ways of learning that an asynchronous operation has finished.

    `awaited_by` names the instructions that do so. `waits` holds the time at which each issuing
    thread waited. `signals` holds barrier phases, each with the issuing threads that it speaks for.
    `plane` is where clocks keep how much of each thread's work of this kind is over.
    """

    awaited_by: str
    plane: Plane | None = None
    waits: Array | None = None
    signals: list[tuple[int, BarrierKey, int]] = field(default_factory=list)

    def wait(self, threads: Threads, now: int) -> None:
        if self.waits is None:
            self.waits = _never(threads.width).copy()
        _core.keep_earliest(self.waits, threads, now)


@functools.cache
def _never(width: int) -> Array:
    return np.full(width, NEVER, np.int32)


@dataclass(eq=False, slots=True)
class Actor:
    """One execution of an instruction by some threads."""

    op: Op
    block: Identity
    threads: Threads
    time: int
    unit: Unit = Unit.THREAD
    completion: Completion | None = None
    # Whether a warp acts as one, so that any of its lanes speaks for all.
    collective: bool = False
    # The scope of an atomic, volatile, relaxed, acquiring or releasing access.
    scope: Scope | None = None
    # For tcgen05.mma, what another must share with it to stay in issue order. For
    # tcgen05.commit, the last operation that it waits for.
    pipeline: object = None

    def issued(self, clock: Clock, plane: Plane = Plane.ORDERED) -> int:
        """The threads that the clock knows to have reached the instruction."""
        return _core.issued(self, clock, plane)

    def finished(self, clock: Clock, plane: Plane = Plane.ORDERED) -> int:
        """The threads whose part the clock knows to be over."""
        return _core.finished(self, clock, plane, self.done_plane(plane))

    def finished_in_own_view(self, own: Array, plane: Plane) -> int:
        """The threads that know, without being told, that their part is over."""
        return _core.finished_in_own_view(self, own, fence_plane(plane))

    def done_plane(self, plane: Plane) -> int:
        """Where clocks tell that such work is over as `plane` requires, or -1 if they do not."""
        if self.completion is None or (done := self.completion.plane) is None:
            return -1
        is_fenced = plane == Plane.ASYNC_SHARED and done is Plane.CP_ASYNC_DONE
        return Plane.CP_ASYNC_FENCED if is_fenced else done

    def witness(self, role: str, threads: Threads | None = None) -> Witness:
        return Witness(role, self.op, self.block.index, threads or self.threads)


def fence_plane(plane: Plane) -> int:
    """The plane, if a thread needs a fence to order its own accesses in it, and else -1."""
    return plane if plane > Plane.SCOPED else -1


@dataclass(eq=False, slots=True)
class Access:
    """Rows of `width` bytes at `starts`. Row i is touched on behalf of the threads `lanes[i]`."""

    actor: Actor
    effect: Effect
    starts: Array
    width: int
    lanes: Array
    # Set if the access stored undefined bytes.
    origin: Origin | None = None

    def repeats(self, earlier: Access) -> bool:
        """Whether the same threads did the same before, and so have finished doing it."""
        now, then = self.actor, earlier.actor
        return (
            (now.op, now.block, now.threads) == (then.op, then.block, then.threads)
            and (self.effect, then.completion) == (earlier.effect, None)
            and np.array_equal(self.starts, earlier.starts)
        )

    def shares_scope(self, other: Access) -> bool:
        """Whether two strong accesses are each within the other's scope."""
        a, b = self.actor, other.actor
        if Scope.CTA in (a.scope, b.scope):
            return a.block is b.block
        return Scope.CLUSTER not in (a.scope, b.scope) or a.block.cluster == b.block.cluster

    def threads_touching(self, row: Access) -> int:
        """The threads that share a byte with an access of one row."""
        start, mask = int(row.starts[0]), np.zeros(self.actor.threads.width, np.bool_)
        mask[self.lanes[(self.starts > start - self.width) & (self.starts < start + row.width)]] = 1
        return to_bits(mask)


def overlaps(first: Access, second: Access) -> tuple[Array, Array]:
    """The pairs of rows, one from each access, that share a byte."""
    order = second.starts.argsort()
    ordered = second.starts[order]
    low = ordered.searchsorted(first.starts - second.width, side="right")
    counts = ordered.searchsorted(first.starts + first.width) - low
    rows = np.arange(len(counts)).repeat(counts)
    return rows, order[np.arange(len(rows)) + (low + counts - counts.cumsum())[rows]]
