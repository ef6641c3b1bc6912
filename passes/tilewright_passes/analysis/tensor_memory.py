"""Buffers in tensor memory: their layouts, their lifetimes and the columns that they can have."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import FOLDED, SCRATCH
from tilewright_ir.layout import Layout
from tilewright_ir.tensor_layout import CELL_BYTES, LEAST_COLUMNS, OPERAND_COLUMNS, TensorLayout
from tilewright_ir.types import element_bytes, is_tile, shape_of, space_of

from ..records import record
from .buffers import root_of, views_of
from .structure import (
    Op,
    Threads,
    ancestors,
    block_of,
    identity,
    ops,
    origin,
    statement_in,
    threads_of,
    users,
    walk,
)

Key = TypeVar("Key")
PRODUCT_OPS = (tile.TensorMmaOp, tile.TensorCopyOp)
"""What the tensor cores run, some time after one thread has issued it."""


def tensor_layout(value: ir.Value) -> TensorLayout:
    """The layout of the buffer that a window is part of, or of the one that a tile would need."""
    whole = root_of(value) if space_of(value) == "tmem" else value
    is_own = is_tile(whole) or SCRATCH in origin(whole).attributes
    if not is_tile(whole) and FOLDED in origin(whole).attributes:
        return TensorLayout(shape_of(whole), CELL_BYTES, is_folded=True)
    if is_own and element_bytes(whole) == CELL_BYTES:
        return TensorLayout.of_sums(shape_of(whole))
    return TensorLayout(shape_of(whole), element_bytes(whole))


def transfer_layout(op: Op) -> Layout:
    """How the tile must be held that a `tile.read` or `tile.write` moves."""
    window = op.source if isinstance(op, tile.ReadOp) else op.target
    return tensor_layout(window).in_registers(shape_of(window), threads_of(op).count)


def tensor_allocs(kernel: tile.KernelOp) -> list[tile.AllocOp]:
    return [op for op in walk(kernel, tile.AllocOp) if space_of(op.result) == "tmem"]


def allocates_by_hand(kernel: tile.KernelOp) -> Op | None:
    """An instruction with which the author takes columns, if there is one."""
    return next((op for op in walk(kernel, tile.PtxOp) if "tcgen05.alloc" in op.text.value), None)


def touches(buffer: ir.Value) -> list[Op]:
    """The ops that use a buffer or a window on it, other than to make a window."""
    found = (user for view in views_of(buffer) for user in users(view))
    return [op for op in found if not isinstance(op, tile.SliceOp)]


def stretch(inner: Sequence[Op]) -> list[Op]:
    """The shortest run of statements, in one block, that holds all of these ops."""
    candidates = (block_of(outer) for outer in (inner[0], *ancestors(inner[0])))
    block = next(b for b in candidates if all(statement_in(b, op) is not None for op in inner))
    holders = {identity(statement_in(block, op)) for op in inner}
    statements = ops(block)
    places = [number for number, op in enumerate(statements) if identity(op) in holders]
    return statements[places[0] : places[-1] + 1]


@record
class Lifetime:
    """The first and last op, in program order, between which some threads need a buffer."""

    first: float = -math.inf
    last: float = math.inf
    threads: Threads | None = None

    def meets(self, other: Lifetime) -> bool:
        """Different ranges of threads may run side by side, wherever they stand in the text."""
        return self.threads != other.threads or not (
            self.last < other.first or other.last < self.first
        )


class Timeline:
    """The program order of a kernel as it is now."""

    def __init__(self, kernel: tile.KernelOp) -> None:
        self._position = {identity(op): number for number, op in enumerate(walk(kernel))}

    def position(self, op: Op) -> int:
        return self._position[identity(op)]

    def lifetime(self, statements: Sequence[Op], threads: Threads) -> Lifetime:
        last = self.position(walk(statements[-1])[-1])
        return Lifetime(self.position(statements[0]), last, threads)


@record
class Claim(Generic[Key]):
    key: Key
    columns: int
    lifetime: Lifetime = Lifetime()


def pack_columns(claims: Iterable[Claim[Key]]) -> tuple[dict[Key, int], int]:
    """First fit, widest first. Returns each claim's first column, and how many are used."""
    placed: list[tuple[int, Claim[Key]]] = []
    for claim in sorted(claims, key=lambda claim: -claim.columns):
        offset, alignment = (
            0,
            min(LEAST_COLUMNS, max(claim.columns & -claim.columns, OPERAND_COLUMNS)),
        )
        for start, other in sorted(placed, key=lambda entry: entry[0]):
            if not claim.lifetime.meets(other.lifetime):
                continue
            if offset + claim.columns <= start:
                break
            offset = -(-max(offset, start + other.columns) // alignment) * alignment
        placed.append((offset, claim))
    end = max((start + claim.columns for start, claim in placed), default=0)
    return {claim.key: start for start, claim in placed}, end
