"""Turns a pipelined loop that may end early into one that knows its trips."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.attributes import STAGES
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.types import is_tile

from ...analysis.effects import changing_arguments
from ...analysis.signals import Signals
from ...analysis.slices import Slice, backward_slice, is_repeatable
from ...analysis.structure import (
    Op,
    block_of,
    body,
    definer,
    int_of,
    is_within,
    parent,
    terminator,
    walk,
)
from ...base import KernelPass
from ...edit import after, before, clone_body, drop, replace


class CountAhead(KernelPass):
    """Finds where a pipelined loop of MMAs ends before it starts, if scalars alone decide that.

    The loop of MMAs is then a `scf.for`, which can be scheduled like any other. A loop of one MMA
    would gain less by that than the counting costs.

    ```mlir
    scf.while %k < %n and not %done {         %end = scf.while %k < %n and not %done {
      %done = tile.load %ids[%k] < 0            %done = tile.load %ids[%k] < 0
      scf.if not %done { two gemms }          }
    }                                         scf.for %k = 0 to %end { scf.if ... { two gemms } }
    ```
    """

    name = "tile-count-ahead"

    def apply(self, kernel: tile.KernelOp) -> None:
        for mark in reversed(walk(kernel, tile.PipelinedOp)):
            loop = parent(mark)
            if not isinstance(loop, scf.WhileOp) or len(walk(loop, tile.GemmOp)) < 2:
                continue
            counter, changing = _counter(loop), changing_arguments(kernel)
            wanted = [] if counter is None else [loop.results[counter[1]]]
            control = backward_slice(wanted, [terminator(body(loop))])
            inside = [op for op in control.ops.values() if is_within(op, loop)]
            steering = next((op for op in inside if not is_repeatable(op, changing)), None)
            if steering is not None:
                text = f"iterations do not overlap, as the value at {place(steering)} ends the loop"
                way_out = "work out the number of trips before the loop"
                remark(loop, "schedule", text, taken=False, help=way_out, cost=0.2)
            elif counter is not None and Signals(kernel).is_steady(loop):
                _split(loop, mark, control, *counter)


def _counter(loop: scf.WhileOp) -> tuple[int, int] | None:
    """Of a value that goes up by one, its number among the loop's operands and its results."""
    passed = list(terminator(body(loop)).operands)[1:]
    for number, value in enumerate(body(loop).arguments):
        step = definer(terminator(body(loop, 1)).operands[number])
        if value in passed and isinstance(step, arith.AddIOp) and int_of(step.rhs) == 1:
            result = passed.index(value)
            if step.lhs == body(loop, 1).arguments[result]:
                return number, result
    return None


def _split(loop: scf.WhileOp, mark: Op, control: Slice, number: int, result: int) -> None:
    start = list(loop.operands)

    def tested(state: list[ir.Value]) -> list[ir.Value]:
        return clone_body(body(loop), dict(zip(body(loop).arguments, state, strict=True)))[1:]

    with after(loop):
        first = start.pop(number)
        counted = scf.ForOp(first, first, constant(1, first.type), start)
        counted.attributes[STAGES] = mark.stages
        with ir.InsertionPoint(counted.body):
            index, *state = counted.body.arguments
            passed = tested([*state[:number], index, *state[number:]])
            values = dict(zip(body(loop, 1).arguments, passed, strict=True))
            yielded = clone_body(body(loop, 1), values)
            scf.YieldOp(yielded[:number] + yielded[number + 1 :])
        state = list(counted.results)
        unknown = tile.undef(first.type)
        results = tested([*state[:number], unknown, *state[number:]])
    for old, new in zip(loop.results, results, strict=True):
        old.replace_all_uses_with(new)
    counted.operands[1] = end = loop.results[result]
    replace(unknown.owner, [end])
    for op in reversed(walk(loop)):
        if op not in control and parent(op) in control and op != terminator(block_of(op)):
            drop(op)
    replace(mark, [mark.condition])
    with before(loop):
        for at, value in enumerate(loop.operands):
            if is_tile(value):
                loop.operands[at] = tile.undef(value.type)
