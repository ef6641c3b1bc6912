"""Makes one `tile.parallel` of perfectly nested `T.Parallel` loops."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from mlir import ir

from tilewright_ir import _native

from .dtypes import int32
from .scalars import Scalar
from .trace import Scope, attribute

# A parallel loop past this many iterations for each thread runs in rounds.
MAX_UNROLLED_ITERATIONS = 256


@dataclass(eq=False)
class ParallelNest:
    """A `tile.parallel` that is being built."""

    scope: Scope
    shape: list[int]
    variables: list[Scalar]
    inner: list[ir.Operation] = field(default_factory=list)
    """The `T.Parallel` loops inside it. Each is built as an `scf.for`, and may be fused later."""
    is_by_threads: bool = False
    """Its result depends on which thread runs an iteration, so that is not left to inference."""


def fuse(nest: ParallelNest) -> None:
    """Makes each perfectly nested inner loop one more dimension of the nest."""
    if not nest.inner:
        return
    block = nest.scope.block
    while len(block.operations) > 1:
        *before, loop, end = block.operations
        if loop.operation not in nest.inner or not all(_can_repeat(op, loop) for op in before):
            return
        extent = ir.IntegerAttr(loop.operands[1].owner.attributes["value"]).value
        if math.prod(nest.shape) * extent > len(nest.scope.threads) * MAX_UNROLLED_ITERATIONS:
            return
        body = loop.regions[0].blocks[0]
        body.arguments[0].replace_all_uses_with(block.add_argument(int32.mlir(), loop.location))
        for op in list(body.operations)[:-1]:
            op.move_before(end)
        nest.inner.remove(loop.operation)
        loop.erase()
        nest.shape.append(extent)
        nest.scope.op.attributes["shape"] = attribute(nest.shape)


def _can_repeat(op: ir.OpView, loop: ir.OpView) -> bool:
    """Whether each iteration of `loop` may run `op` anew."""
    if op.operation.name != "tile.load":
        return _native.is_effect_free(op)
    return not _may_write(loop, _root(op.operands[0]))


def _root(buffer: ir.Value) -> ir.Value:
    is_view = not isinstance(buffer.owner, ir.Block) and len(buffer.owner.operands) > 0
    return _root(buffer.owner.operands[0]) if is_view else buffer


def _may_write(op: ir.OpView, root: ir.Value) -> bool:
    if op.regions:
        blocks = (block for region in op.regions for block in region.blocks)
        return any(_may_write(inner, root) for block in blocks for inner in block.operations)
    effects = _native.effects(op)
    return effects is None or any(
        writes and (buffer is None or _root(buffer) == root) for writes, buffer in effects
    )
