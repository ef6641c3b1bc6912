"""Sets of a block's threads.

A set is a Python integer with one byte for each thread, so that it converts to and from a NumPy
mask by a copy, and set algebra costs no NumPy call.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from tilewright.sim.limits import WARP_THREADS, WARPGROUP_THREADS
from tilewright.sim.ptx.types import Array


def to_bits(per_thread: Array) -> int:
    """Packs an array with one byte for each thread."""
    return int.from_bytes(per_thread.tobytes(), "little")


def to_bytes(bits: int, width: int) -> Array:
    return np.frombuffer(bits.to_bytes(width, "little"), np.uint8)


def span(first: int, count: int) -> int:
    """The set of `count` consecutive threads."""
    return int.from_bytes(b"\1" * count, "little") << 8 * first


@dataclass(frozen=True, eq=False)
class Threads:
    """A set of threads in every form that is needed. `width` is a whole number of warps."""

    bits: int
    width: int
    mask: Array
    index: Array
    # Every bit of each member's byte.
    wide: int
    # Picks the members from a row: a slice where they are consecutive, which costs no copy.
    select: slice | Array
    # A bit for each thread, for the native core.
    packed: bytes

    @property
    def first(self) -> int:
        return int(self.index[0])

    def subset(self, bits: int) -> Threads:
        """Another set of the same block."""
        return threads_of(bits, self.width)

    def where(self, condition: Array) -> Threads:
        """The members for which a condition, given for all threads of the block, holds."""
        return threads_of(self.bits & to_bits(condition), self.width)

    def pick(self, members: Array) -> Threads:
        """The set of the given thread numbers."""
        mask = np.zeros(self.width, np.bool_)
        mask[members] = True
        return threads_of(to_bits(mask), self.width)

    @functools.cached_property
    def warps(self) -> tuple[int, ...]:
        return tuple(np.unique(self.index // WARP_THREADS).tolist())

    @functools.cached_property
    def leaders(self) -> Array:
        """The first member of each warp."""
        return self.index[np.unique(self.index // WARP_THREADS, return_index=True)[1]]

    @functools.cached_property
    def column(self) -> Array:
        """The members, each in a row of its own."""
        return self.index[:, None]

    @functools.cached_property
    def neighbours(self) -> int:
        """The other lanes of the members' warps."""
        return widen(self.bits, self.width, WARP_THREADS) & ~self.bits

    @functools.cached_property
    def whole_sizes(self) -> tuple[int, ...]:
        """The sizes of a warp and of a warpgroup, each if the set consists of whole ones."""
        return tuple(
            size
            for size in (WARP_THREADS, WARPGROUP_THREADS)
            if widen(self.bits, self.width, size) == self.bits and not len(self.index) % size
        )

    def groups(self, size: int) -> tuple[Threads, ...]:
        """The members, split by warp or warpgroup."""
        return _groups(self, size)

    def __reduce__(self) -> tuple[object, tuple[int, int]]:
        return threads_of, (self.bits, self.width)

    def __str__(self) -> str:
        if self.bits == widen(self.bits, self.width, WARP_THREADS):
            return _ranges("warp", np.array(self.warps))
        return f"{_ranges('thread', self.index)} ({_ranges('warp', np.array(self.warps))})"


@functools.lru_cache(maxsize=4096)
def threads_of(bits: int, width: int) -> Threads:
    mask = to_bytes(bits, width).view(np.bool_)
    index = np.flatnonzero(mask)
    is_run = len(index) > 0 and index[-1] - index[0] == len(index) - 1
    select = slice(int(index[0]), int(index[-1]) + 1) if is_run else index
    return Threads(
        bits, width, mask, index, bits * 255, select, np.packbits(mask, bitorder="little").tobytes()
    )


@functools.lru_cache(maxsize=4096)
def widen(bits: int, width: int, size: int) -> int:
    """Every thread of each group of `size` threads that has a member in `bits`."""
    groups = (span(first, size) for first in range(0, width, size))
    return sum(group for group in groups if group & bits) & span(0, width)


@functools.lru_cache(maxsize=1024)
def _groups(threads: Threads, size: int) -> tuple[Threads, ...]:
    firsts = np.unique(threads.index // size * size).tolist()
    return tuple(threads_of(threads.bits & span(first, size), threads.width) for first in firsts)


def _ranges(noun: str, numbers: Array) -> str:
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    shown = ", ".join(texts if len(texts) <= 4 else [*texts[:3], "...", texts[-1]])
    return f"{noun}{'s' if len(numbers) > 1 else ''} {shown}"
