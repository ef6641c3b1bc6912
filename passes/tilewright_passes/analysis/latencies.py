"""How long a statement keeps the units of an SM busy, in cycles of one warp."""

from __future__ import annotations

from typing import NamedTuple

from tilewright_ir import tile

from .code_size import points_held
from .structure import Op, walk
from .work import SPECIAL_FUNCTION_COST, cost_of

MMA_LATENCY = 128
"""From the last cycle of an MMA on the tensor cores until the next can follow a wait for it."""
LOAD_LATENCY = 2000
"""From the release of a slot until it is full again, where the memory is busy."""
SM_BYTES_PER_CYCLE = 64
"""The most that L2 gives one SM."""
_SPECIAL_FUNCTIONS = ("exp", "log", "tanh", "sqrt", "rsqrt", "sin", "cos")
_SPECIAL_OPS = tuple(f"math.{name}" for name in _SPECIAL_FUNCTIONS)


class Cycles(NamedTuple):
    issue: float = 1
    """Until the warp can go on."""
    special: float = 0
    """Of those, on the special-function unit."""
    tensor: float = 0


def cycles_of(op: Op) -> Cycles:
    if isinstance(op, tile.GemmOp):
        return Cycles(tensor=cost_of(op))
    if isinstance(op, tile.FetchOp):
        return Cycles()
    special = sum(
        points_held(loop) * sum(each.name.startswith(_SPECIAL_OPS) for each in walk(loop))
        for loop in walk(op, tile.ParallelOp)
    )
    return Cycles(cost_of(op), special * SPECIAL_FUNCTION_COST)
