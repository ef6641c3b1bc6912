"""Buffers that take turns in the same bytes of shared memory.

What one of them left there is no contents for the next. The source line of an access tells which
buffers it can mean, and each byte remembers those of its last write. Sets of buffers are bit masks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilewright.sim.machine.op import Op
from tilewright.sim.ptx.types import Array
from tilewright.sim.report import Label, SourceLine

if TYPE_CHECKING:
    from tilewright.sim.program import Program

_BITS = 32
_BARRIERS = ("bar", "mbarrier")
_STORES = ("st", "atom", "red", "cp")


class Reuse:
    """Those of one block. An empty set means that nothing is known."""

    def __init__(self, buffers: Sequence[Label], program: Program, size_bytes: int) -> None:
        self._ops, pool_start = program.ops, program.dynamic_offset
        self._readers: dict[SourceLine, int] = {}
        self._writers: dict[SourceLine, int] = {}
        self._holders, self._last, self._times = np.zeros((3, size_bytes), np.uint32)
        # Time counts writes.
        self._now = 0
        self._last_written: dict[int, int] = {}
        for number, label in enumerate(buffers):
            bit = 1 << number % _BITS
            self._holders[pool_start + label.start :][: label.size_bytes] |= bit
            for masks, lines in (self._readers, label.read_at), (self._writers, label.written_at):
                for line in lines:
                    masks[line] = masks.get(line, 0) | bit

    @staticmethod
    def of(labels: Sequence[Label], program: Program, size_bytes: int) -> Reuse | None:
        """None if no two buffers overlap."""
        buffers = sorted((each for each in labels if each.space == "shared"), key=lambda b: b.start)
        if all(a.start + a.size_bytes <= b.start for a, b in itertools.pairwise(buffers)):
            return None
        return Reuse(buffers, program, size_bytes)

    def record_write(self, op: Op, starts: Array, width: int) -> None:
        meant = self._meant(self._writers, op, starts, width)
        self._now += 1
        _rows(self._last, width)[starts], _rows(self._times, width)[starts] = meant, self._now
        self._last_written.update(dict.fromkeys(_members(meant), self._now))

    def stale(self, op: Op, starts: Array, width: int, updates: bool) -> Array | None:
        """Flags any bytes that another buffer left in the one that `op` reads or updates."""
        meant = self._meant(self._writers if updates else self._readers, op, starts, width)
        last, times = (_rows(masks, width)[starts] for masks in (self._last, self._times))
        foreign = np.asarray((meant != 0) & (last != 0) & (meant & last == 0))
        if not foreign.any():
            return None
        early = [bit for bit in _members(meant) if self._may_precede(op, bit)]
        since = min((self._last_written.get(bit, 0) for bit in early), default=math.inf)
        stale = np.asarray(foreign & (times < since))
        return stale if stale.any() else None

    def _may_precede(self, op: Op, bit: int) -> bool:
        """Whether `op` may read an earlier buffer, though its line reads this buffer.

        LLVM may give a load the line that uses its value. If so, the code goes on with the barrier
        between the two buffers, the buffer's first write, and the line's own read.
        """
        if not op.opcode.startswith("ld"):
            return False
        has_barrier = is_written = False
        for later in itertools.islice(self._ops, op.index + 1, None):
            line = later.source[0] if later.source else None
            has_barrier |= later.opcode.startswith(_BARRIERS)
            if line is None:
                continue
            if later.opcode.startswith(_STORES) and self._writers.get(line, 0) & bit:
                if not has_barrier:
                    return False
                is_written = True
            elif is_written and line == op.source[0]:
                return True
        return False

    def _meant(self, masks: dict[SourceLine, int], op: Op, starts: Array, width: int) -> Array:
        mask = masks.get(op.source[0], 0) if op.source else 0
        return np.asarray(_rows(self._holders, width)[starts] & np.uint32(mask))


def _members(masks: Array) -> list[int]:
    union = int(np.bitwise_or.reduce(masks, axis=None))
    return [1 << number for number in range(union.bit_length()) if union >> number & 1]


def _rows(masks: Array, width: int) -> Array:
    shape = (len(masks) - width + 1, width)
    return np.ndarray(shape, masks.dtype, masks.data, strides=(masks.itemsize,) * 2)
