"""Which elements of a shared buffer a statement writes, found by listing them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.types import shape_of

from .buffers import root_of, window_of
from .structure import Op, Threads, blocks, ops, trip_count
from .tables import Table, Tables

_NOTHING = -1
_ONE_POINT = Threads(0, 1)


class _Unknown(Exception):
    """What is written is decided only when the kernel runs."""


def written_elements(
    statement: Op, buffer: ir.Value, taken: Mapping[ir.Value, bool] | None = None
) -> Table | None:
    """The row-major number of the element that each of its copies and stores writes.

    None unless that is the same each time it runs, given the conditions in `taken`.
    """
    try:
        found = _Listing(statement, buffer, taken or {}).of(statement, None, ())
    except _Unknown:
        return None
    return found[found != _NOTHING]


def is_written_once(statements: Sequence[Op], buffer: ir.Value) -> bool:
    """Whether they write the same elements each time, and none twice."""
    parts = [part for op in statements if (part := written_elements(op, buffer)) is not None]
    if len(parts) < len(statements):
        return False
    return bool(np.bincount(np.concatenate(parts), minlength=1).max() == 1)


class _Listing:
    """A list is a table whose first axis counts writes. The others are those of `Tables`: the
    loops around, innermost first, and then the points of a parallel loop or else one point.
    """

    def __init__(self, statement: Op, buffer: ir.Value, taken: Mapping[ir.Value, bool]) -> None:
        self._statement, self._buffer, self._taken = statement, buffer, taken
        self._outside = Tables(_ONE_POINT, region=statement)

    def of(self, op: Op, inside: Tables | None, trips: tuple[int, ...]) -> Table:
        tables = inside or self._outside
        axes = (*trips, *tables.shape)
        if isinstance(op, tile.StoreOp) and root_of(op.buffer) == self._buffer:
            offsets = [self._exact(index, tables, axes)[None] for index in op.indices]
            return self._numbers(op.buffer, offsets, tables, axes)
        if isinstance(op, tile.CopyOp) and root_of(op.target) == self._buffer:
            grid = np.indices(shape_of(op.target), np.int64)
            offsets = [each.reshape(-1, *[1] * len(axes)) for each in grid]
            return self._numbers(op.target, offsets, tables, axes)
        if isinstance(op, tile.ParallelOp):
            found = self._block(blocks(op)[0], Tables(op, region=self._statement), trips)
            by_point = found.reshape(len(found), *trips, math.prod(op.shape))
            return np.moveaxis(by_point, -1, 0).reshape(-1, *axes)
        if isinstance(op, scf.ForOp):
            if not (count := trip_count(op)) or tables.runs(op) is None:
                raise _Unknown
            return self._block(op.body, inside, (count, *trips)).reshape(-1, *axes)
        if isinstance(op, scf.IfOp):
            return self._branch(op, inside, trips)
        if op.regions:
            raise _Unknown
        return np.zeros((0, *axes), np.int64)

    def _block(self, block: ir.Block, inside: Tables | None, trips: tuple[int, ...]) -> Table:
        return np.concatenate([self.of(op, inside, trips) for op in ops(block)])

    def _branch(self, op: scf.IfOp, inside: Tables | None, trips: tuple[int, ...]) -> Table:
        then, *others = (self._block(block, inside, trips) for block in blocks(op))
        otherwise = others[0] if others else then[:0]
        if op.condition in self._taken:
            return then if self._taken[op.condition] else otherwise
        if np.array_equal(np.sort(then, 0), np.sort(otherwise, 0)):
            return then
        holds = self._exact(op.condition, inside or self._outside, then.shape[1:]) != 0
        return np.concatenate(
            [np.where(holds, then, _NOTHING), np.where(holds, _NOTHING, otherwise)]
        )

    def _exact(self, value: ir.Value | None, tables: Tables, axes: tuple[int, ...]) -> Table:
        table = np.zeros((), np.int64) if value is None else tables.exact(value)
        if table is None:
            raise _Unknown
        return np.broadcast_to(table, axes)

    def _numbers(
        self, view: ir.Value, offsets: Sequence[Table], tables: Tables, axes: tuple[int, ...]
    ) -> Table:
        window = window_of(view)
        if window.base != self._buffer:
            raise _Unknown
        along = dict(zip(window.dims, offsets, strict=True))
        numbers = np.zeros((1, *axes), np.int64)
        for dim, (start, size) in enumerate(zip(window.start, shape_of(window.base), strict=True)):
            index = self._exact(start, tables, axes) + along.get(dim, 0)
            # An index outside may be one that a condition rules out.
            inside = (numbers != _NOTHING) & (index >= 0) & (index < size)
            numbers = np.where(inside, numbers * size + index, _NOTHING)
        return numbers
