"""Whether two threads, or two iterations of a parallel loop, touch one element."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.types import sizes_of

from ..records import record
from .effects import Access
from .expressions import conjuncts
from .inverses import determined_by
from .structure import Op, ancestors, block_of, identity, is_within, threads_inside
from .tables import Table, Tables


@dataclass
class Site:
    """The accesses that name one element, in program order."""

    accesses: list[Access] = field(default_factory=list)

    @property
    def ops(self) -> list[Op]:
        return [access.op for access in self.accesses]

    @property
    def loads(self) -> list[Op]:
        return [access.op for access in self.accesses if not access.writes]

    @property
    def stores(self) -> list[Op]:
        return [access.op for access in self.accesses if access.writes]

    @property
    def is_update(self) -> bool:
        return bool(self.loads and self.stores)


@record
class _Reach:
    """The points that may run an op."""

    mask: Table
    is_certain: bool
    conditions: list[ir.Value]
    """Each holds where the op runs."""


class Collisions:
    """Judges element accesses within `region`, while it runs once."""

    def __init__(self, tables: Tables, region: Op) -> None:
        self.tables, self._region = tables, region
        self._points = np.arange(math.prod(tables.shape)).reshape(tables.shape)
        self._reaches: dict[int, _Reach] = {}

    def sites(self, found: Iterable[Access]) -> list[Site]:
        sites: dict[Hashable, Site] = {}
        for access in found:
            sites.setdefault(self._name(access.op), Site()).accesses.append(access)
        return list(sites.values())

    def may_meet(
        self, first: Sequence[Op], second: Sequence[Op], owners: Table | None = None
    ) -> bool:
        """Whether one of `first` and one of `second` may touch an element at different points.

        Points with the same entry in `owners` count as one.
        """
        both = [*first, *second]
        if not first or not second or any(op.buffer != both[0].buffer for op in both):
            return bool(first and second)
        places: list[Sequence[ir.Value]] = [list(op.indices) for op in both]
        if len(set(map(self._name, both))) == 1:
            conditions = [set(self._reach(op).conditions) for op in both]
            everywhere = [
                c for c in self._reach(both[0]).conditions if all(c in s for s in conditions)
            ]
            places = [determined_by(places[0], everywhere, self.tables)] * len(both)
        spreads = [list(map(self.tables.spread, place)) for place in places]
        moduli = [
            math.gcd(*((spread - column[0]).grain for spread in column))
            for column in zip(*spreads, strict=True)
        ]
        keys = [
            [
                s.table % m if 0 < m < 1 << 62 else s.table * (not m)
                for s, m in zip(row, moduli, strict=True)
            ]
            for row in spreads
        ]
        masks = [self._reach(op).mask for op in both]
        return self._clash(keys, masks, len(first), owners) is not None

    def witness(
        self, first: Sequence[Op], second: Sequence[Op], owners: Table | None = None
    ) -> tuple[Op, Op] | None:
        """One of each that are certain to touch an element at different points."""
        groups: dict[Hashable, tuple[list[Op], list[Op]]] = {}
        for side, ops in enumerate((first, second)):
            for op in ops:
                spreads = list(map(self.tables.spread, op.indices))
                if self._reach(op).is_certain and not any(spread.loose for spread in spreads):
                    offsets = tuple(spread.shared for spread in spreads)
                    groups.setdefault((op.buffer, offsets), ([], []))[side].append(op)
        for ours, theirs in filter(all, groups.values()):
            both = [*ours, *theirs]
            keys = [[self.tables.spread(index).table for index in op.indices] for op in both]
            masks = [self._reach(op).mask & self.may_be_inside(op) for op in both]
            if (found := self._clash(keys, masks, len(ours), owners)) is not None:
                return both[found[0]], both[found[1]]
        return None

    def reached_at(self, op: Op) -> Table:
        """False at the points that are known not to run it."""
        return self._reach(op).mask

    def may_be_inside(self, op: Op) -> Table:
        """False at the points where its element is known to lie outside the buffer."""
        inside = np.array(True)
        for index, size in zip(op.indices, sizes_of(op.buffer), strict=True):
            if (spread := self.tables.spread(index)).is_exact:
                inside = inside & (spread.table >= 0) & (size is None or spread.table < size)
        return inside

    def _name(self, op: Op) -> Hashable:
        def name(index: ir.Value) -> Hashable:
            if (spread := self.tables.spread(index)).loose:
                return self.tables.number(index)
            return spread.table.shape, spread.table.tobytes(), spread.shared

        return op.buffer, *map(name, op.indices)

    def _clash(
        self, keys: list[list[Table]], masks: list[Table], count: int, owners: Table | None
    ) -> tuple[int, int] | None:
        """An access before `count` and one from there on, with equal keys and unequal owners."""
        owners = self._points if owners is None else owners
        rows = []
        for number, (key, mask) in enumerate(zip(keys, masks, strict=True)):
            chosen, *columns = np.broadcast_arrays(mask, np.array(number), owners, *key)
            rows.append(np.stack([column[chosen] for column in columns]))
        accesses, points, *columns = np.concatenate(rows, axis=1)
        elements = np.zeros_like(points)
        for column in columns:
            values, ranks = np.unique(column, return_inverse=True)
            elements = np.unique(elements * len(values) + ranks, return_inverse=True)[1]
        sides = [np.flatnonzero(accesses < count), np.flatnonzero(accesses >= count)]
        # If two owners differ, then one of them differs from any sample of the other side.
        for ours, theirs in (sides, sides[::-1]):
            sample = np.full(len(elements), -1)
            sample[elements[theirs]] = theirs
            others = sample[elements[ours]]
            if len(found := np.flatnonzero((others >= 0) & (points[others] != points[ours]))):
                low, high = sorted(accesses[[ours[found[0]], others[found[0]]]])
                return int(low), int(high)
        return None

    def _reach(self, op: Op) -> _Reach:
        if identity(op) not in self._reaches:
            parts: list[Table | None] = []
            conditions, inner = [], op
            for outer in ancestors(op):
                if not is_within(outer, self._region):
                    break
                if isinstance(outer, scf.IfOp) and block_of(inner) == outer.then_block:
                    conditions += conjuncts(outer.condition)
                elif not isinstance(outer, tile.ParallelOp):
                    parts.append(self._enters(outer))
                inner = outer
            parts += map(self.tables.exact, conditions)
            mask = np.array(True)
            for part in parts:
                mask = mask if part is None else mask & (part != 0)
            is_certain = all(part is not None for part in parts)
            self._reaches[identity(op)] = _Reach(mask, is_certain, conditions)
        return self._reaches[identity(op)]

    def _enters(self, op: Op) -> Table | None:
        """Where the body of a loop or a role runs, or the other side of a branch."""
        if isinstance(op, scf.IfOp):
            return None if (taken := self.tables.exact(op.condition)) is None else taken == 0
        if isinstance(op, tile.RoleOp) and (ids := self.tables.threads) is not None:
            return (ids >= threads_inside(op).first) & (ids < threads_inside(op).last)
        return self.tables.runs(op) if isinstance(op, scf.ForOp) else None
