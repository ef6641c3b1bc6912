"""Gives a loop of MMAs a version without its heavy branches."""

from __future__ import annotations

from functools import reduce

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import place, remark

from ...analysis.dependences import Dependences
from ...analysis.loop_graph import Graph
from ...analysis.slices import backward_slice
from ...analysis.structure import (
    Op,
    attribute,
    body,
    is_defined_in,
    is_disabled,
    ops,
    threads_of,
    walk,
)
from ...analysis.uniformity import Uniformity
from ...analysis.work import body_cost, cost_of
from ...base import KernelPass
from ...edit import ValueMap, before, clone, clone_body, loop_like, replace
from ...steps import first_index, next_index, takes

_HEAVY = 0.25
"""A branch with this share of a loop's work is taken to be the rule, and not the exception."""


class VersionLoops(KernelPass):
    """Runs the iterations that take a loop's heavy branches in a loop of their own, with no branch.

    `ptxas` serialises a wgmma that is in flight under a predicate, so only that version can overlap
    its MMAs. The conditions must follow from the index, and be the same in all threads. An
    iteration that fails one runs alone.

    ```mlir
    scf.for %k = 0 to %n {              scf.while %k < %n {
      %s = tile.gemm                      %end = the first from %k on where not live
      scf.if live(%k) { tile.gemm }       scf.for %i = %k to %end { %s = tile.gemm, tile.gemm }
    }                                     scf.if %end < %n { the iteration %end, as it was }
                                        }
    ```
    """

    name = "tile-version-loops"

    def apply(self, kernel: tile.KernelOp) -> None:
        if is_disabled(kernel, "overlap"):
            return
        for loop in reversed(walk(kernel, scf.ForOp)):
            statements = ops(body(loop))
            if not any(attribute(op, "via") == "wgmma" for op in statements):
                continue
            heavy = [op for op in statements if isinstance(op, scf.IfOp) and _is_heavy(op, loop)]
            if not heavy:
                continue
            free, uniformity = Graph(body(loop), Dependences(kernel), loop).free, Uniformity(kernel)
            heavy = [op for op in heavy if not uniformity.splits(op, threads_of(op))]
            known = [
                op for op in heavy if op.condition in free or not is_defined_in(op.condition, loop)
            ]
            if known:
                text = f"iterations that take the branch at {place(known[0])} get their own loop"
                remark(loop, "schedule", text)
                _version(loop, known)


def _is_heavy(branch: scf.IfOp, loop: scf.ForOp) -> bool:
    """A single statement on tiles, such as a mask, is scheduled as well under its branch."""
    taken = ops(body(branch))
    if any(isinstance(op, tile.GemmOp) for op in taken):
        return True
    statements = [op for op in taken if op.regions and not isinstance(op, tile.FetchOp)]
    return len(statements) > 1 and sum(map(cost_of, taken)) >= _HEAVY * body_cost(loop)


def _version(loop: scf.ForOp, branches: list[Op]) -> None:
    *statements, end = ops(body(loop))
    conditions = [op.condition for op in branches]
    needed = backward_slice(conditions)

    def fails(index: ir.Value) -> ir.Value:
        values = {loop.induction_variable: index}
        for op in (op for op in statements if op in needed):
            clone(op, values)
        holds = reduce(arith.andi, (values.get(value, value) for value in conditions))
        return arith.xori(holds, constant(True, holds.type))

    start = [loop.lowerBound, *loop.initArgs]
    kinds = [value.type for value in start]
    with before(loop):
        runs = scf.WhileOp(kinds, start)
        test, run = (region.blocks.append(*kinds) for region in runs.regions)
        with ir.InsertionPoint(test):
            scf.ConditionOp(takes(loop, test.arguments[0]), list(test.arguments))
        with ir.InsertionPoint(run):
            first, *state = run.arguments
            fast = loop_like(loop, first, last := first_index(loop, first, fails), state)
            with ir.InsertionPoint(fast.body):
                values: ValueMap = dict(zip(body(loop).arguments, fast.body.arguments, strict=True))
                for op in statements:
                    if op in branches:
                        values.update(zip(op.results, clone_body(body(op), values), strict=True))
                    else:
                        clone(op, values)
                scf.YieldOp([values.get(value, value) for value in end.operands])
            alone = scf.IfOp(takes(loop, last), kinds, has_else=True)
            with ir.InsertionPoint(alone.then_block):
                values = dict(zip(body(loop).arguments, [last, *fast.results], strict=True))
                scf.YieldOp([next_index(loop, last), *clone_body(body(loop), values)])
            with ir.InsertionPoint(alone.else_block):
                scf.YieldOp([last, *fast.results])
            scf.YieldOp(list(alone.results))
    replace(loop, list(runs.results)[1:])
