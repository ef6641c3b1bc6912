"""Integer scalars as sums of multiples of opaque terms, so that extents simplify."""

from __future__ import annotations

import hashlib
import itertools
from dataclasses import dataclass

# A longer sum becomes one opaque term, which keeps the cost of each operation constant.
_MAX_TERMS = 16

_serial = itertools.count()


@dataclass(frozen=True)
class Linear:
    """Scalars with equal forms are equal, overflow aside."""

    terms: tuple[tuple[str, int], ...] = ()
    offset: int = 0

    @staticmethod
    def unknown() -> Linear:
        return Linear(((f"#{next(_serial)}", 1),))

    @staticmethod
    def opaque(*parts: object) -> Linear:
        """One term, which is the same whenever the parts are."""
        name = hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
        return Linear(((name, 1),))

    def plus(self, other: Linear, times: int = 1) -> Linear:
        """`self + other * times`."""
        factors = dict(self.terms)
        for name, factor in other.terms:
            factors[name] = factors.get(name, 0) + factor * times
        terms = tuple(sorted(term for term in factors.items() if term[1]))
        total = Linear(terms, self.offset + other.offset * times)
        huge = any(abs(number) >> 64 for number in (total.offset, *factors.values()))
        return Linear.opaque(total) if len(terms) > _MAX_TERMS or huge else total
