"""Reducers: fragments that many iterations of parallel loops contribute to.

A contribution is an ordinary update of an element. The mark on the fragment lets
`tile-combine-updates` keep each iteration's share in registers until something else uses it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilewright_ir.linear import Int

from .allocation import allocate
from .buffers import Buffer, Cell, Storage, place_of
from .casts import cast
from .combiners import Combiner, combiner_named
from .places import refusal
from .scalars import Scalar, scalar
from .tiles import Tile
from .trace import attribute, collective, current


class Reducer(Buffer):
    """From its start until it is finalised, its name stands for totals of the working type."""

    def __init__(self, storage: Storage, combiner: Combiner) -> None:
        super().__init__(storage)
        self.combiner = combiner
        self._result = self._totals = storage
        if (dtype := combiner.working_type(self.dtype)) is not self.dtype:
            self._totals = allocate("fragment", self.shape, dtype)
        assert self._totals.alloc is not None
        self._totals.alloc.attributes["reducer"] = attribute(True)
        self._was_started = self._is_open = False
        self.elements_read: set[tuple[Int, ...]] = set()

    def start_from(self, value: Any) -> None:
        collective("starting a reducer")
        first = cast(value, self._result.dtype)
        self._totals.name_as(self.name)
        self.storage, self._was_started, self._is_open = self._totals, True, True
        Tile.splat(first, self.static_shape("a reducer"), self.dtype).write(self)

    def part(self, key: Any) -> Buffer | Cell:
        part = super().part(key)
        if self._is_open and isinstance(part, Cell):
            return _Total(self.storage, part.indices, self)
        return part

    def finalize(self) -> None:
        collective("finalising a reducer")
        if not self._was_started:
            advice = "call `T.reducer_init`"
            raise refusal(f"the reducer `{self.name}` was not started", help=advice)
        self.storage, self._is_open = self._result, False
        if self._totals is not self._result:
            Tile.read(Buffer(self._totals)).write(self)


@dataclass(frozen=True, eq=False)
class _Total(Cell):
    """An element of a reducer that has been started."""

    reducer: Reducer

    @property
    def _position(self) -> tuple[Int, ...]:
        return tuple(scalar(index).linear for index in self.indices)

    def read(self) -> Scalar:
        self.reducer.elements_read.add(self._position)
        return super().read()

    def write(self, value: Any) -> None:
        if self._position not in self.reducer.elements_read:
            raise refusal(
                f"this store could add to the reducer `{self.reducer.name}`, or overwrite it",
                help="contribute with `T.reducer_update`, or start again with `T.reducer_init`",
            )
        counts_twice = self.reducer.combiner.name in ("sum", "bitxor")
        kind = "counted" if counts_twice else "idempotent"
        operands = [cast(value, self.dtype).value, *self.operands()]
        current().effect("tile.store", operands, attributes={"contribution": kind})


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
    if not isinstance(cell, _Total):
        raise refusal(
            "this needs an element of a reducer that has been started",
            help="call `T.reducer_init` on a buffer from `T.alloc_reducer` first",
        )
    cell.write(cell.reducer.combiner.combine(cell.read(), cast(value, cell.dtype)))


def finalize_reducer(
    reducer: Any, dst: Any = None, batch: int = 1, annotations: Any = None
) -> None:
    """Combines the contributions, and leaves the results in the reducer and in `dst`."""
    from .copies import copy

    _reducer(reducer).finalize()
    if dst is not None:
        copy(reducer, dst)
