"""Checks the arrays of an operator, and brings them into the forms that its kernel takes."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import numpy as np

from tilewright.errors import LaunchError
from tilewright.runtime.frameworks import Framework, framework_of
from tilewright.runtime.placeholders import Recording
from tilewright.runtime.views import Fresh, Shape, View, row_major
from tilewright.symbolic import SymInt, because, maximum, minimum

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32")
FP8 = ("float8_e4m3fn", "float8_e5m2")
INDICES = ("int32", "int64")


@dataclass(frozen=True)
class Operand:
    """An argument as it will be once `steps` have been applied to it."""

    operator: str
    name: str
    shape: Shape
    strides: Shape | None
    """In elements. None if they cannot be foreseen, except that rows are contiguous."""
    dtype: str
    device: int | None
    framework: Framework
    reach_bytes: int
    """Of the argument as it was passed."""
    steps: tuple[Callable[[Any], Any], ...] = ()

    @staticmethod
    def of(operator: str, name: str, array: Any, dtypes: Collection[str] | None) -> Operand:
        try:
            framework = framework_of(array)
            device = framework.device(array)
            stream = 0 if device is None else framework.stream_reader()(device)
            geometry = framework.view(array, stream).geometry
        except (TypeError, BufferError) as error:
            raise refusal(operator, name, str(error)) from None
        shape, strides, dtype = geometry.shape, geometry.strides, geometry.dtype.name
        if dtypes is not None and dtype not in dtypes:
            raise refusal(operator, name, f"its elements are {dtype}, and must be {either(dtypes)}")
        return Operand(
            operator, name, shape, strides, dtype, device, framework, geometry.reach_bytes[1]
        )

    @staticmethod
    def optional(operator: str, name: str, array: Any, dtypes: Collection[str]) -> Operand | None:
        return None if array is None else Operand.of(operator, name, array, dtypes)

    @property
    def spec(self) -> Any:
        return Recording().allocate(self.shape, self.dtype)

    def refusal(self, reason: str) -> LaunchError:
        return refusal(self.operator, self.name, reason)

    def require_shape(self, holds: object, wanted: object) -> None:
        with because(f"the shape of `{self.name}` does not fit the others"):
            if not holds:
                raise self.refusal(f"its shape is {self.shape}, and must be {wanted}")

    def transposed(self) -> Operand:
        """With its last two dimensions swapped."""
        assert self.strides is not None
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return self._then(methodcaller("swapaxes", -1, -2), shape, strides)

    def is_column_major(self) -> bool:
        with because(f"`{self.name}` must be row-major or column-major as in the example"):
            strides = self.strides or (1,)
            return bool(strides[-1] != 1) and strides[-2:-1] == (1,)

    def with_contiguous_rows(self) -> Operand:
        with because(f"the rows of `{self.name}` must be contiguous"):
            if self.strides is None or self.strides[-1] == 1 or self.shape[-1] <= 1:
                return self
        return self._then(_contiguous, self.shape, row_major(self.shape))

    def as_vector(self, length: int) -> Operand:
        self.require_shape(self.shape == (length,), (length,))
        return self.with_contiguous_rows()

    def with_rank(self, rank: int) -> Operand:
        """With contiguous rows, and leading dimensions merged or added."""
        operand = self.with_contiguous_rows()
        if len(self.shape) == rank:
            return operand
        if len(self.shape) < rank:
            return operand.reshaped((*[1] * (rank - len(self.shape)), *self.shape))
        kept = len(self.shape) - rank + 1
        return operand.reshaped((math.prod(self.shape[:kept]), *self.shape[kept:]))

    def flattened(self) -> Operand:
        """As a contiguous vector."""
        flat = self.reshaped((math.prod(self.shape),))
        return (
            flat if self.strides == row_major(self.shape) else flat._then(_contiguous, flat.shape)
        )

    def require_writable(self, merged: slice = slice(0)) -> None:
        """Its elements lie apart, its rows are contiguous, and those dimensions act as one."""
        assert self.strides is not None
        if not math.prod(self.shape):
            return
        dims = list(zip(self.strides, self.shape, strict=True))
        outer = [dim for dim in dims[merged] if dim[1] > 1]
        ordered = sorted((abs(stride), size) for stride, size in dims if size > 1)
        fits = self.strides[-1] == 1 or self.shape[-1] == 1
        fits &= all(a[0] == b[0] * b[1] for a, b in itertools.pairwise(outer))
        fits &= all(b[0] >= a[0] * a[1] for a, b in itertools.pairwise([(1, 1), *ordered]))
        if not fits:
            raise self.refusal(f"it is written in place, which its strides {self.strides} prevent")

    def broadcasting_to(self, shape: Shape) -> Operand:
        """With that rank, if each size but the last is 1 or as given."""
        padded = (*[1] * (len(shape) - len(self.shape)), *self.shape)
        fits = len(padded) == len(shape) and padded[-1] == shape[-1]
        fits = fits and all(n in (1, size) for n, size in zip(padded, shape, strict=True))
        self.require_shape(fits, f"{shape}, where any size but the last may be 1")
        return self.with_contiguous_rows().reshaped(padded)

    def reshaped(self, shape: Shape) -> Operand:
        return self if shape == self.shape else self._then(methodcaller("reshape", shape), shape)

    def _then(
        self, step: Callable[[Any], Any], shape: Shape, strides: Shape | None = None
    ) -> Operand:
        steps = (*(self.steps or [self._storage_check()]), step)
        return dataclasses.replace(self, shape=shape, strides=strides, steps=steps)

    def _storage_check(self) -> Callable[[Any], Any]:
        """A first step, since the framework's own would read storage that has been freed."""

        def check(array: Any) -> Any:
            if not self.framework.holds(array, self.reach_bytes):
                Operand.of(self.operator, self.name, array, [self.dtype])
            return array

        return check


def _contiguous(array: Any) -> Any:
    return array.contiguous() if hasattr(array, "contiguous") else array.copy()


def apart_from(operator: str, written: str, arrays: dict[str, Any]) -> list[Any]:
    """The arrays, with a copy of each whose bytes may overlap those of the one that is written."""

    def view(name: str) -> View:
        try:
            return framework_of(arrays[name]).view(arrays[name], 0)
        except (TypeError, BufferError) as error:
            raise refusal(operator, name, str(error)) from None

    target = view(written)

    def overlaps(name: str) -> bool:
        other = view(name)
        if isinstance(target.address, Fresh) or isinstance(other.address, Fresh):
            return target.address is other.address
        starts, ends = zip(target.span, other.span, strict=True)
        with because(f"`{name}` must not overlap `{written}`"):
            return bool(maximum(*starts) < minimum(*ends))

    return [
        framework_of(x).copy(x) if name != written and x is not None and overlaps(name) else x
        for name, x in arrays.items()
    ]


def refusal(operator: str, name: str, reason: str) -> LaunchError:
    return LaunchError(f"{operator} cannot take `{name}`: {reason}")


def either(choices: Collection[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def dtype_name(operator: str, name: str, dtype: Any, allowed: Collection[str]) -> str:
    """Of a string, or of any framework's element type."""
    text = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if text not in allowed:
        raise refusal(operator, name, f"it is {text}, and must be {either(allowed)}")
    return text


def vector_beside(operator: str, like: Any, numbers: Sequence[int]) -> Any:
    """An int32 array on the device of another."""
    try:
        return framework_of(like).vector(like, numbers)
    except TypeError as error:
        raise LaunchError(f"{operator} cannot make an array: {error}") from None


def flag(operator: str, name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_):
        spelled = "an array" if hasattr(value, "__dlpack__") else repr(value)
        raise refusal(operator, name, f"it is {spelled}, and must be True or False")
    return bool(value)


def real(operator: str, name: str, value: Any, may_be_zero: bool = False) -> float:
    """A positive number that float32 can hold."""
    is_number = isinstance(value, int | float | np.integer | np.floating)
    if not is_number and hasattr(value, "requires_grad"):
        raise refusal(operator, name, "it is a tensor, and must be a number")
    if not (is_number and (1e-37 < value < 1e37 or (may_be_zero and value == 0))):
        kind = "zero or a positive number" if may_be_zero else "a positive number"
        raise refusal(operator, name, f"it is {value!r}, and must be {kind} between 1e-37 and 1e37")
    return float(value)


def whole(operator: str, name: str, value: Any, least: int = 0, most: int = 2**30) -> int:
    is_integer = isinstance(value, int | np.integer | SymInt) and not isinstance(value, bool)
    if not (is_integer and least <= value <= most):
        spelled = "an array" if hasattr(value, "__dlpack__") else repr(value)
        reason = f"it is {spelled}, and must be an integer from {least} to {most}"
        raise refusal(operator, name, reason)
    return int(value)


def one_of(operator: str, name: str, value: Any, choices: Collection[Any]) -> Any:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise refusal(operator, name, f"it is {value!r}, and must be {either(choices)}")
    return value
