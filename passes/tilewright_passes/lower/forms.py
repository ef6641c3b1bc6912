"""Integers as linear forms over values that have been computed, with ranges and divisors.

A form is a mathematical integer. That of an `i32` or `i64` value is congruent to the value, and
equals it if the form `fits` the type.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from mlir import ir


@dataclass(eq=False, slots=True)
class Atom:
    """A signed value that is not a linear form of others."""

    value: ir.Value
    bits: int
    low: int
    high: int
    divisor: int
    sample: Any
    """A typical value for each lane of a warp, or one for all. None if it depends on data."""
    age: int
    sums: dict[Terms, Sum] = field(default_factory=dict)
    """The sums whose newest atom this is."""


Terms = tuple[tuple[Atom, int], ...]


class Sum:
    """Multiples of atoms, oldest first. Equal sums are one object, so comparing them is free."""

    __slots__ = ("_plus", "_times", "divisor", "high", "low", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.divisor = math.gcd(*(factor * atom.divisor for atom, factor in terms))
        ends = [sorted((atom.low * factor, atom.high * factor)) for atom, factor in terms]
        self.low: int = sum(low for low, _ in ends)
        self.high: int = sum(high for _, high in ends)
        self._plus: dict[Sum, Sum] = {}
        self._times: dict[int, Sum] = {}

    @staticmethod
    def of(terms: Iterable[tuple[Atom, int]]) -> Sum:
        ordered = tuple(sorted((term for term in terms if term[1]), key=lambda term: term[0].age))
        if not ordered:
            return NO_TERMS
        known = ordered[-1][0].sums
        if ordered not in known:
            known[ordered] = Sum(ordered)
        return known[ordered]

    def __add__(self, other: Sum) -> Sum:
        if self is NO_TERMS or other is NO_TERMS:
            return other if self is NO_TERMS else self
        if other not in self._plus:
            factors = dict(self.terms)
            for atom, factor in other.terms:
                factors[atom] = factors.get(atom, 0) + factor
            self._plus[other] = Sum.of(factors.items())
        return self._plus[other]

    def __mul__(self, by: int) -> Sum:
        if self is NO_TERMS:
            return self
        if by not in self._times:
            self._times[by] = Sum.of((atom, factor * by) for atom, factor in self.terms)
        return self._times[by]


NO_TERMS = Sum(())


@dataclass(slots=True, unsafe_hash=True)
class Int:
    const: int = 0
    sum: Sum = NO_TERMS

    def __add__(self, other: Int | int) -> Int:
        if isinstance(other, int):
            return Int(self.const + other, self.sum)
        return Int(self.const + other.const, self.sum + other.sum)

    def __mul__(self, factor: int) -> Int:
        return Int(self.const * factor, self.sum * factor)

    def __sub__(self, other: Int | int) -> Int:
        return self + other * -1

    @property
    def is_constant(self) -> bool:
        return self.sum is NO_TERMS

    @property
    def variable(self) -> Int:
        return Int(0, self.sum)

    @property
    def low(self) -> int:
        return self.sum.low + self.const

    @property
    def high(self) -> int:
        return self.sum.high + self.const

    @property
    def divisor(self) -> int:
        """A number that always divides it; zero if it is zero."""
        return math.gcd(self.const, self.sum.divisor)

    def fits(self, bits: int) -> bool:
        half = 1 << (bits - 1)
        return -half <= self.low and self.high < half

    @property
    def sample(self) -> Any:
        total = self.const
        for atom, factor in self.sum.terms:
            if atom.sample is None or abs(factor) + abs(self.const) >= 1 << 31:
                return None
            total = total + atom.sample * factor
        return total

    @property
    def possible_bits(self) -> int:
        """A mask of the bits that can be set."""
        if self.low < 0:
            return -lowest_bit(self.divisor)
        mask = self.const
        for atom, factor in self.sum.terms:
            own = _bits_between(factor * atom.divisor, factor * atom.high)
            if atom.low < 0 or factor < 0 or mask < 0 or own & mask:
                return _bits_between(self.divisor, self.high)
            mask |= own
        return mask


def lowest_bit(number: int) -> int:
    """The largest power of two that divides it."""
    return number & -number


def _bits_between(divisor: int, high: int) -> int:
    return ((1 << high.bit_length()) - 1) & -lowest_bit(divisor)
