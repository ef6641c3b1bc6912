"""What a warp that issues the products of the author's threads must be able to do."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import place
from tilewright_ir.types import space_of

from .buffers import is_ring, root_of
from .effects import accesses, changing_arguments
from .fetches import is_filling
from .slices import Slice, backward_slice, is_repeatable
from .structure import Op, enclosing, is_disabled
from .tcgen05 import is_tcgen05

ISSUER = "tile.issuer"
"""Marks an op that the issuing warp runs in place of the author's threads."""
READERS = "tile.readers"
"""On a ring that products read: `issuer`, or `both` if the author's threads need it too."""


def ring_operands(product: Op) -> list[ir.Value]:
    roots = (root_of(v) for v in (product.a, product.b) if space_of(v) == "shared")
    return [root for root in roots if is_ring(root)]


def steering(products: list[Op]) -> Slice:
    """What decides when each product runs, on which part of a buffer, and whether it adds."""
    values = [op.keep for op in products if op.keep is not None]
    pending = [v for op in products for v in (op.a, op.b) if space_of(v) == "shared"]
    for window in pending:
        if isinstance(window.owner, tile.SliceOp):
            values += window.owner.indices
    return backward_slice(values, products)


def why_no_issuer(kernel: tile.KernelOp, products: list[Op]) -> str | None:
    if is_disabled(kernel, "overlap"):
        return "overlap is turned off"
    if not any(map(ring_operands, products)):
        return "no producer fetches the operands"
    if any(enclosing(op, tile.RoleOp) for op in products):
        return "only some of the threads run a product"
    changing = changing_arguments(kernel)
    for op in steering(products).ops.values():
        if not is_repeatable(op, changing):
            return f"the products depend on the value computed at {place(op)}"
    return None


def thread_uses(kernel: tile.KernelOp) -> dict[ir.Value, bool]:
    """The shared buffers that the author's threads access, and whether they write each."""
    found: dict[ir.Value, bool] = {}
    by_others = (tile.FetchOp, tile.ReleaseOp, tile.TensorMmaOp)
    for access in accesses(kernel, "shared"):
        if not (isinstance(access.op, by_others) or is_tcgen05(access.op) or is_filling(access.op)):
            found[access.root] = found.get(access.root, False) or access.writes
    return found
