"""Tells a result that differs from its reference by rounding from one that is wrong."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

_USUAL_RTOL = 1e-2
_NOISE = 1 / 6
"""The default `atol`, as a share of the scale. Products of fp8 probabilities need this much."""
_SUM_ERROR = 1 / 16
"""How far an outlier may be, as a share of the scale: a long sum in 16 bits stays within it."""
_STEP = 1 / 7
"""How far an outlier may be, as a share of its own size: a little over one step of e4m3."""
_SAMPLE = 1 << 14
_LEVELS = range(15, 257)
"""How many different values a result has if it is quantised to between four and eight bits."""
_SHORTEST_LINE = 4
_FAR_LARGER = 8
_HALF_UNDERFLOW = 2.0**-24
"""What a result of any type may have lost, beside larger values, on a way through float16."""


@dataclass(frozen=True)
class Tolerance:
    """What the caller asked for. None leaves a tolerance to the result's type and scale."""

    rtol: float | None = None
    atol: float | None = None
    max_mismatched_ratio: float | None = None
    equal_nan: bool = True
    default_atol: float = 1e-2
    """For results of about unit size or more. It shrinks with smaller ones."""
    default_ratio: float = 1e-2
    """The share of the elements that may be rounding outliers."""


def compare(actual: Any, expected: Any, tolerance: Tolerance) -> None:
    """Raises `AssertionError` unless the two agree. `testing.assert_close` gives the rules."""
    for value in (actual, expected):
        if not hasattr(value, "shape"):
            raise AssertionError(f"only arrays are compared, and one is a {type(value).__name__}")
    shape = tuple(expected.shape)
    if tuple(actual.shape) != shape:
        raise AssertionError(f"the shape is {tuple(actual.shape)}, and {shape} was expected")
    if math.prod(shape):
        with np.errstate(all="ignore"):
            _Comparison(actual, expected, tolerance).judge()


def is_blank(array: Any) -> bool:
    """Whether it holds nothing but zeros and NaN."""
    if not hasattr(array, "shape"):
        return False
    if not _is_torch(array):
        array = as_numpy(array)
    elif array.itemsize < 8:  # PyTorch has few operators for fp8 and unsigned integers.
        array = array.float()
    return not ((array != 0) & (array == array)).any()


def are_identical(first: Any, second: Any) -> bool:
    return as_numpy(first).tobytes() == as_numpy(second).tobytes()


class _Comparison:
    """Works with what NumPy and PyTorch have in common, so a GPU's tensors stay on it."""

    def __init__(self, actual: Any, expected: Any, tolerance: Tolerance) -> None:
        self.tolerance = tolerance
        self.dtypes = _dtype(actual), _dtype(expected)
        # Float64 cannot hold 64-bit integers, and PyTorch has few operators for uint64.
        is_wide = any(t.kind == "c" or (t.kind in "iu" and t.itemsize == 8) for t in self.dtypes)
        if _is_torch(actual) and _is_torch(expected) and not is_wide:
            self.xp: Any = sys.modules["torch"]
            self.arrays = [actual.detach(), expected.detach().to(actual.device)]
        else:
            self.xp, self.arrays = np, [as_numpy(actual), as_numpy(expected)]
        if any(dtype.kind == "c" for dtype in self.dtypes):
            self.arrays = [np.stack([each.real, each.imag], -1) for each in self.arrays]
            self.dtypes = _dtype(self.arrays[0]), _dtype(self.arrays[1])
        self.shape = tuple(self.arrays[0].shape)
        self.is_integer = self.dtypes[0].kind in "biu"
        self.got, self.want = map(self._rows, self.arrays)
        self.difference = self.got - self.want
        if is_wide and all(dtype.kind in "iu" for dtype in self.dtypes):
            low = [self._rows(each.astype(np.uint64) % 2**32) for each in self.arrays]
            high = [self._rows(each >> 32) for each in self.arrays]
            self.difference = (high[0] - high[1]) * 2.0**32 + (low[0] - low[1])

    def judge(self) -> None:
        xp, got, want, asked = self.xp, self.got, self.want, self.tolerance
        finite = xp.isfinite(got) & xp.isfinite(want)
        broken = ~finite & (got != want)
        if asked.equal_nan:
            broken &= ~(xp.isnan(got) & xp.isnan(want))
        self.error = xp.where(finite, abs(self.difference), 0.0)
        if not broken.any() and not self.error.any():
            return
        self.size = xp.where(finite, abs(want), 0.0)
        self._find_scale()
        self.rtol, atol = self._rtol(), self._atol(self.near_scale)
        beyond = self.wrong = broken | (self.error > atol + self.rtol * self.size)
        self.atol = atol if isinstance(atol, float) else atol.reshape(-1)[_first(beyond)]
        ratio = asked.max_mismatched_ratio
        share = asked.default_ratio if ratio is None else ratio
        self._refuse(beyond, "", share * math.prod(self.shape))
        if ratio is None:
            self._refuse(broken, ", and NaN or infinity is no rounding error")
            if beyond.any():
                self._refuse(self._far(beyond), ", some by more than rounding explains")
                self._refuse(self._lines(beyond), ", among them most of a row or column")
            if asked.atol is None and not self.is_integer:
                self._refuse_bias()
                self._refuse_zeroed_lines()

    def _find_scale(self) -> None:
        """Rounding errors follow the mean size in the whole, in a row or in a column."""
        xp, size = self.xp, self.size
        self.counted = size > 0
        if sample := _sample(size[self.counted]):
            # A mask such as -1e30 says nothing of the size of the other values.
            self.counted &= size <= min(max(1e3 * float(np.quantile(sample, 0.1)), 1e3), 1e29)
        kept = xp.where(self.counted, size, 0.0)
        self.mean = float(kept.sum()) / max(int(self.counted.sum()), 1)
        self.line_means = [kept.sum(axis) / self.counted.sum(axis).clip(min=1) for axis in (0, 1)]
        columns, rows = self.line_means
        self.scale = xp.maximum(rows[:, None], columns[None, :]).clip(min=self.mean)
        self.step = self._step()
        self.near_scale = self._near_scale(sample)

    def _step(self) -> float:
        """The size below which the result flushes to zero, if it was quantised and widened."""
        sizes = abs(self.got)[self.xp.isfinite(self.got) & (self.got != 0)]
        least = float(sizes.min()) if len(sizes) else 0.0
        return least if (sizes == 2 * least).any() else 0.0

    def _near_scale(self, sample: list[float]) -> Any:
        """Far larger values say nothing of one that shares only a row or a column with them."""
        xp, columns, rows = self.xp, self.line_means[0][None, :], self.line_means[1][:, None]
        crossed = xp.maximum(xp.minimum(rows, columns), rows * (columns / (self.mean or 1)))
        # A few rows may be small by cancellation, and keep the errors of the usual ones.
        usual = 2 * float(np.quantile(sample or [0], 0.75))
        least = max(usual, _HALF_UNDERFLOW / _NOISE, self.step / _NOISE)
        near = xp.maximum(crossed, self.size).clip(min=least)
        return xp.where(near * _FAR_LARGER < self.scale, near, self.scale)

    def _rtol(self) -> float:
        if self.tolerance.rtol is not None:
            return float(self.tolerance.rtol)
        if not self.is_integer:
            return _USUAL_RTOL
        # A reference that computes integers in floats has rounded them.
        return 4 * _resolution(self.dtypes[1])[0]

    def _atol(self, scale: Any) -> Any:
        asked = self.tolerance
        if asked.atol is not None:
            return float(asked.atol)
        if self.is_integer:
            return 0.0 if self.dtypes[1].kind in "biu" else 0.5
        if not self.mean:  # Zeros have no scale. Allow for the cancellation of unit values.
            return min(64 * _resolution(self.dtypes[0])[0], asked.default_atol)
        return (_NOISE * scale + self._underflow()).clip(max=asked.default_atol)

    def _underflow(self) -> float:
        return max(_resolution(dtype)[1] for dtype in self.dtypes)

    def _far(self, beyond: Any) -> Any:
        """The outliers that come from neither another order of sums nor a tie in rounding."""
        asked, xp = self.tolerance, self.xp
        if asked.rtol == 0 and asked.atol == 0:
            return beyond
        if self.is_integer:
            is_quantised = self.dtypes[0] in (np.int8, np.uint8)
            return beyond & (self.error > int(is_quantised))
        # Whoever asks for more digits than usual gets outliers that are as much nearer.
        strictness = min((self.rtol or _USUAL_RTOL) / _USUAL_RTOL, 1)
        limit = strictness * xp.maximum(self.scale * _SUM_ERROR, self.size * _STEP)
        far = beyond & (self.error > limit) & (self.error > 2 * self._atol(self.scale))
        levels = np.unique([*_sample(self.want.reshape(-1)), *self.want[far].tolist()])
        if len(levels) in _LEVELS and 4 * len(levels) <= math.prod(self.shape):
            got, want = (np.array(each[far].tolist()) for each in (self.got, self.want))
            steps = np.searchsorted(levels, got) - np.searchsorted(levels, want)
            is_tie = np.isin(got, levels) & (abs(steps) == 1)
            # Rare levels are missing from the sample. A step of e5m2 is a quarter at most.
            is_tie |= (np.frexp(got)[0] * 8 % 1 == 0) & (abs(got - want) <= abs(want) / 4)
            if is_tie.all():
                return far & False
        return far

    def _lines(self, beyond: Any) -> Any:
        """The outliers in rows and columns that are mostly blank, or mostly well off."""
        blank = beyond & (self.got == 0)
        found = beyond & False
        for axis, means in enumerate(self.line_means):
            if (length := beyond.shape[axis]) >= _SHORTEST_LINE:
                is_off = self.error.sum(axis) > length * means.clip(min=self.mean) * _SUM_ERROR
                is_off |= 2 * (self.error > _NOISE * self.near_scale).sum(axis) > length
                is_bad = (2 * blank.sum(axis) > length) | (is_off & (2 * beyond.sum(axis) > length))
                found |= beyond & (is_bad[:, None] if axis else is_bad[None, :])
        return found

    def _refuse_zeroed_lines(self) -> None:
        """However small a row or column is beside the others, only underflow makes it all zero."""
        flushed = max(self._underflow(), self.step, min(_HALF_UNDERFLOW, _NOISE * self.mean))
        lost = self.size > flushed
        for axis in (0, 1):
            is_bad = (self.got == 0).all(axis) & (lost.sum(axis) >= _SHORTEST_LINE)
            if is_bad.any():
                index = self._index(lost & (is_bad[:, None] if axis else is_bad[None, :]))
                raise AssertionError(
                    f"the elements differ in a whole row or column, which is zero; the first is "
                    f"at {list(index)}, where {self.arrays[1][index].item():g} was expected"
                )

    def _refuse_bias(self) -> None:
        """Rounding goes both ways, so small results that are all too large or small are wrong."""
        if count := int(self.counted.sum()):
            excess = (self.difference * self.xp.sign(self.want))[self.counted]
            bias = float(excess.mean())
            chance = 3 * float((((excess - bias) / self.mean) ** 2).sum()) ** 0.5 / count
            allowed = (2 * max(self.rtol, _USUAL_RTOL) + chance) * self.mean + self._underflow()
            if abs(bias) > allowed:
                raise AssertionError(
                    f"the elements differ by more than rounding explains: on average they are "
                    f"{1 + bias / self.mean:.3g} times the expected size, which is {self.mean:g}"
                )

    def _refuse(self, culprits: Any, reason: str, allowed: float = 0) -> None:
        if int(culprits.sum()) <= allowed:
            return
        index = self._index(culprits)
        got, want = (each[index].item() for each in self.arrays)
        got, want = (f"{x:g}" if isinstance(x, float) else x for x in (got, want))
        raise AssertionError(
            f"{int(self.wrong.sum())} of {math.prod(self.shape)} elements differ beyond "
            f"rtol={self.rtol:g} and atol={float(self.atol):.3g}{reason}; the first is at "
            f"{list(index)}, which is {got} where {want} was expected"
        )

    def _index(self, culprits: Any) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(_first(culprits), self.shape)))

    def _rows(self, array: Any) -> Any:
        if _dtype(array).kind == "b":  # A byte that nothing wrote is neither true nor false.
            array = array.view(self.xp.uint8)
        is_narrow = all(dtype.itemsize <= (2 if dtype.kind in "iu" else 4) for dtype in self.dtypes)
        wider = self.xp.float32 if is_narrow else self.xp.float64
        wide = array.to(wider) if _is_torch(array) else array.astype(wider)
        return wide.reshape(-1, next((n for n in reversed(self.shape) if n > 1), 1))


def _is_torch(array: Any) -> bool:
    return hasattr(array, "detach")


def _dtype(array: Any) -> np.dtype[Any]:
    return np.dtype(str(array.dtype).removeprefix("torch."))


def as_numpy(array: Any) -> Any:
    """Any framework's array, on the host."""
    if not _is_torch(array):
        return np.asarray(array.get() if hasattr(array, "get") else array)
    flat = array.detach().resolve_conj().resolve_neg().cpu().contiguous().flatten()
    data = flat.as_strided(flat.shape, (1,)).view(sys.modules["torch"].uint8).numpy()
    return data.view(_dtype(array)).reshape(tuple(array.shape))


def _resolution(dtype: np.dtype[Any]) -> tuple[float, float]:
    """A float type's step at one, and its step at zero. Integers have neither."""
    if dtype.kind in "biu":
        return 0, 0
    info = ml_dtypes.finfo(dtype)
    return float(info.eps), float(info.smallest_subnormal)


def _sample(flat: Any) -> list[float]:
    # An odd step does not keep to a few columns of a tile.
    return flat[:: len(flat) // _SAMPLE | 1].tolist()


def _first(mask: Any) -> int:
    return int((mask.reshape(-1) * 1).argmax())
