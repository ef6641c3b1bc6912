"""The points of a layout that this thread has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright_ir.layout import Digit, Layout, Shape
from tilewright_ir.linear import Int

from ..analysis.code_size import unrolled_points
from .emitter import Condition
from .engine import Lowering

Offset = tuple[int, ...]
"""A register's share of the coordinates of its element."""


class Point(NamedTuple):
    position: list[Int]
    guard: Condition
    """False for padding."""


def offsets_of(layout: Layout, rank: int) -> list[Offset]:
    return [tuple(row) for row in layout.register_offsets(rank).tolist()]


def points_at(
    cx: Lowering,
    origin: Sequence[Int],
    offsets: Sequence[Offset],
    shape: Shape,
    guard: Condition = True,
) -> list[Point]:
    """The points at `offsets` from a thread's `origin`."""
    steps: list[dict[int, tuple[Int, Condition]]] = [
        {n: (start + n, cx.ints.less(start + n, Int(size))) for n in dict.fromkeys(column)}
        for start, size, column in zip(origin, shape, zip(*offsets, strict=True), strict=True)
    ]
    points = []
    for offset in offsets:
        position, inside = [], guard
        for known, step in zip(steps, offset, strict=True):
            position.append(known[step][0])
            inside = cx.emit.both(inside, known[step][1])
        points.append(Point(position, inside))
    return points


def for_all_points(
    cx: Lowering,
    layout: Layout,
    shape: Shape,
    visit: Callable[[list[Point]], object],
    instructions: int = 1,
) -> None:
    """Visits this thread's points, in a run-time loop if they are too many to unroll.

    Each takes about that many `instructions`.
    """
    rank, emit = len(shape), cx.emit
    origin = cx.range.coordinates(layout, rank)
    room = unrolled_points(layout.registers, instructions)
    if room == layout.registers:
        visit(points_at(cx, origin, offsets_of(layout, rank), shape))
        return
    unrolled, rolled = _split(layout.register_digits, room)
    count = math.prod(digit.size for digit in rolled)
    bounds = [emit.constant(bound) for bound in (0, count, 1)]
    with emit.inside(emit.op("scf.for", bounds, (), 1), 0, "i32") as (counter,):
        number = cx.ints.atom(counter, 32, 0, count - 1, 1, 0)
        for digit in rolled:
            origin[digit.dim] += cx.ints.remainder(number, digit.size) * digit.stride
            number = cx.ints.quotient(number, digit.size)
        visit(points_at(cx, origin, offsets_of(Layout.of(unrolled, ()), rank), shape))
        emit.op("scf.yield")


def _split(digits: Sequence[Digit], room: int) -> tuple[list[Digit], list[Digit]]:
    """The digits that one iteration covers, and those that the loop counts through."""
    unrolled, rolled = [], []
    for digit in digits:
        part = max(n for n in range(1, room + 1) if digit.size % n == 0)
        unrolled.append(Digit(part, digit.dim, digit.stride))
        rolled.append(Digit(digit.size // part, digit.dim, digit.stride * part))
        room //= part
    return unrolled, rolled
