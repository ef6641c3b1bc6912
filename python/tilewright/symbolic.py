"""Numbers that note how they were computed, and what has been asked about them.

Ordinary Python runs on them as on the numbers of one call, their *hints*. Whatever lets a hint
decide something adds a *guard*, so the outcome holds for all calls that pass the guards. A branch
guards its condition, and any other use of the value *pins* it. The functions here choose between
values with no guard, and take plain numbers too.
"""

from __future__ import annotations

import functools
import numbers
import operator
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

_WORD = range(-(2**63), 2**63)
_COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    **_COMPARISONS,
}
"""Python's own, which the launcher has too."""
_MEANINGS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    "min": min,
    "max": max,
    "select": lambda condition, yes, no: yes if condition else no,
    "bit_length": int.bit_length,
}
_COMMUTATIVE = frozenset(("+", "*", "&", "|", "^", "min", "max", "==", "!="))
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "//": 1, "|": 0, "<<": 0, ">>": 0}
"""The right operands that change nothing."""

_reason = ContextVar("reason", default="no kernel in it suits their sizes and strides")


class Guard(NamedTuple):
    value: SymInt
    reason: str
    """What to tell a caller for whom it fails."""


class Symbols:
    """The variables of one call, all that is computed from them, and the guards so far."""

    def __init__(self) -> None:
        self.variables: list[SymInt] = []
        self.guards: list[Guard] = []
        self._nodes: dict[tuple[Any, ...], SymInt] = {}

    def variable(self, hint: int) -> Any:
        self.variables.append(SymInt(self, "variable", (), hint))
        return self.variables[-1]

    def real(self, hint: float) -> SymFloat:
        return SymFloat(self.variable(bits_of(hint)), hint)

    def node(self, kind: str, operands: tuple[Any, ...], hint: int = 1) -> Any:
        key = kind, *[(id(x),) if type(x) is SymInt else x for x in operands]
        if (found := self._nodes.get(key)) is None:
            found = self._nodes[key] = SymInt(self, kind, operands, hint)
        return found


def _binary(kind: str, is_reflected: bool = False) -> Callable[[SymInt, Any], Any]:
    def method(self: SymInt, other: Any) -> Any:
        if type(other) not in (SymInt, int, bool):
            if isinstance(other, numbers.Integral):
                other = int(other)
            elif not isinstance(other, numbers.Real | _Ratio):
                return NotImplemented
        return _apply(kind, other, self) if is_reflected else _apply(kind, self, other)

    return method


class SymInt:
    """An integer or a truth value. It is no `int`, since built-ins would read that unnoticed."""

    __slots__ = "hint", "is_known", "kind", "operands", "symbols"

    def __init__(self, symbols: Symbols, kind: str, operands: tuple[Any, ...], hint: int) -> None:
        self.symbols, self.kind, self.operands, self.hint = symbols, kind, operands, hint
        self.is_known = False
        """Whether the guards leave it no other value."""

    def pinned(self) -> int:
        if not self.is_known:
            self.is_known = True
            self.symbols.guards.append(Guard(self, _reason.get()))
            if self.kind == ("==" if self.hint else "!=") and type(self.operands[1]) is not SymInt:
                self.operands[0].is_known = True
        return self.hint

    __add__, __radd__ = _binary("+"), _binary("+", True)
    __sub__, __rsub__ = _binary("-"), _binary("-", True)
    __mul__, __rmul__ = _binary("*"), _binary("*", True)
    __floordiv__, __rfloordiv__ = _binary("//"), _binary("//", True)
    __mod__, __rmod__ = _binary("%"), _binary("%", True)
    __lshift__, __rlshift__ = _binary("<<"), _binary("<<", True)
    __rshift__, __rrshift__ = _binary(">>"), _binary(">>", True)
    __and__, __rand__ = _binary("&"), _binary("&", True)
    __or__, __ror__ = _binary("|"), _binary("|", True)
    __xor__, __rxor__ = _binary("^"), _binary("^", True)
    __lt__, __gt__ = _binary("<"), _binary("<", True)
    __le__, __ge__ = _binary("<="), _binary("<=", True)
    __eq__, __ne__ = _binary("=="), _binary("!=")

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return maximum(self, -self)

    def __truediv__(self, other: Any) -> Any:
        return _Ratio(self, other) if isinstance(other, numbers.Integral) else int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return _Ratio(other, self) if isinstance(other, numbers.Integral) else other / int(self)

    def __pow__(self, other: Any) -> Any:
        return int(self) ** other

    def __rpow__(self, other: Any) -> Any:
        return other ** int(self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def bit_length(self) -> Any:
        return _apply("bit_length", self)

    def __bool__(self) -> bool:
        return bool(self.pinned() if type(self.hint) is bool else self != 0)

    def __index__(self) -> int:
        return int(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __floor__(self) -> SymInt:
        return self

    __ceil__ = __trunc__ = __floor__

    # Text is for errors, so it pins nothing.
    def __repr__(self) -> str:
        return repr(self.hint)

    def __format__(self, spec: str) -> str:
        return format(self.hint, spec)


class SymFloat:
    """A float that is only handed on."""

    def __init__(self, bits: SymInt, hint: float) -> None:
        self.bits, self.hint = bits, hint

    def __float__(self) -> float:
        self.bits.pinned()
        return self.hint

    def __repr__(self) -> str:
        return repr(self.hint)


def _of_floats(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(float(self), name)(*map(float, others))


class _Ratio:
    """A true quotient of integers. Rounding it to an integer pins nothing."""

    def __init__(self, top: Any, bottom: Any) -> None:
        self.top, self.bottom = top, bottom

    def __floor__(self) -> Any:
        return self.top // self.bottom

    def __ceil__(self) -> Any:
        return -(-self.top // self.bottom)

    def __trunc__(self) -> Any:
        return select((self.top < 0) == (self.bottom < 0), self.__floor__(), self.__ceil__())

    def __float__(self) -> float:
        return int(self.top) / int(self.bottom)


for _name in "add sub mul truediv floordiv mod".split():  # noqa: SIM905
    for _side in ("", "r"):
        setattr(_Ratio, f"__{_side}{_name}__", _of_floats(f"__{_side}{_name}__"))
for _name in "lt le gt ge eq ne neg abs bool".split():  # noqa: SIM905
    setattr(_Ratio, f"__{_name}__", _of_floats(f"__{_name}__"))
numbers.Integral.register(SymInt)


def _apply(kind: str, *given: Any) -> Any:
    operands = [x.hint if type(x) is SymInt and x.is_known else x for x in given]
    symbol = next((x for x in operands if type(x) is SymInt), None)
    if symbol is None or any(type(x) not in (SymInt, int, bool) for x in operands):
        return _MEANINGS[kind](*[concrete(x) if type(x) is SymInt else x for x in operands])
    hint = _MEANINGS[kind](*map(hint_of, operands))
    if any(type(x) is int and x not in _WORD for x in operands):
        return hint if kind in _COMPARISONS else _MEANINGS[kind](*map(concrete, operands))
    if kind in _COMMUTATIVE and operands[0] is not symbol:
        operands.reverse()
    if kind == "select":
        condition, yes, no = operands
        if type(condition) is not SymInt or yes is no:
            return yes if hint_of(condition) else no
    elif len(operands) == 2:
        left, right = operands
        if left is right and kind in (*_COMPARISONS, "min", "max"):
            return hint if kind in _COMPARISONS else left
        if type(right) is not SymInt:
            is_truth = type(hint_of(left)) is bool and type(right) is bool
            if right == _NEUTRAL.get(kind) or (is_truth and kind == "&" and right):
                return left
            if (kind, right) in (("*", 0), ("&", 0), ("%", 1)) or (is_truth and kind == "|"):
                return hint
    return symbol.symbols.node(kind, tuple(operands), hint)


def select(condition: Any, yes: Any, no: Any) -> Any:
    if type(condition) is not SymInt:
        return yes if condition else no
    return _apply("select", condition, yes, no)


def minimum(*values: Any) -> Any:
    return functools.reduce(functools.partial(_chosen, "min"), values)


def maximum(*values: Any) -> Any:
    return functools.reduce(functools.partial(_chosen, "max"), values)


def _chosen(kind: str, left: Any, right: Any) -> Any:
    is_symbolic = type(left) is SymInt or type(right) is SymInt
    return _apply(kind, left, right) if is_symbolic else _MEANINGS[kind](left, right)


def any_of(conditions: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, conditions, False)


def all_of(conditions: Iterable[Any]) -> Any:
    return functools.reduce(operator.and_, conditions, True)


def integer(value: Any) -> Any:
    """`int`, for a value that may stay symbolic."""
    return value.__trunc__() if isinstance(value, SymInt | _Ratio) else int(value)


def hint_of(value: Any) -> Any:
    return value.hint if type(value) in (SymInt, SymFloat) else value


def concrete(value: Any) -> Any:
    """The value with all its numbers pinned, those in tuples too."""
    if type(value) is SymInt:
        return value.pinned()
    if type(value) is SymFloat:
        return float(value)
    return mapped(concrete, value) if isinstance(value, tuple) else value


def mapped(function: Callable[[Any], Any], items: tuple[Any, ...]) -> Any:
    """A tuple of the same type, or the same one if nothing changes."""
    changed = list(map(function, items))
    if all(map(operator.is_, changed, items)):
        return items
    return getattr(type(items), "_make", type(items))(changed)


def bits_of(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


@contextmanager
def because(reason: str) -> Iterator[None]:
    """Says what is wrong with a call that fails the guards which are added meanwhile."""
    token = _reason.set(reason)
    try:
        yield
    finally:
        _reason.reset(token)
