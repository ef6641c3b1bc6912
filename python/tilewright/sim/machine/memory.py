"""Memories, and the generic address space that holds them all."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tilewright.sim import _core
from tilewright.sim.check.shadow import Shadow
from tilewright.sim.fresh import Fresh
from tilewright.sim.ptx.types import Array

if TYPE_CHECKING:
    from tilewright.sim.check.reuse import Reuse
    from tilewright.sim.machine.block import Block
    from tilewright.sim.machine.registers import Origin

# Each memory or argument has a slot of the address space to itself, so that a stray address is
# out of bounds instead of landing in a neighbour.
SLOT_BITS = 38
SPACE_BASE = {
    "generic": 0,
    "global": 0,
    "shared": 1 << SLOT_BITS,
    "shared::cluster": 1 << SLOT_BITS,
    "local": 2 << SLOT_BITS,
    "param": 3 << SLOT_BITS,
    "const": 4 << SLOT_BITS,
}
# Functions have addresses from here on, at which there is no memory.
CODE = 6 << SLOT_BITS
# The driver gives a cooperative launch this memory, where its blocks count their arrivals.
GRID_WORKSPACE = 7 << SLOT_BITS
FIRST_GLOBAL_SLOT = 8
# As on the hardware, a shared address carries its block's rank in the cluster.
RANK_SHIFT = 24
# Unwritten memory reads as NaN in every float format that has one.
UNWRITTEN_BYTE = 0xFF

# Takes the host addresses of some rows, and their width in bytes.
Pager = Callable[[Array, int], None]


def rank_of(address: int) -> int:
    """The rank of the block that a shared address belongs to."""
    return address >> RANK_SHIFT & 0xFF


def with_rank(address: int, rank: int) -> int:
    """The same place in another block's shared memory."""
    return address + (rank - rank_of(address) << RANK_SHIFT)


def global_address(slot: int) -> int:
    """The middle of a slot, so that addresses on both sides of an array still name it."""
    return (FIRST_GLOBAL_SLOT + slot << SLOT_BITS) + (1 << SLOT_BITS - 1)


@dataclass(eq=False)
class Region:
    """Bytes of one memory. Views of a host array that overlap share one region."""

    space: str
    data: Array
    describe: Callable[[int], str]
    shadow: Shadow | None = None
    # A flag for each byte that holds no defined value; None where all bytes always do.
    undefined: Array | None = None
    owner: Block | None = None
    reuse: Reuse | None = None
    # The array from byte `fresh_start` on, if it started with no contents.
    fresh: Fresh | None = None
    fresh_start: int = 0
    pager: Pager | None = None
    # Where undefined values that were stored came from, if there is no shadow to say.
    origins: dict[int, Origin] = field(default_factory=dict)
    _rows: dict[tuple[bool, int], Array] = field(default_factory=dict)

    @staticmethod
    def unwritten(space: str, size_bytes: int, describe: Callable[[int], str]) -> Region:
        data = np.full(size_bytes, UNWRITTEN_BYTE, np.uint8)
        shadow = None if space == "local" else Shadow(size_bytes)
        return Region(space, data, describe, shadow, np.ones(size_bytes, np.bool_))

    @functools.cached_property
    def host_address(self) -> int:
        return int(self.data.ctypes.data)

    def detach(self) -> None:
        """From now on works on a copy of the bytes, which still counts as lying where they do."""
        self.host_address, self.data, self._rows = self.host_address, self.data.copy(), {}

    def rows(self, width: int, flags: bool = False) -> Array:
        """A view whose row i is the `width` bytes, or their flags, from offset i on."""
        if (flags, width) not in self._rows:
            base = self.undefined if flags else self.data
            assert base is not None
            shape = (max(len(base) - width + 1, 0), width)
            self._rows[flags, width] = np.ndarray(shape, base.dtype, base.data, strides=(1, 1))
        return self._rows[flags, width]


@dataclass(frozen=True)
class Window:
    """Addresses from `low` up to `high` are valid, and `origin` is that of the region's byte 0."""

    name: str
    region: Region
    origin: int
    low: int
    high: int
    is_writable: bool = True
    # For a strided view, a flag for each byte from `low` on: whether it is in an element.
    elements: Array | None = None

    def strays(self, addresses: Array, width: int) -> Array:
        """Which rows of bytes, all between `low` and `high`, reach between the elements."""
        if self.elements is None:
            return np.zeros(len(addresses), np.bool_)
        return np.asarray(~_core.take_rows(self.elements, addresses - self.low, width).all(axis=1))
