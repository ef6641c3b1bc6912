"""Lets an MMA make the addition that follows it."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, math

from tilewright_ir import tile
from tilewright_ir.attributes import FAST_MATH
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.types import element_bytes, element_of

from ...analysis.dependences import Dependences
from ...analysis.effects import has_side_effects
from ...analysis.structure import (
    LOOPS,
    Op,
    block_of,
    body,
    enclosing,
    ops,
    parent,
    terminator,
    users,
    walk,
)
from ...base import KernelPass
from ...edit import before, rebuilt, replace


class FuseSums(KernelPass):
    """Moves what a loop adds to the result of an MMA into that MMA's accumulator.

    That saves a tile of registers, and the MMA need no longer be awaited. The tensor cores round
    their sums less well than an addition does, so floats need `tile.fast_math`. Sums of 8-bit
    floats always stay apart, since authors write them so for their accuracy.

    ```mlir
    %part = tile.gemm %p, %v                    %old = tile.parallel { %acc * %shrink }
    %new = tile.parallel { %acc * %shrink       %new = tile.gemm %p, %v into %old
                           + %part }
    ```
    """

    name = "tile-fuse-sums"

    def apply(self, kernel: tile.KernelOp) -> None:
        for gemm in walk(kernel, tile.GemmOp):
            if gemm.acc is not None or gemm.in_flight or enclosing(gemm, LOOPS) is None:
                continue
            if (found := _addition_of(gemm)) is None or not _can_sink(kernel, gemm, found[0]):
                continue
            is_float = not isinstance(element_of(gemm.result), ir.IntegerType)
            if is_float and element_bytes(gemm.a) == 1:
                continue
            if is_float and FAST_MATH not in parent(kernel).attributes:
                text = f"the sum at {place(found[0])} waits for this MMA, to round as it is written"
                way_out = "let the MMA add to that fragment, or turn on fast math"
                remark(gemm, "gemm", text, taken=False, help=way_out, cost=0.15)
                continue
            remark(gemm, "gemm", f"this MMA also makes the sum at {place(found[0])}")
            _fuse(gemm, *found)


def _addition_of(gemm: Op) -> tuple[Op, Op, ir.Value] | None:
    """The only loop that takes its result, the op there that only adds it, and the element."""
    value = gemm.result
    while len(readers := users(value)) == 1 and isinstance(readers[0], tile.NameOp):
        if readers[0].layout is not None:
            return None
        value = readers[0].result
    if len(readers) != 1 or not isinstance(loop := readers[0], tile.ParallelOp):
        return None
    if [result.type for result in loop.results] != [value.type] or has_side_effects(loop):
        return None
    number = list(loop.inputs).index(value)
    element = body(loop).arguments[len(loop.shape) + number]
    if loop.maps[number] != loop.maps[len(loop.inputs)] or len(users(element)) != 1:
        return None
    addition = users(element)[0]
    is_sum = isinstance(addition, arith.AddFOp | arith.AddIOp) or (
        isinstance(addition, math.FmaOp) and addition.operands[2] == element
    )
    is_last = is_sum and users(addition.result) == [terminator(body(loop))]
    return (loop, addition, element) if is_last else None


def _can_sink(kernel: tile.KernelOp, gemm: Op, loop: Op) -> bool:
    if block_of(loop) != block_of(gemm):
        return False
    statements, dependences = ops(block_of(gemm)), Dependences(kernel)
    between = statements[statements.index(gemm) + 1 : statements.index(loop)]
    return not any(dependences.must_order(gemm, op) for op in between)


def _fuse(gemm: Op, loop: Op, addition: Op, element: ir.Value) -> None:
    """`tile-simplify` then drops the input that the loop no longer needs, and the old MMA."""
    others = [value for value in addition.operands if value != element]
    with before(addition):
        replace(addition, [arith.mulf(*others) if len(others) > 1 else others[0]])
    new = rebuilt(gemm, [gemm.a, gemm.b, loop.result], [gemm.result.type])
    new.attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([1, 1, 1, 0])
    new.move_after(loop)
    loop.result.replace_all_uses_except(new.result, new.operation)
