"""Which values differ between the blocks along an axis of the grid."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.linear import Int

from .affine import Bounds
from .structure import Op, carries, controls, definer, int_of, operands_within, origin


class _Gap(Enum):
    NONE = auto()
    RANK = auto()
    """It is even in the first block of a pair, and one more in the second."""
    ANY = auto()


class Differences:
    """Compares blocks at the same trip of each loop: any two, or else blocks 2n and 2n + 1.

    Those of a pair agree on more, such as `index // 8`. `ops` are a backward slice in program
    order, which reads no memory that changes.
    """

    def __init__(self, ops: Iterable[Op], axis: int, in_pairs: bool = False) -> None:
        self._axis, self._start = axis, _Gap.RANK if in_pairs else _Gap.ANY
        self._bounds = Bounds()
        self._gaps: dict[ir.Value, _Gap] = {}
        ops, before = list(ops), None
        while before != self._gaps:
            before = dict(self._gaps)
            for op in ops:
                self._visit(op)

    def differs(self, value: ir.Value) -> bool:
        return value in self._gaps

    def splits(self, op: Op) -> bool:
        """Whether the blocks may run the regions of `op` a different number of times."""
        if isinstance(op, scf.ForOp) and self._gaps.get(op.lowerBound) is _Gap.RANK:
            return not (self._is_even(op.upperBound) and self._is_even(op.step))
        return any(map(self.differs, controls(op)))

    def trend(self, op: Op) -> int | None:
        """Whether later blocks run its loop or first branch more often (1) or less (-1).

        None if that varies.
        """
        if not isinstance(op, scf.ForOp):
            return self._trend_of_truth(controls(op)[0], set())
        span = self._bounds.form(op.upperBound) - self._bounds.form(op.lowerBound)
        return None if self.differs(op.step) else self.trend_of(span)

    def trend_of(self, form: Int) -> int | None:
        """Whether it rises (1), falls (-1) or stays (0) along the axis."""

        def of_unknown(value: ir.Value) -> int | None:
            if not self.differs(value):
                return 0
            if isinstance(op := origin(value), scf.WhileOp):
                # Blocks are compared at the same count, and a count that lasts longer ends higher.
                return 0 if definer(value) is None else self.trend(op)
            return 1 if isinstance(op, tile.BlockIdOp) else None

        return form.trend(of_unknown)

    def _trend_of_truth(self, value: ir.Value, seen: set[ir.Value]) -> int | None:
        if not self.differs(value) or value in seen:
            return 0
        if isinstance(op := origin(value), arith.CmpIOp):
            margin = self._bounds.at_least_zero(op)
            return None if margin is None else self.trend_of(margin)
        seen.add(value)
        found = [(self._trend_of_truth(each, seen), sign) for each, sign in _monotone_in(value)]
        seen.remove(value)
        trends = {trend and trend * sign for trend, sign in found} - {0}
        return next(iter(trends), 0) if found and len(trends) < 2 else None

    def _visit(self, op: Op) -> None:
        if isinstance(op, scf.ForOp):
            self._note(op.induction_variable, self._of_sum(op.lowerBound, op.step))
        if op.regions and (flows := carries(op)):
            for flow in flows:
                if any(map(self.differs, flow.source_values)):
                    self._gaps.update(dict.fromkeys(flow.targets, _Gap.ANY))
            if self.splits(op):
                self._gaps.update(dict.fromkeys(op.results, _Gap.ANY))
        elif op.results:
            gap = self._of_result(op)
            for result in op.results:
                self._note(result, gap)

    def _note(self, value: ir.Value, gap: _Gap) -> None:
        if gap is not _Gap.NONE and self._gaps.setdefault(value, gap) is not gap:
            self._gaps[value] = _Gap.ANY

    def _of_result(self, op: Op) -> _Gap:
        if isinstance(op, tile.BlockIdOp):
            return self._start if op.axis.value == self._axis else _Gap.NONE
        operands = operands_within(op) if op.regions else list(op.operands)
        if not any(map(self.differs, operands)):
            return _Gap.NONE
        if isinstance(op, arith.AddIOp):
            return self._of_sum(*sorted(operands, key=self.differs, reverse=True))
        if isinstance(op, arith.SubIOp):
            return self._of_sum(*operands)
        if self._gaps.get(operands[0]) is not _Gap.RANK:
            return _Gap.ANY
        if isinstance(op, arith.ExtSIOp | arith.TruncIOp) and op.result.type.width > 1:
            return _Gap.RANK
        if len(operands) != 2 or not self._is_even(operands[1]):
            return _Gap.ANY
        if isinstance(op, arith.CmpIOp):
            order = arith.CmpIPredicate(op.predicate.value)
            return _Gap.NONE if order.name[1:] in ("lt", "ge") else _Gap.ANY
        if isinstance(op, arith.FloorDivSIOp | tile.FloorModOp):
            is_positive = self._bounds.minimum(self._bounds.exact(operands[1])) > 0
            if is_positive:
                return _Gap.RANK if isinstance(op, tile.FloorModOp) else _Gap.NONE
        return _Gap.ANY

    def _of_sum(self, first: ir.Value, second: ir.Value) -> _Gap:
        """Of `first` plus or minus any multiple of `second`."""
        gap = self._gaps.get(first, _Gap.NONE)
        is_kept = self._is_even(second) if gap is _Gap.RANK else not self.differs(second)
        return gap if is_kept else _Gap.ANY

    def _is_even(self, value: ir.Value) -> bool:
        """And the same in both blocks."""
        if self.differs(value) or not isinstance(value.type, ir.IntegerType):
            return False
        return self._bounds.divisor(self._bounds.form(value)) % 2 == 0


def _monotone_in(truth: ir.Value) -> list[tuple[ir.Value, int]]:
    """The truth values that decide it, each with -1 if it is negated. Empty if it is not so."""
    op = origin(truth)
    if isinstance(op, arith.AndIOp | arith.OrIOp):
        return [(op.lhs, 1), (op.rhs, 1)]
    if isinstance(op, arith.XOrIOp) and int_of(op.rhs):
        return [(op.lhs, -1)]
    if isinstance(op, arith.SelectOp):
        condition, yes, no = op.operands
        if (fixed := int_of(yes)) is not None:
            return [(condition, 1 if fixed else -1), (no, 1)]
        return [] if (fixed := int_of(no)) is None else [(condition, -1 if fixed else 1), (yes, 1)]
    carried = carries(op) if definer(truth) is None else []
    return [(value, 1) for flow in carried if truth in flow.targets for value in flow.source_values]
