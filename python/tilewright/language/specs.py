"""Annotations that declare the parameters of a function."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .buffers import Size
from .dtypes import DType, float32, int64
from .places import refusal
from .scalars import integer

MAX_RANK = 16
MAX_ELEMENTS = 2**62


def sizes_from(shape: Any, what: str, least: int = 0) -> tuple[Size, ...]:
    """A shape, where one size stands for one dimension."""
    given = shape if isinstance(shape, tuple | list) else (shape,)
    if len(given) > MAX_RANK:
        raise refusal(f"{what} has {len(given)} dimensions, and the most is {MAX_RANK}")
    sizes = tuple(integer(size, f"a size in {what}") for size in given)
    for size in sizes:
        if isinstance(size, int) and not least <= size <= MAX_ELEMENTS:
            raise refusal(f"{what} cannot have a size of {size}")
    return sizes


@dataclass(frozen=True, eq=False)
class TensorSpec:
    shape: tuple[Size, ...]
    dtype: DType
    strides: tuple[Size, ...] | None = None

    @staticmethod
    def of(shape: Any, dtype: object, strides: Any) -> TensorSpec:
        dtype = int64 if dtype is ptr else dtype
        sizes = sizes_from(shape, "a tensor's shape")
        steps = None if strides is None else sizes_from(strides, "a tensor's strides")
        if steps is not None and len(steps) != len(sizes):
            raise refusal(f"a tensor of {len(sizes)} dimensions cannot have {len(steps)} strides")
        return TensorSpec(sizes, DType(dtype), steps)


class _Annotation(type):
    """Lets `X[a, b]` mean `X(a, b)`."""

    def __getitem__(cls, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else ()
        are_arguments = parts and (isinstance(key[0], tuple | list) or isinstance(key[-1], str))
        return cls(*key) if are_arguments else cls(key)


class Tensor(metaclass=_Annotation):
    """`T.Tensor(shape, dtype)` declares a row-major tensor in device memory.

    With `data`, which is another buffer's, it is a view of that buffer instead.
    """

    def __new__(
        cls, shape: Any, dtype: object = float32, data: Any = None, strides: Any = None
    ) -> Any:
        if data is None:
            return TensorSpec.of(shape, dtype, strides)
        from .allocation import view

        if strides is not None:
            raise refusal("a view of another buffer is row-major, so it takes no strides")
        return view(data, shape, dtype)


class StridedTensor(metaclass=_Annotation):
    """`T.StridedTensor(shape, strides, dtype)` declares a tensor with strides in elements."""

    def __new__(cls, shape: Any, strides: Any, dtype: object = float32) -> Any:
        return TensorSpec.of(shape, dtype, strides)


class ptr:
    """Marks a parameter as a tensor whose shape `T.match_buffer` gives later.

    As the element type of a tensor, it is the `int64` of an address.
    """


class Ref:
    """Marks a parameter of a macro as the caller's variable or element, not its value."""

    def __class_getitem__(cls, dtype: object) -> type[Ref]:
        return cls
