"""The channel that an op uses, and the role that runs an op."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import ROLE

from .structure import Op, body, definer, ops

PRODUCER, MMA = "producer", "mma"

CHANNEL_OPS = (tile.AcquireOp, tile.CommitOp, tile.AwaitOp, tile.ReleaseOp, tile.DrainOp)
"""Each has its channel, or the ring of a fetch, as its first operand."""


def authors_role(kernel: tile.KernelOp) -> Op:
    """What holds the author's statements: the kernel itself, unless warps have been added."""
    roles = [op for op in ops(body(kernel)) if isinstance(op, tile.RoleOp)]
    return roles[0] if any(ROLE in role.attributes for role in roles) else kernel


def taking_of(buffer: ir.Value) -> Op | None:
    """The `tile.acquire` or `tile.await` that gave the slot which a window is part of."""
    taking = None
    while isinstance(op := definer(buffer), tile.SliceOp | tile.ReinterpretOp):
        taking = definer(op.indices[0]) if isinstance(op, tile.SliceOp) and op.indices else None
        buffer = op.source
    return taking if isinstance(taking, tile.AcquireOp | tile.AwaitOp) else None
