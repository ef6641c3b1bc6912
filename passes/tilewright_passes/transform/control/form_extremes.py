"""Finds the choices that are a minimum or maximum, whose bounds later passes know."""

from __future__ import annotations

from mlir.dialects import arith

from tilewright_ir import tile

from ...analysis.structure import definer, walk
from ...base import KernelPass
from ...edit import before, replace

_IS_LESS = {"slt": True, "sle": True, "sgt": False, "sge": False}


class FormExtremes(KernelPass):
    """Turns a choice between two signed integers, by their order, into `minsi` or `maxsi`.

    Before:

        tile.kernel @k(%x: !tile.global<1xi32>, %a: i32, %b: i32) threads(1) grid(1) {
          %less = arith.cmpi slt, %a, %b : i32
          %least = arith.select %less, %a, %b : i32
          tile.store %least, %x[%a] : !tile.global<1xi32>
        }

    After:

        arith.minsi %a, %b
    """

    name = "tile-form-extremes"

    def apply(self, kernel: tile.KernelOp) -> None:
        for op in walk(kernel, arith.SelectOp):
            test, sides = definer(op.condition), [op.true_value, op.false_value]
            if not isinstance(test, arith.CmpIOp) or list(test.operands) not in (
                sides,
                sides[::-1],
            ):
                continue
            is_less = _IS_LESS.get(arith.CmpIPredicate(test.predicate.value).name)
            if is_less is not None and op.result.type.width >= 32:
                extreme = arith.minsi if is_less == (test.lhs == op.true_value) else arith.maxsi
                with before(op):
                    chosen = extreme(*sides)
                replace(op, [chosen])
