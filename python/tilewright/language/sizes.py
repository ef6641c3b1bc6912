"""Integers that the host computes at launch, for shapes, strides and grids."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .. import symbolic


def _halved(count: int) -> int:
    if count % 2:
        raise ValueError(f"two elements share a byte, and {count} is odd")
    return count // 2


MEANINGS: dict[str, Callable[..., Any]] = {
    **symbolic.OPERATORS,
    "/": operator.truediv,
    ">": operator.gt,
    ">=": operator.ge,
    "ceildiv": lambda a, b: -(-a // b),
    "halved": _halved,
    "min": symbolic.minimum,
    "max": symbolic.maximum,
    "abs": abs,
    "ceil": math.ceil,
    "floor": math.floor,
    "int": symbolic.integer,
    "float": lambda x: x if isinstance(x, symbolic.SymInt) else float(x),
    "select": symbolic.select,
}
"""What each operator that the host can evaluate does to Python numbers."""


@dataclass(frozen=True)
class Named:
    """A dynamic size or a scalar argument."""

    symbol: str

    def evaluate(self, values: Mapping[str, int]) -> int:
        return values[self.symbol]

    def unknown(self, known: Collection[str]) -> str | None:
        return None if self.symbol in known else self.symbol

    def invert(self, total: int, values: Mapping[str, int]) -> int:
        return total

    def is_known(self, known: Collection[str]) -> bool:
        return self.symbol in known

    def __str__(self) -> str:
        return self.symbol


@dataclass(frozen=True)
class Computed:
    operator: str
    operands: tuple[float | Named | Computed, ...]
    symbol: None = None

    def evaluate(self, values: Mapping[str, int]) -> int:
        result: int = MEANINGS[self.operator](*(_value(x, values) for x in self.operands))
        return result

    def unknown(self, known: Collection[str]) -> str | None:
        sought = self._sought(known)
        is_invertible = self.operator in ("+", "-", "*", "halved") and len(sought) == 1
        return sought[0].unknown(known) if is_invertible else None

    def invert(self, total: int, values: Mapping[str, int]) -> int:
        (sought,) = self._sought(values)
        if self.operator == "halved":
            return sought.invert(2 * total, values)
        left, right = self.operands
        other = _value(right if sought is left else left, values)
        if self.operator == "-":
            return sought.invert(total + other if sought is left else other - total, values)
        return sought.invert(total - other if self.operator == "+" else total // other, values)

    def is_known(self, known: Collection[str]) -> bool:
        return not self._sought(known)

    def _sought(self, known: Collection[str]) -> list[Named | Computed]:
        return [x for x in self.operands if not (isinstance(x, int | float) or x.is_known(known))]

    def __str__(self) -> str:
        if self.operator.isalpha():
            return f"{self.operator}({', '.join(map(str, self.operands))})"
        parts = (f"({x})" if isinstance(x, Computed) else str(x) for x in self.operands)
        return f" {self.operator} ".join(parts)


def symbols_in(sizes: Iterable[object]) -> Iterator[str]:
    """The dynamic sizes and scalar arguments that these use."""
    for size in sizes:
        if isinstance(size, Named):
            yield size.symbol
        elif isinstance(size, Computed):
            yield from symbols_in(size.operands)


def _value(operand: float | Named | Computed, values: Mapping[str, int]) -> Any:
    return operand if isinstance(operand, int | float) else operand.evaluate(values)
