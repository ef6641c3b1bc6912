"""An array as a launch sees it, whichever framework it comes from."""

from __future__ import annotations

import ctypes
import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.symbolic import maximum, minimum, select

Shape = tuple[int, ...]
DType = np.dtype[Any]

_spares = itertools.count()


@dataclass(frozen=True)
class Geometry:
    dtype: DType
    shape: Shape
    strides: Shape
    """In elements."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides_bytes(self) -> Shape:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)

    @property
    def reach_bytes(self) -> tuple[int, int]:
        """The offsets of its lowest byte and of the one past its highest."""
        low = high = 0
        for size, stride in zip(self.shape, self.strides, strict=True):
            low += (size - 1) * minimum(stride, 0)
            high += (size - 1) * maximum(stride, 0)
        width = select(self.size == 0, 0, self.dtype.itemsize)
        return low * width, (high + 1) * width


class Fresh(int):
    """The address of a tensor that is yet to be allocated. It is aligned, and overlaps no other."""

    number: int

    def __new__(cls, number: int) -> Fresh:
        address = super().__new__(cls)
        address.number = number
        return address


def spare_address() -> int:
    """An aligned one, far from any array's and from those given lately."""
    return 2**62 + next(_spares) % 2**15 * 2**46


@dataclass(frozen=True)
class View:
    address: int
    geometry: Geometry
    device: int | None
    """The GPU's ordinal, or None for the host."""
    writable: bool = True
    owner: object = field(default=None, repr=False, compare=False)
    """What keeps the memory alive."""
    is_copy: bool = False
    """Whether the memory is a copy of the array's, so that writes to it would be lost."""

    @property
    def span(self) -> tuple[int, int]:
        low, high = self.geometry.reach_bytes
        return self.address + low, self.address + high

    def as_numpy(self) -> NDArray[Any]:
        """A host view's memory, with no copy. It is valid for as long as the view lives."""
        geometry, (low, high) = self.geometry, self.span
        memory, offset = host_bytes(low, high), self.address - low
        return np.ndarray(geometry.shape, geometry.dtype, memory, offset, geometry.strides_bytes)


def host_bytes(low: int, high: int) -> NDArray[np.uint8]:
    return np.frombuffer(memoryview((ctypes.c_uint8 * (high - low)).from_address(low)), np.uint8)


def is_mapped(low: int, high: int) -> bool:
    """Whether this process may read and write all those bytes."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, rights = line.split()[:2]
        start, end = (int(each, 16) for each in span.split(b"-"))
        low = end if start <= low < end and rights.startswith(b"rw") else low
    return low >= high


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
