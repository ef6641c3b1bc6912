"""Buffers that take turns in the same bytes of shared memory.

What one of them left there is no contents for the next. The source line of an access tells which
buffers it can mean, and each byte remembers those of its last write. Sets of buffers are bit masks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tilewright.sim.machine.op import Op
from tilewright.sim.ptx.types import Array
from tilewright.sim.report import Label, SourceLine

_BITS = 32


class Tenants:
    """Those of one block. An empty set means that nothing is known."""

    def __init__(self, buffers: Sequence[Label], pool_start: int, size_bytes: int) -> None:
        self._readers: dict[SourceLine, int] = {}
        self._writers: dict[SourceLine, int] = {}
        self._holders, self._last, self._times = np.zeros((3, size_bytes), np.uint32)
        # Time counts writes. A buffer that no line writes is taken to have moved in just now.
        self._now = 0
        self._moved_in: dict[int, float] = {}
        for number, label in enumerate(buffers):
            bit = 1 << number % _BITS
            self._moved_in[bit] = 0 if label.written_at else math.inf
            self._holders[pool_start + label.start :][: label.size_bytes] |= bit
            for masks, lines in (self._readers, label.read_at), (self._writers, label.written_at):
                for line in lines:
                    masks[line] = masks.get(line, 0) | bit

    @staticmethod
    def of(labels: Sequence[Label], pool_start: int, size_bytes: int) -> Tenants | None:
        """None if no two buffers overlap."""
        buffers = sorted((each for each in labels if each.space == "shared"), key=lambda b: b.start)
        if all(a.start + a.size_bytes <= b.start for a, b in itertools.pairwise(buffers)):
            return None
        return Tenants(buffers, pool_start, size_bytes)

    def move_in(self, op: Op, starts: Array, width: int) -> None:
        meant = self._meant(self._writers, op, starts, width)
        self._now += 1
        _rows(self._last, width)[starts], _rows(self._times, width)[starts] = meant, self._now
        self._moved_in.update(dict.fromkeys(_members(meant), self._now))

    def strangers(self, op: Op, starts: Array, width: int) -> Array:
        """A flag for each byte that another buffer wrote before the one that `op` reads moved in.

        LLVM may give a load the line that uses its value, and that line may read the next tenant.
        Such a load still comes before the next tenant's first write.
        """
        meant = self._meant(self._readers, op, starts, width)
        last, times = (_rows(masks, width)[starts] for masks in (self._last, self._times))
        since = min((self._moved_in[bit] for bit in _members(meant)), default=0)
        return np.asarray((meant != 0) & (last != 0) & (meant & last == 0) & (times < since))

    def _meant(self, masks: dict[SourceLine, int], op: Op, starts: Array, width: int) -> Array:
        mask = masks.get(op.source[0], 0) if op.source else 0
        return np.asarray(_rows(self._holders, width)[starts] & np.uint32(mask))


def _members(masks: Array) -> list[int]:
    union = int(np.bitwise_or.reduce(masks, axis=None))
    return [1 << number for number in range(union.bit_length()) if union >> number & 1]


def _rows(masks: Array, width: int) -> Array:
    shape = (len(masks) - width + 1, width)
    return np.ndarray(shape, masks.dtype, masks.data, strides=(masks.itemsize,) * 2)
