"""Checks the arrays of an operator, and brings them into the forms that its kernel takes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import numpy as np

from tilewright.errors import LaunchError
from tilewright.language.specs import Tensor
from tilewright.runtime.frameworks import Framework, framework_of
from tilewright.runtime.views import Shape, row_major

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
    def of(operator: str, name: str, array: Any, dtypes: Collection[str]) -> Operand:
        try:
            framework = framework_of(array)
            device = framework.device(array)
            stream = 0 if device is None else framework.stream_reader()(device)
            geometry = framework.view(array, stream).geometry
        except (TypeError, BufferError) as error:
            raise refusal(operator, name, str(error)) from None
        shape, strides, dtype = geometry.shape, geometry.strides, geometry.dtype.name
        if dtype not in dtypes:
            raise refusal(operator, name, f"its elements are {dtype}, and must be {either(dtypes)}")
        return Operand(
            operator, name, shape, strides, dtype, device, framework, geometry.reach_bytes[1]
        )

    @property
    def spec(self) -> Any:
        return Tensor(self.shape, self.dtype)

    def refusal(self, reason: str) -> LaunchError:
        return refusal(self.operator, self.name, reason)

    def require_shape(self, holds: object, wanted: object) -> None:
        if not holds:
            raise self.refusal(f"its shape is {self.shape}, and must be {wanted}")

    def transposed(self) -> Operand:
        """With its last two dimensions swapped."""
        assert self.strides is not None
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return self._then(methodcaller("swapaxes", -1, -2), shape, strides)

    def is_column_major(self) -> bool:
        return self.strides is not None and self.strides[-2:-1] == (1,) and self.strides[-1] != 1

    def with_contiguous_rows(self) -> Operand:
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
        kept = len(self.shape) - rank + 1
        return operand.reshaped((math.prod(self.shape[:kept]), *self.shape[kept:]))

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


def flag(operator: str, name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_):
        spelled = "an array" if hasattr(value, "__dlpack__") else repr(value)
        raise refusal(operator, name, f"it is {spelled}, and must be True or False")
    return bool(value)


def real(operator: str, name: str, value: Any, may_be_zero: bool = False) -> float:
    """A positive number that float32 can hold."""
    is_number = isinstance(value, int | float | np.integer | np.floating)
    if not (is_number and (1e-37 < value < 1e37 or (may_be_zero and value == 0))):
        kind = "zero or a positive number" if may_be_zero else "a positive number"
        raise refusal(operator, name, f"it is {value!r}, and must be {kind}")
    return float(value)
