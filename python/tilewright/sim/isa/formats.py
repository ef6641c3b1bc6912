"""Floating-point formats, and rounding to them.

A result is computed in float64, exactly or rounded to odd, and then rounded once to its format.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tilewright.sim import _core
from tilewright.sim.ptx.types import Array, DType, unsigned

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


@dataclass(frozen=True)
class Format:
    """`dtype` holds the values. tf32 is a float32 with fewer bits of fraction."""

    dtype: DType
    fraction_bits: int
    least_exponent: int
    largest: float

    @staticmethod
    def of(scalar: type) -> Format:
        info = ml_dtypes.finfo(scalar)
        return Format(np.dtype(scalar), info.nmant, info.minexp, float(info.max))

    @functools.cached_property
    def _table(self) -> Array:
        size = self.dtype.itemsize
        codes = np.arange(256**size, dtype=unsigned(size))
        codes &= (1 << ml_dtypes.finfo(self.dtype).bits) - 1
        return codes.view(self.dtype).astype(np.float32)

    def decode(self, bits: Array) -> Array:
        """The values that some bits stand for, as float32 or float64."""
        size = self.dtype.itemsize
        if size >= 4:
            return bits.view(self.dtype)
        return _core.look_up(self._table, bits)

    def encode(self, values: Array, rounding: str = "rn", finite: bool = False) -> Array:
        """Rounds values to this format's bits. With `finite`, infinity becomes the largest."""
        bits = unsigned(self.dtype.itemsize)
        # ml_dtypes narrows a float64 by way of float32, which would round twice.
        is_direct = self.dtype.kind == "f" or values.itemsize == 4
        if rounding == "rn" and is_direct and not finite and self is not TF32:
            return values.astype(self.dtype).view(bits)
        nan = (1 << ml_dtypes.finfo(self.dtype).bits - 1) - 1
        rounded = self.round(values.astype(np.float64), rounding, finite)
        return np.where(np.isnan(values), bits.type(nan), rounded.astype(self.dtype).view(bits))

    def round(self, values: Array, rounding: str, finite: bool = False) -> Array:
        """Rounds float64 values to this format's precision. One that overflows stays too large."""
        exponent = np.maximum(np.frexp(values)[1] - 1, self.least_exponent) - self.fraction_bits
        rounded = np.ldexp(ROUNDINGS[rounding](np.ldexp(values, -exponent)), exponent)
        upward, downward = rounding not in ("rz", "rm"), rounding not in ("rz", "rp")
        is_finite = np.isfinite(values) | finite
        if finite or not upward:
            rounded = np.where(is_finite & (rounded > self.largest), self.largest, rounded)
        if finite or not downward:
            rounded = np.where(is_finite & (rounded < -self.largest), -self.largest, rounded)
        return np.asarray(rounded)

    def flush(self, values: Array) -> Array:
        """Replaces what is subnormal in this format by zero of the same sign."""
        return np.asarray(values * (np.abs(values) >= 2.0**self.least_exponent))


F32 = Format.of(np.float32)
TF32 = Format(F32.dtype, 10, F32.least_exponent, (2 - 2.0**-10) * 2.0**127)
FORMATS = {
    "f64": Format.of(np.float64),
    "f32": F32,
    "tf32": TF32,
    "f16": Format.of(np.float16),
    "bf16": Format.of(ml_dtypes.bfloat16),
    "e4m3": Format.of(ml_dtypes.float8_e4m3fn),
    "e5m2": Format.of(ml_dtypes.float8_e5m2),
    "e2m3": Format.of(ml_dtypes.float6_e2m3fn),
    "e3m2": Format.of(ml_dtypes.float6_e3m2fn),
    "e2m1": Format.of(ml_dtypes.float4_e2m1fn),
    "ue8m0": Format.of(ml_dtypes.float8_e8m0fnu),
}


def to_odd(nearest: Array, error: Array) -> Array:
    """Turns float64 results that are off by `error` into results rounded to odd."""
    is_even = nearest.view(np.uint64) & 1 == 0
    neighbour = np.nextafter(nearest, np.copysign(np.inf, error))
    return np.where(is_even & (np.abs(error) > 0), neighbour, nearest)


def sum_to_odd(a: Array, b: Array, rounding: str = "rn") -> Array:
    """The sum of two float64 arrays, rounded to odd. `rounding` decides the sign of a zero."""
    total = -(-a - b) if rounding == "rm" else a + b
    shifted = total - a
    return to_odd(total, (a - (total - shifted)) + (b - shifted))


def saturate(values: Array) -> Array:
    """Clamps to [0, 1], with NaN and -0 becoming 0."""
    return np.where(values > 0, np.minimum(values, 1), 0)


def relu(values: Array) -> Array:
    return np.where(values <= 0, 0, values)
