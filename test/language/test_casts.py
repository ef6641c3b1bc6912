"""Conversions, against a reference that rounds exact values once."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import tilewright.language as T

INTEGERS = [T.int8, T.uint8, T.int16, T.uint16, T.int32, T.uint32, T.int64, T.uint64]
NARROW_FLOATS = [T.float8_e4m3fn, T.float8_e5m2, T.float16, T.bfloat16]
TYPES = [T.bool, *INTEGERS, *NARROW_FLOATS, T.float32, T.float64]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def ladder(dtype):
    """The finite values of a narrow float from zero up, then the step at which it overflows."""
    values = np.arange(1 << dtype.bits - 1).astype(f"u{dtype.bytes}").view(dtype.numpy)
    values = values.astype(np.float64)
    finite = values[np.isfinite(values)]
    return np.append(finite, 2 * finite[-1] - finite[-2])


def to_narrow_float(values, dtype):
    steps = ladder(dtype)
    middles, wide = (steps[1:] + steps[:-1]) / 2, values.astype(np.float64)
    if values.dtype.kind in "iu" and values.itemsize == 8:
        middles, sizes = middles.astype(object), np.array([abs(v) for v in values.tolist()], object)
    else:
        sizes = np.nan_to_num(abs(wide))
    below, above = (np.searchsorted(middles, sizes, side) for side in ("left", "right"))
    steps[-1] = steps[-2] if dtype.is_fp8 else np.inf
    rounded = np.copysign(steps[np.where(below % 2, above, below)], wide)
    return np.where(np.isnan(wide), np.nan, rounded)


def expected(values, dtype):
    if values.dtype == dtype.numpy:
        return values
    if dtype in NARROW_FLOATS:
        return to_narrow_float(values, dtype)
    if values.dtype.kind in "iub" or dtype is T.bool or dtype.is_float:
        exact = values if values.dtype.kind in "iub" else values.astype(np.float64)
        return exact.astype(dtype.numpy)
    least, greatest = dtype.limits
    wide = np.trunc(np.nan_to_num(values.astype(np.float64)))
    inside = np.where((least <= wide) & (wide < float(greatest + 1)), wide, 0).astype(dtype.numpy)
    inside[wide < least], inside[wide >= float(greatest + 1)] = least, greatest
    return inside


def assert_converted(got, values, dtype):
    want = expected(values, dtype)
    assert got.dtype == dtype.numpy
    if dtype.is_float:
        got, want = got.astype(np.float64), want.astype(np.float64)
        signs = ~np.isnan(want)
        np.testing.assert_array_equal(np.signbit(got[signs]), np.signbit(want[signs]), dtype)
    np.testing.assert_array_equal(got, want, dtype)


def every_value(dtype):
    return np.arange(1 << dtype.bits).astype(f"u{dtype.bytes}").view(dtype.numpy)


def awkward_values(dtype):
    """Those on and beside the ties and limits of every other type."""
    random = np.random.default_rng(1)
    ties = [Fraction(2**power) * (1 + Fraction(odd, 2**digits)) for power in range(-26, 65, 3)
            for digits in (3, 4, 8, 11, 24, 53) for odd in (1, 3)]  # fmt: skip
    ties += [Fraction(n) for n in (0, 448, 464, 57344, 61440, 65504, 65520)]
    ties += [Fraction(2**bits) for bits in (7, 8, 15, 16, 31, 32, 63, 64)]
    ties += [-tie for tie in ties]
    if dtype.is_float:
        near = np.array([*map(float, ties), math.inf, -math.inf, math.nan, 1e-45], dtype.numpy)
        return np.concatenate([near, np.nextafter(near, np.inf), np.nextafter(near, -np.inf)])
    numbers = {int(tie) + step for tie in ties for step in (-1, 0, 1)}
    chosen = np.array(sorted(n for n in numbers if dtype.holds(n)), dtype.numpy)
    return np.append(chosen, random.integers(*dtype.limits, 200, dtype.numpy))


@pytest.mark.parametrize("source", TYPES)
def test_scalars_convert_to_every_type(apply, source):
    values = every_value(source) if source.bits <= 16 else awkward_values(source)
    results = apply(lambda x: tuple(T.cast(x, dtype) for dtype in TYPES), values)
    for got, dtype in zip(results, TYPES, strict=True):
        assert_converted(got, values, dtype)


@pytest.mark.parametrize("source", [T.int8, *NARROW_FLOATS])
def test_copies_convert_as_scalars_do(launch, source):
    values = np.resize(every_value(source), max(2048, 1 << source.bits))
    targets = [T.int8, *NARROW_FLOATS, T.float32]
    with T.Builder() as builder:
        x = builder.tensor("x", len(values), source)
        outputs = [T.empty(len(values), dtype) for dtype in targets]
        with T.Kernel(len(values) // 2048) as block:
            tile = T.alloc_fragment(2048, source)
            T.copy(x[block * 2048], tile)
            for output in outputs:
                T.copy(tile, output[block * 2048])
        builder.returns(*outputs)
    for got, dtype in zip(launch(builder.finish(), values), targets, strict=True):
        assert_converted(got, values, dtype)


@pytest.mark.parametrize("source", [T.int64, T.float64])
@pytest.mark.parametrize("dtype", TYPES)
def test_constants_convert_as_run_time_values_do(source, dtype):
    values = awkward_values(source)
    folded = [T.cast(value, dtype).number for value in values.tolist()]
    assert_converted(np.array(folded, dtype.numpy), values, dtype)


def test_the_reference_agrees_with_numpy_where_that_rounds_once():
    values = awkward_values(T.float32)
    for dtype, numpy in ((T.float16, np.float16), (T.bfloat16, ml_dtypes.bfloat16)):
        assert_converted(values.astype(numpy), values, dtype)


def test_reinterpret_keeps_the_bits(apply):
    values = awkward_values(T.float32)
    bits, back = apply(
        lambda x: (T.reinterpret(x, T.uint32), T.reinterpret(T.float32, T.reinterpret(x, "int32"))),
        values,
    )
    assert bits.tobytes() == back.tobytes() == values.tobytes()
