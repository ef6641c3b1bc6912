"""Casts with a rounding mode of the author's."""

from __future__ import annotations

from typing import Any

import ml_dtypes

from .arithmetic import select
from .casts import cast, reinterpret
from .dtypes import DType, at_least_float32, float8_e8m0fnu, float32, float64, uint32, unsigned
from .loops import vectorized
from .places import refusal
from .scalars import Scalar, apply, integer, op
from .trace import current

_TO_INTEGERS = {"rn": "roundeven", "rz": "trunc", "rp": "ceil", "rm": "floor"}


def rounded(value: Scalar, dtype: DType, mode: str, saturates: bool, random: Any) -> Scalar:
    if mode not in ("", "rs", *_TO_INTEGERS):
        raise refusal(f"the rounding is rn, rz, rp, rm or rs, not {mode!r}")
    if (mode == "rs") != (random is not None):
        raise refusal('`round="rs"` and `rbits` go together')
    if not saturates and dtype.saturates:
        raise refusal(f"a cast to {dtype} always saturates")
    if mode == "rs":
        return _at_random(value, dtype, cast(integer(random, "`rbits`"), uint32))
    if not mode or not (dtype.is_float or value.dtype.is_float):
        return cast(value, dtype)
    if not dtype.is_float:
        wide = at_least_float32(value.dtype)
        name = f"math.{_TO_INTEGERS[mode]}"
        return cast(apply(name, wide, [cast(value, wide)], op(name, wide)), dtype)
    if mode == ("rp" if dtype is float8_e8m0fnu else "rn"):
        return cast(value, dtype)
    if dtype is float8_e8m0fnu or (value.dtype.bits == 64 and not value.dtype.is_float):
        raise refusal(f"a cast from {value.dtype} to {dtype} has no rounding {mode}")
    is_single = value.dtype.is_float and value.dtype is not float64 and value.precise is None
    return directed(cast(value, float32 if is_single else float64), dtype, mode)


def directed(value: Scalar, dtype: DType, mode: str) -> Scalar:
    """A float32 or float64, rounded by `rz`, `rp` or `rm`. It is the nearest or one step on."""
    near = cast(value, dtype)
    back, bits = cast(near, value.dtype), unsigned(max(dtype.bits, 8))
    is_wrong = {"rz": abs(back) > abs(value), "rp": back < value, "rm": back > value}[mode]
    if dtype.saturates:
        is_wrong &= abs(value) < dtype.limits[1]
    step = select(is_wrong, select(abs(back) > abs(value), -1, 1), 0)
    return reinterpret(cast(reinterpret(near, bits) + cast(step, bits), bits), dtype)


def _at_random(value: Scalar, dtype: DType, random: Scalar) -> Scalar:
    """Adds random bits to those that the cast drops, and then drops them."""
    if not dtype.is_float or dtype.bits > 16 or dtype is float8_e8m0fnu or value.dtype is float64:
        raise refusal(f"there is no stochastic rounding from {value.dtype} to {dtype}")
    if (loop := current().innermost(vectorized)) is not None:
        # Neighbours share a word of random bits, and each starts at its own part.
        turn = cast(loop.index * max(dtype.bits, 8) % 32, uint32)
        random = random << turn | random >> 32 - turn
    info, single = ml_dtypes.finfo(dtype.numpy), cast(value, float32)
    dropped, least = 23 - int(info.nmant), float(info.smallest_normal)
    # Subnormal numbers are as far apart as the least normal ones.
    lift = select(abs(single) < least, least, 0.0) if info.nexp < 8 else 0.0
    bits = reinterpret(cast(abs(single) + lift, float32), uint32) + (random >> 32 - dropped)
    magnitude = reinterpret(bits >> dropped << dropped, float32) - lift
    signed = apply("copysign", float32, [magnitude, single], op("math.copysign", float32))
    return cast(select(single == single, signed, single), dtype)
