"""Rewrites that several passes share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.types import Space, buffer_type, element_of, shape_of

from .analysis.buffers import views_of
from .analysis.effects import is_effect_free
from .analysis.fetches import inputs_of
from .analysis.structure import Op, definer, origin, walk
from .edit import ValueMap, at_start, clone


def recomputed(
    values: Sequence[ir.Value], given: Callable[[ir.Value], ir.Value | None]
) -> list[ir.Value] | None:
    """Emits the arithmetic and loads behind `values` again, from the values that `given` knows.

    None if something else stands in the way.
    """
    copies: ValueMap = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        if value in copies:
            continue
        if (known := given(value)) is not None:
            copies[value] = known
            continue
        op = definer(value)
        if op is None or not all(map(_only_computes, walk(op))):
            return None
        if missing := [operand for operand in inputs_of(op) if operand not in copies]:
            pending += [value, *missing]
        else:
            clone(op, copies)
    return [copies[value] for value in values]


def _only_computes(op: Op) -> bool:
    return isinstance(op, tile.LoadOp | scf.IfOp) or (not op.regions and is_effect_free(op))


def move_to_space(fragment: ir.Value, space: Space) -> None:
    for view in views_of(fragment):
        view.set_type(buffer_type(space, shape_of(view), element_of(view)))
    if "layout" in (attributes := origin(fragment).attributes):
        del attributes["layout"]


def count_trips(loop: scf.ForOp, trips: ir.Value) -> None:
    """Makes `loop` count from 0 to `trips`. Its body computes the counter that it had."""
    first, step, trip = loop.lowerBound, loop.step, loop.induction_variable
    with at_start(loop):
        offset = arith.MulIOp(trip, step)
        trip.replace_all_uses_except(arith.addi(first, offset.result), offset.operation)
    for number, bound in enumerate((constant(0, trip.type), trips, constant(1, trip.type))):
        loop.operands[number] = bound
