"""How far registers and shuffles can take a reduction."""

from __future__ import annotations

import math

from tilewright_ir.layout import Digit, Layout
from tilewright_ir.targets import WARP_THREADS

from ..records import record
from .structure import Threads


@record
class Split:
    lane_masks: tuple[int, ...]
    """One butterfly shuffle for each."""
    groups: int
    """How many partial results are left along the axis. One means that it is finished."""
    partial_layout: Layout
    """The layout of the partial results, which keep the axis."""


def split_digits(layout: Layout, axis: int, threads: Threads) -> Split:
    """Shuffles reach the thread digits along `axis` that are bits of the lane number."""
    return _split(layout, axis, math.gcd(WARP_THREADS, threads.first))


def split_in_threads(layout: Layout, axis: int) -> Split:
    """With no shuffles, each thread along `axis` is left with a partial result."""
    return _split(layout, axis, 1)


def _split(layout: Layout, axis: int, lanes: int) -> Split:
    masks: list[int] = []
    digits: list[Digit] = []
    place = groups = 1
    for digit in layout.thread_digits:
        if digit.along(axis):
            near = math.gcd(digit.size, lanes // place) if lanes % place == 0 else 1
            masks += [place << bit for bit in range(near.bit_length() - 1)]
            digits += [Digit(near), Digit(digit.size // near, axis, groups)]
            groups *= digit.size // near
        else:
            digits.append(digit)
        place *= digit.size
    registers = (digit for digit in layout.register_digits if not digit.along(axis))
    return Split(tuple(masks), groups, Layout.of(registers, digits))
