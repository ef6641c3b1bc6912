"""Unrolling that changes what tile ops can do."""

from __future__ import annotations

from dataclasses import dataclass

from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import space_of

from ..analysis.buffers import root_of
from ..analysis.effects import ELEMENT_OPS, is_collective
from ..analysis.fragments import is_held_whole
from ..analysis.structure import body, definer, enclosing, int_of, trip_count, walk
from ..base import KernelPass
from ..edit import before, clone_body, replace


@dataclass(frozen=True)
class Unroll(KernelPass):
    """Unrolls loops of constant length where that makes indices or choices constant.

    These are loops marked `tile.unroll` that hold collective ops, and loops that index a fragment
    which every thread holds whole. Scalar loops are left to LLVM. A loop that would grow past
    `max_ops` stays.
    """

    name = "tile-unroll"
    max_ops: int = 4096

    def apply(self, kernel: tile.KernelOp) -> None:
        for loop in reversed(walk(kernel, scf.ForOp)):
            trips, inside = trip_count(loop), walk(loop)
            if trips is None or enclosing(loop, tile.ParallelOp):
                continue
            collective = any(map(is_collective, inside))
            if not ("tile.unroll" in loop.attributes if collective else _indexes_fragment(loop)):
                continue
            if trips * len(inside) > self.max_ops:
                remark(loop, "schedule", f"{trips} iterations are too many to unroll", taken=False)
                continue
            first, step = int_of(loop.lowerBound), int_of(loop.step)
            assert first is not None and step is not None
            carried = list(loop.initArgs)
            with before(loop):
                for trip in range(trips):
                    index = constant(first + trip * step, loop.step.type)
                    values = dict(zip(body(loop).arguments, [index, *carried], strict=True))
                    carried = clone_body(body(loop), values)
            replace(loop, carried)


def _indexes_fragment(loop: scf.ForOp) -> bool:
    return any(
        space_of(op.buffer) == "fragment"
        and is_held_whole(root_of(op.buffer))
        and not all(isinstance(definer(index), arith.ConstantOp) for index in op.indices)
        for op in walk(loop, ELEMENT_OPS)
    )
