"""Reducers: results that many iterations of parallel loops contribute to.

Each update inside a `T.Parallel` gets a fragment of the loop's shape, so that iterations
accumulate without communicating. Finalising reduces those fragments.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright_ir.types import Space

from .allocation import allocate, scratch
from .buffers import Buffer, Cell, Element, Size, Storage, place_of
from .casts import cast
from .combiners import Combiner, combiner_named
from .nests import ParallelNest
from .parallel import each
from .places import refusal
from .regions import Branch
from .scalars import Scalar, constant, static
from .tiles import Tile
from .trace import Scope, collective, current


@dataclass
class _Partial:
    """What one statement of a parallel loop has contributed."""

    values: Buffer
    dims: list[int]
    """For each dimension of the reducer, the one of `values` that indexes it, or -1 for 0."""


class Reducer(Buffer):
    def __init__(self, storage: Storage, combiner: Combiner) -> None:
        super().__init__(storage)
        self.combiner = combiner
        self._working_type = combiner.working_type(self.dtype)
        self._is_open = False
        self._starts: list[Scope] = []
        """An empty block at each start of the present reduction, to clear partials in."""
        self._partials: list[_Partial] = []
        self._scattered: Buffer | None = None

    def start_from(self, value: Any) -> None:
        collective("starting a reducer")
        if not self._is_open:
            self._starts, self._partials, self._scattered, self._is_open = [], [], None, True
        Tile.splat(value, self.static_shape("a reducer"), self.dtype).write(self)
        for partial in self._partials:
            self._clear(partial.values)
        self._starts.append(Branch(True).side(0))

    def part(self, key: Any) -> Buffer | Cell:
        part = super().part(key)
        if not self._is_open:
            return part
        if not isinstance(part, Cell):
            raise refusal(f"the reducer `{self.name}` cannot be sliced before it is finalised")
        return _Contribution(self.storage, part.indices, self)

    def update(self, indices: tuple[Size, ...], value: Any) -> None:
        from .atomics import atomic_combine

        nest = current().inner.nest
        if nest is None:
            target = self.at(indices)
        elif (dims := self._loop_dims(indices, nest)) is not None:
            target = self._new_partial("fragment", nest.shape, dims).at(nest.variables)
            nest.may_grow = False
        else:
            if self._scattered is None:
                self._scattered = self._new_partial("shared", self.shape, range(self.ndim))
            atomic_combine(self.combiner.name, self._scattered.at(indices), value)
            return
        target.write(self.combiner.combine(target, cast(value, target.dtype)))

    def _loop_dims(self, indices: tuple[Size, ...], nest: ParallelNest) -> list[int] | None:
        """The dimension of the loop that each index is, if they cover the reducer exactly."""
        dims = []
        for index, size in zip(indices, self.shape, strict=True):
            dim = next((n for n, variable in enumerate(nest.variables) if variable is index), -1)
            is_lone_zero = size == 1 and static(index) == 0
            if not is_lone_zero and (dim < 0 or dim in dims or nest.shape[dim] != size):
                return None
            dims.append(dim)
        return dims

    def _new_partial(self, space: Space, shape: Sequence[Size], dims: Sequence[int]) -> Buffer:
        with current().revisiting(self._starts[0]):
            values = scratch(space, tuple(shape), self._working_type, f"{self.name}_part")
        for start in self._starts:
            with current().revisiting(start):
                self._clear(values)
        self._partials.append(_Partial(values, list(dims)))
        return values

    def _clear(self, values: Buffer) -> None:
        identity = self.combiner.identity(values.dtype)
        Tile.splat(identity, values.static_shape("a reducer"), values.dtype).write(values)

    def finalize(self) -> None:
        """Moves what the partials hold into the reducer, so that doing it again adds nothing."""
        from .reductions import reduce_tile

        collective("finalising a reducer")
        if not self._starts:
            advice = "call `T.reducer_init`"
            raise refusal(f"the reducer `{self.name}` was not started", help=advice)
        self._is_open = False
        for partial in self._partials:
            tile, kept = Tile.read(partial.values), sorted(d for d in partial.dims if d >= 0)
            self._clear(partial.values)
            for axis in reversed(range(len(tile.shape))):
                tile = tile if axis in kept else reduce_tile(tile, axis, self.combiner)
            totals = Buffer(allocate("fragment", tile.shape or (1,), tile.dtype, self.name))
            tile.write(totals)
            with each(self.shape) as position:
                total = totals.at([position[partial.dims.index(dim)] for dim in kept] or [0])
                self.at(position).write(self.combiner.combine(self.at(position), total))


@dataclass(frozen=True, eq=False)
class _Contribution(Cell):
    """Reads as the identity and combines what is written, so `total[i] += x` contributes `x`."""

    reducer: Reducer

    def read(self) -> Scalar:
        identity = constant(self.reducer.combiner.identity(self.dtype), self.dtype)
        return Element(self, identity.value, identity.linear)

    def write(self, value: Any) -> None:
        self.reducer.update(self.indices, value)


def alloc_reducer(shape: Any, dtype: object, op: str = "sum", replication: Any = None) -> Reducer:
    """A fragment that `reducer_update` contributes to from any iteration of any loop."""
    return Reducer(allocate("fragment", shape, dtype), combiner_named(op))


def _reducer(value: Any) -> Reducer:
    if not isinstance(value, Reducer):
        raise refusal(f"this needs a buffer from `T.alloc_reducer`, not {value!r}")
    return value


def reducer_init(reducer: Any, init: Any = None) -> None:
    """Starts a reduction. `init` joins each result once."""
    own = _reducer(reducer)
    own.start_from(own.combiner.identity(own.dtype) if init is None else init)


def reducer_update(target: Any, value: Any) -> None:
    """Contributes `value` to the element `target` of a reducer."""
    cell = place_of(target, "the target")
    if not isinstance(cell, _Contribution):
        raise refusal(
            "this needs an element of a reducer that has been started",
            help="call `T.reducer_init` on a buffer from `T.alloc_reducer` first",
        )
    cell.write(value)


def finalize_reducer(
    reducer: Any, dst: Any = None, batch: int = 1, annotations: Any = None
) -> None:
    """Combines the contributions, and leaves the results in the reducer and in `dst`."""
    from .copies import copy

    _reducer(reducer).finalize()
    if dst is not None:
        copy(reducer, dst)
