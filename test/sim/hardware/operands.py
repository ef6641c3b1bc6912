"""Inputs for scalar instructions: every pair of awkward values, then random ones."""

import ml_dtypes
import numpy as np

COUNT = 2048
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
_FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
_AWKWARD = 32


def bits_of(name):
    if name in ("pred", "count", "tf32"):
        return 32
    if name.endswith("x2"):
        return 2 * bits_of(name[:-2])
    return 8 if name in _FP8 else int(name.lstrip("subf"))


def _awkward_floats(dtype):
    info = ml_dtypes.finfo(dtype)
    tiny, least, most = float(info.smallest_normal), float(info.smallest_subnormal), float(info.max)
    sizes = [0, 1, 0.5, 1.5, 2.5, 1 + float(info.eps), tiny, tiny - least, least, most, np.inf]
    rest = [np.nan, 448, 464, 480, 65519, 65520, 2**31, -(2**31), 2**63, 2**-10]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *(-np.array(sizes)), *rest]).astype(dtype)


def _awkward_integers(bits):
    top = 1 << bits - 1
    edges = [0, 1, 2, 3, 7, 127, 128, 255, 256, 32767, 32768, 65535, 2**24 + 1, 2**31, top - 1, top]
    return np.array([v % (2 * top) for edge in edges for v in (edge, ~edge)], f"u{bits // 8}")


def operand(name, slot):
    """The bits of the operand at a position, widened to 64."""
    random = np.random.RandomState(slot)
    if name in ("pred", "count"):
        values = random.randint(0, 2 if name == "pred" else 70, COUNT)
        return np.where(random.rand(COUNT) < 0.02, values * 67, values).astype(np.uint64)
    if name.endswith("x2"):
        low, high = operand(name[:-2], slot), np.roll(operand(name[:-2], slot), COUNT // 2)
        return low | high << bits_of(name) // 2
    size = bits_of(name) // 8
    values = np.frombuffer(random.bytes(COUNT * size), f"u{size}").copy()
    awkward = _awkward_integers(8 * size)
    if name in FLOATS:
        awkward = _awkward_floats(FLOATS[name]).view(values.dtype)
        ordinary = np.ldexp(random.uniform(-1, 1, COUNT), random.randint(-8, 10, COUNT))
        values[-COUNT // 4 :] = ordinary[: COUNT // 4].astype(FLOATS[name]).view(values.dtype)
    pairs = np.arange(_AWKWARD**2)
    picks = (pairs // _AWKWARD, pairs % _AWKWARD, random.randint(0, _AWKWARD, len(pairs)))
    values[: len(pairs)] = awkward[picks[min(slot, 2)]]
    return values.astype(np.uint64)


def canonical(name, results):
    """Results in their own width, with every NaN the same: payloads are not modelled."""
    values = results.astype(f"u{max(bits_of(name) // 8, 1)}")
    dtype = (FLOATS | _FP8 | {"tf32": np.float32}).get(name.removesuffix("x2"))
    if dtype is not None:
        parts = values.view(f"u{np.dtype(dtype).itemsize}")
        with np.errstate(invalid="ignore"):
            parts[np.isnan(parts.view(dtype))] = np.iinfo(parts.dtype).max
    return values
