"""Tiles that a loop carries only to combine values into them."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile

from .structure import Op, body, carries, definer, is_within, parent, terminator


def only_accumulates(loop: scf.ForOp, number: int, combiner: type[Op]) -> bool:
    """Whether each trip gives that result its old value, combined with others that do not use it.

    It then does not matter in which element of a reduced row a contribution lands.
    """
    start, end = loop.inner_iter_args[number], terminator(body(loop))
    reached, pending = {start}, [start]
    choices: list[list[ir.Value]] = [[end.operands[number]]]
    steps: list[Op] = []
    while pending:
        for use in pending.pop().uses:
            op, position = use.owner, use.operand_number
            if op == end:
                found: list[ir.Value] | None = [] if position == number else None
            elif isinstance(op, combiner | tile.ConvertOp):
                found = list(op.results)
                steps.append(op)
            else:
                found = _through_parallel(op, position) or _through_control(op, position, choices)
            if found is None or not is_within(op, loop):
                return False
            pending += (value for value in found if value not in reached)
            reached.update(found)
    counts_once = all(sum(value in reached for value in op.operands) == 1 for op in steps)
    return counts_once and all(reached.issuperset(values) for values in choices)


def _through_parallel(op: Op, position: int) -> list[ir.Value] | None:
    """The element that an input is in the body, or the tile that a yielded element is after it."""
    enters = isinstance(op, tile.ParallelOp)
    if not enters and not (
        isinstance(op, tile.YieldOp) and isinstance(parent(op), tile.ParallelOp)
    ):
        return None
    loop = op if enters else parent(op)
    whole = loop.inputs[position] if enters else loop.results[position]
    dims = loop.maps[position if enters else len(loop.inputs) + position]
    if list(dims) != list(range(len(loop.shape))) or whole.type.shape != list(loop.shape):
        return None
    return [body(loop).arguments[len(loop.shape) + position] if enters else whole]


def _through_control(op: Op, position: int, choices: list[list[ir.Value]]) -> list[ir.Value] | None:
    """What control flow makes of an operand. `choices` gets all the values that it picks among."""
    holder = parent(op) if isinstance(op, scf.YieldOp | scf.ConditionOp) else op
    for carry in carries(holder):
        if (op, position) in carry.sources:
            choices.append(carry.source_values)
            return list(carry.targets)
    return None


def carrying_loop(value: ir.Value) -> scf.ForOp | None:
    """The loop of which it is a result, if nothing else uses it."""
    loop = definer(value)
    return loop if isinstance(loop, scf.ForOp) and len(list(value.uses)) == 1 else None
