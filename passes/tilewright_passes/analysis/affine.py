"""Integers as linear forms, with their divisors and symbolic bounds.

Upstream's integer ranges forget how two values relate, so they cannot show that `64 * k + j` is
below `64 * (row + 1)` when `k <= row`. This analysis substitutes bounds one unknown at a time,
latest definition first. Arithmetic wraps, so a value equals its form only where the bounds show
that the form stays within the value's type.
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
from tilewright_ir.targets import MAX_GRID

from ..limits import LARGE, USUAL_BLOCKS, USUAL_SIZE
from .structure import argument_attribute, definer, grid_of, int_of, kernel_of, origin

Number = int | Fraction

_MAX_DEPTH = 48
"""Deeper expressions become unknowns, which bounds time and recursion."""
_MAX_SUBSTITUTIONS = 200
_ANY_DIVISOR = 1 << 62
_MAX_WRAPPING_FACTOR = 1 << 16
"""With larger factors, as in a hash, the indices of one tile could wrap onto each other."""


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


class Bounds:
    """Answers stay valid while the values asked about, and those they come from, are unchanged."""

    def __init__(self) -> None:
        self._forms: dict[ir.Value, Affine] = {}
        self._exact_forms: dict[ir.Value, Affine] = {}
        self._unknowns: dict[ir.Value, _Unknown] = {}
        self._intervals: dict[ir.Value, tuple[int, int]] = {}
        self._order: dict[ir.Value, int] = {}
        self._depth = 0
        self._budget = 0

    def form(self, value: ir.Value | None) -> Affine:
        """A form that wraps to the value. None stands for zero.

        It tells how indices relate, and which powers of two divide them. A range needs `exact`.
        """
        if value is None:
            return Affine()
        if value not in self._forms:
            self._depth += 1
            found = self._analyse(value) if self._depth < _MAX_DEPTH else _Unknown()
            self._depth -= 1
            if isinstance(found, _Unknown):
                found = self._term(value, found)
            elif max(abs(int(f)) for f in (0, *found.terms.values())) > _MAX_WRAPPING_FACTOR:
                found = self._unwrapped(value, found)
            self._forms[value] = found
        return self._forms[value]

    def exact(self, value: ir.Value | None) -> Affine:
        """A form that equals the signed value. None stands for zero."""
        if value is None:
            return Affine()
        if value not in self._exact_forms:
            self._exact_forms[value] = self._unwrapped(value, self.form(value))
        return self._exact_forms[value]

    def fits(self, form: Affine, bits: int) -> bool:
        """Whether a signed integer of that width always holds it."""
        half = 1 << (bits - 1)
        low, high = self._interval(form)
        if low < -half and self.minimum(form) < -half:
            return False
        return high < half or self.maximum(form) < half

    def divisor(self, form: Affine) -> int:
        """A number that always divides it."""
        parts = (int(f) * self._unknowns[value].divisor for value, f in form.terms.items())
        return math.gcd(int(form.const), *parts) or _ANY_DIVISOR

    def minimum(self, form: Affine) -> int:
        """A lower bound of an integer form."""
        self._budget = _MAX_SUBSTITUTIONS
        return max(math.ceil(self._minimum(form)), self._interval(form)[0])

    def maximum(self, form: Affine) -> int:
        return -self.minimum(-form)

    def at_least_zero(self, comparison: arith.CmpIOp) -> Affine | None:
        """A form that is at least zero exactly when a signed ordering comparison holds."""
        return margin_of(comparison, self.exact)

    def _term(self, value: ir.Value, known: _Unknown) -> Affine:
        half = 1 << (value.type.width - 1)
        lows = [-half, *(self._interval(form)[0] for form in known.lower + known.greatest_of)]
        highs = [half - 1, *(self._interval(form)[1] for form in known.upper + known.least_of)]
        if known.least_of:
            lows.append(min(self._interval(form)[0] for form in known.least_of))
        if known.greatest_of:
            highs.append(max(self._interval(form)[1] for form in known.greatest_of))
        low, high, grain = max(lows), min(highs), known.divisor
        self._intervals[value] = low + -low % grain, high - high % grain
        self._unknowns[value], self._order[value] = known, len(self._order)
        return Affine(0, {value: 1})

    def _unwrapped(self, value: ir.Value, form: Affine) -> Affine:
        bits = value.type.width
        if value in form.terms or self.fits(form, bits):
            return form
        return self._term(value, _wrapped(self.divisor(form), bits))

    def _interval(self, form: Affine) -> tuple[int, int]:
        """Its range if its terms were unrelated."""
        low = high = form.const
        for value, factor in form.terms.items():
            least, most = self._intervals[value][:: 1 if factor > 0 else -1]
            low, high = low + least * factor, high + most * factor
        return math.ceil(low), math.floor(high)

    def _minimum(self, form: Affine) -> Number:
        if not form.terms:
            return form.const
        self._budget -= 1
        if self._budget < 0:
            return self._interval(form)[0] - 1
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
        if found:
            return max(found)
        return self._minimum(rest) + self._intervals[value][factor < 0] * factor

    def _analyse(self, value: ir.Value) -> Affine | _Unknown:
        if (number := int_of(value)) is not None:
            return Affine(number)
        op, bits = definer(value), value.type.width
        if op is None:
            return self._argument(value)
        if bits < 32:
            return _Unknown()
        if isinstance(op, tile.ThreadIdOp):
            return _below(kernel_of(op).threads.value)
        if isinstance(op, tile.BlockIdOp):
            return _below(most_blocks(kernel_of(op), op.axis.value))
        if isinstance(op, tile.GridSizeOp):
            return _between(1, most_blocks(kernel_of(op), op.axis.value))
        if isinstance(op, tile.WorkerCountOp):
            return _between(1, USUAL_BLOCKS)
        if isinstance(op, tile.WorkerIdOp | tile.ClusterRankOp):
            return _below(USUAL_BLOCKS)
        if isinstance(op, arith.ExtSIOp):
            half = 1 << (op.operands[0].type.width - 1)
            return _between(-half, half - 1) if half < 1 << 31 else self.exact(op.operands[0])
        if isinstance(op, arith.ExtUIOp):
            return _below(1 << op.operands[0].type.width)
        if isinstance(op, arith.TruncIOp):
            whole = self.form(op.operands[0])
            same = _Unknown((whole,), (whole,), self.divisor(whole))
            return same if self.fits(whole, bits) else _wrapped(same.divisor, bits)
        if isinstance(op, arith.SelectOp):
            choices = (self.exact(op.operands[1]), self.exact(op.operands[2]))
            lows, highs = zip(*map(self._range, choices), strict=True)
            return _between(min(lows), max(highs), math.gcd(*map(self.divisor, choices)))
        if len(op.operands) != 2 or not op.operands[0].type == value.type == op.operands[1].type:
            return _Unknown()
        linear = _linear(op, self.form(op.operands[0]), self.form(op.operands[1]))
        return linear or self._binary(op, self.exact(op.operands[0]), self.exact(op.operands[1]))

    def _range(self, form: Affine) -> tuple[int, int]:
        return self.minimum(form), self.maximum(form)

    def _argument(self, value: ir.Value) -> _Unknown:
        owner = origin(value)
        if isinstance(owner, scf.ForOp) and value.arg_number == 0:
            first, last, step = (self.exact(bound) for bound in list(owner.operands)[:3])
            divisor = math.gcd(self.divisor(first), self.divisor(step))
            return _Unknown((first,), (last - math.gcd(divisor, self.divisor(last)),), divisor)
        if isinstance(owner, tile.ParallelOp) and value.arg_number < len(owner.shape):
            return _below(owner.shape[value.arg_number])
        is_size = argument_attribute(value, "tile.size") is not None
        return _between(0, largest_size(value)) if is_size else _Unknown()

    def _binary(self, op: ir.OpView, lhs: Affine, rhs: Affine) -> Affine | _Unknown:
        by, bits = None if rhs.terms else int(rhs.const), op.result.type.width
        common = math.gcd(self.divisor(lhs), self.divisor(rhs))
        if isinstance(op, arith.MulIOp):
            return self._product(lhs, rhs, bits)
        if isinstance(op, arith.MinSIOp):
            return _Unknown(divisor=common, least_of=(lhs, rhs))
        if isinstance(op, arith.MaxSIOp):
            return _Unknown(divisor=common, greatest_of=(lhs, rhs))
        if isinstance(op, arith.ShRSIOp) and by is not None and 0 <= by < 31:
            return self._quotient(lhs, 1 << by)
        if isinstance(op, arith.ShRUIOp) and by is not None and 0 < by < bits:
            return _below(1 << (bits - by))
        if isinstance(op, arith.AndIOp) and by is not None and by >= 0:
            return _below(by + 1)
        if isinstance(op, arith.AndIOp) and by is not None:
            return _Unknown((lhs + by + 1,), (lhs,), by & -by)
        divides = isinstance(op, arith.FloorDivSIOp | arith.CeilDivSIOp)
        remains = isinstance(op, tile.FloorModOp)
        if isinstance(op, arith.DivUIOp | arith.RemUIOp) and self.minimum(lhs) >= 0:
            divides, remains = isinstance(op, arith.DivUIOp), isinstance(op, arith.RemUIOp)
        if divides and by is not None and by > 0:
            return self._quotient(lhs + (by - 1) * isinstance(op, arith.CeilDivSIOp), by)
        if remains and self.minimum(rhs) >= 0:
            upper = (rhs - common, lhs) if rhs.terms and self.minimum(lhs) >= 0 else (rhs - common,)
            return _Unknown((Affine(),), upper, common)
        if isinstance(op, arith.DivUIOp | arith.RemUIOp) and by is not None and by > 1:
            return _below(by if isinstance(op, arith.RemUIOp) else (1 << bits) // by + 1)
        if isinstance(op, tile.FloorModOp) and by is not None and by < 0:
            return _between(by + 1, 0, common)
        if divides and self.minimum(lhs) >= 0 and self.minimum(rhs) >= 0:
            return _Unknown((Affine(),), (lhs,))
        return _Unknown()

    def _product(self, lhs: Affine, rhs: Affine, bits: int) -> _Unknown:
        corners = [a * b for a in self._range(lhs) for b in self._range(rhs)]
        divisor, half = self.divisor(lhs) * self.divisor(rhs), 1 << (bits - 1)
        fits = -half <= min(corners) and max(corners) < half
        return _between(min(corners), max(corners), divisor) if fits else _wrapped(divisor, bits)

    def _quotient(self, dividend: Affine, by: int) -> Affine | _Unknown:
        if all(factor % by == 0 for factor in dividend.terms.values()):
            return Affine(dividend.const // by, {v: f // by for v, f in dividend.terms.items()})
        # The remainder is fixed modulo whatever divides both the variable part and `by`.
        grain = math.gcd(self.divisor(dividend - int(dividend.const)), by)
        exact = (dividend - int(dividend.const) % grain) * Fraction(1, by)
        low, high = (bound // by for bound in self._range(dividend))
        static = _between(low, high)
        return _Unknown(
            (exact + Affine(Fraction(grain - by, by)), *static.lower),
            (exact, *static.upper),
            self.divisor(dividend) // by if self.divisor(dividend) % by == 0 else 1,
        )


def most_blocks(kernel: tile.KernelOp, axis: int) -> int:
    """The most that the logical grid may have along an axis."""
    if (size := grid_of(kernel)[axis]) is not None:
        return size
    return MAX_GRID[axis] if axis or LARGE in kernel.attributes else USUAL_BLOCKS


def largest_size(argument: ir.Value) -> int:
    size, large = (argument_attribute(argument, name) for name in ("tile.size", LARGE))
    is_usual = size is not None and large is None
    return USUAL_SIZE if is_usual else (1 << min(argument.type.width - 1, 62)) - 1


def margin_of(comparison: arith.CmpIOp, form: Callable[[ir.Value], Affine]) -> Affine | None:
    """What is at least zero when a signed ordering comparison holds of its operands' forms."""
    if comparison.lhs.type.width < 32:
        return None
    difference, orders = form(comparison.lhs) - form(comparison.rhs), arith.CmpIPredicate
    return {
        orders.sge: difference,
        orders.sgt: difference - 1,
        orders.sle: -difference,
        orders.slt: -difference - 1,
    }.get(orders(comparison.predicate.value))


def _linear(op: ir.OpView, lhs: Affine, rhs: Affine) -> Affine | None:
    if isinstance(op, arith.AddIOp):
        return lhs + rhs
    if isinstance(op, arith.SubIOp):
        return lhs - rhs
    if isinstance(op, arith.MulIOp) and not (lhs.terms and rhs.terms):
        return lhs * rhs.const if lhs.terms else rhs * lhs.const
    if isinstance(op, arith.ShLIOp) and not rhs.terms and 0 <= rhs.const < 31:
        return lhs * (1 << int(rhs.const))
    return None


def _wrapped(divisor: int, bits: int) -> _Unknown:
    """Wrapping keeps only the powers of two that divide a number."""
    return _Unknown(divisor=math.gcd(divisor, 1 << (bits - 1)))


def _between(low: int, high: int, divisor: int = 1) -> _Unknown:
    return _Unknown((Affine(low),), (Affine(high),), divisor)


def _below(limit: int) -> _Unknown:
    return _between(0, limit - 1)
