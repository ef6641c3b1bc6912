"""Roughly how often ops run and how long they take, in the unit of `conversions.py`."""

from __future__ import annotations

import math

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.layout import Layout
from tilewright_ir.targets import WARP_THREADS, WARPGROUP_THREADS
from tilewright_ir.types import element_bytes, layout_of, shape_of, space_of

from .code_size import points_held
from .conversions import BARRIER_COST, GLOBAL_WORD_COST, SHARED_WORD_COST, WORD_BYTES, Conversion
from .structure import (
    LOOPS,
    Op,
    ancestors,
    blocks,
    enclosing,
    kernel_of,
    target_of,
    threads_of,
    trip_count,
    walk,
)

_UNKNOWN_TRIPS = 16
SPECIAL_FUNCTION_COST = 8
"""A quarter of an SM has four special-function lanes."""


def _trips(op: Op) -> int:
    if not isinstance(op, LOOPS):
        return 1
    known = trip_count(op) if isinstance(op, scf.ForOp) else None
    return _UNKNOWN_TRIPS if known is None else known


def frequency(op: Op) -> int:
    """How often it runs in a block."""
    return math.prod(map(_trips, ancestors(op)))


def word_cost(buffer: ir.Value) -> int:
    return {"global": GLOBAL_WORD_COST, "shared": SHARED_WORD_COST}.get(space_of(buffer) or "", 1)


def body_cost(op: Op) -> float:
    """Of running the regions of `op` once. For a `tile.parallel`, that is one point."""
    return sum(cost_of(inner) for block in blocks(op) for inner in block.operations)


def cost_of(op: Op) -> float:
    if isinstance(op, tile.ParallelOp):
        return points_held(op) * body_cost(op)
    if isinstance(op, tile.GemmOp):
        depth = shape_of(op.a)[not op.transpose_a] * element_bytes(op.a)
        return _share(op.result, op) * WARPGROUP_THREADS * depth / target_of(op).mma_bytes_per_cycle
    if isinstance(op, tile.ReduceOp):
        return _share(op.operands[0], op) * body_cost(op)
    if isinstance(op, tile.CopyOp | tile.ReadOp | tile.WriteOp):
        words = _share(op.operands[0], op) * element_bytes(op.operands[0]) / WORD_BYTES
        return words * max(map(word_cost, op.operands))
    if op.regions:
        return _trips(op) * body_cost(op)
    if isinstance(op, tile.LoadOp | tile.StoreOp | tile.AtomicOp):
        return word_cost(op.buffer) * element_bytes(op.buffer) / WORD_BYTES
    if isinstance(op, arith.DivFOp) or op.operation.name.startswith("math."):
        return SPECIAL_FUNCTION_COST
    return 0 if isinstance(op, tile.YieldOp | scf.YieldOp | tile.NameOp | arith.ConstantOp) else 1


def _share(value: ir.Value, op: Op) -> float:
    return math.prod(shape_of(value)) / threads_of(op).count


def is_bound_by_arithmetic(op: Op) -> bool:
    """Whether it stands in a loop that does more elementwise work than MMAs and copies."""
    if (loop := enclosing(op, LOOPS)) is None:
        return False
    return 2 * sum(map(cost_of, walk(loop, tile.ParallelOp | tile.ReduceOp))) > body_cost(loop)


def share_of_time(cost: float, op: Op, total: float | None = None) -> float:
    """What it means to add `cost` at `op`. `total` is the kernel's `body_cost`, if known."""
    total = body_cost(kernel_of(op)) if total is None else total
    added = cost * frequency(op)
    return added / max(added + total, 1)


def round_trip_cost(value: ir.Value, op: Op) -> float:
    """Of sending an evenly spread tile or fragment through shared memory at `op`."""
    words = _share(value, op) * element_bytes(value) / WORD_BYTES
    return 2 * (words * SHARED_WORD_COST + BARRIER_COST)


def conversion_of(value: ir.Value, target: Layout, op: Op) -> Conversion:
    """That of a tile, by the threads that run `op`."""
    in_whole_warps = threads_of(op).in_units_of(WARP_THREADS)
    shape, size = shape_of(value), element_bytes(value)
    return Conversion(layout_of(value), target, shape, size, in_whole_warps)
