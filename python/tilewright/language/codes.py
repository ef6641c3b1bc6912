"""The types that the IR holds as bytes: integers and floats of four bits, and e8m0 scales.

A 4-bit integer is its value, extended to a byte. A float is its code in the low bits.
"""

from __future__ import annotations

from .arithmetic import minimum, select
from .casts import cast, float32_for_narrowing, reinterpret
from .dtypes import (
    DType,
    bfloat16,
    float8_e8m0fnu,
    float16,
    float32,
    int4,
    int8,
    int32,
    uint8,
    uint16,
)
from .scalars import Scalar, apply, constant, op, with_precise

_FRACTION_BITS = 23
_E8M0_NAN = 0xFF
_WHOLE = float(1 << _FRACTION_BITS)
"""Adding it rounds a small float32 to an integer, which then stands in the low bits."""


def _renamed(value: Scalar, dtype: DType) -> Scalar:
    return apply("reinterpret", dtype, [with_precise(value, None)], lambda same: same)


def bits_of(value: Scalar) -> Scalar:
    """Those of a type of four or eight bits, as a `uint8`."""
    if not value.dtype.is_coded:
        return reinterpret(value, uint8)
    byte = _renamed(value, uint8)
    return cast(byte & 15, uint8) if value.dtype is int4 else byte


def from_bits(byte: Scalar, dtype: DType) -> Scalar:
    """A type of four bits takes the low ones."""
    if not dtype.is_coded:
        return reinterpret(byte, dtype)
    if dtype is int4:
        byte = cast(cast(byte, int32) << 28 >> 28, int8)
    elif dtype.bits == 4:
        byte = cast(byte & 15, uint8)
    return _renamed(byte, dtype)


def decode(value: Scalar, target: DType | None = None) -> Scalar:
    """In the narrowest plain type that holds it, which is `target` if that is as narrow."""
    if not value.dtype.is_float:
        return _renamed(value, value.dtype.decoded)
    code = cast(bits_of(value), int32)
    if value.dtype is float8_e8m0fnu:
        # Both the least scale, which is subnormal, and NaN have the first bit of the fraction.
        is_special = (code == 0) | (code == _E8M0_NAN)
        bits = code << _FRACTION_BITS | select(is_special, 1 << _FRACTION_BITS - 1, 0)
        return reinterpret(bits, float32)
    # In these places, the bits only have a bias that is too large, subnormals included.
    half, place, excess = (bfloat16, 6, 126) if target is bfloat16 else (float16, 9, 14)
    moved = reinterpret(cast((code & 7) << place | (code & 8) << 12, uint16), half)
    return cast(moved * constant(2.0**excess, half), half)


def encode(value: Scalar, dtype: DType) -> Scalar:
    if not dtype.is_float:
        if value.dtype.is_float:
            least, greatest = dtype.limits
            value = cast(value, int32)
            value = select(value < least, least, minimum(value, greatest))
        return from_bits(cast(value, uint8), dtype)
    # Rounding to odd keeps an inexact float64 above the power of two that it exceeds.
    value = float32_for_narrowing(value, dtype)
    bits = reinterpret(value, int32)
    code = _e8m0(bits & 0x7FFFFFFF) if dtype is float8_e8m0fnu else _e2m1(value)
    return _renamed(cast(code, uint8), dtype)


def _e8m0(magnitude: Scalar) -> Scalar:
    above = (magnitude - 1 >> _FRACTION_BITS) + cast(magnitude > 1 << _FRACTION_BITS - 1, int32)
    finite = select(magnitude == 0, 0, minimum(above, _E8M0_NAN - 1))
    return cast(select(magnitude > 0x7F800000, _E8M0_NAN, finite), int32)


def _e2m1(value: Scalar) -> Scalar:
    """The code is the least of four lines through the values, each rounded once."""

    def line(slope: float, offset: int) -> Scalar:
        terms = [abs(value), constant(slope, float32), constant(_WHOLE + offset, float32)]
        return apply("fma", float32, terms, op("math.fma", float32))

    least = minimum(line(2, 0), line(1, 2), line(0.5, 4), constant(_WHOLE + 7, float32))
    is_negative = (reinterpret(value, int32) < 0) & (value == value)
    return cast(reinterpret(least, int32) & 7 | select(is_negative, 8, 0), int32)
