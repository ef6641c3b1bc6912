"""The integers of a kernel as linear forms, with all that their ops say about them.

Upstream's integer ranges forget how two values relate, so they cannot show that a causal mask is
true below the diagonal. Arithmetic wraps, so a value equals its form only where the bounds show
that the form stays within the value's type.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.attributes import LARGE, SIZE
from tilewright_ir.builders import constant
from tilewright_ir.linear import Int, Range, Relations
from tilewright_ir.targets import MAX_GRID

from ..limits import USUAL_BLOCKS, USUAL_SIZE
from .structure import Op, argument_attribute, definer, grid_of, int_of, kernel_of, origin

_MAX_DEPTH = 48
"""Deeper expressions become unknowns, which bounds time and recursion."""
_ANY_DIVISOR = 1 << 62
_MAX_WRAPPING_FACTOR = 1 << 16
"""With larger factors, as in a hash, the indices of one tile could wrap onto each other."""


class Bounds:
    """Answers stay valid while the values asked about, and those they come from, are unchanged."""

    def __init__(self) -> None:
        self._forms: dict[ir.Value, Int] = {}
        self._exact_forms: dict[ir.Value, Int] = {}
        self._depth = 0

    def form(self, value: ir.Value | None) -> Int:
        """A form that wraps to the value. None stands for zero.

        It tells how indices relate, and which powers of two divide them. A range needs `exact`.
        """
        if value is None:
            return Int()
        if (found := self._forms.get(value)) is None:
            self._depth += 1
            found = self._analyse(value) if self._depth < _MAX_DEPTH else _unknown(value)
            self._depth -= 1
            if any(abs(factor) > _MAX_WRAPPING_FACTOR for _, factor in found.sum.terms):
                found = self._unwrapped(value, found)
            self._forms[value] = found
        return found

    def exact(self, value: ir.Value | None) -> Int:
        """A form that equals the signed value. None stands for zero."""
        if value is None:
            return Int()
        if (found := self._exact_forms.get(value)) is None:
            found = self._exact_forms[value] = self._unwrapped(value, self.form(value))
        return found

    minimum, maximum = staticmethod(Int.minimum), staticmethod(Int.maximum)

    def fits(self, form: Int, bits: int) -> bool:
        """Whether a signed integer of that width always holds it."""
        return form.fits(bits) or _range(form).fits(bits)

    def divisor(self, form: Int) -> int:
        """A positive number that always divides it."""
        return form.divisor or _ANY_DIVISOR

    def at_least_zero(self, comparison: arith.CmpIOp) -> Int | None:
        """A form that is at least zero exactly when a signed ordering comparison holds."""
        return margin_of(comparison, self.exact)

    def _unwrapped(self, value: ir.Value, form: Int) -> Int:
        bits = value.type.width
        if self.fits(form, bits):
            return form
        return _unknown(value, Range.of_width(bits, form.divisor), Relations(follows=(form,)))

    def _analyse(self, value: ir.Value) -> Int:
        if (number := int_of(value)) is not None:
            return Int(number)
        op, bits = definer(value), value.type.width
        if op is None:
            return self._argument(value)
        if bits < 32:
            return _unknown(value)
        if (known := _range_of_id(op)) is not None:
            return _unknown(value, known)
        if isinstance(op, arith.ExtSIOp):
            width = op.operands[0].type.width
            return (
                self.exact(op.operands[0])
                if width >= 32
                else _unknown(value, Range.of_width(width))
            )
        if isinstance(op, arith.ExtUIOp):
            return _unknown(value, _below(1 << op.operands[0].type.width))
        if isinstance(op, arith.TruncIOp):
            whole = (self.form(op.operands[0]),)
            same = whole if self.fits(whole[0], bits) else ()
            return _unknown(value, _range(whole[0]), Relations(among=same, follows=whole))
        if isinstance(op, arith.SelectOp):
            return _unknown(value, Range.hull(_range(self.exact(v)) for v in list(op.operands)[1:]))
        if len(op.operands) != 2 or not op.operands[0].type == value.type == op.operands[1].type:
            return _unknown(value)
        linear = _linear(op, self.form(op.operands[0]), self.form(op.operands[1]))
        return linear or _binary(op, value, self.exact(op.operands[0]), self.exact(op.operands[1]))

    def _argument(self, value: ir.Value) -> Int:
        owner = origin(value)
        if isinstance(owner, scf.ForOp) and value.arg_number == 0:
            first, end, step = (self.exact(bound) for bound in list(owner.operands)[:3])
            divisor = math.gcd(first.divisor, step.divisor)
            last = end - math.gcd(divisor, end.divisor)
            widest = Range.of_width(value.type.width)
            known = Range(max(first.low, widest.low), min(last.high, widest.high), divisor)
            return _unknown(value, known, Relations((first,), (last,)))
        if isinstance(owner, tile.ParallelOp) and value.arg_number < len(owner.shape):
            return _unknown(value, _below(owner.shape[value.arg_number]))
        is_size = argument_attribute(value, SIZE) is not None
        return _unknown(value, Range(0, largest_size(value)) if is_size else None)


def build(form: Int, scalar: ir.Type, values: Sequence[ir.Value] | None = None) -> ir.Value:
    """Emits it, with `values` for its terms if they are given. Each must be of type `scalar`."""
    total, terms = constant(form.const, scalar), form.terms
    for value, factor in zip(terms if values is None else values, terms.values(), strict=True):
        total = arith.addi(total, arith.muli(value, constant(factor, scalar)))
    return total


def most_blocks(kernel: tile.KernelOp, axis: int) -> int:
    """The most that the logical grid may have along an axis."""
    if (size := grid_of(kernel)[axis]) is not None:
        return size
    return MAX_GRID[axis] if axis or LARGE in kernel.attributes else USUAL_BLOCKS


def largest_size(argument: ir.Value) -> int:
    size, large = (argument_attribute(argument, name) for name in (SIZE, LARGE))
    is_usual = size is not None and large is None
    return USUAL_SIZE if is_usual else (1 << min(argument.type.width - 1, 62)) - 1


def margin_of(comparison: arith.CmpIOp, form: Callable[[ir.Value], Int]) -> Int | None:
    """What is at least zero when a signed ordering comparison holds of its operands' forms."""
    if comparison.lhs.type.width < 32:
        return None
    difference, orders = form(comparison.lhs) - form(comparison.rhs), arith.CmpIPredicate
    return {
        orders.sge: difference,
        orders.sgt: difference - 1,
        orders.sle: -difference,
        orders.slt: -difference - 1,
    }.get(orders(comparison.predicate.value))


def _range_of_id(op: Op) -> Range | None:
    if isinstance(op, tile.ThreadIdOp):
        return _below(kernel_of(op).threads.value)
    if isinstance(op, tile.BlockIdOp):
        return _below(most_blocks(kernel_of(op), op.axis.value))
    if isinstance(op, tile.GridSizeOp):
        return Range(1, most_blocks(kernel_of(op), op.axis.value))
    if isinstance(op, tile.WorkerCountOp):
        return Range(1, USUAL_BLOCKS)
    return _below(USUAL_BLOCKS) if isinstance(op, tile.WorkerIdOp | tile.ClusterRankOp) else None


def _linear(op: Op, lhs: Int, rhs: Int) -> Int | None:
    if isinstance(op, arith.AddIOp):
        return lhs + rhs
    if isinstance(op, arith.SubIOp):
        return lhs - rhs
    if isinstance(op, arith.MulIOp) and (lhs.is_constant or rhs.is_constant):
        return lhs * rhs.const if rhs.is_constant else rhs * lhs.const
    if isinstance(op, arith.ShLIOp) and rhs.is_constant and 0 <= rhs.const < 31:
        return lhs * (1 << rhs.const)
    return None


def _binary(op: Op, value: ir.Value, lhs: Int, rhs: Int) -> Int:
    by, bits, both = rhs.const if rhs.is_constant else None, value.type.width, (lhs, rhs)
    left, right = _range(lhs), _range(rhs)
    are_natural = left.low >= 0 and right.low >= 0
    if isinstance(op, arith.MulIOp):
        return _unknown(value, left.times(right), Relations(follows=both * are_natural))
    if isinstance(op, arith.MinSIOp):
        return _unknown(value, left.extreme(right, min), Relations((), both, 1, both, both))
    if isinstance(op, arith.MaxSIOp):
        return _unknown(value, left.extreme(right, max), Relations(both, (), 1, both, both))
    if isinstance(op, arith.ShRSIOp) and by is not None and 0 <= by < 31:
        return _quotient(value, lhs, 1 << by)
    if isinstance(op, arith.ShRUIOp) and by is not None and 0 < by < bits:
        return _unknown(value, _below(1 << (bits - by)))
    if isinstance(op, arith.AndIOp) and by is not None and by >= 0:
        return _unknown(value, _below(by + 1))
    if isinstance(op, arith.AndIOp) and by is not None:
        known = Range(left.low + by + 1, left.high, by & -by)
        return _unknown(value, known, Relations((lhs + by + 1,), (lhs,)))
    divides = isinstance(op, arith.FloorDivSIOp | arith.CeilDivSIOp)
    remains = isinstance(op, tile.FloorModOp)
    if isinstance(op, arith.DivUIOp | arith.RemUIOp) and left.low >= 0:
        divides, remains = isinstance(op, arith.DivUIOp), isinstance(op, arith.RemUIOp)
    if divides and by is not None and by > 0:
        return _quotient(value, lhs + (by - 1) * isinstance(op, arith.CeilDivSIOp), by)
    if remains and right.low >= 0:
        known = left.remainder(right)
        upper = () if by is not None else (rhs - known.divisor, lhs)[: 1 + are_natural]
        return _unknown(value, known, Relations(upper=upper))
    if isinstance(op, arith.DivUIOp | arith.RemUIOp) and by is not None and by > 1:
        return _unknown(
            value, _below(by if isinstance(op, arith.RemUIOp) else (1 << bits) // by + 1)
        )
    if isinstance(op, tile.FloorModOp) and by is not None and by < 0:
        return _unknown(value, Range(by + 1, 0, math.gcd(left.divisor, by)))
    if divides and are_natural:
        return _unknown(value, Range(0, left.high), Relations(upper=(lhs,), follows=(lhs, -rhs)))
    return _unknown(value)


def _quotient(value: ir.Value, dividend: Int, by: int) -> Int:
    if (whole := dividend.sum.over(by)) * by is dividend.sum:
        return Int(dividend.const // by, whole)
    # The remainder is fixed modulo whatever divides both the variable part and `by`.
    grain = math.gcd(dividend.sum.divisor, by)
    most = dividend - dividend.const % grain
    relations = Relations((most + grain - by,), (most,), by, follows=(dividend,))
    return _unknown(value, _range(dividend).quotient(by), relations)


def _unknown(
    value: ir.Value, known: Range | None = None, relations: Relations | None = None
) -> Int:
    return Int.unknown(value, value.type.width, known, relations)


def _range(form: Int) -> Range:
    return Range(form.minimum(), form.maximum(), form.divisor)


def _below(limit: int) -> Range:
    return Range(0, limit - 1)
