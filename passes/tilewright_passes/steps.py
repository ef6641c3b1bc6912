"""Steps along a loop that cannot wrap near the end of its index's type."""

from __future__ import annotations

from collections.abc import Callable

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
        return later, takes(loop, later)
    return later, arith.cmpi(arith.CmpIPredicate.ult, distance, arith.subi(loop.upperBound, index))


def takes(loop: scf.ForOp, index: ir.Value) -> ir.Value:
    """Whether the loop gets to an index that is not before its first."""
    return arith.cmpi(arith.CmpIPredicate.slt, index, loop.upperBound)


def next_index(loop: scf.ForOp, index: ir.Value) -> ir.Value:
    """The one after an index that the loop takes, or its upper bound."""
    later, exists = stepped(loop, index, 1)
    return arith.select(exists, later, loop.upperBound)


def first_index(
    loop: scf.ForOp, start: ir.Value, is_wanted: Callable[[ir.Value], ir.Value]
) -> ir.Value:
    """Searches from `start` on. If no index is wanted, it gives one that the loop does not take."""
    search = scf.WhileOp([start.type], [start])
    test, advance = (region.blocks.append(start.type) for region in search.regions)
    with ir.InsertionPoint(test):
        found = is_wanted(index := test.arguments[0])
        goes_on = arith.andi(takes(loop, index), arith.xori(found, constant(True, found.type)))
        scf.ConditionOp(goes_on, [index])
    with ir.InsertionPoint(advance):
        scf.YieldOp([next_index(loop, advance.arguments[0])])
    return search.result


def later_bounds(loop: scf.ForOp, index: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The bounds of the trips after one that the loop takes."""
    if int_of(loop.step) == 1 or _fits(loop, index, 1):
        return arith.addi(index, loop.step), loop.upperBound
    second, exists = stepped(loop, index, 1)
    return second, arith.select(exists, loop.upperBound, second)


def _fits(loop: scf.ForOp, index: ir.Value, trips: int) -> bool:
    bounds = Bounds()
    return bounds.fits(bounds.exact(index) + bounds.exact(loop.step) * trips, index.type.width)
