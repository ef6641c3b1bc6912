"""Roughly how long one thread's code will be. LLVM and `ptxas` take time by that, or more."""

from __future__ import annotations

import math
from typing import NamedTuple

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import UNROLL, VECTORIZED
from tilewright_ir.types import (
    element_bytes,
    element_of,
    is_tile,
    layout_from,
    layout_of,
    shape_of,
    space_of,
)

from .buffers import root_of
from .effects import accesses
from .structure import Op, blocks, threads_of, trip_count, users

_MAX_UNROLLED_POINTS = 128
_MAX_POINTS_INSTRUCTIONS = 16384
_POINTS_PER_ITERATION = 32
_ITERATION_INSTRUCTIONS = 4096
MAX_VECTOR_TRIPS = 32
_MERGED_STORES = 8
_MAX_REGISTER_ARRAY_BYTES = 2048
"""Twice what a thread's registers hold, since not all of an array need be live at once."""
_GEMM_DEPTH = 64
"""A product takes about one instruction for each element of a thread and this much of K."""


class CodeSize(NamedTuple):
    instructions: int = 0
    stores: int = 0
    """Those that write memory other than registers."""

    def times(self, copies: int) -> CodeSize:
        return CodeSize(self.instructions * copies, self.stores * copies)

    def in_lockstep(self, points: int) -> CodeSize:
        """Copies whose neighbouring stores become one."""
        return CodeSize(self.instructions * points, self.stores * -(-points // _MERGED_STORES))


def code_size(op: Op) -> CodeSize:
    """The size of `op` and all that it holds, once marked loops and tile ops are unrolled."""
    if isinstance(op, tile.StoreOp | tile.AtomicOp):
        return CodeSize(1, not may_be_registers(op.buffer))
    if isinstance(op, tile.ParallelOp):
        return _parallel_size(op)
    if isinstance(op, scf.ForOp) and is_marked(op):
        return unrolled_size(op)
    if op.regions and not isinstance(op, tile.ReduceOp):
        return body_size(op)
    if not op.operation.name.startswith("tile.") or isinstance(op, tile.YieldOp | tile.NameOp):
        return CodeSize(1)
    tiles = filter(is_tile, (*op.operands, *op.results))
    held = max((elements_held(value, op) for value in tiles), default=1)
    if isinstance(op, tile.GemmOp):
        return CodeSize(-(-held * shape_of(op.a)[not op.transpose_a] // _GEMM_DEPTH))
    return CodeSize(held)


def body_size(op: Op) -> CodeSize:
    """The size of one copy of the regions of `op`."""
    sizes = [code_size(inner) for block in blocks(op) for inner in block.operations]
    return CodeSize(*map(sum, zip(*sizes, strict=True)))


def is_marked(loop: Op) -> bool:
    return UNROLL in loop.attributes or VECTORIZED in loop.attributes


def unrolled_size(loop: scf.ForOp) -> CodeSize:
    trips, each = trip_count(loop) or 1, body_size(loop)
    is_vector = VECTORIZED in loop.attributes and trips <= MAX_VECTOR_TRIPS
    return each.in_lockstep(trips) if is_vector else each.times(trips)


def _parallel_size(loop: tile.ParallelOp) -> CodeSize:
    points, each = points_held(loop), body_size(loop)
    if not (loop.operands or loop.results or accesses(loop, "fragment")):
        points = unrolled_points(points, each.instructions)
    return each.in_lockstep(points)


def unrolled_points(points: int, instructions: int) -> int:
    """How many of a thread's points of that size to unroll, if a run-time loop can do the rest."""
    if points <= _MAX_UNROLLED_POINTS and points * instructions <= _MAX_POINTS_INSTRUCTIONS:
        return points
    return max(min(points, _POINTS_PER_ITERATION, _ITERATION_INSTRUCTIONS // instructions), 1)


def points_held(loop: tile.ParallelOp) -> int:
    """The iterations that fall to each thread."""
    if loop.layout is not None:
        return layout_from(loop.layout).registers
    return -(-math.prod(loop.shape) // threads_of(loop).count)


def elements_held(value: ir.Value, user: Op) -> int:
    """The elements of a tile that each thread holds: an even share, until it has a layout."""
    if value.type.encoding is not None:
        return layout_of(value).registers
    return -(-math.prod(shape_of(value)) // threads_of(user).count)


def may_be_registers(buffer: ir.Value) -> bool:
    """Whether it stays in registers, provided that its indices come to be known."""
    if space_of(buffer) != "local":
        return space_of(buffer) == "fragment"
    root = root_of(buffer)
    return math.prod(shape_of(root)) * element_bytes(root) <= _MAX_REGISTER_ARRAY_BYTES


def is_packed_array(buffer: ir.Value) -> bool:
    """Whether it is a local buffer of narrow elements, which only loads and stores use."""
    if space_of(buffer) != "local" or element_of(buffer).width not in (8, 16):
        return False
    is_plain = all(isinstance(op, tile.LoadOp | tile.StoreOp) for op in users(buffer))
    return is_plain and buffer == root_of(buffer) and may_be_registers(buffer)
