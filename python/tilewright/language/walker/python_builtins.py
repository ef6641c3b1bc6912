"""Python's built-in functions, for run-time arguments."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Iterator
from typing import Any

from .. import arithmetic, maths
from ..casts import cast
from ..dtypes import at_least_float32, boolean, float64, int32, int64
from ..loops import Serial
from ..places import refusal
from ..scalars import Operators, Scalar, keeping_digits, plain, scalar, with_precise


def _extreme(pair: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(pair, values[0] if len(values) == 1 else values)


def _int(value: Any) -> Scalar:
    number = scalar(value)
    if number.dtype.kind not in ("float", "bool"):
        return number
    if number.dtype is float64:
        return cast(number, int64)
    if number.precise is not None:  # It stands for one of Python's floats.
        number = number.precise
    return with_precise(cast(number, int32), cast(number, int64))


@keeping_digits
def _float(value: Scalar) -> Scalar:
    return cast(value, at_least_float32(value.dtype))


def _round(value: Any, digits: Any = None) -> Scalar:
    if digits is not None:
        raise refusal("a run-time number can be rounded only to an integer", help="scale it first")
    return _int(maths.round_(value))


_FOR_SCALARS: dict[object, Callable[..., Any]] = {
    builtins.range: Serial,
    builtins.min: _extreme(arithmetic.minimum),
    builtins.max: _extreme(arithmetic.maximum),
    builtins.int: _int,
    builtins.float: _float,
    builtins.bool: lambda value: cast(value, boolean),
    builtins.round: _round,
    builtins.all: lambda values: arithmetic.all_of(*map(plain, values)),
    builtins.any: lambda values: arithmetic.any_of(*map(plain, values)),
}
_BY_IDENTITY = {id(function): ours for function, ours in _FOR_SCALARS.items()}


def _is_run_time(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, Operators) for item in items)


def call(function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """Calls a function, or what stands for it if it is built in and an argument is a scalar."""
    if (ours := _BY_IDENTITY.get(id(function))) is not None and not keywords:
        arguments = [list(item) if isinstance(item, Iterator) else item for item in arguments]
        function = ours if any(map(_is_run_time, arguments)) else function
    return function(*arguments, **keywords)
