"""Keeps one partial result for each thread, where a loop keeps one for each element."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import ANY_ORDER
from tilewright_ir.builders import empty_parallel
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import element_of, layout_from, layout_of, shape_of, tile_type

from ...analysis.partials import carrying_loop, only_accumulates
from ...analysis.reductions import split_in_threads
from ...analysis.structure import Op, body, ops, terminator, walk
from ...analysis.updates import Combiner, combiner_of
from ...base import KernelPass
from ...edit import at_start, before

_LEAST_SAVED = 4
"""Folding costs an instruction for each row and trip. It must shrink the tile by this factor."""


class FoldPartials(KernelPass):
    """Starts in each trip the reduction that follows a loop, as far as a thread's registers go.

    It needs layouts. The loop must only accumulate into the tile, and in an order that does not
    show: floating-point sums need `tile.any_order`, which those of a reducer have.

    ```mlir
    %all = scf.for iter_args(%old = %start) {       %few = scf.for iter_args(%old = ...) {
      scf.yield %old + %x                     ->      scf.yield %old + tile.reduce %x
    } : tensor<4x1024xf32>                          } : tensor<4x128xf32>
    %sum = tile.reduce %all                         %sum = tile.reduce %few
    ```
    """

    name = "tile-fold-partials"

    def apply(self, kernel: tile.KernelOp) -> None:
        pending = [op for op in walk(kernel, tile.ReduceOp) if len(op.inputs) == 1]
        for reduction in pending:
            value, (step, *rest) = reduction.inputs[0], ops(body(reduction))
            loop, combiner = carrying_loop(value), combiner_of(step)
            if loop is None or combiner is None or len(rest) > 1:
                continue
            if combiner.rounds and ANY_ORDER not in reduction.attributes:
                continue
            kind = _folded_type(value, reduction.axis.value)
            saves = (
                layout_of(value).registers >= _LEAST_SAVED * layout_from(kind.encoding).registers
            )
            if saves and only_accumulates(loop, value.result_number, combiner.op):
                remark(reduction, "layout", "each thread combines its own elements in every trip")
                pending += _fold(loop, value.result_number, reduction, kind, combiner)


def _folded_type(value: ir.Value, axis: int) -> ir.Type:
    shape, split = list(shape_of(value)), split_in_threads(layout_of(value), axis)
    shape[axis] = split.groups
    return tile_type(shape, element_of(value), split.partial_layout)


def _fold(
    loop: scf.ForOp, number: int, reduction: Op, kind: ir.Type, combiner: Combiner
) -> list[Op]:
    """Gives the new reductions, which may follow other loops."""
    old, end = loop.inner_iter_args[number], terminator(body(loop))
    start = len(loop.operands) - len(loop.results) + number

    def folded(value: ir.Value) -> Op:
        identity = combiner.start(element_of(value))
        copy = reduction.clone()
        copy.operands[0], copy.operands[1] = value, identity
        copy.results[0].set_type(kind)
        return copy

    with at_start(loop):
        old.replace_all_uses_with(tile.splat(old.type, combiner.start(element_of(old))))
    old.set_type(kind)
    loop.results[number].set_type(kind)
    with before(loop):
        first = folded(loop.operands[start])
    with before(end):
        each, dims = folded(end.operands[number]), range(len(shape_of(old)))
        inputs = [(old, dims), (each.results[0], dims)]
        both = empty_parallel(shape_of(old), inputs, [(kind, dims)], layout_of(old))
        with ir.InsertionPoint(body(both)):
            tile.yield_([combiner(*list(body(both).arguments)[-2:])])
    loop.operands[start], end.operands[number] = first.results[0], both.results[0]
    return [first, each]
