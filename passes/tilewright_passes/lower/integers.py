"""Arithmetic on linear forms, which emits ops only for what is not linear."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from mlir import ir
from mlir.dialects.arith import CmpIPredicate

from tilewright_ir.builders import enum_attr
from tilewright_ir.linear import Int, Range, Relations, Sum, lowest_bit

from ..analysis.structure import int_of
from .emitter import Condition, Emitter
from .upstream import i64

_MAX_TERMS = 12
"""A longer sum becomes an atom, so that the cost of an operation is bounded."""


class Integers:
    """`bits` is the width in which an operation is computed."""

    def __init__(self, emit: Emitter) -> None:
        self._emit = emit
        self._forms: dict[ir.Value, Int] = {}
        self._values: dict[ir.Value, Int] = {}

    def atom(
        self,
        value: ir.Value,
        bits: int = 32,
        low: int | None = None,
        high: int | None = None,
        divisor: int = 1,
        sample: Any = None,
        upper: tuple[Int, ...] = (),
    ) -> Int:
        """The form of a value. The facts given with its first mention hold wherever it is used."""
        known = Range.of_width(bits, divisor or 1)
        if low is not None and high is not None:
            known = Range(low, high, divisor)
        return self.ranging(value, bits, known, sample, upper)

    def ranging(
        self,
        value: ir.Value,
        bits: int,
        known: Range,
        sample: Any = None,
        upper: tuple[Int, ...] = (),
    ) -> Int:
        """`upper` are exact forms that it never exceeds."""
        if value not in self._forms:
            self._forms[value] = Int.unknown(value, bits, known, Relations(upper=upper), sample)
        return self._forms[value]

    def counter(
        self,
        value: ir.Value,
        bits: int = 32,
        least: int = 0,
        divisor: int = 1,
        most: int | None = None,
    ) -> Int:
        """The form of a size or an index that all lanes share."""
        return self.atom(
            value, bits, least, (1 << bits - 1) - 1 if most is None else most, divisor, 0
        )

    def one_of(self, value: ir.Value, bits: int, choices: Sequence[Int]) -> Int:
        """The form of a value that equals one of `choices`."""
        return self.ranging(value, bits, Range.hull(choice.range for choice in choices))

    def value(self, form: Int, bits: int = 32) -> ir.Value:
        emit, type = self._emit, f"i{bits}"
        if form.is_constant:
            return emit.constant(form.const, type)
        total = emit.memo((form.sum, bits), lambda: self._add_terms(form.sum, bits))
        if form.const:
            total = emit.pure("arith.addi", type, total, emit.constant(form.const, type))
        self._values[total] = form
        return total

    def form_of(self, value: ir.Value) -> Int | None:
        """That from which it was emitted."""
        return Int(number) if (number := int_of(value)) is not None else self._values.get(value)

    def offset(self, form: Int, bits: int) -> ir.Value:
        """As `value`, telling LLVM where nothing wraps.

        It can then take the constants of a loop that it unrolls out of the extension to 64 bits.
        """
        reach = sum(abs(by) * max(-atom.low, atom.high) for atom, by in form.sum.terms)
        if form.const or bits != 32 or not Int(reach).fits(bits):
            return self.value(form, bits)
        flags = enum_attr("Arith_IntegerOverflowAttr", "nsw")
        return self._emit.memo(
            ("offset", form.sum), lambda: self._add_terms(form.sum, bits, overflowFlags=flags)
        )

    def _add_terms(self, terms: Sum, bits: int, **flags: ir.Attribute) -> ir.Value:
        emit, type, total = self._emit, f"i{bits}", None
        for atom, factor in terms.terms:
            term = atom.value
            if atom.bits != bits:
                wider = "arith.extui" if atom.low >= 0 else "arith.extsi"
                term = emit.pure("arith.trunci" if atom.bits > bits else wider, type, term)
            if factor != 1:
                term = emit.pure("arith.muli", type, term, emit.constant(factor, type), **flags)
            total = term if total is None else emit.pure("arith.addi", type, total, term, **flags)
        return total

    def exact(self, form: Int, bits: int) -> Int:
        """A form that equals the signed value to which this one wraps."""
        if form.fits(bits):
            return form
        half = 1 << (bits - 1)
        if form.is_constant:
            return Int((form.const + half) % (2 * half) - half)
        # Wrapping keeps a power-of-two divisor, so what lies below it can be added afterwards.
        grain = min(lowest_bit(form.sum.divisor), half)
        rest = form.const % grain
        return self.atom(self.value(form - rest, bits), bits, divisor=grain) + rest

    def shortened(self, form: Int, bits: int) -> Int:
        if len(form.sum.terms) <= _MAX_TERMS:
            return form
        return self.one_of(self.value(form.variable, bits), bits, [form.variable]) + form.const

    def binary(self, name: str, left: Int, right: Int, bits: int) -> ir.Value:
        return self._emit.pure(name, f"i{bits}", self.value(left, bits), self.value(right, bits))

    def multiply(self, left: Int, right: Int, bits: int = 32) -> Int:
        """Constants are multiplied out, so that neighbouring indices share one product."""
        if left.is_constant or right.is_constant:
            return right * left.const if left.is_constant else left * right.const
        first, second = left.variable, right.variable
        product = self._emit.memo(
            ("product", first.sum, second.sum, bits), lambda: self._product(first, second, bits)
        )
        return product + first * right.const + right * left.const

    def _product(self, left: Int, right: Int, bits: int) -> Int:
        value = self.binary("arith.muli", left, right, bits)
        samples = left.sample, right.sample
        sample = None if samples[0] is None or samples[1] is None else samples[0] * samples[1]
        return self.ranging(value, bits, left.range.times(right.range), sample)

    def quotient(self, form: Int, by: int, bits: int = 32) -> Int:
        """The floor of an exact form over a positive number."""
        whole, _, core, rest_by, _ = _divide(form, by, bits)
        if core is None:
            return whole
        if rest_by == lowest_bit(rest_by):
            value = self.binary("arith.shrsi", core, Int(rest_by.bit_length() - 1), bits)
        else:
            value = self.floor_divide(core, Int(rest_by), bits)[0]
        sample = None if core.sample is None else core.sample // rest_by
        return whole + self.ranging(value, bits, core.range.quotient(rest_by), sample)

    def remainder(self, form: Int, by: int, bits: int = 32) -> Int:
        _, small, core, rest_by, scale = _divide(form, by, bits)
        if core is None:
            return small
        if rest_by == lowest_bit(rest_by):
            value = self.binary("arith.andi", core, Int(rest_by - 1), bits)
        else:
            value = self.floor_divide(core, Int(rest_by), bits)[1]
        known = core.range.remainder(Int(rest_by).range)
        sample = None if core.sample is None else core.sample % rest_by
        return small + self.ranging(value, bits, known, sample) * scale

    def floor_divide(self, left: Int, right: Int, bits: int) -> tuple[ir.Value, ir.Value]:
        """Python's `divmod` of exact forms."""
        if left.low >= 0 and right.low >= 0:
            quotient = self.binary("arith.divui", left, right, bits)
            return quotient, self.binary("arith.remui", left, right, bits)
        return floor_divide(self._emit, f"i{bits}", self.value(left, bits), self.value(right, bits))

    def less(self, left: Int, right: Int, bits: int = 32) -> Condition:
        """Compares exact forms. Comparisons that must agree give the same condition."""
        difference = left - right
        if difference.high < 0 or difference.low >= 0:
            return difference.high < 0
        grain = difference.sum.divisor
        limit = Int(-(difference.const // grain) * grain)
        if difference.variable.fits(bits) and limit.fits(bits):
            return self.compare(CmpIPredicate.slt, difference.variable, limit, bits)
        grain = min(lowest_bit(math.gcd(left.sum.divisor, right.sum.divisor)), 1 << (bits - 1))
        below = left.const % grain, right.const % grain
        order = CmpIPredicate.sle if below[0] < below[1] else CmpIPredicate.slt
        return self.compare(order, left - below[0], right - below[1], bits)

    def equal(self, left: Int, right: Int, bits: int = 32) -> Condition:
        difference = left - right
        if difference.is_constant or difference.high < 0 or difference.low > 0:
            return difference.is_constant and difference.const == 0
        return self.compare(CmpIPredicate.eq, difference.variable, Int(-difference.const), bits)

    def within(self, index: Int, size: Int, bits: int = 32) -> Condition:
        """Whether `0 <= index < size`."""
        if index.high < 0:
            return False
        if index.low >= 0 and index.fits(bits):
            return self.less(index, size, bits)
        grain = lowest_bit(math.gcd(index.sum.divisor, size.divisor)) or 1
        return self.compare(CmpIPredicate.ult, index - index.const % grain, size, bits)

    def compare(self, order: CmpIPredicate, left: Int, right: Int, bits: int) -> ir.Value:
        return compare(self._emit, order, self.value(left, bits), self.value(right, bits))

    def xor(self, left: Int, right: Int, bits: int = 32) -> Int:
        """Of exact forms."""
        if left.is_constant and right.is_constant:
            return Int(left.const ^ right.const)
        if not left.possible_bits & right.possible_bits:
            return left + right
        for one, other in ((left, right), (right, left)):
            # Bits below the variable part are constant, which keeps neighbours next to each other.
            grain = lowest_bit(math.gcd(one.sum.divisor, other.divisor))
            if one.const % grain:
                return self.xor(one - one.const % grain, other, bits) + one.const % grain
        samples = left.sample, right.sample
        sample = None if samples[0] is None or samples[1] is None else samples[0] ^ samples[1]
        value = self.binary("arith.xori", left, right, bits)
        return self.masked(value, bits, left.possible_bits | right.possible_bits, sample)

    def masked(self, value: ir.Value, bits: int, mask: int, sample: Any = None) -> Int:
        """The form of a value that has no bits outside `mask`."""
        if not mask:
            return Int()
        low, high = (0, mask) if mask > 0 else (None, None)
        return self.atom(value, bits, low, high, lowest_bit(mask), sample)


def _divide(form: Int, by: int, bits: int) -> tuple[Int, Int, Int | None, int, int]:
    """`whole`, `small`, `core`, `rest_by` and `scale`, with as little in `core` as can be.

    The quotient is `whole + core // rest_by`, and the remainder `small + core % rest_by * scale`.
    """
    whole = Int(form.const // by, form.sum.over(by))
    rest = form - whole * by
    if not rest.fits(bits) or (rest.low < 0 <= form.low and by != lowest_bit(by)):
        whole, rest = Int(), form
    if rest.low // by == rest.high // by:
        steps = rest.low // by
        return whole + steps, rest - steps * by, None, 1, 1
    ordered = sorted(rest.sum.terms, key=lambda term: abs(term[1]) * term[0].divisor)
    for count in reversed(range(len(ordered))):
        grain = math.gcd(by, Sum.of(ordered[count:]).divisor)
        small = Int(rest.const % grain, Sum.of(ordered[:count]))
        if small.low >= 0 and small.high < grain:
            break
    scale = math.gcd(grain, *(factor for _, factor in ordered[count:]))
    core = Int((rest.const - small.const) // scale, Sum.of(ordered[count:]).over(scale))
    return (
        (whole, small, core, by // scale, scale) if core.fits(bits) else (whole, Int(), rest, by, 1)
    )


def compare(emit: Emitter, order: CmpIPredicate, left: ir.Value, right: ir.Value) -> ir.Value:
    return emit.pure("arith.cmpi", "i1", left, right, predicate=i64(order.value))


def floor_divide(
    emit: Emitter, type: str, left: ir.Value, right: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """Python's `divmod` of signed values, from the division that rounds toward zero."""
    zero = emit.zero(type)
    quotient, rest = (emit.pure(name, type, left, right) for name in ("arith.divsi", "arith.remsi"))
    opposed = compare(emit, CmpIPredicate.slt, emit.pure("arith.xori", type, rest, right), zero)
    too_high = emit.both(opposed, compare(emit, CmpIPredicate.ne, rest, zero))
    lower = emit.pure("arith.subi", type, quotient, emit.constant(1, type))
    raised = emit.pure("arith.addi", type, rest, right)
    return emit.select(too_high, type, lower, quotient), emit.select(too_high, type, raised, rest)
