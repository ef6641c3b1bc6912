"""What a scalar is computed from."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from mlir import ir
from mlir.dialects import arith, scf

from .structure import (
    Op,
    ancestors,
    constant_of,
    controls,
    definer,
    is_defined_in,
    is_within,
    operands_within,
    origin,
)


def conjuncts(condition: ir.Value) -> list[ir.Value]:
    """The tests that a condition joins with `and`."""
    terms, pending = [], [condition]
    for value in pending:
        op = definer(value)
        joins = isinstance(op, arith.SelectOp) and constant_of(op.operands[2]) == 0
        if op is not None and (joins or isinstance(op, arith.AndIOp)):
            pending += [operand for operand in list(op.operands)[:2] if operand not in pending]
        else:
            terms.append(value)
    return terms


def sources(
    values: Iterable[ir.Value], region: Op, stops: Callable[[ir.Value], bool] = lambda value: False
) -> list[ir.Value]:
    """Those of `values` that `region` computes, and all that it computes them from."""
    found = list(dict.fromkeys(value for value in values if is_defined_in(value, region)))
    seen = set(found)
    for value in found:
        if not stops(value) and (op := origin(value)) != region:
            is_counter = isinstance(op, scf.ForOp) and value == op.induction_variable
            for operand in controls(op) if is_counter else operands_within(op):
                if operand not in seen and is_defined_in(operand, region):
                    seen.add(operand)
                    found.append(operand)
    return found


def influences(op: Op, region: Op) -> list[ir.Value]:
    """All within `region` that decides what `op` does, and whether it runs."""
    around = (outer for outer in ancestors(op) if is_within(outer, region))
    return sources(
        [*op.operands, *(value for outer in around for value in controls(outer))], region
    )
