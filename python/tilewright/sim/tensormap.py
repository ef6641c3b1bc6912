"""Tensor maps over NumPy arrays."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from tilewright.errors import LaunchError
from tilewright.sim.ptx.types import Array
from tilewright.sim.tma.descriptor import (
    INTERLEAVES,
    SWIZZLES,
    Descriptor,
    broken_rules,
    refuse,
)
from tilewright.sim.tma.fields import ELEMENTS, MAP_BYTES, Element

__all__ = ["MAP_BYTES", "TensorMap"]

# The types that a reducing copy or a fill must know. All others move as unsigned integers.
_ARITHMETIC_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "int32": "s32",
    "int64": "s64",
}


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A tensor map over an array, as an argument of `run`. Lists are ordered like its shape.

    Attributes:
        box: The elements that a copy spans in each dimension. With `corners`, the pixels of a
            column and the channels of a pixel.
        swizzle: 0, 32, 64 or 128 bytes.
        atom: The bytes that a swizzle of 128 keeps together: 16, 32 or 64.
        element: The type as PTX names it, where the array's does not tell: "tf32", or one of
            "b4x16", "b4x16_p64" and "b6x16_p32" for elements packed in an array of bytes.
        element_strides: A copy takes every nth element of each dimension.
        interleave: 0, 16 or 32 bytes: the slices of channels that a row is made of. The box and
            the coordinates then count a row in slices.
        fill_nan: Elements outside the array read as NaN instead of zero.
        corners: The lower and upper corners of an im2col map, in the spatial dimensions.
    """

    array: Array
    box: Sequence[int]
    swizzle: int = 0
    _: KW_ONLY
    atom: int = 16
    element: str | None = None
    element_strides: Sequence[int] | None = None
    interleave: int = 0
    fill_nan: bool = False
    corners: tuple[Sequence[int], Sequence[int]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.array, np.ndarray):
            raise LaunchError(f"a tensor map needs a NumPy array, not {type(self.array).__name__}")
        object.__setattr__(self, "box", _integers("box", self.box))
        refuse(list(broken_rules(self.describe(self.array.ctypes.data), outermost_first=True)))

    def encode(self, address: int) -> bytes:
        """The map's bytes, given the simulated address of the array."""
        return self.describe(address).encode()

    def describe(self, address: int) -> Descriptor:
        array, rank, element = self.array, self.array.ndim, self._element()
        steps = (1,) * rank if self.element_strides is None else self.element_strides
        steps, corners = _integers("element strides", steps), self._corners()
        broken = [
            f"the {name} is {value!r}, and must be {', '.join(map(str, some))} or {last}"
            for name, value, (*some, last) in (
                ("swizzle", self.swizzle, SWIZZLES),
                ("atom", self.atom, (16, 32, 64)),
                ("interleave", self.interleave, INTERLEAVES),
            )
            if not isinstance(value, numbers.Integral) or value not in (*some, last)
        ]
        if corners and len(self.box) != 2:
            broken.append(f"the box {self.box} of an im2col map must be its pixels and channels")
        elif not corners and len(self.box) != rank:
            broken.append(f"the box {self.box} does not have the array's rank of {rank}")
        if len(steps) != rank:
            broken.append(f"the element strides {steps} do not have the array's rank of {rank}")
        shape = list(array.shape[::-1])
        if array.size > 1 and shape[0] > 1 and (stride := array.strides[-1]) != array.itemsize:
            size = array.itemsize
            broken.append(f"the last stride is {stride} bytes, and must be one element of {size}")
        refuse(broken)
        if rank:
            size, unit = shape[0] * array.itemsize, 8 * self.interleave or element.bits
            shape[0], rest = divmod(8 * size, unit)
            if rest:
                what = "slices" if self.interleave else f".{element.name}"
                refuse([f"a row of {size} bytes is not a whole number of {what}"])
        # The stride of a dimension of one element is never used, and NumPy's may be anything.
        strides = [stride * (n > 1) for n, stride in zip(array.shape, array.strides, strict=True)]
        return Descriptor(
            element,
            address,
            tuple(shape),
            tuple(strides[-2::-1]),
            tuple(self.box[::-1]),
            steps[::-1],
            self.interleave,
            self.swizzle,
            self.atom,
            fills_nan=bool(self.fill_nan),
            corners=corners,
        )

    def _element(self) -> Element:
        size = self.array.itemsize
        if size not in (1, 2, 4, 8):
            refuse([f"an element has {size} bytes, and must have 1, 2, 4 or 8"])
        name = self.element or _ARITHMETIC_TYPES.get(self.array.dtype.name, f"u{8 * size}")
        fitting = [key for key, element in ELEMENTS.items() if -(-element.bits // 8) == size]
        if name not in fitting:
            choices = ", ".join(fitting)
            refuse([f"the element is {name!r}, and must be one of {choices} for this array"])
        return ELEMENTS[name]

    def _corners(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        if self.corners is None:
            return None
        count = max(self.array.ndim - 2, 0)
        if np.array(self.corners, object).shape != (2, count):
            refuse([f"the corners are {self.corners!r}, and must be two lists of {count}"])
        lower, upper = (_integers("corner", corner)[::-1] for corner in self.corners)
        return lower, upper


def _integers(what: str, values: Sequence[int]) -> tuple[int, ...]:
    items = np.array(values, object)
    if items.ndim != 1 or not all(isinstance(n, numbers.Integral) for n in items):
        raise LaunchError(f"a tensor map's {what} must be a list of integers, not {values!r}")
    return tuple(map(int, values))
