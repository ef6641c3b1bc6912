"""Remarks on shared-memory accesses whose lanes collide in a bank."""

from __future__ import annotations

import numpy as np

from tilewright_ir import tile
from tilewright_ir.diagnostics import remark
from tilewright_ir.linear import Int
from tilewright_ir.targets import WARP_THREADS

from ..analysis.code_size import points_held
from ..analysis.structure import enclosing
from ..analysis.work import body_cost, cost_of, share_of_time
from .engine import Lowering
from .nodes import Node
from .views import Memory, SharedMemory

BANKS = 32
BANK_BYTES = 4


def remark_conflicts(cx: Lowering, node: Node, memory: Memory, offset: Int, size: int) -> None:
    """Judges an op by its first access, in which each lane moves `size` bytes at `offset`."""
    if not isinstance(memory, SharedMemory) or node in cx.remarked:
        return
    cx.remarked.add(node)
    offsets = offset.sample
    if isinstance(offsets, np.ndarray) and (ways := conflict_ways(offsets.tolist(), size)) > 1:
        loop = enclosing(node.op, tile.ParallelOp)
        cost = (ways - 1) * cost_of(node.op) * (1 if loop is None else points_held(loop))
        total = cx.emit.memo("cost of the kernel", lambda: body_cost(cx.kernel))
        remark(
            node.op,
            "banks",
            f"this access to `{memory.label}` has {ways}-way bank conflicts, "
            f"at {size} bytes for each thread",
            taken=False,
            help="let neighbouring threads take neighbouring elements, or pad the buffer's rows",
            cost=share_of_time(cost, node.op, total),
        )


def conflict_ways(offsets: list[int], size: int) -> int:
    """The most words that one bank gives in one phase, which serves 128 bytes' worth of lanes."""
    lanes = min(WARP_THREADS, BANKS * BANK_BYTES // size)
    ways = 1
    for first in range(0, len(offsets), lanes):
        words = {offset // BANK_BYTES for offset in offsets[first : first + lanes]}
        ways = max(ways, int(np.bincount([word % BANKS for word in words]).max()))
    return ways
