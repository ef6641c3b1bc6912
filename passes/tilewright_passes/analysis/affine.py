"""Integers as linear forms, with their divisors and symbolic bounds.

Upstream's integer ranges forget how two values relate, so they cannot show that `64 * k + j` is
below `64 * (row + 1)` when `k <= row`. This analysis substitutes bounds one unknown at a time,
latest definition first. Arithmetic on unbounded values is taken not to overflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant

from .structure import argument_attribute, definer, grid_of, int_of, kernel_of, origin

Number = int | Fraction

_MAX_DEPTH = 48
"""Deeper expressions become unknowns, which bounds time and recursion."""
_MAX_SUBSTITUTIONS = 200
_ANY_DIVISOR = 1 << 62
_SMALL = 1 << 14
"""Forms with smaller factors are not checked for overflow."""
_FEW = 64
"""An unbounded value is taken to overflow if it cannot even be this large."""


@dataclass(frozen=True)
class Affine:
    """`const` plus a multiple of each value in `terms`."""

    const: Number = 0
    terms: Mapping[ir.Value, Number] = field(default_factory=dict)

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.const + other, self.terms)
        terms = dict(self.terms)
        for value, factor in other.terms.items():
            terms[value] = terms.get(value, 0) + factor
        return Affine(self.const + other.const, {v: f for v, f in terms.items() if f})

    def __mul__(self, factor: Number) -> Affine:
        terms = {value: own * factor for value, own in self.terms.items() if factor}
        return Affine(self.const * factor, terms)

    def __neg__(self) -> Affine:
        return self * -1

    def __sub__(self, other: Affine | int) -> Affine:
        return self + -other

    def split(self, chosen: Callable[[ir.Value], bool]) -> tuple[Affine, Affine]:
        """The chosen terms, and the rest with the constant."""
        picked = Affine(0, {value: f for value, f in self.terms.items() if chosen(value)})
        return picked, self - picked

    def build(self, scalar: ir.Type) -> ir.Value:
        """Emits it at the insertion point. Every term must be of type `scalar`."""
        total = constant(int(self.const), scalar)
        for value, factor in self.terms.items():
            total = arith.addi(total, arith.muli(value, constant(int(factor), scalar)))
        return total


@dataclass(frozen=True)
class _Unknown:
    """What is known of a value that is not a linear form of others."""

    lower: tuple[Affine, ...] = ()
    upper: tuple[Affine, ...] = ()
    divisor: int = 1
    least_of: tuple[Affine, ...] = ()
    greatest_of: tuple[Affine, ...] = ()

    @property
    def is_small(self) -> bool:
        """Whether it is plainly small, or else nothing is known of its size."""
        bounds = self.lower + self.upper + self.least_of + self.greatest_of
        return all(not bound.terms and -_SMALL < bound.const < _SMALL for bound in bounds)


class Bounds:
    """Answers stay valid while the values asked about, and those they come from, are unchanged."""

    def __init__(self) -> None:
        self._forms: dict[ir.Value, Affine] = {}
        self._unknowns: dict[ir.Value, _Unknown] = {}
        self._order: dict[ir.Value, int] = {}
        self._depth = 0
        self._budget = 0

    def form(self, value: ir.Value | None) -> Affine:
        """None stands for zero."""
        if value is None:
            return Affine()
        if value not in self._forms:
            self._depth += 1
            found = self._analyse(value) if self._depth < _MAX_DEPTH else _Unknown()
            self._depth -= 1
            if isinstance(found, _Unknown):
                self._unknowns[value], self._order[value] = found, len(self._order)
                found = Affine(0, {value: 1})
            self._forms[value] = found
        return self._forms[value]

    def divisor(self, form: Affine) -> int:
        """A number that always divides it."""
        parts = (int(f) * self._unknowns[value].divisor for value, f in form.terms.items())
        return math.gcd(int(form.const), *parts) or _ANY_DIVISOR

    def minimum(self, form: Affine) -> float:
        """A lower bound of an integer form, or minus infinity."""
        self._budget = _MAX_SUBSTITUTIONS
        least = self._minimum(form)
        return -math.inf if least == -math.inf else math.ceil(least)

    def maximum(self, form: Affine) -> float:
        return -self.minimum(-form)

    def at_least_zero(self, comparison: arith.CmpIOp) -> Affine | None:
        """A form that is at least zero exactly when a signed ordering comparison holds."""
        if comparison.lhs.type.width < 32:
            return None
        difference = self.form(comparison.lhs) - self.form(comparison.rhs)
        orders = arith.CmpIPredicate
        return {
            orders.sge: difference,
            orders.sgt: difference - 1,
            orders.sle: -difference,
            orders.slt: -difference - 1,
        }.get(orders(comparison.predicate.value))

    def _minimum(self, form: Affine) -> float | Fraction:
        if not form.terms:
            return form.const
        self._budget -= 1
        if self._budget < 0:
            return -math.inf
        value = max(form.terms, key=self._order.__getitem__)
        factor, known = form.terms[value], self._unknowns[value]
        rest = form - Affine(0, {value: factor})
        any_of, one_of = (
            (known.lower + known.greatest_of, known.least_of)
            if factor > 0
            else (known.upper + known.least_of, known.greatest_of)
        )
        found = [self._minimum(rest + bound * factor) for bound in any_of]
        if one_of:
            found.append(min(self._minimum(rest + choice * factor) for choice in one_of))
        return max(found, default=-math.inf)

    def _analyse(self, value: ir.Value) -> Affine | _Unknown:
        if (number := int_of(value)) is not None:
            return Affine(number)
        op = definer(value)
        if op is None:
            return self._argument(value)
        if value.type.width < 32:
            return _Unknown()
        if isinstance(op, tile.ThreadIdOp):
            return _below(kernel_of(op).threads.value)
        if isinstance(op, tile.BlockIdOp):
            return _below(grid_of(kernel_of(op))[op.axis.value])
        if isinstance(op, tile.GridSizeOp | tile.WorkerCountOp):
            return _Unknown((Affine(1),))
        if isinstance(op, tile.WorkerIdOp | tile.ClusterRankOp):
            return _below(None)
        if isinstance(op, arith.ExtSIOp) and op.operands[0].type.width >= 32:
            return self.form(op.operands[0])
        if isinstance(op, arith.ExtUIOp):
            return _below(1 << op.operands[0].type.width)
        if isinstance(op, arith.SelectOp):
            choices = (self.form(op.operands[1]), self.form(op.operands[2]))
            lows, highs = zip(*map(self._range, choices), strict=True)
            return _between(min(lows), max(highs), math.gcd(*map(self.divisor, choices)))
        if len(op.operands) == 2 and op.operands[0].type == value.type == op.operands[1].type:
            found = self._binary(op, self.form(op.operands[0]), self.form(op.operands[1]))
            half = 1 << (value.type.width - 1)
            return _between(-half, half - 1) if self._wraps(found, half) else found
        return _Unknown()

    def _wraps(self, found: Affine | _Unknown, limit: int) -> bool:
        """Whether it is known to leave its type, as a hash does."""
        if isinstance(found, _Unknown):
            return any(
                not b.terms and not -limit <= b.const <= limit for b in found.lower + found.upper
            )
        largest = max(abs(int(n)) for n in (found.const, *found.terms.values()))
        if largest < _SMALL and all(self._unknowns[v].is_small for v in found.terms):
            return False
        outside = [end for end in self._range(found) if not -limit <= end < limit]
        return any(not math.isinf(end) or largest > limit // _FEW for end in outside)

    def _range(self, form: Affine) -> tuple[float, float]:
        return self.minimum(form), self.maximum(form)

    def _argument(self, value: ir.Value) -> _Unknown:
        owner = origin(value)
        if isinstance(owner, scf.ForOp) and value.arg_number == 0:
            first, last, step = (self.form(bound) for bound in list(owner.operands)[:3])
            divisor = math.gcd(self.divisor(first), self.divisor(step))
            return _Unknown((first,), (last - math.gcd(divisor, self.divisor(last)),), divisor)
        if isinstance(owner, tile.ParallelOp) and value.arg_number < len(owner.shape):
            return _below(owner.shape[value.arg_number])
        return _Unknown() if argument_attribute(value, "tile.size") is None else _below(None)

    def _binary(self, op: ir.OpView, lhs: Affine, rhs: Affine) -> Affine | _Unknown:
        by = None if rhs.terms else int(rhs.const)
        common = math.gcd(self.divisor(lhs), self.divisor(rhs))
        if isinstance(op, arith.AddIOp):
            return lhs + rhs
        if isinstance(op, arith.SubIOp):
            return lhs - rhs
        if isinstance(op, arith.MulIOp):
            return self._product(lhs, rhs)
        if isinstance(op, arith.MinSIOp):
            return _Unknown(divisor=common, least_of=(lhs, rhs))
        if isinstance(op, arith.MaxSIOp):
            return _Unknown(divisor=common, greatest_of=(lhs, rhs))
        if isinstance(op, arith.ShLIOp) and by is not None and 0 <= by < 31:
            return lhs * (1 << by)
        if isinstance(op, arith.ShRSIOp) and by is not None and 0 <= by < 31:
            return self._quotient(lhs, 1 << by)
        if isinstance(op, arith.AndIOp) and by is not None and by >= 0:
            return _below(by + 1)
        if isinstance(op, arith.AndIOp) and by is not None:
            return _Unknown((lhs + by + 1,), (lhs,), by & -by)
        divides = isinstance(op, arith.FloorDivSIOp)
        remains = isinstance(op, tile.FloorModOp)
        if isinstance(op, arith.DivUIOp | arith.RemUIOp) and self.minimum(lhs) >= 0:
            divides, remains = isinstance(op, arith.DivUIOp), isinstance(op, arith.RemUIOp)
        if divides and by is not None and by > 0:
            return self._quotient(lhs, by)
        if remains and self.minimum(rhs) >= 0:
            return _Unknown((Affine(),), (rhs - common,), common)
        if isinstance(op, arith.DivUIOp | arith.RemUIOp) and by is not None and by > 1:
            return _below(
                by if isinstance(op, arith.RemUIOp) else (1 << op.result.type.width) // by + 1
            )
        if remains and by is not None and by < 0:
            return _between(by + 1, 0, common)
        if divides and self.minimum(lhs) >= 0 and self.minimum(rhs) >= 0:
            return _Unknown((Affine(),), (lhs,))
        return _Unknown()

    def _product(self, lhs: Affine, rhs: Affine) -> Affine | _Unknown:
        if not lhs.terms or not rhs.terms:
            return lhs * rhs.const if lhs.terms else rhs * lhs.const
        (low, high), (other_low, other_high) = self._range(lhs), self._range(rhs)
        divisor = self.divisor(lhs) * self.divisor(rhs)
        corners = [a * b if a and b else 0 for a in (low, high) for b in (other_low, other_high)]
        return _between(min(corners), max(corners), divisor)

    def _quotient(self, dividend: Affine, by: int) -> Affine | _Unknown:
        if all(factor % by == 0 for factor in dividend.terms.values()):
            return Affine(dividend.const // by, {v: f // by for v, f in dividend.terms.items()})
        # The remainder is fixed modulo whatever divides both the variable part and `by`.
        grain = math.gcd(self.divisor(dividend - int(dividend.const)), by)
        exact = (dividend - int(dividend.const) % grain) * Fraction(1, by)
        low, high = (b if math.isinf(b) else b // by for b in self._range(dividend))
        static = _between(low, high)
        return _Unknown(
            (exact + Affine(Fraction(grain - by, by)), *static.lower),
            (exact, *static.upper),
            self.divisor(dividend) // by if self.divisor(dividend) % by == 0 else 1,
        )


def _between(low: float, high: float, divisor: int = 1) -> _Unknown:
    lower, upper = (() if math.isinf(bound) else (Affine(int(bound)),) for bound in (low, high))
    return _Unknown(lower, upper, divisor)


def _below(limit: int | None) -> _Unknown:
    return _between(0, math.inf if limit is None else limit - 1)
