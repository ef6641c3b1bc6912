"""The float64 operations that NumPy lacks: fused multiply-add, and directed rounding."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from tilewright.sim.isa.elementwise import Function
from tilewright.sim.ptx.types import Array

# For each operation, a number with the sign of the exact result minus the rounded one, `r`.
_ERRORS: dict[str, Callable[..., Fraction]] = {
    "add": lambda r, a, b: a + b - r,
    "sub": lambda r, a, b: a - b - r,
    "mul": lambda r, a, b: a * b - r,
    "fma": lambda r, a, b, c: a * b + c - r,
    "div": lambda r, a, b: a / b - r,
    "rcp": lambda r, a: 1 / a - r,
    "sqrt": lambda r, a: a - r * r,
}


@functools.cache
def _libm_fma() -> np.ufunc:
    function = ctypes.CDLL(ctypes.util.find_library("m")).fma
    function.restype, function.argtypes = ctypes.c_double, [ctypes.c_double] * 3
    return np.frompyfunc(function, 3, 1)


def fma(a: Array, b: Array, c: Array) -> Array:
    return np.asarray(_libm_fma()(a, b, c), np.float64)


def directed(name: str, nearest: Function, rounding: str) -> Function:
    """An operation rounded toward zero, down or up, given the one that rounds to nearest."""

    def correct(result: float, *sources: float) -> float:
        divides_by_zero = name in ("div", "rcp") and sources[-1] == 0
        if math.isnan(result) or divides_by_zero or not all(map(math.isfinite, sources)):
            return result
        toward = {"rz": 0.0, "rm": -math.inf, "rp": math.inf}[rounding]
        if math.isinf(result):
            return math.nextafter(result, toward)
        error = _ERRORS[name](Fraction(result), *map(Fraction, sources))
        if error and (error > 0) == (toward > result) and result != toward:
            return math.nextafter(result, toward)
        return result

    def function(*sources: Array) -> Array:
        results = nearest(*sources)
        if rounding == "rm" and name in ("add", "sub", "fma"):  # An exact zero is then negative.
            mirrored = [-s if i != 1 or name != "fma" else s for i, s in enumerate(sources)]
            results = -nearest(*mirrored)
        rows = zip(results.tolist(), *(source.tolist() for source in sources), strict=True)
        return np.array([correct(*row) for row in rows])

    return function
