"""Where the elements of a shared buffer lie."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .layout import Shape

SWIZZLE_SPANS_BYTES = (128, 64, 32)
CHUNK_BYTES = 16
"""A swizzle moves chunks of this size."""
PATTERN_ROWS = 8
"""A swizzle pattern repeats after this many rows."""


@dataclass(frozen=True)
class SharedLayout:
    """Row-major, or cut into swizzled panels of `swizzle_bytes` along the last dimension.

    Each panel holds all rows of the last two dimensions, rounded up to whole patterns.
    """

    shape: Shape
    element_bytes: int
    swizzle_bytes: int = 0
    slot_bytes: int = 1
    """Entries of the first dimension start at multiples of this."""

    @property
    def panel_width(self) -> int:
        """Elements in one row of a panel."""
        return self.swizzle_bytes // self.element_bytes if self.swizzle_bytes else self.shape[-1]

    @property
    def panel_bytes(self) -> int:
        return -(-self.shape[-2] // PATTERN_ROWS) * PATTERN_ROWS * self.swizzle_bytes

    @property
    def strides_bytes(self) -> Shape:
        """The step of each dimension, within a panel and before the swizzle."""
        strides, size, outer = [], self.element_bytes, self.shape
        if self.swizzle_bytes:
            strides = [self.element_bytes, self.swizzle_bytes]
            size, outer = self.panel_bytes * (self.shape[-1] // self.panel_width), self.shape[:-2]
        for dim in reversed(range(len(outer))):
            strides.append(size if dim else -(-size // self.slot_bytes) * self.slot_bytes)
            size *= outer[dim]
        return tuple(reversed(strides))

    @property
    def size_bytes(self) -> int:
        if self.swizzle_bytes and len(self.shape) == 2:
            return self.panel_bytes * (self.shape[-1] // self.panel_width)
        return self.shape[0] * self.strides_bytes[0] if self.shape else self.element_bytes

    @property
    def alignment_bytes(self) -> int:
        """Patterns start aligned, and so does anything large enough for TMA to move."""
        plain = 128 if math.prod(self.shape) * self.element_bytes >= CHUNK_BYTES else CHUNK_BYTES
        return max(plain, PATTERN_ROWS * self.swizzle_bytes)

    @property
    def swizzle_mask(self) -> int:
        """The address bits that are XORed with those three places higher."""
        return max(self.swizzle_bytes - CHUNK_BYTES, 0)

    def offset_bytes(self, index: Shape) -> int:
        offset = 0
        if self.swizzle_bytes:
            panel, column = divmod(index[-1], self.panel_width)
            offset, index = panel * self.panel_bytes, (*index[:-1], column)
        offset += sum(i * stride for i, stride in zip(index, self.strides_bytes, strict=True))
        return offset ^ (offset >> 3 & self.swizzle_mask)

    def index_at(self, offset_bytes: int) -> Shape:
        """The element that holds this byte."""
        rest, index = offset_bytes ^ (offset_bytes >> 3 & self.swizzle_mask), []
        panel = 0
        for dim, stride in enumerate(self.strides_bytes):
            if self.swizzle_bytes and dim == len(self.shape) - 2:
                panel, rest = divmod(rest, self.panel_bytes)
            position, rest = divmod(rest, stride)
            index.append(position)
        if panel:
            index[-1] += panel * self.panel_width
        return tuple(index)
