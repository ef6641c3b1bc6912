"""Loops. Each is a value that a `for` statement, or with the `Builder` a `with`, opens."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .arithmetic import all_of, ceildiv, maximum, minimum, select
from .buffers import Size
from .casts import cast
from .dtypes import DType, boolean, int32, int64
from .independence import are_independent
from .places import refusal
from .regions import Carrier, Region
from .scalars import Scalar, constant, integer, scalar, static, static_int
from .trace import Scope, attribute, current


class Loop(Region):
    """Opening it yields its variables."""

    marks: frozenset[object] = frozenset()
    """Becomes part of the `sources` of what is computed from its variables."""
    scope: Scope
    """Once opened, the outermost block that it made."""


def _index_type(*values: Size) -> DType:
    wide = any(not int32.holds(int(limit)) for v in values for limit in scalar(v).dtype.limits)
    return int64 if wide else current().index_type


class Serial(Loop):
    """Python's `range`, with run-time bounds."""

    def __init__(self, start: Any, stop: Any = None, step: Any = None, **hints: Any) -> None:
        bounds = (0, start) if stop is None else (start, stop)
        self.start, self.stop = (integer(bound, "a loop's bound") for bound in bounds)
        self.step = 1 if step is None else integer(step, "a loop's step")
        if static(self.step) == 0:
            raise refusal("a loop's step cannot be zero")
        self.dtype = _index_type(self.start, self.stop, self.step)
        self.start, self.stop, self.step = (
            n if isinstance(n, int) else cast(n, self.dtype)
            for n in (self.start, self.stop, self.step)
        )
        self._hints = {f"tile.{name}": value for name, value in hints.items()}

    @property
    def is_static(self) -> bool:
        return all(isinstance(n, int) for n in (self.start, self.stop, self.step))

    def __iter__(self) -> Iterator[Any]:
        what = "the length of a loop in plain Python code"
        advice = "decorate the function with `@T.macro`, or open the loop by `with`"
        bounds = (int(scalar(n).known(what, advice)) for n in (self.start, self.stop, self.step))
        return (self._at(constant(index, self.dtype)) for index in range(*bounds))

    def __reversed__(self) -> Serial:
        last = self.start + (self._trips() - 1) * self.step
        return Serial(last, self.start - self.step, -self.step)

    def _at(self, index: Scalar) -> Any:
        """The loop's variables."""
        return index

    def _trips(self) -> Size:
        span = self.stop - self.start
        forward = self.step > 0
        return maximum(ceildiv(select(forward, span, -span), maximum(abs(self.step), 1)), 0)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        trace = current()
        is_direct = isinstance(self.step, int) and self.step > 0
        bounds = (self.start, self.stop, self.step) if is_direct else (0, self._trips(), 1)
        operands = [cast(bound, self.dtype).value for bound in bounds]
        loop = trace.effect("scf.for", operands, regions=1, attributes=self._hints)
        block = loop.regions[0].blocks.append(self.dtype.mlir(), arg_locs=[loop.location])
        self.scope = trace.new_scope(loop, block, "scf.yield")
        sources = self.marks.union(*(scalar(bound).sources for bound in bounds))
        self.scope.guards |= sources
        with trace.inside(self.scope):
            index = Scalar(self.dtype, block.arguments[0], sources)
            yield self._at(index if is_direct else self.start + index * self.step)

    @contextmanager
    def opened_while(self, goes_on: Callable[[], Any]) -> Iterator[Any]:
        """The same loop, which also ends once `goes_on()` fails."""
        trips, done = self._trips(), Carrier("trip", self.dtype, self.marks)
        done.store(0)
        loop = While(lambda: all_of(goes_on(), done.load() < trips))
        loop.marks = self.marks
        with loop:
            self.scope, trip = loop.scope, done.load()
            done.store(trip + 1)
            yield self._at(self.start + trip * self.step)


def serial(start: Any, stop: Any = None, step: Any = None, *, annotations: Any = None) -> Serial:
    """A loop that every thread runs in order, with the arguments of `range`."""
    return Serial(start, stop, step)


def unroll(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Any = None,
) -> Serial:
    """A serial loop that the compiler should unroll."""
    return Serial(start, stop, step, unroll=True)


class vectorized(Serial):
    """A serial loop whose neighbouring accesses are merged, if its iterations are independent."""

    def __init__(self, start: Any, stop: Any = None, *, annotations: Any = None) -> None:
        super().__init__(start, stop, unroll=True)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        accesses = current().accesses
        first = len(accesses)
        with super().opened() as index:
            yield index
        if are_independent(self.scope, index, accesses[first:]):
            self.scope.op.attributes["tile.vectorized"] = attribute(True)


def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: int = 0,
    order: Any = None,
    stage: Any = None,
    sync: Any = None,
    group: Any = None,
    annotations: Any = None,
) -> Serial:
    """A serial loop whose copies may run up to `num_stages` iterations ahead."""
    stages = static_int(num_stages, "the number of stages", 0)
    if not stages and stage:
        stages = max(stage) + 1
    return Serial(start, stop, stages=stages or None)


class Persistent(Serial):
    """The points of `domain` that fall to worker `index` of `wave_size`.

    Points are dealt out in groups of `group_size` along the last dimension.
    """

    def __init__(self, domain: Sequence[Any], wave_size: Any, index: Any, group_size: Any = 8):
        self._domain = [integer(size, "a size in the domain") for size in domain]
        self._group = integer(group_size, "the group size")
        if not self._domain or (isinstance(self._group, int) and self._group < 1):
            raise refusal("`T.Persistent` needs a domain, and a positive group size")
        super().__init__(index, math.prod(self._domain), wave_size)

    __reversed__ = None  # type: ignore[assignment]

    def _at(self, index: Scalar) -> Any:
        *outer, columns = self._domain
        if not outer:
            return index
        group, within = divmod(index, self._group * math.prod(outer))
        is_even = static(columns % self._group) == 0
        width = self._group if is_even else minimum(self._group, columns - group * self._group)
        row, column = divmod(within, width)
        return (*index_to_coordinates(row, outer), group * self._group + column)


def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Any]:
    """The position of a row-major element number."""
    position = []
    for size in reversed(shape[1:]):
        index, last = divmod(index, size)
        position.append(last)
    return [index, *reversed(position)]


class While(Loop):
    """Runs its body for as long as `condition()` holds."""

    def __init__(self, condition: Callable[[], Any]) -> None:
        self._condition = condition

    @contextmanager
    def opened(self) -> Iterator[None]:
        trace = current()
        loop = trace.effect("scf.while", regions=2)
        head = trace.new_scope(loop, loop.regions[0].blocks.append(), None)
        self.scope = trace.new_scope(loop, loop.regions[1].blocks.append(), "scf.yield")
        with trace.inside(head):
            test = cast(self._condition(), boolean)
            trace.effect("scf.condition", [test.value])
        self.scope.guards |= self.marks | test.sources
        with trace.inside(self.scope):
            yield
