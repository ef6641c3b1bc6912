"""Integers as linear forms, and the prover of their bounds.

The language, the analyses and the lowering all use these forms, each with atoms of its own. A form
is a mathematical integer. That of an `i32` or `i64` value is congruent to the value, and equals it
if the form `fits` the type.

`low` and `high` take the atoms to be unrelated, and cost nothing. They cannot show that
`64 * k + j` is below `64 * (row + 1)` when `k <= row`. `minimum` and `maximum` can: they replace
one atom at a time by the forms that bound it, newest first.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import length_hint
from typing import Any, NamedTuple

_MAX_SUBSTITUTIONS = 200
_ages = itertools.count()


class Range(NamedTuple):
    """The multiples of `divisor` from `low` to `high`."""

    low: int
    high: int
    divisor: int = 1

    @staticmethod
    def of_width(bits: int, divisor: int = 1) -> Range:
        """What multiples of `divisor` wrap to, which keeps only its powers of two."""
        half = 1 << (bits - 1)
        divisor = math.gcd(divisor, half)
        return Range(-half, half - divisor, divisor)

    @staticmethod
    def hull(choices: Iterable[Range]) -> Range:
        lows, highs, divisors = zip(*choices, strict=True)
        return Range(min(lows), max(highs), math.gcd(*divisors))

    def fits(self, bits: int) -> bool:
        half = 1 << (bits - 1)
        return -half <= self.low and self.high < half

    def times(self, other: Range) -> Range:
        corners = [a * b for a in self[:2] for b in other[:2]]
        return Range(min(corners), max(corners), self.divisor * other.divisor)

    def quotient(self, by: int) -> Range:
        """Rounded down, for a positive `by`."""
        divisor = self.divisor // by if self.divisor % by == 0 else 1
        return Range(self.low // by, self.high // by, divisor)

    def remainder(self, by: Range) -> Range:
        """Python's, for a `by` that is not negative."""
        high = min(by.high - 1, self.high) if self.low >= 0 else by.high - 1
        return Range(0, max(high, 0), math.gcd(self.divisor, by.divisor))

    def extreme(self, other: Range, pick: Callable[[int, int], int]) -> Range:
        """`pick` is `min` or `max`."""
        divisor = math.gcd(self.divisor, other.divisor)
        return Range(pick(self.low, other.low), pick(self.high, other.high), divisor)


class Relations(NamedTuple):
    """How an atom relates to older ones."""

    lower: tuple[Int, ...] = ()
    upper: tuple[Int, ...] = ()
    scale: int = 1
    """`lower` and `upper` bound this multiple of the atom."""
    among: tuple[Int, ...] = ()
    """It equals one of these."""
    follows: tuple[Int, ...] = ()
    """It is a function of these alone that, wrapping aside, never falls as they rise."""


_UNRELATED = Relations()


@dataclass(eq=False, repr=False)
class Atom:
    """A signed integer that is not a linear form of others."""

    value: Any
    """What it stands for."""
    bits: int
    low: int
    high: int
    divisor: int
    relations: Relations
    sample: Any
    """A typical value for each lane of a warp, or one for all. None if it depends on data."""
    age: int
    sums: dict[Terms, Sum] = field(default_factory=dict)
    """The sums whose newest atom this is."""


Terms = tuple[tuple[Atom, int], ...]


class Sum:
    """Multiples of atoms, oldest first. Equal sums are one object, so comparing them is free.

    Nothing refers to a newer atom than its own, so an atom that lives long keeps no others alive.
    """

    __slots__ = ("_least", "_plus", "_times", "age", "divisor", "high", "low", "terms")

    def __init__(self, terms: Terms) -> None:
        low = high = divisor = 0
        for atom, factor in terms:
            ends = atom.low * factor, atom.high * factor
            low, high = low + min(ends), high + max(ends)
            divisor = math.gcd(divisor, factor * atom.divisor)
        self.terms, self.low, self.high, self.divisor = terms, low, high, divisor
        self.age = terms[-1][0].age if terms else -1
        self._plus: dict[Sum, Sum] = {}
        self._times: dict[int, Sum] = {}
        self._least: int | None = None if terms else 0

    @staticmethod
    def of(terms: Iterable[tuple[Atom, int]]) -> Sum:
        if not (kept := [term for term in terms if term[1]]):
            return NO_TERMS
        ordered = tuple(sorted(kept, key=lambda term: term[0].age) if len(kept) > 1 else kept)
        known = ordered[-1][0].sums
        return known.get(ordered) or known.setdefault(ordered, Sum(ordered))

    def __add__(self, other: Sum) -> Sum:
        if self.age < other.age:
            return other + self
        if other is NO_TERMS:
            return self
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

    def over(self, by: int) -> Sum:
        """The terms whose factors `by` divides, divided."""
        return Sum.of((atom, factor // by) for atom, factor in self.terms if factor % by == 0)

    def least(self, budget: Iterator[int]) -> int:
        """A lower bound. Each substitution takes an item from `budget`."""
        if self._least is not None:
            return self._least
        if next(budget, None) is None:
            return self.low
        (atom, factor), rest = self.terms[-1], Sum.of(self.terms[:-1])
        known = atom.relations

        def replaced(bound: Int, scale: int = 1) -> int:
            total = (rest * scale + bound.sum * factor).least(budget) + bound.const * factor
            return -(-total // scale)

        found = [replaced(b, known.scale) for b in (known.lower if factor > 0 else known.upper)]
        if known.among:
            found.append(min(map(replaced, known.among)))
        least = max([*found, rest.least(budget) + factor * (atom.low if factor > 0 else atom.high)])
        least += -least % self.divisor
        if length_hint(budget):
            self._least = least
        return least


NO_TERMS = Sum(())


@dataclass(slots=True, unsafe_hash=True)
class Int:
    const: int = 0
    sum: Sum = NO_TERMS

    @staticmethod
    def unknown(
        value: Any,
        bits: int = 64,
        known: Range | None = None,
        relations: Relations | None = None,
        sample: Any = None,
    ) -> Int:
        """A new atom. If `known` does not fit the width, the atom is what it wraps to."""
        if known is None or not known.fits(bits):
            known = Range.of_width(bits, 1 if known is None else known.divisor or 1)
        grain = known.divisor or 1
        low, high = known.low + -known.low % grain, known.high - known.high % grain
        atom = Atom(value, bits, low, high, grain, relations or _UNRELATED, sample, next(_ages))
        terms = ((atom, 1),)
        return Int(0, atom.sums.setdefault(terms, Sum(terms)))

    def __add__(self, other: Int | int) -> Int:
        if isinstance(other, int):
            return Int(self.const + other, self.sum)
        return Int(self.const + other.const, self.sum + other.sum)

    def __mul__(self, factor: int) -> Int:
        return Int(self.const * factor, self.sum * factor)

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int | int) -> Int:
        if isinstance(other, int):
            return Int(self.const - other, self.sum)
        return Int(self.const - other.const, self.sum + other.sum * -1)

    @property
    def is_constant(self) -> bool:
        return self.sum is NO_TERMS

    @property
    def variable(self) -> Int:
        return Int(0, self.sum)

    @property
    def terms(self) -> dict[Any, int]:
        """The factor of each value."""
        return {atom.value: factor for atom, factor in self.sum.terms}

    def split(self, chosen: Callable[[Any], bool]) -> tuple[Int, Int]:
        """The terms of the chosen values, and the rest with the constant."""
        picked = Int(0, Sum.of(term for term in self.sum.terms if chosen(term[0].value)))
        return picked, self - picked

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

    @property
    def range(self) -> Range:
        return Range(self.low, self.high, self.divisor)

    def fits(self, bits: int) -> bool:
        half = 1 << (bits - 1)
        return -half <= self.low and self.high < half

    def minimum(self) -> int:
        return self.sum.least(iter(range(_MAX_SUBSTITUTIONS))) + self.const

    def maximum(self) -> int:
        return -(-self).minimum()

    def trend(self, of_leaf: Callable[[Any], int | None]) -> int | None:
        """Whether it only rises (1), only falls (-1) or stays (0) as something grows, or None.

        `of_leaf` answers the same for the values that follow no others.
        """
        found: dict[Atom, int | None] = {}

        def joined(terms: Iterable[tuple[Atom, int]]) -> int | None:
            signs = set()
            for atom, factor in terms:
                if atom not in found:
                    inner = [term for form in atom.relations.follows for term in form.sum.terms]
                    found[atom] = joined(inner) if inner else of_leaf(atom.value)
                if (sign := found[atom]) is None:
                    return None
                signs.add(sign if factor > 0 else -sign)
            return None if {1, -1} <= signs else sum(signs)

        return joined(self.sum.terms)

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
