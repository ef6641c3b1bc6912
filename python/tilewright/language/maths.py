"""The maths library. Narrow floats are computed in float32 and rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from mlir import ir

from .arithmetic import maximum, minimum, select
from .casts import cast, reinterpret
from .dtypes import (
    DType,
    at_least_float32,
    float8_e5m2,
    float32,
    float64,
    int32,
    int64,
    uint8,
    uint32,
    unsigned,
)
from .places import refusal
from .roundings import directed
from .scalars import (
    Operand,
    Scalar,
    apply,
    common_type,
    constant,
    intrinsic,
    keeping_digits,
    op,
    operand,
    scalar,
)

_E5M2_INFINITY = 0x7C
_ROUNDING_MODES = {"rn": "rn", "rz": "rz", "ru": "rp", "rd": "rm"}
"""With PTX's names."""


def _in_floats(rule: Callable[..., Scalar], *values: Any) -> Scalar:
    @keeping_digits
    def compute(*operands: Operand) -> Scalar:
        dtype = common_type(*operands)
        wide = at_least_float32(dtype)
        result = rule(*(cast(value, wide) for value in operands))
        return cast(result, dtype) if dtype.is_float and not dtype.saturates else result

    return scalar(compute(*values))


def _function(name: str, arity: int = 1, fast: bool = False) -> Callable[..., Scalar]:
    def rule(*values: Scalar) -> Scalar:
        flags = {"fastmath": "afn"} if fast else {}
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
        emit = op("arith.divf", x.dtype, fastmath="afn")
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


def nextafter(x1: Any, x2: Any) -> Scalar:
    """The neighbour of `x1` in the direction of `x2`, in their own type."""
    dtype = _rounding_type([operand(x1), operand(x2)])
    start, goal, bits = cast(x1, dtype), cast(x2, dtype), DType(f"int{dtype.bits}")
    step = select((start < goal) == (start > 0), 1, -1)
    moved = reinterpret(cast(reinterpret(start, bits) + step, bits), dtype)
    tiny = copysign(reinterpret(constant(1, bits), dtype), goal)
    beside = select(start == goal, goal, select(start == 0, tiny, moved))
    return cast(select(isnan(start) | isnan(goal), start + goal, beside), dtype)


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
    if DType(dtype) is float8_e5m2:
        return reinterpret(constant(_E5M2_INFINITY, uint8), float8_e5m2)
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
    flags = {"is_zero_poison": ir.BoolAttr.get(False)} if name == "ctlz" else {}
    count = apply(name, word.dtype, [word], op(f"llvm.intr.{name}", word.dtype, True, **flags))
    return cast(count, int32), word.dtype.bits - x.dtype.bits


def popcount(x: Any) -> Scalar:
    """How many bits are set."""
    return cast(_count_bits("ctpop", x)[0], int64 if scalar(x).dtype.bits == 64 else int32)


def clz(x: Any) -> Any:
    """How many zero bits lead."""
    count, added = _count_bits("ctlz", x)
    return count - added


def ffs(x: Any) -> Any:
    """The place of the lowest set bit, counted from one, or zero if there is none."""
    x = scalar(x)
    return select(x == 0, 0, _count_bits("ctpop", cast(x ^ (x - 1), x.dtype))[0])


def _rounding_type(values: list[Operand]) -> DType:
    """Python's numbers do not widen it, since a second rounding would lose the direction."""
    typed = [x for x in values if isinstance(x, Scalar) and x.precise is None]
    dtype = common_type(*typed or values)
    if dtype.is_fp8:
        raise refusal(f"no operation rounds to {dtype} directly", help="cast to a wider float")
    return dtype if dtype.is_float else at_least_float32(dtype)


def _fits_float32(value: Operand) -> bool:
    if isinstance(value, Scalar):
        value = value if value.precise is None else value.precise
        if value.number is None:
            return value.dtype is float32 or value.dtype.bits < 32
        value = value.number
    return constant(value, float32).number == value


def _ieee(name: str, arity: int, negates_last: bool = False) -> Callable[..., Scalar]:
    """One correctly rounded operation, which is never fused with another or approximated."""

    def function(*values: Any, rounding_mode: str = "rn") -> Scalar:
        if len(values) == arity + 1:
            values, rounding_mode = values[:-1], values[-1]
        if len(values) != arity or str(rounding_mode) not in _ROUNDING_MODES:
            raise refusal(f"this takes {arity} numbers and a rounding mode: rn, rz, ru or rd")
        dtype = _rounding_type(list(map(operand, values)))
        wide = at_least_float32(dtype)
        if rounding_mode != "rn" and not all(map(_fits_float32, map(operand, values))):
            wide = float64
        operands = [cast(value, wide) for value in values]
        if negates_last:
            operands[-1] = -operands[-1]

        def rounded(mode: str) -> Scalar:
            callee = f"llvm.nvvm.{name}.{_ROUNDING_MODES[mode]}.{'d' if wide is float64 else 'f'}"
            return apply(callee, wide, operands, intrinsic(callee, wide))

        if dtype is wide:
            return rounded(rounding_mode)
        if rounding_mode != "rn":
            # Two roundings in one direction give what one would.
            return directed(rounded(rounding_mode), dtype, _ROUNDING_MODES[rounding_mode])
        # Rounded to odd, a float32 rounds again as the exact result would.
        down, up = rounded("rd"), rounded("ru")
        return cast(select(reinterpret(down, int32) & 1, down, up), dtype)

    return function


ieee_add, ieee_sub = _ieee("add", 2), _ieee("add", 2, negates_last=True)
ieee_mul, ieee_fdiv, ieee_fmaf = _ieee("mul", 2), _ieee("div", 2), _ieee("fma", 3)
ieee_frcp, ieee_fsqrt = _ieee("rcp", 1), _ieee("sqrt", 1)
