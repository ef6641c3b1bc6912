"""Keeps loops whose bounds may lie further apart than their type counts."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.linear import Int
from tilewright_ir.types import integer, space_of

from ...analysis.affine import Bounds
from ...analysis.contents import scalars_in
from ...analysis.structure import carries, controls, definer, int_of, origin, walk
from ...base import KernelPass
from ...edit import at_start, before


class CountTrips(KernelPass):
    """Makes a loop count its trips from zero, if its bounds may fold to constants far apart.

    `canonicalize` drops a loop once the difference of its constant bounds wraps, so this comes
    before it. A loop stays if ranges bound that difference, or if only a launch can tell one of
    its bounds. It needs variables as SSA values.

    Before:

        tile.kernel @k(%step: i32) threads(1) grid(1) {
          %first = arith.constant -2000000000 : i32
          %last = arith.constant 2000000000 : i32
          scf.for %k = %first to %last step %step : i32 { tile.print "%d", %k : i32 }
        }

    After:

        scf.for %trip = %zero to %trips step %one : i64 {
          %low = arith.trunci %trip
          %offset = arith.muli %low, %step
          %k = arith.addi %first, %offset
    """

    name = "tile-count-trips"

    def apply(self, kernel: tile.KernelOp) -> None:
        bounds = Bounds()
        for loop in [op for op in walk(kernel, scf.ForOp) if _may_be_dropped(op, bounds)]:
            _count(loop)


def _may_be_dropped(loop: scf.ForOp, bounds: Bounds) -> bool:
    first, last, _ = controls(loop)
    if bounds.minimum(bounds.exact(first)) >= 0:
        return False
    folding = _Folding(bounds)
    if not folding.may_fold(first) or not folding.may_fold(last):
        return False
    distance = folding.once_folded(last) - folding.once_folded(first)
    # A bound that wraps can turn a negative distance into a long one.
    wraps = not all(bounds.fits(folding.once_folded(x), x.type.width) for x in (first, last))
    return not bounds.fits(distance, first.type.width) or (wraps and bounds.minimum(distance) < 0)


class _Folding:
    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._answers: dict[ir.Value, bool] = {}

    def may_fold(self, value: ir.Value) -> bool:
        """Whether it may be a constant once loops are unrolled and branches decided."""
        if value not in self._answers:
            self._answers[value] = False  # A cycle adds nothing to what enters it.
            is_integer = isinstance(value.type, ir.IntegerType)
            terms = self._bounds.form(value).terms if is_integer else [value]
            self._answers[value] = all(map(self._term_may_fold, terms))
        return self._answers[value]

    def once_folded(self, value: ir.Value) -> Int:
        """Its form, less the products that are constant only if they are zero."""
        return self._bounds.form(value).split(self._needs_zero)[1]

    def _needs_zero(self, term: ir.Value) -> bool:
        op = definer(term)
        return isinstance(op, arith.MulIOp) and not all(map(self.may_fold, op.operands))

    def _term_may_fold(self, value: ir.Value) -> bool:
        op = origin(value)
        if isinstance(op, arith.MulIOp | arith.AndIOp):
            return all(map(self.may_fold, op.operands)) or any(map(self._may_be_zero, op.operands))
        if isinstance(op, tile.LoadOp) and space_of(op.buffer) in ("local", "fragment"):
            return any(map(self.may_fold, scalars_in(op.buffer)))
        if isinstance(op, tile.KernelOp | tile.LoadOp | tile.AtomicOp):
            return False
        for carry in carries(op):
            if value in carry.targets:
                return any(map(self.may_fold, carry.source_values))
        return all(map(self.may_fold, controls(op) or op.operands))

    def _may_be_zero(self, value: ir.Value) -> bool:
        return int_of(value) in (None, 0) and self.may_fold(value)


def _count(loop: scf.ForOp) -> None:
    first, last, step = controls(loop)
    own, wide, counter = step.type, integer(64), loop.induction_variable
    with before(loop):
        # Without a sign, the distance always fits.
        reach = arith.subi(arith.subi(last, first), constant(1, own))
        later = arith.divui(reach, step)
        later = later if own == wide else arith.extui(wide, later)
        trips = arith.addi(arith.minui(later, constant(2**63 - 2, wide)), constant(1, wide))
        is_taken, zero = arith.cmpi(arith.CmpIPredicate.slt, first, last), constant(0, wide)
        for number, bound in enumerate(
            (zero, arith.select(is_taken, trips, zero), constant(1, wide))
        ):
            loop.operands[number] = bound
    uses = [(use.owner, use.operand_number) for use in counter.uses]
    counter.set_type(wide)
    with at_start(loop):
        trip = counter if own == wide else arith.trunci(own, counter)
        index = arith.addi(first, arith.muli(trip, step))
    for op, number in uses:
        op.operands[number] = index
