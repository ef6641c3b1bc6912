"""The ways from one layout to another, and what each costs. It knows nothing of ops.

A cost counts the cycles that one warp takes of its quarter of an SM, so an addition costs one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tilewright_ir.layout import Digit, Layout, Shape, Table, register_moves
from tilewright_ir.targets import VECTOR_BYTES, WARP_THREADS

WORD_BYTES = 4
SHARED_WORD_COST = 4
"""Shared memory and shuffles serve one word of one warp in each cycle, for all four quarters."""
GLOBAL_WORD_COST = 16
BARRIER_COST = 128
"""The barriers around an exchange, in which the warps lose what they were ahead of each other."""
_SECTOR_BYTES = 32


@dataclass(frozen=True)
class Move:
    """How one word of the target is made."""

    sources: tuple[int, ...]
    """The words of the source that it is in some thread. Each thread selects its own."""
    is_shuffled: bool = False
    is_transposed: bool = False
    """`movmatrix` makes it, from one source."""


@dataclass(frozen=True)
class WarpPlan:
    """A conversion in which no element leaves its warp."""

    per_word: int
    """That many neighbouring registers move together."""
    moves: tuple[Move, ...]

    @property
    def shuffles(self) -> int:
        return sum(len(move.sources) for move in self.moves if move.is_shuffled)

    @property
    def selects(self) -> int:
        return sum(len(move.sources[1:]) for move in self.moves)


@dataclass(frozen=True)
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
        return (plan.shuffles * SHARED_WORD_COST + plan.selects) * _words(self.element_bytes)

    @property
    def cost_in_memory(self) -> float:
        return exchange_cost(self.source, self.target, self.element_bytes)

    @property
    def cost(self) -> float:
        return 0 if self.is_free else min(self.cost_in_warps, self.cost_in_memory)


def _words(size_bytes: int) -> int:
    return -(-size_bytes // WORD_BYTES)


def exchange_cost(source: Layout, target: Layout, element_bytes: int) -> float:
    """Of a write to shared memory and a read, whose swizzle avoids bank conflicts."""
    words = _words((source.registers + target.registers) * element_bytes)
    return words * SHARED_WORD_COST + BARRIER_COST


def access_cost(layout: Layout, dim: int, element_bytes: int, is_global: bool) -> float:
    """Of loading or storing a tile that is contiguous in memory along `dim`."""
    run = next((d.size for d in layout.register_digits if d.along(dim) and d.stride == 1), 1)
    run_bytes = math.gcd(run * element_bytes, VECTOR_BYTES)
    words = layout.registers * element_bytes / min(run_bytes, WORD_BYTES)
    if not is_global:
        return words * SHARED_WORD_COST
    lanes = next((d.size for d in layout.thread_digits if d.along(dim) and d.stride == run), 1)
    used_bytes = min(run * lanes * element_bytes, _SECTOR_BYTES)
    return words * GLOBAL_WORD_COST * _SECTOR_BYTES / used_bytes


def gathered(layout: Layout, dim: int, size: int) -> Layout:
    """The layout in which a thread that held any position along `dim` holds them all."""
    others = [digit for digit in layout.register_digits if not digit.along(dim)]
    whole = [Digit(size, dim, 1)]
    is_inner = any(digit.along(dim) for digit in layout.register_digits[:1])
    threads = (Digit(d.size) if d.along(dim) else d for d in layout.thread_digits)
    return Layout.of(whole + others if is_inner else others + whole, threads)


def _holders(conversion: Conversion) -> tuple[Table, Table]:
    """The source's thread and register for each of the target's. Of copies, it is the nearest."""
    source, target, rank = conversion.source, conversion.target, len(conversion.shape)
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
    threads, registers = _holders(conversion)
    want, own = target.elements(shape), np.arange(target.threads)[:, None]
    reach = WARP_THREADS if conversion.in_whole_warps else 1
    if ((threads // reach != own // reach) & (want >= 0)).any():
        return None
    have = source.elements(shape)
    if ((have[threads, registers] != want) & (want >= 0)).any():
        return None
    per_word, moves = _packed(source, target, conversion.element_bytes), []
    may_transpose = per_word == 1 and conversion.element_bytes == 2 and reach > 1
    if may_transpose and (plan := _transposes(have, want)):
        return plan
    for first in range(0, target.registers, per_word):
        needy = want[:, first] >= 0
        words = np.unique(registers[needy, first] // per_word).tolist() or [0]
        moves.append(Move(tuple(words), bool((threads[needy, first] != own[needy, 0]).any())))
    return WarpPlan(per_word, tuple(moves))


def _transposes(have: Table, want: Table) -> WarpPlan | None:
    """If each word of the target, as the 8 x 8 matrix of a warp, is a transposed one."""
    if have.shape[1] % 2 or want.shape[1] % 2:
        return None

    def matrices(table: Table) -> Table:
        pairs = table.reshape(-1, 8, 4, table.shape[1] // 2, 2)
        return pairs.transpose(3, 0, 1, 2, 4).reshape(table.shape[1] // 2, -1, 8, 8)

    known = {matrix.swapaxes(1, 2).tobytes(): word for word, matrix in enumerate(matrices(have))}
    words = [known.get(matrix.tobytes(), -1) for matrix in matrices(want)]
    return None if -1 in words else WarpPlan(2, tuple(Move((word,), True, True) for word in words))
