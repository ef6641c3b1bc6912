"""The part of TVM's `tirx` with which kernels build expressions, on our scalars."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NoReturn

import tilewright.language as T
from tilewright.compat.lacking import lacking
from tilewright.language import arithmetic
from tilewright.language.dtypes import DType
from tilewright.language.places import refusal
from tilewright.language.scalars import Scalar, scalar

DataType, PrimExpr = DType, Scalar
Add, Sub, Mul = arithmetic.add, arithmetic.subtract, arithmetic.multiply
EQ, NE, LT, LE = arithmetic.equal, arithmetic.not_equal, arithmetic.less, arithmetic.less_equal
FloorDiv, FloorMod, Min, Max = T.floordiv, T.floormod, T.min, T.max
all, any = T.all_of, T.any_of


def const(value: Any, dtype: object = None) -> Scalar:
    return scalar(value) if dtype is None else T.cast(value, dtype)


class _Kind(type):
    """A class of TVM's expressions, which here is a property of a scalar."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Scalar) and cls.covers(value)  # type: ignore[attr-defined]


class IntImm(metaclass=_Kind):
    def __new__(cls, dtype: object, value: Any) -> Any:
        return const(value, dtype)

    @staticmethod
    def covers(value: Scalar) -> bool:
        return isinstance(value.number, int)


class FloatImm(metaclass=_Kind):
    def __new__(cls, dtype: object, value: Any) -> Any:
        return const(value, dtype)

    @staticmethod
    def covers(value: Scalar) -> bool:
        return isinstance(value.number, float)


class Var(metaclass=_Kind):
    """Every run-time scalar is one, since it is computed once however often it is used."""

    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal("Tilewright has no unbound variables", help="name the value in Python")

    @staticmethod
    def covers(value: Scalar) -> bool:
        return value.number is None


def visit(*args: Any, **kwargs: Any) -> NoReturn:
    """Packages import TVM's visitors beside the kernels that do not need them."""
    raise refusal(lacking("tvm.tirx.stmt_functor"))


class Op:
    """An intrinsic is its name."""

    get = str


op = SimpleNamespace(Op=Op)


def __getattr__(name: str) -> Any:
    """The language has the other functions on numbers, under the same names."""
    if name in T.__all__:
        return getattr(T, name)
    raise AttributeError(lacking(f"tvm.tirx.{name}"))
