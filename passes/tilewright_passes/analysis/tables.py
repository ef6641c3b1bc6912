"""Integers as tables, with an entry for each thread or for each iteration of a parallel loop.

Tiles and blocks are small, so listing a value answers what would otherwise need a prover.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import arith, llvm, scf
from numpy.typing import NDArray

from tilewright_ir import tile
from tilewright_ir.linear import NO_TERMS, Int, Sum

from ..records import entity
from .effects import is_effect_free
from .structure import Op, Threads, ancestors, definer, identity, int_of, is_within, origin

Table = NDArray[Any]
"""Integers or flags. Its last axes are those of the points, and it may leave some out."""

_MAX_DEPTH = 48
"""Deeper expressions become unknowns, which bounds recursion."""
_MAX_ENTRIES = 1 << 18
"""The counters of inner loops get axes of their own until a table has this many entries."""
_ZERO = np.broadcast_to(np.int64(0), ())

_OPERATORS: dict[str, Callable[..., Any]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": operator.lshift,
    "arith.shrsi": operator.rshift,
    "arith.floordivsi": operator.floordiv,
    "arith.ceildivsi": lambda a, b: -(-a // b),
    "tile.floormod": operator.mod,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.select": np.where,
    "arith.trunci": operator.pos,
    "arith.extsi": operator.pos,
}
_ON_NATURALS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("arith.divui", "arith.divsi"), operator.floordiv),
    **dict.fromkeys(("arith.remui", "arith.remsi"), operator.mod),
    "arith.shrui": operator.rshift,
    "arith.minui": np.minimum,
    "arith.maxui": np.maximum,
    "arith.extui": operator.pos,
}
"""What these ops compute where no operand is negative."""
_COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le}
_COMPARISONS |= {"gt": operator.gt, "ge": operator.ge}


@entity
class Spread:
    """At each point: the entry of `table`, plus the `shared` terms, plus a multiple of `loose`."""

    table: Table
    shared: Sum = NO_TERMS
    """Multiples of unknowns that all points share."""
    loose: int = 0

    @staticmethod
    def of(number: int) -> Spread:
        return Spread(np.array(number, np.int64))

    @property
    def is_exact(self) -> bool:
        return self.shared is NO_TERMS and not self.loose

    @property
    def is_uniform(self) -> bool:
        if self.loose or self.table.size == 1:
            return not self.loose
        return bool((self.table == self.table.flat[0]).all())

    @property
    def constant(self) -> int | None:
        return int(self.table.flat[0]) if self.is_exact and self.is_uniform else None

    @property
    def grain(self) -> int:
        """It divides all that the table leaves out."""
        return math.gcd(self.loose, self.shared.divisor)

    @property
    def divisor(self) -> int:
        return math.gcd(self.grain, int(np.gcd.reduce(self.table, None)))

    def __add__(self, other: Spread) -> Spread:
        loose = math.gcd(self.loose, other.loose)
        return Spread(np.asarray(self.table + other.table), self.shared + other.shared, loose)

    def __mul__(self, factor: int) -> Spread:
        return Spread(
            np.asarray(self.table * factor), self.shared * factor, self.loose * abs(factor)
        )

    def __sub__(self, other: Spread) -> Spread:
        return self + other * -1


def _multiple_of(divisor: int) -> Spread:
    return Spread(_ZERO, loose=divisor)


class Tables:
    """Answers stay valid while the values asked about, and those they come from, are unchanged."""

    def __init__(
        self,
        points: Threads | tile.ParallelOp,
        is_shared: Callable[[ir.Value], bool] = lambda value: False,
        region: Op | None = None,
    ) -> None:
        """`is_shared` holds for values that are one number wherever and whenever they are used,
        and for buffers whose elements are. Loops within `region` run through all their trips.
        """
        self._is_shared, self._region = is_shared, region
        self._spreads: dict[ir.Value, Spread] = {}
        self._numbers: dict[Hashable, int] = {}
        self._unknowns: dict[int, Sum] = {}
        self._runs: dict[int, Table | None] = {}
        self.threads: Table | None = None
        if isinstance(points, Threads):
            self.threads = np.arange(points.first, points.last, dtype=np.int64)
            self.axes = [self.threads]
        else:
            self.axes = list(np.indices(tuple(points.shape), np.int64, sparse=True))
            variables = points.region.blocks[0].arguments
            self._spreads.update(zip(variables, map(Spread, self.axes), strict=False))
        self.shape = np.broadcast_shapes(*(axis.shape for axis in self.axes))

    def exact(self, value: ir.Value) -> Table | None:
        """Its entry at each point, if the points and constants alone decide it."""
        found = self.spread(value)
        return found.table + np.zeros(self.shape, np.int64) if found.is_exact else None

    def spread(self, value: ir.Value, depth: int = 0) -> Spread:
        if value not in self._spreads:
            with nullcontext() if depth else np.errstate(all="ignore"):
                found = self._evaluate(value, depth + 1) if depth < _MAX_DEPTH else _multiple_of(1)
            if found.loose and self._is_shared(value):
                found = self._unknown(value, found.divisor)
            self._spreads[value] = found
        return self._spreads[value]

    def number(self, value: ir.Value, depth: int = 0) -> int:
        """Equal for two values that are computed alike from the same."""
        if value not in self._numbers:
            key: Hashable = value
            if (op := definer(value)) is not None and depth < _MAX_DEPTH and self._is_function(op):
                operands = tuple(self.number(operand, depth + 1) for operand in op.operands)
                key = op.operation.name, value.type, tuple(op.attributes.values()), operands
            self._numbers[value] = self._numbers.setdefault(key, len(self._numbers))
        return self._numbers[value]

    def runs(self, loop: scf.ForOp) -> Table | None:
        """Which entries along the axis of its counter are trips. None if it has no axis."""
        self.spread(loop.induction_variable)
        return self._runs.get(identity(loop))

    def _is_function(self, op: Op) -> bool:
        if isinstance(op, tile.LoadOp):
            return self._is_shared(op.buffer)
        if isinstance(op, llvm.CallIntrinsicOp):
            return not op.intrin.value.startswith("llvm.nvvm.")
        return len(op.results) == 1 and not op.regions and is_effect_free(op)

    def _unknown(self, value: ir.Value, divisor: int) -> Spread:
        if (number := self.number(value)) not in self._unknowns:
            self._unknowns[number] = Int.unknown(number).sum
        return Spread(_ZERO, self._unknowns[number] * divisor)

    def _evaluate(self, value: ir.Value, depth: int) -> Spread:
        op, width = definer(value), getattr(value.type, "width", 0)
        if (number := int_of(value)) is not None:
            return _wrapped(Spread.of(number), width)
        if op is None:
            owner = origin(value)
            if isinstance(owner, scf.ForOp) and value.arg_number == 0:
                return self._counter(owner, depth)
            is_argument = isinstance(owner, tile.KernelOp)
            return self._unknown(value, 1) if is_argument else _multiple_of(1)
        if isinstance(op, tile.ThreadIdOp):
            return _multiple_of(1) if self.threads is None else Spread(self.threads)
        if not self._is_function(op):
            return _multiple_of(1)
        given = op.indices if isinstance(op, tile.LoadOp) else op.operands
        operands, found = [self.spread(operand, depth) for operand in given], None
        if all(operand.is_exact for operand in operands):
            found = _computed(op, [operand.table for operand in operands])
        elif width >= 32:
            found = _linear(op, operands)
        found = _multiple_of(1) if found is None else _wrapped(found, width)
        if found.loose and all(operand.is_uniform for operand in operands):
            return self._unknown(value, found.divisor)
        return found

    def _counter(self, loop: scf.ForOp, depth: int) -> Spread:
        first, last, step = (self.spread(bound, depth) for bound in list(loop.operands)[:3])
        span, stride = last - first, step.constant
        is_inner = self._region is not None and is_within(loop, self._region)
        if is_inner and span.is_exact and stride:
            around = (self.runs(op) for op in ancestors(loop) if isinstance(op, scf.ForOp))
            shape = np.broadcast_shapes(self.shape, *(r.shape for r in around if r is not None))
            trips = max(-(-int(span.table.max()) // stride), 1)
            if trips * math.prod(shape) <= _MAX_ENTRIES and len(shape) < _MAX_DEPTH // 2:
                offsets = np.arange(trips).reshape(-1, *[1] * len(shape)) * stride
                self._runs[identity(loop)] = offsets < span.table
                return first + Spread(offsets)
        return first + _multiple_of(step.divisor)


def per_thread(value: ir.Value, threads: Threads) -> Table | None:
    """The value in each thread, if it is computed from the thread id and constants alone."""
    return Tables(threads).exact(value)


def _wrapped(spread: Spread, width: int) -> Spread:
    if spread.table is _ZERO:
        return spread
    table = spread.table & 1 if width == 1 else spread.table << 64 - width >> 64 - width
    return Spread(np.asarray(table), spread.shared, spread.loose)


def _computed(op: Op, tables: list[Table]) -> Spread | None:
    name = op.operation.name
    function = _OPERATORS.get(name)
    are_natural = function is None and all((table >= 0).all() for table in tables)
    if are_natural:
        function = _ON_NATURALS.get(name)
    if isinstance(op, arith.CmpIOp):
        predicate = arith.CmpIPredicate(op.predicate.value).name
        is_known = are_natural if predicate[0] == "u" else predicate[0] != "s" or not _on_flags(op)
        function = _COMPARISONS[predicate[-2:]] if is_known else None
    elif isinstance(op, arith.ExtSIOp) and _on_flags(op):
        function = operator.neg
    return None if function is None else Spread(np.asarray(function(*tables), np.int64))


def _on_flags(op: Op) -> bool:
    """A table holds true as 1, and signed ops read it as -1."""
    return bool(op.operands[0].type.width == 1)


def _linear(op: Op, operands: list[Spread]) -> Spread | None:
    if isinstance(op, arith.ExtSIOp | arith.TruncIOp) and op.operands[0].type.width >= 32:
        return operands[0]
    if len(operands) != 2:
        return None
    left, right = operands
    if isinstance(op, arith.AddIOp):
        return left + right
    if isinstance(op, arith.SubIOp):
        return left - right
    if isinstance(op, arith.MulIOp) and left.constant is not None:
        left, right = right, left
    if (by := right.constant) is None:
        return _multiple_of(left.divisor * right.divisor) if isinstance(op, arith.MulIOp) else None
    if isinstance(op, arith.XOrIOp) and by == -1:
        return right - left
    if isinstance(op, arith.ShLIOp | arith.ShRSIOp):
        by = 1 << by if 0 <= by < 31 else 0
        if not by:
            return None
    if isinstance(op, arith.MulIOp | arith.ShLIOp):
        return left * by
    if isinstance(op, arith.FloorDivSIOp | arith.ShRSIOp) and by > 0 and left.grain % by == 0:
        return Spread(np.asarray(left.table // by), left.shared.over(by), left.loose // by)
    by += isinstance(op, arith.AndIOp)
    is_power_of_two = by > 0 and by & by - 1 == 0
    if by > 0 and (
        isinstance(op, tile.FloorModOp) or (isinstance(op, arith.AndIOp) and is_power_of_two)
    ):
        # Wrapping keeps only the remainders by powers of two.
        if is_power_of_two and left.grain % by == 0:
            return Spread(np.asarray(left.table % by))
        return left + _multiple_of(by)
    return None
