"""The maths library. Narrow floats are computed in float32 and rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .arithmetic import maximum, minimum, select
from .casts import cast
from .dtypes import DType, at_least_float32, float64, int32, uint32, unsigned
from .places import refusal
from .scalars import Scalar, apply, common_type, constant, intrinsic, op, operand, scalar

_APPROXIMATE = "#arith.fastmath<afn>"


def _in_floats(rule: Callable[..., Scalar], *values: Any) -> Scalar:
    operands = [operand(value) for value in values]
    dtype = common_type(*operands)
    wide = at_least_float32(dtype)
    result = rule(*(cast(value, wide) for value in operands))
    return cast(result, dtype) if dtype.is_float and not dtype.is_fp8 else result


def _function(name: str, arity: int = 1, fast: bool = False) -> Callable[..., Scalar]:
    flags = {"fastmath": _APPROXIMATE} if fast else {}

    def rule(*values: Scalar) -> Scalar:
        dtype = values[0].dtype
        return apply("fast_" * fast + name, dtype, values, op(f"math.{name}", dtype, True, **flags))

    def function(*values: Any) -> Scalar:
        if len(values) != arity:
            raise refusal(f"`{name}` takes {arity} argument{'s' * (arity > 1)}, not {len(values)}")
        return _in_floats(rule, *values)

    return function


exp, exp2, expm1 = map(_function, ("exp", "exp2", "expm1"))
log, log2, log10, log1p = map(_function, ("log", "log2", "log10", "log1p"))
sqrt, rsqrt, cbrt, erf, erfc = map(_function, ("sqrt", "rsqrt", "cbrt", "erf", "erfc"))
sin, cos, tan, asin, acos, atan = map(_function, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh = map(_function, ("sinh", "cosh", "tanh"))
asinh, acosh, atanh = map(_function, ("asinh", "acosh", "atanh"))
atan2, copysign, fma = _function("atan2", 2), _function("copysign", 2), _function("fma", 3)

fast_exp, fast_log, fast_log2, fast_log10, fast_sin, fast_cos, fast_tan = (
    _function(name, fast=True) for name in ("exp", "log", "log2", "log10", "sin", "cos", "tan")
)


def _rounding(name: str) -> Callable[[Any], Scalar]:
    of_float = _function(name)
    return lambda x: of_float(x) if scalar(x).dtype.is_float else scalar(x)


floor, ceil, trunc, nearbyint = map(_rounding, ("floor", "ceil", "trunc", "roundeven"))


def round_(x: Any, rounding_mode: str = "ties-to-even") -> Scalar:
    """The nearest integer, in the type of `x`."""
    names = {"ties-to-even": "roundeven", "ties-away-from-zero": "round"}
    if rounding_mode not in names:
        raise refusal(f"the rounding mode is one of {', '.join(names)}, not {rounding_mode!r}")
    return _rounding(names[rounding_mode])(x)


def exp10(x: Any) -> Scalar:
    return _in_floats(lambda x: constant(10, x.dtype) ** x, x)


def fast_exp10(x: Any) -> Scalar:
    return _in_floats(lambda x: _function("exp2", fast=True)(x * math.log2(10)), x)


def fast_rcp(x: Any) -> Scalar:
    def rule(x: Scalar) -> Scalar:
        emit = op("arith.divf", x.dtype, fastmath=_APPROXIMATE)
        return apply("fast_divide", x.dtype, [constant(1, x.dtype), x], emit)

    return _in_floats(rule, x)


def sigmoid(x: Any) -> Scalar:
    return _in_floats(lambda x: 1 / (1 + exp(-x)), x)


def hypot(x: Any, y: Any) -> Scalar:
    def rule(x: Scalar, y: Scalar) -> Scalar:
        large, small = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
        scaled = large * sqrt(1 + (small / large) ** 2)
        ordinary = select((small == 0) | isnan(x) | isnan(y), abs(x) + abs(y), scaled)
        return cast(select(isinf(large), large, ordinary), x.dtype)

    return _in_floats(rule, x, y)


def clamp(dst: Any, min_val: Any, max_val: Any) -> Any:
    return minimum(maximum(dst, min_val), max_val)


def isnan(x: Any) -> Any:
    x = scalar(x)
    return x != x


def isinf(x: Any) -> Any:
    return abs(scalar(x)) == math.inf


def isfinite(x: Any) -> Any:
    return abs(scalar(x)) < math.inf


def infinity(dtype: object) -> Scalar:
    """Infinity, or the greatest value of a type that casts saturate to."""
    return constant(math.inf, DType(dtype))


def max_value(dtype: object) -> Scalar:
    """The greatest finite value."""
    return constant(DType(dtype).limits[1], DType(dtype))


def min_value(dtype: object) -> Scalar:
    """The least finite value."""
    return constant(DType(dtype).limits[0], DType(dtype))


def _count_bits(name: str, x: Any) -> tuple[Scalar, int]:
    """The count over the bits zero-extended to a word, and how many zeros that added."""
    x = scalar(x)
    if x.dtype.kind not in ("int", "uint"):
        raise refusal(f"bits are counted in integers, not in {x.dtype}")
    bits = cast(x, unsigned(x.dtype.bits))
    word = bits if x.dtype.bits == 64 else cast(bits, uint32)
    count = apply(
        name, word.dtype, [word], op(f"llvm.intr.{name}", word.dtype, True, **_FLAGS[name])
    )
    return cast(count, int32), word.dtype.bits - x.dtype.bits


_FLAGS: dict[str, dict[str, str]] = {"ctpop": {}, "ctlz": {"is_zero_poison": "false"}}


def popcount(x: Any) -> Scalar:
    """How many bits are set."""
    return _count_bits("ctpop", x)[0]


def clz(x: Any) -> Any:
    """How many zero bits lead."""
    count, added = _count_bits("ctlz", x)
    return count - added


def ffs(x: Any) -> Any:
    """The place of the lowest set bit, counted from one, or zero if there is none."""
    x = scalar(x)
    return select(x == 0, 0, popcount(cast(x ^ (x - 1), x.dtype)))


def _ieee(name: str, arity: int) -> Callable[..., Scalar]:
    """One correctly rounded operation, which is never fused with another or approximated."""

    def function(*values: Any, rounding_mode: str = "rn") -> Scalar:
        if len(values) == arity + 1:
            *operands, rounding_mode = values
            values = tuple(operands)
        if len(values) != arity or rounding_mode not in ("rn", "rz", "ru", "rd"):
            raise refusal(f"this takes {arity} numbers and a rounding mode: rn, rz, ru or rd")
        mode = {"ru": "rp", "rd": "rm"}.get(rounding_mode, rounding_mode)
        dtype = at_least_float32(common_type(*map(operand, values)))
        callee = f"llvm.nvvm.{name}.{mode}.{'d' if dtype is float64 else 'f'}"
        return apply(callee, dtype, [cast(x, dtype) for x in values], intrinsic(callee, dtype))

    return function


ieee_add, ieee_mul, ieee_fdiv = _ieee("add", 2), _ieee("mul", 2), _ieee("div", 2)
ieee_fmaf, ieee_frcp, ieee_fsqrt = _ieee("fma", 3), _ieee("rcp", 1), _ieee("sqrt", 1)


def ieee_sub(x: Any, y: Any, rounding_mode: str = "rn") -> Scalar:
    dtype = at_least_float32(common_type(operand(x), operand(y)))
    return ieee_add(x, -cast(y, dtype), rounding_mode)
