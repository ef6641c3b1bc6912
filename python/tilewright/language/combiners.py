"""The associative operations that reductions, scans and reducers share."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import arithmetic
from .dtypes import DType, Number, boolean, float32
from .places import refusal


@dataclass(frozen=True)
class Combiner:
    name: str
    combine: Callable[[Any, Any], Any]
    identity: Callable[[DType], Number]

    def working_type(self, dtype: DType) -> DType:
        """The type of the running value, for a result of `dtype`."""
        if self.name.startswith("bit") and dtype.is_float:
            raise refusal(f"`{self.name}` needs integers, not {dtype}")
        rounds = dtype.is_fp8 or (dtype.is_float and dtype.bits < 32 and self.name == "sum")
        return float32 if rounds else dtype.stored.decoded

    def keeping_nan(self) -> Combiner:
        """The same, except that a NaN wins."""

        def combine(a: Any, b: Any) -> Any:
            return arithmetic.select((a != a) | (b != b), a + b, self.combine(a, b))

        return Combiner(self.name, combine, self.identity)


def _least(dtype: DType) -> Number:
    return -math.inf if dtype.is_float else dtype.limits[0]


def _greatest(dtype: DType) -> Number:
    return math.inf if dtype.is_float else dtype.limits[1]


COMBINERS = {
    combiner.name: combiner
    for combiner in (
        Combiner("sum", arithmetic.add, lambda dtype: 0),
        Combiner("max", arithmetic.maximum, _least),
        Combiner("min", arithmetic.minimum, _greatest),
        Combiner("bitand", arithmetic.bitwise_and, lambda dtype: True if dtype is boolean else -1),
        Combiner("bitor", arithmetic.bitwise_or, lambda dtype: 0),
        Combiner("bitxor", arithmetic.bitwise_xor, lambda dtype: 0),
    )
}


def combiner_named(name: str) -> Combiner:
    if name not in COMBINERS:
        raise refusal(f"the operation is one of {', '.join(COMBINERS)}, not {name!r}")
    return COMBINERS[name]
