"""Whether a warp of its own can issue the tcgen05 MMAs of the author's threads."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import ROLE, SCRATCH
from tilewright_ir.diagnostics import place
from tilewright_ir.types import space_of

from .buffers import is_ring, root_of
from .channels import CHANNEL_OPS
from .effects import accesses, changing_arguments
from .fetches import is_filling
from .slices import Slice, backward_slice, is_repeatable
from .structure import Op, enclosing, is_disabled, users
from .tcgen05 import is_tcgen05
from .tensor_memory import tensor_allocs


def is_produced(root: ir.Value) -> bool:
    """Whether it is a ring that the producer fills."""
    return any(ROLE in op.attributes for op in users(root, tile.FetchOp))


def fetched_operands(mma: Op) -> list[ir.Value]:
    """The rings of the producer that it reads."""
    return [root_of(v) for v in (mma.a, mma.b) if space_of(v) and is_produced(root_of(v))]


def steering(mmas: list[Op]) -> Slice:
    """What decides when each MMA runs, on which part of a buffer, and whether it adds."""
    values = [op.keep for op in mmas if op.keep is not None]
    for window in (v for op in mmas for v in (op.a, op.b) if space_of(v) == "shared"):
        if isinstance(window.owner, tile.SliceOp):
            values += window.owner.indices
    return backward_slice(values, mmas)


def why_no_mma_warp(kernel: tile.KernelOp, mmas: list[Op]) -> str | None:
    """It needs the roles of the fetches."""
    if is_disabled(kernel, "overlap"):
        return "overlap is turned off"
    roots = {root_of(v) for op in mmas for v in (op.a, op.b) if space_of(v)}
    # The warp cannot tell the slots of a ring that the author's threads fill.
    if {is_produced(root) for root in roots if is_ring(root)} != {True}:
        return "no producer fetches the operands"
    if any(enclosing(op, tile.RoleOp) for op in mmas):
        return "only some of the threads run a product"
    if any(SCRATCH not in op.attributes for op in tensor_allocs(kernel)):
        return "the author places tiles in tensor memory"
    changing = changing_arguments(kernel)
    for op in steering(mmas).ops.values():
        if not is_repeatable(op, changing):
            return f"the products depend on the value computed at {place(op)}"
    return None


def thread_uses(kernel: tile.KernelOp) -> dict[ir.Value, bool]:
    """The shared buffers that the author's threads access, and whether they write each."""
    found: dict[ir.Value, bool] = {}
    by_others = (tile.FetchOp, tile.TensorMmaOp, *CHANNEL_OPS)
    for access in accesses(kernel, "shared"):
        if not (isinstance(access.op, by_others) or is_tcgen05(access.op) or is_filling(access.op)):
            found[access.root] = found.get(access.root, False) or access.writes
    return found
