"""Fills a call's new tensors, so that what a kernel leaves unwritten cannot pass for a result.

An allocator hands back the memory that was freed last, which often holds the right values.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from tilewright.runtime import driver
from tilewright.runtime.binding import Arguments
from tilewright.runtime.frameworks import Allocator
from tilewright.runtime.views import host_bytes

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
        byte = _INTEGER_BYTE if view.geometry.dtype.kind in "biu" else _NAN_BYTE
        low, high = view.span
        if view.device is None:
            host_bytes(low, high).fill(byte)
        elif high > low:
            with driver.device(view.device).current():
                driver.call("cuMemsetD8Async", low, byte, high - low, stream)
        return array
