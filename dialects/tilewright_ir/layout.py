"""The layout algebra: which register of which thread holds which element of a tile.

A layout reads the register number and the thread number as mixed-radix numbers. Each digit moves
some stride along one dimension of the tile, and an element's coordinates are the sum of the moves.
Radices need not be powers of two. Coordinates beyond the tile's shape are padding.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from .targets import WARP_THREADS

Shape = tuple[int, ...]
Table = NDArray[np.int64]

_DIGIT = re.compile(r"(\d+): (?:d(\d+)\*(\d+)|all)")


@dataclass(frozen=True)
class Digit:
    """`size` positions, `stride` elements apart along `dim`. Stride 0 replicates."""

    size: int
    dim: int = 0
    stride: int = 0

    def along(self, dim: int) -> bool:
        return self.stride != 0 and self.dim == dim

    def __str__(self) -> str:
        return f"{self.size}: d{self.dim}*{self.stride}" if self.stride else f"{self.size}: all"


@dataclass(frozen=True)
class Layout:
    """Digits of the register and thread numbers, least significant first.

    Build one with `Layout.of`, which gives equal layouts equal digits.
    """

    register_digits: tuple[Digit, ...]
    thread_digits: tuple[Digit, ...]

    @staticmethod
    def of(registers: Iterable[Digit], threads: Iterable[Digit]) -> Layout:
        return Layout(_merged(d for d in registers if d.stride), _merged(threads))

    @staticmethod
    def parse(text: str) -> Layout:
        registers, threads = (
            [Digit(*(int(number or 0) for number in found)) for found in _DIGIT.findall(part)]
            for part in text.split("threads")
        )
        return Layout.of(registers, threads)

    @staticmethod
    def from_numbers(registers: Sequence[int], threads: Sequence[int]) -> Layout:
        return Layout.of(*(map(Digit, n[::3], n[1::3], n[2::3]) for n in (registers, threads)))

    @property
    def numbers(self) -> tuple[list[int], list[int]]:
        """The size, dimension and stride of one digit after another, as `#tile.layout` has them."""
        registers, threads = (
            [int(number) for digit in digits for number in (digit.size, digit.dim, digit.stride)]
            for digits in (self.register_digits, self.thread_digits)
        )
        return registers, threads

    def __str__(self) -> str:
        registers, threads = (
            ", ".join(map(str, digits)) for digits in (self.register_digits, self.thread_digits)
        )
        return f"registers = [{registers}], threads = [{threads}]"

    @property
    def registers(self) -> int:
        """How many elements each thread holds, padding included."""
        return math.prod(digit.size for digit in self.register_digits)

    @property
    def threads(self) -> int:
        return math.prod(digit.size for digit in self.thread_digits)

    @property
    def replication(self) -> int:
        """How many threads hold each element."""
        return math.prod(digit.size for digit in self.thread_digits if not digit.stride)

    def extent(self, dim: int) -> int:
        """One more than the largest coordinate along `dim`, padding included."""
        digits = self.register_digits + self.thread_digits
        return 1 + sum((digit.size - 1) * digit.stride for digit in digits if digit.along(dim))

    def register_offsets(self, rank: int) -> Table:
        """Each register's share of the coordinates, as registers x rank."""
        return _offsets(self.register_digits, rank)

    def thread_offsets(self, rank: int) -> Table:
        """Each thread's share of the coordinates, as threads x rank."""
        return _offsets(self.thread_digits, rank)

    def elements(self, shape: Shape) -> Table:
        """Row-major element numbers as threads x registers, with -1 for padding."""
        numbers = np.zeros((self.threads, self.registers), np.int64)
        inside = np.ones(numbers.shape, bool)
        threads, registers = self.thread_offsets(len(shape)), self.register_offsets(len(shape))
        for dim, size in enumerate(shape):
            coordinate = threads[:, dim, None] + registers[None, :, dim]
            numbers = numbers * size + coordinate
            inside &= coordinate < size
        return np.where(inside, numbers, -1)

    def covers(self, shape: Shape) -> bool:
        """Whether each element is held exactly `replication` times."""
        digits = self.register_digits + self.thread_digits
        if any(digit.stride and digit.dim >= len(shape) for digit in digits):
            return False
        numbers = self.elements(shape)
        counts = np.bincount(numbers[numbers >= 0], minlength=math.prod(shape))
        return bool((counts == self.replication).all())

    def project(self, dims: Sequence[int]) -> Layout:
        """The layout of a tile whose dimension `i` is this one's `dims[i]` (-1 for none).

        Threads that differ only along the dimensions left out hold copies.
        """

        def moved(digit: Digit) -> Digit:
            if digit.stride and digit.dim in dims:
                return Digit(digit.size, dims.index(digit.dim), digit.stride)
            return Digit(digit.size)

        return Layout.of(map(moved, self.register_digits), map(moved, self.thread_digits))

    def reshaped(self, shape: Shape, new_shape: Shape) -> Layout | None:
        """The layout of `new_shape` in which each register holds the same row-major element.

        There may be padding in the dimensions that stay, and in the first of those that change.
        """
        if shape == new_shape:
            return self
        old, new, rank = list(shape), list(new_shape), min(len(shape), len(new_shape))
        first = next((n for n in range(rank) if shape[n] != new_shape[n]), rank)
        for dim in range(first):
            old[dim] = new[dim] = self.extent(dim)
        for back in range(1, rank - first):
            if shape[-back] != new_shape[-back]:
                break
            old[-back] = new[-back] = self.extent(len(shape) - back)
        if first < rank:
            old[first], new[first] = self.extent(first), 1
            new[first], rest = divmod(math.prod(old), math.prod(new))
            if rest:
                return None
        return fit(self.elements(tuple(old)), tuple(new))

    def repeated_for(self, threads: int) -> Layout | None:
        """For a multiple of its threads, each further group holding a copy."""
        copies, rest = divmod(threads, self.threads)
        return (
            None if rest else Layout.of(self.register_digits, (*self.thread_digits, Digit(copies)))
        )

    def without_copies(self, shape: Shape) -> Layout:
        """The same owners, except that all but the first copy of an element are padding."""
        stride, threads = max(self.extent(0), shape[0]), []
        for digit in self.thread_digits:
            threads.append(digit if digit.stride else Digit(digit.size, 0, stride))
            stride *= 1 if digit.stride else digit.size
        return Layout.of(self.register_digits, threads)


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """Drops digits of size one and joins each digit with one that continues it."""
    merged: list[Digit] = []
    for digit in digits:
        if digit.size == 1:
            continue
        last = merged[-1] if merged else None
        dim = digit.dim if digit.stride else 0
        if last and last.dim == dim and last.stride * last.size == digit.stride:
            merged[-1] = Digit(last.size * digit.size, dim, last.stride)
        else:
            merged.append(Digit(digit.size, dim, digit.stride))
    return tuple(merged)


@lru_cache(maxsize=1024)
def _offsets(digits: tuple[Digit, ...], rank: int) -> Table:
    number = np.arange(math.prod(digit.size for digit in digits))
    table = np.zeros((len(number), rank), np.int64)
    for digit in digits:
        if digit.stride:
            table[:, digit.dim] += number % digit.size * digit.stride
        number = number // digit.size
    table.flags.writeable = False
    return table


@lru_cache(maxsize=1024)
def register_moves(source: Layout, target: Layout, shape: Shape) -> tuple[int, ...] | None:
    """For each target register, the source register that holds its element in every thread.

    None if some element would have to change threads.
    """
    if source == target:
        return tuple(range(source.registers))
    if source.threads != target.threads:
        return None
    have, want = source.elements(shape), target.elements(shape)
    moves = []
    for wanted in want.T:
        needy = np.flatnonzero(wanted >= 0)
        if not len(needy):
            moves.append(0)
            continue
        found = np.flatnonzero(have[needy[0]] == wanted[needy[0]])
        if not len(found) or (have[needy, found[0]] != wanted[needy]).any():
            return None
        moves.append(int(found[0]))
    return tuple(moves)


def missing_element(source: Layout, target: Layout, shape: Shape) -> tuple[int, Shape] | None:
    """A thread and an element that it holds in `target` but not in `source`, if there is one."""
    rows = zip(source.elements(shape), target.elements(shape), strict=True)
    for thread, (have, want) in enumerate(rows):
        absent = np.setdiff1d(want[want >= 0], have)
        if len(absent):
            return thread, tuple(int(i) for i in np.unravel_index(absent[0], shape))
    return None


def replicated(shape: Shape, threads: int) -> Layout:
    """Every thread holds the whole tile."""
    registers = [Digit(shape[dim], dim, 1) for dim in reversed(range(len(shape)))]
    return Layout.of(registers, [Digit(threads)])


@lru_cache(maxsize=1024)
def blocked(
    shape: Shape, threads: int, run: int, order: Shape | None = None, within_warp: bool = False
) -> Layout:
    """Spreads a tile over `threads` in runs of at most `run` elements.

    `order` lists dimensions from the one that runs and neighbouring threads follow; it defaults
    to row-major. Runs shrink until every thread has work. Threads left over hold copies.
    `within_warp` keeps each row in one warp, if that costs no registers.
    """
    order = tuple(reversed(range(len(shape)))) if order is None else order
    if not shape:
        return replicated(shape, threads)
    inner = order[0]
    while run > 1 and (shape[inner] % run or math.prod(shape) < run * threads):
        run //= 2
    units = [shape[dim] // (run if dim == inner else 1) for dim in order]
    registers, spread = [Digit(run, inner, 1)], []
    counts = _share_threads(tuple(units), threads, run, within_warp)
    for dim, count, needed in zip(order, counts, units, strict=True):
        step = run if dim == inner else 1
        spread.append(Digit(count, dim, step))
        registers.append(Digit(-(-needed // count), dim, step * count))
    return Layout.of(registers, [*spread, Digit(threads // math.prod(counts))])


def _share_threads(units: Shape, threads: int, run: int, within_warp: bool) -> Shape:
    """Threads for each dimension: few registers and long rows, then little padding."""

    def choices(rest: Shape, left: int) -> Iterable[Shape]:
        if not rest:
            yield ()
            return
        counts = [count for count in range(1, left + 1) if left % count == 0]
        enough = next((count for count in counts if count >= rest[0]), left)
        for count in counts[: counts.index(enough) + 1]:
            yield from ((count, *tail) for tail in choices(rest[1:], left // count))

    def cost(counts: Shape) -> tuple[float, ...]:
        registers = math.prod(-(-n // count) for n, count in zip(units, counts, strict=True))
        # Too few threads along a longer row waste part of every memory transaction.
        scattered = counts[0] < min(units[0], 4 if run >= 4 else 8)
        crosses_warps = within_warp and WARP_THREADS % counts[0] != 0
        return registers * (1.5 if scattered else 1), crosses_warps, *(-count for count in counts)

    return min(choices(units, threads), key=cost)


def fit(elements: Table, shape: Shape) -> Layout | None:
    """The layout whose `elements(shape)` is this table, if digits can express it."""
    if elements.min() < 0 or elements[0, 0] != 0:
        return None
    coordinates = np.stack(np.unravel_index(elements, shape), axis=-1)
    registers, threads = fit_digits(coordinates[0]), fit_digits(coordinates[:, 0])
    if registers is None or threads is None:
        return None
    layout = Layout.of(registers, threads)
    return layout if np.array_equal(layout.elements(shape), elements) else None


def fit_digits(offsets: Table) -> list[Digit] | None:
    """Digits, least significant first, that may give these coordinates. The caller checks."""
    digits = []
    while len(offsets) > 1:
        step = offsets[1]
        if np.count_nonzero(step) > 1:
            return None
        follows = (offsets == np.arange(len(offsets))[:, None] * step).all(axis=1)
        size = len(offsets) if follows.all() else int(follows.argmin())
        if len(offsets) % size:
            return None
        digits.append(Digit(size, int(step.argmax()), int(step.max())))
        offsets = offsets[::size]
    return digits
