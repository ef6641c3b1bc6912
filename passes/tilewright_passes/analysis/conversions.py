"""The ways from one layout to another, and what each costs. It knows nothing of ops.

A cost counts the cycles that one warp takes of its quarter of an SM, so an addition costs one.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilewright_ir.layout import Digit, Layout, Shape, Table, register_moves
from tilewright_ir.targets import VECTOR_BYTES, WARP_THREADS

from ..records import record

WORD_BYTES = 4
SHARED_WORD_COST = 4
"""Shared memory and shuffles serve one word of one warp in each cycle, for all four quarters."""
GLOBAL_WORD_COST = 16
BARRIER_COST = 128
"""At a barrier, the warps lose what they were ahead of each other."""
MAX_GATHERED = 128
"""The most elements that a thread holds for the sake of having a whole axis."""
_SECTOR_BYTES = 32


@record
class Move:
    """How one word of the target is made."""

    sources: tuple[int, ...]
    """The words of the source that it is in some thread. Each thread selects its own."""
    is_shuffled: bool = False
    is_transposed: bool = False
    """`movmatrix` makes it, from one source."""


class Swap(NamedTuple):
    """A bit of the lane number changes places with a bit of the word number, given as masks.

    Two lanes exchange half of their words, at one shuffle and three selects for each pair.
    """

    lane: int
    word: int


@record
class WarpPlan:
    """A conversion in which no element leaves its warp."""

    per_word: int
    """That many neighbouring registers move together."""
    swaps: tuple[Swap, ...]
    swapped: Layout
    """The source after the swaps, from which the moves start."""
    moves: tuple[Move, ...]

    @property
    def _pairs(self) -> int:
        return len(self.swaps) * self.swapped.registers // self.per_word // 2

    @property
    def shuffles(self) -> int:
        return self._pairs + sum(len(move.sources) for move in self.moves if move.is_shuffled)

    @property
    def cost(self) -> int:
        """For words of 32 bits."""
        selects = 3 * self._pairs + sum(len(move.sources[1:]) for move in self.moves)
        return self.shuffles * SHARED_WORD_COST + selects


@record
class Conversion:
    source: Layout
    target: Layout
    shape: Shape
    element_bytes: int
    in_whole_warps: bool

    @property
    def is_free(self) -> bool:
        """Whether it only renames registers."""
        return register_moves(self.source, self.target, self.shape) is not None

    @property
    def warp_plan(self) -> WarpPlan | None:
        return _plan_in_warps(self)

    @property
    def cost_in_warps(self) -> float:
        if (plan := self.warp_plan) is None:
            return math.inf
        return plan.cost * _words(self.element_bytes)

    @property
    def cost_in_memory(self) -> float:
        return exchange_cost(self.source, self.target, self.element_bytes)

    @property
    def cost(self) -> float:
        return 0 if self.is_free else min(self.cost_in_warps, self.cost_in_memory)


def _words(size_bytes: int) -> int:
    return -(-size_bytes // WORD_BYTES)


def exchange_cost(source: Layout, target: Layout, element_bytes: int) -> float:
    """Of a write to shared memory and a read, with a barrier before each."""
    words = _words((source.registers + target.registers) * element_bytes)
    return words * SHARED_WORD_COST + 2 * BARRIER_COST


def access_cost(layout: Layout, dim: int, element_bytes: int, is_global: bool) -> float:
    """Of loading or storing a tile that is contiguous in memory along `dim`."""
    run = next((d.size for d in layout.register_digits if d.along(dim) and d.stride == 1), 1)
    run_bytes = math.gcd(run * element_bytes, VECTOR_BYTES)
    threads, each = _bits(layout.thread_digits), GLOBAL_WORD_COST if is_global else SHARED_WORD_COST
    if layout.threads > 1 and not any(digit.stride for digit in threads[: _lane_bits(threads)]):
        # A whole vector is one broadcast.
        return layout.registers * element_bytes / run_bytes * each
    words = layout.registers * element_bytes / min(run_bytes, WORD_BYTES)
    if not is_global:
        return words * each
    while Digit(2, dim, run) in threads[: _lane_bits(threads)]:
        run *= 2
    used_bytes = min(run * element_bytes, _SECTOR_BYTES)
    return words * each * _SECTOR_BYTES / used_bytes


def gathered(layout: Layout, dim: int, size: int) -> Layout:
    """The layout in which a thread that held any position along `dim` holds them all."""
    others = [digit for digit in layout.register_digits if not digit.along(dim)]
    whole = [Digit(size, dim, 1)]
    is_inner = any(digit.along(dim) for digit in layout.register_digits[:1])
    threads = (Digit(d.size) if d.along(dim) else d for d in layout.thread_digits)
    return Layout.of(whole + others if is_inner else others + whole, threads)


def widened(layout: Layout, dim: int, run: int) -> Layout:
    """The same elements in each warp, in runs along `dim` that are as near to `run` as can be."""
    registers, threads = _bits(layout.register_digits), _bits(layout.thread_digits)
    for stride in (1 << bit for bit in range(run.bit_length() - 1)):
        lanes, wanted = threads[: _lane_bits(threads)], Digit(2, dim, stride)
        spare = [d for d in registers if d.size == 2 and d.along(dim) and d.stride >= run]
        if wanted in lanes and spare:
            given = min(spare, key=lambda digit: digit.stride)
            registers[registers.index(given)], threads[lanes.index(wanted)] = wanted, given
    registers.sort(key=lambda d: d.stride if d.along(dim) and d.stride < run else run)
    return Layout.of(registers, threads)


def with_fewer_lanes(layout: Layout, dim: int) -> Layout | None:
    """One in which half as many threads share a row along `dim`, and each has half as many rows."""
    registers, threads = _bits(layout.register_digits), _bits(layout.thread_digits)
    along = [n for n, digit in enumerate(threads) if digit.along(dim) and digit.size == 2]
    spare = [n for n, digit in enumerate(registers) if not digit.along(dim) and digit.size == 2]
    if not along or not spare:
        return None
    registers[spare[0]], threads[along[-1]] = threads[along[-1]], registers[spare[0]]
    return Layout.of(registers, threads)


def _bits(digits: tuple[Digit, ...]) -> list[Digit]:
    """The same digits, each cut into as many of size two as it has, and what is left."""
    bits = []
    for digit in digits:
        size, stride = digit.size, digit.stride
        while size % 2 == 0:
            bits.append(Digit(2, digit.dim, stride))
            size, stride = size // 2, stride * 2
        bits += [Digit(size, digit.dim, stride)] * (size > 1)
    return bits


def _leading_bits(bits: list[Digit]) -> int:
    """How many of them are bits of the number."""
    return next((number for number, digit in enumerate(bits) if digit.size != 2), len(bits))


def _lane_bits(threads: list[Digit]) -> int:
    return min(_leading_bits(threads), WARP_THREADS.bit_length() - 1)


def _swaps(source: Layout, target: Layout, per_word: int) -> tuple[tuple[Swap, ...], Layout]:
    """Those that bring into registers what the target has there, and the layout after them."""
    registers, threads = _bits(source.register_digits), _bits(source.thread_digits)
    inner, lanes = _bits(target.register_digits), _bits(target.thread_digits)
    lanes, swaps = lanes[: _lane_bits(lanes)], []
    for lane in range(_lane_bits(threads)):
        leaving = [d for d in registers[: _leading_bits(registers)] if d in lanes]
        if threads[lane] in inner and leaving:
            # One that belongs in this very bit of the lane number need not move again.
            bit = registers.index(max(leaving, key=lambda digit: lanes.index(digit) == lane))
            registers[bit], threads[lane] = threads[lane], registers[bit]
            swaps.append(Swap(1 << lane, (1 << bit) // per_word))
    return tuple(swaps), Layout.of(registers, threads)


def _holders(source: Layout, target: Layout, rank: int) -> tuple[Table, Table]:
    """The source's thread and register for each of the target's. Of copies, it is the nearest."""
    position = target.thread_offsets(rank)[:, None] + target.register_offsets(rank)
    own = np.arange(target.threads)[:, None]

    def number(digits: tuple[Digit, ...]) -> Table:
        total, place = np.zeros(position.shape[:2], np.int64), 1
        for digit in digits:
            steps = position[..., digit.dim] // digit.stride if digit.stride else own // place
            total += steps % digit.size * place
            place *= digit.size
        return total

    return number(source.thread_digits), number(source.register_digits)


def _packed(source: Layout, target: Layout, element_bytes: int) -> int:
    """How many elements are neighbours in a word of both layouts."""
    for ours, theirs in zip(source.register_digits[:1], target.register_digits[:1], strict=False):
        if ours.dim == theirs.dim and ours.stride == theirs.stride == 1:
            return math.gcd(ours.size, theirs.size, max(WORD_BYTES // element_bytes, 1))
    return 1


@lru_cache(maxsize=1024)
def _plan_in_warps(conversion: Conversion) -> WarpPlan | None:
    source, target, shape = conversion.source, conversion.target, conversion.shape
    if source.threads != target.threads:
        return None
    per_word = _packed(source, target, conversion.element_bytes)
    reach = WARP_THREADS if conversion.in_whole_warps else 1
    if (moves := _moves(source, target, shape, per_word, reach)) is None:
        return None
    plans = [WarpPlan(per_word, (), source, moves)]
    swaps, swapped = _swaps(source, target, per_word)
    if swaps and reach > 1 and (moves := _moves(swapped, target, shape, per_word, reach)):
        plans.append(WarpPlan(per_word, swaps, swapped, moves))
    may_transpose = per_word == 1 and conversion.element_bytes == 2 and reach > 1
    if may_transpose and (moves := _transposes(source.elements(shape), target.elements(shape))):
        plans.append(WarpPlan(2, (), source, moves))
    return min(plans, key=lambda plan: plan.cost)


def _moves(
    source: Layout, target: Layout, shape: Shape, per_word: int, reach: int
) -> tuple[Move, ...] | None:
    """None unless each element stays among its `reach` neighbouring threads."""
    threads, registers = _holders(source, target, len(shape))
    want, own = target.elements(shape), np.arange(target.threads)[:, None]
    if ((threads // reach != own // reach) & (want >= 0)).any():
        return None
    if ((source.elements(shape)[threads, registers] != want) & (want >= 0)).any():
        return None
    moves = []
    for first in range(0, target.registers, per_word):
        needy = want[:, first] >= 0
        words = np.unique(registers[needy, first] // per_word).tolist() or [0]
        moves.append(Move(tuple(words), bool((threads[needy, first] != own[needy, 0]).any())))
    return tuple(moves)


def _transposes(have: Table, want: Table) -> tuple[Move, ...] | None:
    """If each word of the target, as the 8 x 8 matrix of a warp, is a transposed one."""
    if have.shape[1] % 2 or want.shape[1] % 2:
        return None

    def matrices(table: Table) -> Table:
        pairs = table.reshape(-1, 8, 4, table.shape[1] // 2, 2)
        return pairs.transpose(3, 0, 1, 2, 4).reshape(table.shape[1] // 2, -1, 8, 8)

    known = {matrix.swapaxes(1, 2).tobytes(): word for word, matrix in enumerate(matrices(have))}
    words = [known.get(matrix.tobytes(), -1) for matrix in matrices(want)]
    return None if -1 in words else tuple(Move((word,), True, True) for word in words)
