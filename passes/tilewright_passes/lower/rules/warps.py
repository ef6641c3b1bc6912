"""`tile.warp_reduce`."""

from __future__ import annotations

from mlir import ir
from mlir.dialects.arith import CmpIPredicate

from tilewright_ir.builders import enum_attr
from tilewright_ir.linear import Int
from tilewright_ir.targets import WARP_THREADS

from ..engine import Lowering, alone
from ..integers import compare
from ..nodes import Node
from ..updates import arithmetic_of


@alone("tile.warp_reduce")
def _warp_reduce(cx: Lowering, node: Node) -> None:
    emit, type = cx.emit, node.type
    own, mask = map(cx.value, node.operands)
    arithmetic = arithmetic_of(node.op.kind.value, type)

    def moved(kind: str, value: ir.Value, lane: ir.Value) -> ir.Value:
        clamp, attribute = emit.constant(WARP_THREADS - 1), enum_attr("ShflKindAttr", kind)
        words = [
            emit.op("nvvm.shfl.sync", (mask, word, lane, clamp), ["i32"], kind=attribute).result
            for word in cx.registers.words([value], type)
        ]
        return cx.registers.value(cx.registers.from_words(words, type)[0], type)

    def butterfly() -> list[list[ir.Value]]:
        total = own
        for bit in reversed(range(WARP_THREADS.bit_length() - 1)):
            total = emit.pure(
                arithmetic, type, total, moved("bfly", total, emit.constant(1 << bit))
            )
        return [[total]]

    def take_lowest(lanes: ir.Value) -> tuple[ir.Value, ir.Value]:
        others = emit.pure("arith.subi", "i32", lanes, emit.constant(1))
        value = moved("idx", own, emit.pure("math.cttz", "i32", lanes))
        return value, emit.pure("arith.andi", "i32", lanes, others)

    def lane_by_lane() -> list[list[ir.Value]]:
        """A butterfly needs absent lanes to pass values on."""
        loop = emit.op("scf.while", take_lowest(mask), [type, "i32"], 2)
        with emit.inside(loop, 0, type, "i32") as (total, lanes):
            more = compare(emit, CmpIPredicate.ne, lanes, emit.constant(0))
            emit.op("scf.condition", [more, total, lanes])
        with emit.inside(loop, 1, type, "i32") as (total, lanes):
            value, rest = take_lowest(lanes)
            emit.op("scf.yield", [emit.pure(arithmetic, type, total, value), rest])
        return [[loop.results[0]]]

    is_whole = cx.ints.equal(cx.index(node.operands[1]), Int(-1))
    cx.define(node.results[0], *cx.branch(is_whole, node.results, butterfly, lane_by_lane))
