"""How long a statement keeps the units of an SM busy, in cycles of one warp."""

from __future__ import annotations

import math
from typing import NamedTuple

from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.targets import WARPGROUP_THREADS
from tilewright_ir.types import element_bytes, layout_from, shape_of

from .registers import tile_registers
from .structure import Op, blocks, ops, target_of, threads_of, trip_count, walk

MMA_LATENCY = 128
"""From the last cycle of an MMA on the tensor cores until the next can follow a wait for it."""
_SPECIAL_FUNCTIONS = ("exp", "log", "tanh", "sqrt", "rsqrt", "sin", "cos")
_SPECIAL_FUNCTION_CYCLES = 8
"""The unit has four lanes."""
_MEMORY_LATENCY = 30
"""Of shared memory, and of a shuffle."""
_UNKNOWN_TRIPS = 8


class Cycles(NamedTuple):
    issue: int = 0
    special: int = 0
    """On the special-function unit."""
    tensor: int = 0
    """On the tensor cores, for one warpgroup's share."""

    @property
    def in_order(self) -> int:
        """Until the warp can go on."""
        return max(self.issue, self.special)


def cycles_of(op: Op) -> Cycles:
    if isinstance(op, tile.GemmOp):
        depth = shape_of(op.a)[0 if op.transpose_a else 1] * element_bytes(op.a)
        groups = max(threads_of(op).count // WARPGROUP_THREADS, 1)
        work = math.prod(shape_of(op.result)) * depth // groups
        return Cycles(issue=1, tensor=work // target_of(op).mma_bytes_per_cycle)
    if isinstance(op, tile.ParallelOp):
        points = layout_from(op.layout).registers
        names = [inner.operation.name.partition(".") for inner in walk(op)[1:-1]]
        slow = sum(
            home == "math" and name.startswith(_SPECIAL_FUNCTIONS) for home, _, name in names
        )
        return Cycles(points * len(names), points * slow * _SPECIAL_FUNCTION_CYCLES)
    if isinstance(op, scf.ForOp | scf.WhileOp | scf.IfOp | tile.RoleOp):
        trips = trip_count(op) if isinstance(op, scf.ForOp) else 1
        inner = [cycles_of(each) for block in blocks(op) for each in ops(block)]
        busy = sum(each.in_order + each.tensor for each in inner)
        return Cycles(busy * (_UNKNOWN_TRIPS if trips is None else trips))
    if isinstance(op, tile.ReduceOp | tile.ReadOp | tile.WriteOp | tile.ConvertOp):
        moved = max(map(tile_registers, (*op.operands, *op.results)))
        return Cycles(moved + 2 * _MEMORY_LATENCY)
    return Cycles(issue=1)
