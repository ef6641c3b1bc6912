"""Fills a call's new tensors, so that what a kernel leaves unwritten cannot pass for a result.

An allocator hands back the memory that was freed last, which often holds the right values.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from tilewright.runtime import driver
from tilewright.runtime.binding import Arguments
from tilewright.runtime.frameworks import Allocator
from tilewright.runtime.views import DType, host_bytes

_NAN_BYTE = 0xFF
_INTEGER_BYTE = 0xA5
"""All bits set would be -1, which is often the right value."""


def poisoning(arguments: Arguments) -> Arguments:
    """The same call, with allocators that fill what they make."""
    bound = arguments.bound
    allocators: dict[str, Allocator] = {
        name: Poisoner(allocator, arguments) for name, allocator in bound.allocators.items()
    }
    return dataclasses.replace(arguments, bound=dataclasses.replace(bound, allocators=allocators))


@dataclasses.dataclass(frozen=True)
class Poisoner:
    allocator: Allocator
    arguments: Arguments

    def __call__(self) -> Any:
        array, stream = self.allocator(), self.arguments.stream
        view = self.arguments.bound.framework.view(array, stream)
        byte, (low, high) = _byte(view.geometry.dtype), view.span
        if view.device is None:
            host_bytes(low, high).fill(byte)
        elif high > low:
            with driver.device(view.device).current():
                driver.call("cuMemsetD8Async", low, byte, high - low, stream)
        return array


def leftovers(array: np.ndarray) -> np.ndarray:
    """Where an array still holds its poison, for the types in which no result looks the same."""
    dtype = array.dtype
    data = np.ascontiguousarray(array).view(np.uint8).reshape(*array.shape, dtype.itemsize)
    is_distinct = dtype.kind == "b" or dtype.itemsize >= (4 if dtype.kind in "iu" else 2)
    return (data == _byte(dtype)).all(-1) & is_distinct


def _byte(dtype: DType) -> int:
    return _INTEGER_BYTE if dtype.kind in "biu" else _NAN_BYTE
