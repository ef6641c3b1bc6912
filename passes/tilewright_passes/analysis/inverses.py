"""Which values can be worked out again from the indices of an element."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile

from .affine import Bounds
from .structure import definer, int_of
from .tables import Spread, Tables

_MAX_STEPS = 32


class _Product(NamedTuple):
    """A number times some values that all points share."""

    number: int = 1
    unknowns: tuple[int, ...] = ()

    def times(self, other: _Product) -> _Product:
        return _Product(self.number * other.number, tuple(sorted(self.unknowns + other.unknowns)))

    def divides(self, other: _Product | None) -> bool:
        return other is None or (
            other.number % self.number == 0 and Counter(self.unknowns) <= Counter(other.unknowns)
        )


class _Digit(NamedTuple):
    """`whole % high // low`."""

    whole: ir.Value
    low: _Product
    high: _Product | None


def determined_by(
    indices: Sequence[ir.Value], conditions: Sequence[ir.Value], tables: Tables
) -> list[ir.Value]:
    """The indices, and values that agree wherever they agree and the conditions hold.

    A table loses track of `k // n, k % n` and of `i * n + j`, since `n` is not known. Yet they give
    back `k`, and `i` and `j`.
    """
    comparisons = [op for op in map(definer, conditions) if isinstance(op, arith.CmpIOp)]
    below, known = [], list(indices)
    for op in comparisons:
        predicate = arith.CmpIPredicate(op.predicate.value)
        for value, other in ((op.lhs, op.rhs), (op.rhs, op.lhs)):
            if predicate == arith.CmpIPredicate.eq and tables.spread(other).is_uniform:
                known.append(value)
        if predicate == arith.CmpIPredicate.slt:
            below.append((op.lhs, op.rhs))
    for value in known:
        if tables.spread(value).loose and len(known) < _MAX_STEPS:
            found = [*_operands(value, tables), *_row_and_column(value, below, tables)]
            found += _wholes(known, tables)
            known += [new for new in dict.fromkeys(found) if new not in known]
    return known


def _operands(value: ir.Value, tables: Tables) -> Iterator[ir.Value]:
    op = definer(value)
    if isinstance(op, arith.ExtSIOp | arith.ExtUIOp):
        yield op.operands[0]
    elif isinstance(op, arith.AddIOp | arith.SubIOp | arith.XOrIOp | arith.MulIOp):
        for operand, other in ((op.lhs, op.rhs), (op.rhs, op.lhs)):
            spread = tables.spread(other)
            # A product forgets nothing unless it wraps, and then it is no index.
            if spread.constant if isinstance(op, arith.MulIOp) else spread.is_uniform:
                yield operand


def _row_and_column(
    value: ir.Value, below: list[tuple[ir.Value, ir.Value]], tables: Tables
) -> Iterator[ir.Value]:
    """Of `row * n + column`, where a condition keeps `column` below `n`."""
    terms = _leaves(value, arith.AddIOp)
    for term in terms:
        if not isinstance(op := definer(term), arith.MulIOp):
            continue
        column = sum((tables.spread(other) for other in terms if other != term), Spread.of(0))
        for row, size in ((op.lhs, op.rhs), (op.rhs, op.lhs)):
            for index, limit in below if tables.spread(size).is_uniform else ():
                if not (column - tables.spread(index)).is_uniform:
                    continue
                bounds = Bounds()
                # The condition also holds `index` below the size where it has a smaller limit.
                slack = bounds.exact(size) - bounds.exact(limit)
                if min(bounds.minimum(bounds.exact(index)), bounds.minimum(slack)) >= 0:
                    yield from (row, index)


def _leaves(value: ir.Value, kind: type[ir.OpView]) -> list[ir.Value]:
    leaves, pending = [], [value]
    for each in pending:
        if isinstance(op := definer(each), kind) and len(pending) < _MAX_STEPS:
            pending += op.operands
        else:
            leaves.append(each)
    return leaves


def _wholes(known: Sequence[ir.Value], tables: Tables) -> Iterator[ir.Value]:
    """The numbers of which every digit is known."""
    digits = [_digit(value, tables) for value in known]
    for whole in dict.fromkeys(digit.whole for digit in digits):
        steps = {d.low: d.high for d in digits if tables.number(d.whole) == tables.number(whole)}
        place: _Product | None = _Product()
        while place is not None and place in steps:
            place = steps.pop(place)
        if place is None:
            yield whole


def _digit(value: ir.Value, tables: Tables) -> _Digit:
    op = definer(value)
    if isinstance(op, arith.FloorDivSIOp | tile.FloorModOp) and tables.spread(op.rhs).is_uniform:
        whole, low, high = _digit(op.lhs, tables)
        place = low
        for factor in _leaves(op.rhs, arith.MulIOp):
            number = int_of(factor)
            place = place.times(
                _Product(number) if number else _Product(1, (tables.number(factor),))
            )
        if place.divides(high):
            is_remainder = isinstance(op, tile.FloorModOp)
            return _Digit(whole, low, place) if is_remainder else _Digit(whole, place, high)
    return _Digit(value, _Product(), None)
