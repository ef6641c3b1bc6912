"""Steps along a loop that cannot wrap near the end of its index's type."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir.builders import constant

from .analysis.affine import Bounds
from .analysis.structure import int_of


def stepped(loop: scf.ForOp, index: ir.Value, trips: int) -> tuple[ir.Value, ir.Value]:
    """The index that many trips after one that the loop takes, and whether it takes that too."""
    distance = arith.muli(loop.step, constant(trips, index.type))
    later = arith.addi(index, distance)
    if _fits(loop, index, trips):
        return later, arith.cmpi(arith.CmpIPredicate.slt, later, loop.upperBound)
    return later, arith.cmpi(arith.CmpIPredicate.ult, distance, arith.subi(loop.upperBound, index))


def later_bounds(loop: scf.ForOp, index: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The bounds of the trips after one that the loop takes."""
    if int_of(loop.step) == 1 or _fits(loop, index, 1):
        return arith.addi(index, loop.step), loop.upperBound
    second, exists = stepped(loop, index, 1)
    return second, arith.select(exists, loop.upperBound, second)


def _fits(loop: scf.ForOp, index: ir.Value, trips: int) -> bool:
    bounds = Bounds()
    return bounds.fits(bounds.exact(index) + bounds.exact(loop.step) * trips, index.type.width)
