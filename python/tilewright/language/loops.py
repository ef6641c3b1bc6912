"""Loops. Each is a value that a `for` statement, or with the `Builder` a `with`, opens."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol, runtime_checkable

from tilewright_ir.attributes import STAGES, UNROLL, VECTORIZED

from .arithmetic import align_up, all_of, ceildiv, maximum, minimum, select
from .buffers import Cell, Size
from .casts import cast
from .dtypes import DType, boolean, int32, int64, uint64
from .independence import are_independent
from .places import refusal
from .regions import Carrier, Region, when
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


def _is_uint64(bound: Size) -> bool:
    return scalar(bound).dtype is uint64


def _least(bound: Size) -> int:
    return bound if isinstance(bound, int) else int(bound.dtype.limits[0])


class Serial(Loop):
    """Python's `range`, with run-time bounds."""

    def __init__(
        self,
        start: Any,
        stop: Any = None,
        step: Any = None,
        *,
        stages: int | None = None,
        unroll: bool = False,
    ) -> None:
        bounds = (0, start) if stop is None else (start, stop)
        self.start, self.stop = (integer(bound, "a loop's bound") for bound in bounds)
        self.step = 1 if step is None else integer(step, "a loop's step")
        if static(self.step) == 0:
            raise refusal("a loop's step cannot be zero")
        given = self.start, self.stop, self.step
        signed = _index_type(*given)
        self.dtype = uint64 if self._is_unsigned() else signed
        self.start, self.stop, self.step = (
            n if isinstance(n, int) or n.dtype is uint64 else cast(n, signed) for n in given
        )
        self._hints = {STAGES: stages, UNROLL: unroll}

    @property
    def is_static(self) -> bool:
        return all(isinstance(n, int) for n in (self.start, self.stop, self.step))

    def _is_unsigned(self) -> bool:
        """Whether the index may reach 2**63 within a feasible number of trips, and never -1."""
        is_far = 64 in (scalar(self.start).dtype.bits, scalar(self.step).dtype.bits)
        if not _is_uint64(self.start) and not (_is_uint64(self.stop) and is_far):
            return False
        return _least(self.start) >= 0 and (_least(self.step) >= 0 or _least(self.stop) >= -1)

    def __iter__(self) -> Iterator[Any]:
        what = "the length of a loop in plain Python code"
        advice = "decorate the function with `@T.macro`, or open the loop by `with`"
        bounds = (int(scalar(n).known(what, advice)) for n in (self.start, self.stop, self.step))
        return (self._at(constant(index, self.dtype)) for index in range(*bounds))

    def __reversed__(self) -> Serial:
        return _Reversed(self)

    def _at(self, index: Scalar) -> Any:
        """The loop's variables."""
        return index

    def _trips(self) -> Size:
        """In 64 bits, which hold the distance between any two bounds."""
        if self.is_static:
            return max(ceildiv(self.stop - self.start, self.step), 0)
        start, stop, step = (
            scalar(n) if _is_uint64(n) else cast(n, int64)
            for n in (self.start, self.stop, self.step)
        )
        forward = step > 0
        span = select(forward, stop - start, start - stop)
        if self.dtype.bits < 64:
            return maximum(ceildiv(span, maximum(abs(step), 1)), 0)
        trips = ceildiv(cast(span, uint64), cast(select(step == 0, 1, abs(step)), uint64))
        is_taken = select(forward, start < stop, stop < start)
        return select(is_taken, cast(minimum(trips, int64.limits[1]), int64), 0)

    def _trip_type(self) -> DType:
        most = self._trips() if self.is_static else 2**32 // abs(static(self.step) or 1) + 1
        return int32 if self.dtype is int32 and int32.holds(int(most)) else int64

    def _after(self, trips: Scalar) -> Scalar:
        """The index. Its parts may wrap, since the whole lies between the bounds."""
        return cast(self.start + cast(trips, self.dtype) * self.step, self.dtype)

    def _counting(self) -> tuple[Sequence[Size], DType, Callable[[Scalar], Scalar]]:
        """The bounds and the type of an `scf.for`, and the index that its counter stands for."""
        is_signed = not any(map(_is_uint64, (self.start, self.stop, self.step)))
        if is_signed and isinstance(self.step, int) and self.step > 0:
            return (self.start, self.stop, self.step), self.dtype, lambda counter: counter
        if is_signed and static(self.step) == -1 and not self.is_static:
            return (-1 - self.start, -1 - self.stop, 1), self.dtype, lambda counter: -1 - counter
        return (0, self._trips(), 1), self._trip_type(), self._after

    @contextmanager
    def opened(self) -> Iterator[Any]:
        trace, (bounds, dtype, index_of) = current(), self._counting()
        operands = [cast(bound, dtype).value for bound in bounds]
        loop = trace.effect("scf.for", operands, regions=1, attributes=self._hints)
        block = loop.regions[0].blocks.append(dtype.mlir(), arg_locs=[loop.location])
        self.scope = trace.new_scope(loop, block, "scf.yield")
        sources = self.marks.union(*(scalar(bound).sources for bound in bounds))
        self.scope.guards |= sources
        with trace.inside(self.scope):
            index = index_of(Scalar(dtype, block.arguments[0], sources))
            with self._visiting(index) as variables:
                yield variables

    @contextmanager
    def opened_while(self, goes_on: Callable[[], Any]) -> Iterator[Any]:
        """The same loop, which also ends once `goes_on()` fails."""
        (first, last, step), dtype, index_of = self._counting()
        if step != 1:  # The counter might wrap as it steps past the end.
            first, last, dtype, index_of = 0, self._trips(), self._trip_type(), self._after
        end, counter = cast(last, dtype), Carrier("trip", dtype, self.marks)
        counter.store(first)
        loop = While(lambda: all_of(goes_on(), counter.load() < end))
        loop.marks, loop.stages = self.marks, self._hints.get(STAGES)
        with loop:
            self.scope, count = loop.scope, counter.load()
            counter.store(count + 1)
            with self._visiting(index_of(count)) as variables:
                yield variables

    def _visiting(self, index: Scalar) -> AbstractContextManager[Any]:
        return nullcontext(self._at(index))


class _Reversed(Serial):
    """Takes the trips of a loop, and mirrors its index. No bound before the first need exist."""

    def __init__(self, loop: Serial) -> None:
        super().__init__(loop.start, loop.stop, loop.step)
        self._loop, self.dtype = loop, loop.dtype
        if static(self.step) in (1, -1):
            self._last = self.stop - self.step
        else:
            self._last = self._after(scalar(self._trips() - 1))

    def __reversed__(self) -> Serial:
        return self._loop

    def _at(self, index: Scalar) -> Any:
        return cast(self._last - (index - self.start), self.dtype)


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


@runtime_checkable
class VectorScope(Protocol):
    """A mark under which the body of a `vectorized` loop may become something else."""

    def replace(self, loop: Serial, index: Scalar, accesses: Sequence[tuple[Cell, bool]]) -> bool:
        """Rewrites the finished loop, and says whether it did."""


class vectorized(Serial):
    """A serial loop whose neighbouring accesses are merged, if its iterations are independent."""

    def __init__(self, start: Any, stop: Any = None, *, annotations: Any = None) -> None:
        super().__init__(start, stop, unroll=True)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        accesses = current().accesses
        first = len(accesses)
        with super().opened() as index, current().under(self):
            self.index = index
            yield index
        scope = current().innermost(VectorScope)  # type: ignore[type-abstract]
        if scope is not None and scope.replace(self, index, accesses[first:]):
            return
        if are_independent(self.scope, index, accesses[first:]):
            self.scope.op.attributes[VECTORIZED] = attribute(True)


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

    Points are dealt out in groups of `group_size` along the last dimension. The last group is
    padded to that size.
    """

    def __init__(
        self,
        domain: Sequence[Any],
        wave_size: Any,
        index: Any,
        group_size: Any = 8,
        num_stages: int = 0,
        *,
        annotations: Any = None,
    ) -> None:
        sizes = [integer(size, "a size in the domain") for size in domain]
        group = integer(group_size, "the group size")
        if not sizes or (isinstance(group, int) and group < 1):
            raise refusal("`T.Persistent` needs a domain, and a positive group size")
        self._coordinate_type = _index_type(*sizes)
        if len(sizes) > 1:  # Their product may not fit 32 bits.
            sizes = [size if isinstance(size, int) else int64(size) for size in sizes]
        *self._outer, self._columns = sizes
        self._group = maximum(minimum(group, self._columns), 1) if self._outer else 1
        points = math.prod(self._outer) * align_up(self._columns, self._group)
        stages = static_int(num_stages, "the number of stages", 0)
        super().__init__(index, points, wave_size, stages=stages or None)

    __reversed__ = None  # type: ignore[assignment]

    def __iter__(self) -> Iterator[Any]:
        return filter(self._is_inside, super().__iter__())

    def _at(self, index: Scalar) -> Any:
        if not self._outer:
            return index
        group, within = divmod(index, self._group * math.prod(self._outer))
        row, column = divmod(within, self._group)
        position = []
        for size in reversed(self._outer[1:]):
            row, last = divmod(row, size)
            position.append(last)
        point = (row, *reversed(position), group * self._group + column)
        return tuple(map(self._coordinate_type, point))

    def _is_inside(self, point: Any) -> Any:
        is_whole = not self._outer or static(self._columns % self._group) == 0
        return is_whole or point[-1] < self._columns

    @contextmanager
    def _visiting(self, index: Scalar) -> Iterator[Any]:
        point = self._at(index)
        with when(self._is_inside(point)):
            self.scope.guarded = current().inner
            yield point


class grid(Serial):
    """Nested serial loops as one, with the last index running fastest."""

    def __init__(self, *extents: Any) -> None:
        self._extents = [maximum(integer(size, "the extent of a loop"), 0) for size in extents]
        if not extents:
            raise refusal("`T.grid` needs at least one extent")
        self._coordinate_type = _index_type(*self._extents)
        wide = (size if isinstance(size, int) else int64(size) for size in self._extents)
        super().__init__(math.prod(wide))

    __reversed__ = None  # type: ignore[assignment]

    def _at(self, index: Scalar) -> Any:
        sizes = [maximum(size, 1) for size in self._extents]
        point = tuple(map(self._coordinate_type, index_to_coordinates(index, sizes)))
        return point if len(point) > 1 else point[0]


def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Any]:
    """The position of a row-major element number, which wraps around at the end."""
    position = []
    for size in reversed(shape):
        index, last = divmod(index, size)
        position.append(last)
    return position[::-1]


class While(Loop):
    """Runs its body for as long as `condition()` holds."""

    stages: int | None = None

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
            goes_on = test.value
            if self.stages:
                goes_on = trace.value(
                    "tile.pipelined", [goes_on], goes_on.type, {"stages": self.stages}
                )
            trace.effect("scf.condition", [goes_on])
        self.scope.guards |= self.marks | test.sources
        with trace.inside(self.scope):
            yield
