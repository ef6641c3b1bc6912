"""What a scalar is computed from within one statement, so that it can be computed elsewhere."""

from __future__ import annotations

from collections.abc import Iterable

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.types import space_of

from .fetches import inputs_of
from .slices import is_repeatable
from .structure import Op, definer, identity, int_of, is_defined_in, walk

DIVISIONS = (
    *(arith.DivSIOp, arith.DivUIOp, arith.RemSIOp, arith.RemUIOp),
    *(arith.FloorDivSIOp, arith.CeilDivSIOp, tile.FloorModOp),
)


def sources_within(values: Iterable[ir.Value], scope: Op) -> tuple[list[Op], list[ir.Value]]:
    """The ops in `scope` that compute the values, and the block arguments that those start from."""
    steps: dict[int, Op] = {}
    arguments, seen, pending = [], set(), list(values)[::-1]
    while pending:
        value = pending.pop()
        if value in seen or not is_defined_in(value, scope):
            continue
        seen.add(value)
        if (op := definer(value)) is None:
            arguments.append(value)
        else:
            steps[identity(op)] = op
            pending += (inputs_of(op) if op.regions else list(op.operands))[::-1]
    return list(steps.values()), arguments


def steering_within(statement: Op) -> tuple[list[Op], list[ir.Value]]:
    """The same for what decides where and whether it reads global memory."""
    values: list[ir.Value] = []
    for op in walk(statement):
        if isinstance(op, tile.LoadOp) and space_of(op.buffer) == "global":
            values += op.operands
        elif isinstance(op, tile.AsyncMoveOp):
            values += [op.source, *op.source_indices, *([] if op.mask is None else [op.mask])]
        elif isinstance(op, scf.IfOp | arith.SelectOp):
            values.append(op.condition)
    return sources_within(values, statement)


def is_scalar(op: Op) -> bool:
    """Whether `op` itself only computes, branches or loads a scalar, alike in every thread."""
    return isinstance(op, scf.YieldOp | scf.ConditionOp) or is_repeatable(op, set())


def is_speculable(statement: Op) -> bool:
    """Whether it may also run where the author's conditions rule it out.

    A load may, since outside its tensor it gives the fill value.
    """
    return all(
        is_scalar(op)
        and not isinstance(op, scf.ForOp | scf.WhileOp)
        and not (isinstance(op, DIVISIONS) and (int_of(op.operands[1]) or 0) < 1)
        for op in walk(statement)
    )
