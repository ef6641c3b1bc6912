"""Finds the `while` loops that only count."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile

from ...analysis.affine import Bounds
from ...analysis.structure import body, definer, is_defined_in, ops, terminator, walk
from ...base import KernelPass
from ...edit import before, is_unused, move_to_end, replace

_ARITHMETIC = arith.AddIOp | arith.SubIOp | arith.MulIOp | arith.MinSIOp | arith.MaxSIOp
"""A bound may be computed in the loop's test, from these."""


class RaiseWhile(KernelPass):
    """Turns an `scf.while` that steps a counter up to a bound into an `scf.for`.

    Later passes can then tell its trips, and what neighbouring blocks have in common. It needs
    variables as SSA values, and leaves a loop whose counter could wrap or is used afterwards.

    ```mlir
    scf.while (%t = %first) { %t < %n } do {    ->    scf.for %t = %first to %n step %step {
      ...                                               ...
      scf.yield %t + %step }                          }
    ```
    """

    name = "tile-raise-while"

    def apply(self, kernel: tile.KernelOp) -> None:
        for loop in walk(kernel, scf.WhileOp):
            for op in ops(body(loop))[:-1]:
                varies = any(is_defined_in(value, loop) for value in op.operands)
                if isinstance(op, _ARITHMETIC) and not varies:
                    op.move_before(loop)
            if (found := _counter(loop)) is not None:
                _raise(loop, *found)


def _counter(loop: scf.WhileOp) -> tuple[int, ir.Value, ir.Value] | None:
    """Its number among the carried values, its bound and its step."""
    (*tests, end), carried = ops(body(loop)), list(body(loop).arguments)
    if len(tests) != 1 or not isinstance(test := tests[0], arith.CmpIOp) or test.lhs not in carried:
        return None
    is_below = arith.CmpIPredicate(test.predicate.value) == arith.CmpIPredicate.slt
    if not is_below or list(end.operands) != [test.result, *carried]:
        return None
    number = carried.index(test.lhs)
    add = definer(terminator(body(loop, 1)).operands[number])
    if not isinstance(add, arith.AddIOp) or add.lhs != body(loop, 1).arguments[number]:
        return None
    given, width = (loop.operands[number], test.rhs, add.rhs), test.lhs.type.width
    if any(is_defined_in(value, loop) for value in given) or not is_unused(loop.results[number]):
        return None
    bounds = Bounds()
    first, last, step = map(bounds.exact, given)
    is_safe = width >= 32 and first.minimum() >= 0 and step.minimum() > 0
    return (number, *given[1:]) if is_safe and (last + step).maximum() <= 1 << width - 1 else None


def _raise(loop: scf.WhileOp, number: int, last: ir.Value, step: ir.Value) -> None:
    start, (*statements, end) = list(loop.operands), ops(body(loop, 1))
    with before(loop):
        counted = scf.ForOp(start.pop(number), last, step, start)
        with ir.InsertionPoint(counted.body):
            scf.YieldOp([value for n, value in enumerate(end.operands) if n != number])
    move_to_end(statements, counted.body)
    index, *state = counted.body.arguments
    state.insert(number, index)
    for old, new in zip(body(loop, 1).arguments, state, strict=True):
        old.replace_all_uses_with(new)
    results = list(counted.results)
    replace(loop, [*results[:number], last, *results[number:]])
