"""Decides whether blocks stay on their SMs and loop over the grid."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.targets import WARP_THREADS

from ...analysis.effects import talks_to_other_blocks
from ...analysis.pool import blocks_per_sm, plan_pool
from ...analysis.slices import backward_slice
from ...analysis.structure import definer, int_of, is_disabled, target_of, walk
from ...base import KernelPass
from ...edit import set_attribute

PERSISTENT = "tile.persistent"
UNEVEN_AXIS, LONGEST_LAST = "tile.uneven_axis", "tile.longest_last"
_STAGING_BYTES_PER_WARP = 1024
"""The least that `tile-stage-writes` does well with."""


@dataclass(frozen=True)
class Persist(KernelPass):
    """Marks a kernel with a producer `tile.persistent` if it has an SM to itself.

    Its producer can then load the next tile during the epilogue of the last. Where several blocks
    share an SM, they hide that for each other. It also marks the grid axis, if any, along which the
    work grows or shrinks. `tile-walk-grid` builds the loop.
    """

    name = "tile-persist"

    def apply(self, kernel: tile.KernelOp) -> None:
        fetches = walk(kernel, tile.FetchOp)
        if not fetches or "tile.cluster" in kernel.attributes or talks_to_other_blocks(kernel):
            return
        control = backward_slice([], fetches)
        axes, slope = control.block_axes, None
        if len(axes) == 1 and not control.of_kind(tile.LoadOp):
            slopes = {_trend(loop) for loop in control.of_kind(scf.ForOp)} - {0}
            slope = slopes.pop() if len(slopes) == 1 else None
        if slope is not None:
            set_attribute(kernel, UNEVEN_AXIS, min(axes))
            if slope > 0:
                set_attribute(kernel, LONGEST_LAST)

        if is_disabled(kernel, "persistent"):
            reason = "that is turned off"
        elif (sharers := blocks_per_sm(kernel, plan_pool(kernel))) > 1:
            reason = f"{sharers} blocks fit an SM and hide each other's start and end"
        elif axes and slope is None:
            where = place(control.of_kind(tile.BlockIdOp)[0])
            reason = f"its work varies with the block index of {where} in an unknown way"
        else:
            set_attribute(kernel, PERSISTENT)
            staging = kernel.threads.value // WARP_THREADS * _STAGING_BYTES_PER_WARP
            if plan_pool(kernel).size_bytes + staging <= target_of(kernel).shared_bytes:
                remark(kernel, "grid", "blocks persist, and load the next tile during an epilogue")
                return
            del kernel.attributes[PERSISTENT]
            reason = "the epilogue needs the shared memory of the pipeline"
        remark(kernel, "grid", f"blocks do not persist, because {reason}", taken=False)


def _trend(loop: scf.ForOp) -> int | None:
    """Whether the trip count grows (1) or shrinks (-1) with the block index. None if unknown."""
    known: dict[ir.Value, int | None] = {}
    last, first = _slope(loop.upperBound, known), _slope(loop.lowerBound, known)
    if last is not None and last == first:
        return 0
    return _joined(last, None if first is None else -first)


def _slope(value: ir.Value, known: dict[ir.Value, int | None], depth: int = 0) -> int | None:
    op = definer(value)
    if isinstance(op, tile.BlockIdOp):
        return 1
    if op is None or not op.operands:
        return 0
    if depth > 16 or op.regions:
        return None
    for operand in op.operands:
        if operand not in known:
            known[operand] = _slope(operand, known, depth + 1)
    slopes = [known[operand] for operand in op.operands]
    if all(slope == 0 for slope in slopes):
        return 0
    if isinstance(op, arith.AddIOp | arith.MinSIOp | arith.MaxSIOp):
        return _joined(*slopes)
    if isinstance(op, arith.SubIOp):
        return _joined(slopes[0], None if slopes[1] is None else -slopes[1])
    if isinstance(op, arith.ExtSIOp | arith.TruncIOp):
        return slopes[0]
    scales = isinstance(op, arith.MulIOp | arith.FloorDivSIOp | arith.CeilDivSIOp)
    by = int_of(op.operands[1]) if scales else None
    return None if not by or slopes[0] is None else slopes[0] * (1 if by > 0 else -1)


def _joined(first: int | None, second: int | None) -> int | None:
    if first is None or second is None or first * second < 0:
        return None
    return first or second
