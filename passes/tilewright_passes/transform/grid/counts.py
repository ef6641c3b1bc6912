"""Arithmetic on counts that are known either now or when the kernel runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import arith

from tilewright_ir.builders import constant
from tilewright_ir.types import integer

from ...edit import either
from ...records import entity


@entity
class Count:
    """An i32, or a truth value. What cannot be worked out now is emitted at the insertion point.

    So one formula serves both to weigh a plan and to carry it out. Division is unsigned.
    """

    held: int | ir.Value

    @property
    def known(self) -> int | None:
        return self.held if isinstance(self.held, int) else None

    @property
    def value(self) -> ir.Value:
        if isinstance(self.held, int):
            return constant(self.held, integer(1 if isinstance(self.held, bool) else 32))
        return self.held

    def __add__(self, other: Count | int) -> Count:
        return self._with(other, operator.add, arith.addi)

    def __sub__(self, other: Count | int) -> Count:
        return self._with(other, operator.sub, arith.subi)

    def __mul__(self, other: Count | int) -> Count:
        return self._with(other, operator.mul, arith.muli)

    def __floordiv__(self, other: Count | int) -> Count:
        return self._with(other, operator.floordiv, arith.divui)

    def __mod__(self, other: Count | int) -> Count:
        return self._with(other, operator.mod, arith.remui)

    def __and__(self, other: Count) -> Count:
        return self._with(other, operator.and_, arith.andi)

    def __lt__(self, other: Count | int) -> Count:
        return self._with(other, operator.lt, lambda a, b: arith.cmpi(_ORDER.slt, a, b))

    def __gt__(self, other: Count | int) -> Count:
        return count(other) < self

    def equals(self, other: Count | int) -> Count:
        return self._with(other, operator.eq, lambda a, b: arith.cmpi(_ORDER.eq, a, b))

    def at_most(self, other: Count | int) -> Count:
        return self._with(other, min, arith.minsi)

    def at_least(self, other: Count | int) -> Count:
        return self._with(other, max, arith.maxsi)

    def ceildiv(self, other: Count | int) -> Count:
        return (self + (count(other) - 1)) // other

    def below(self, size: Count | int) -> Count:
        """The same index, in a form that tells later analyses its range."""
        return self.at_most(count(size) - 1).at_least(0)

    def choose(self, yes: Count | int, no: Count | int) -> Count:
        if self.known is not None:
            return count(yes if self.known else no)
        return Count(arith.select(self.value, count(yes).value, count(no).value))

    def branch(self, yes: Counts, no: Counts) -> list[Count]:
        """`choose` among several, of which the first side is computed only if it is taken."""
        if self.known is not None:
            return list(map(count, (yes if self.known else no)()))
        others = [count(each).value for each in no()]
        op = either(self.value, others, lambda: [count(n).value for n in yes()], lambda: others)
        return list(map(Count, op.results))

    def _with(
        self, other: Count | int, fold: Callable[[int, int], int], emit: Callable[..., ir.Value]
    ) -> Count:
        other = count(other)
        if self.known is not None and other.known is not None:
            return Count(fold(self.known, other.known))
        return Count(emit(self.value, other.value))


Counts = Callable[[], Sequence[Count | int]]
_ORDER = arith.CmpIPredicate


def count(number: Count | int) -> Count:
    return number if isinstance(number, Count) else Count(number)
