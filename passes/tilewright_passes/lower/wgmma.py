"""A product on Hopper's warpgroup instruction."""

from __future__ import annotations

import itertools

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.builders import enum_attr
from tilewright_ir.linear import Int
from tilewright_ir.targets import WARP_THREADS, WARPGROUP_THREADS, WGMMA_ROWS
from tilewright_ir.types import is_tile

from ..analysis.effects import accesses
from ..analysis.mma import WARP_ROWS, MmaPlan, plan_mma
from ..analysis.structure import (
    LOOPS,
    Op,
    definer,
    enclosing,
    identity,
    is_defined_in,
    parent,
    walk,
)
from .descriptors import Descriptors
from .emitter import Condition, constraint_of
from .engine import Lowering
from .gemm_operands import keeps_accumulator, operand_types, without_padding
from .nodes import Node
from .registers import Scalar, Tile, batches, held_as
from .upstream import element_name, i64, mma_shape, struct_of
from .wgmma_text import Form, Step

_WARPS = WARPGROUP_THREADS // WARP_THREADS
_A_WORDS = 4
_MAX_HELD_DESCRIPTORS = 24
"""Each takes two of a warp's 63 uniform registers; more spill into ordinary ones."""
_MAX_CHAINED_PRODUCTS = 8
"""LLVM and ptxas both take time quadratic in the products that write one set of registers."""


def multiply(cx: Lowering, node: Node, plan: MmaPlan) -> Tile:
    op, emit = node.op, cx.emit
    type, count = element_name(op.result), plan.instruction_n // 2
    types = "s32" if type == "i32" else type, *operand_types(op)
    form = Form(
        plan.instruction_n, plan.instruction_k, *types, plan.a_is_k_major, plan.b_is_k_major
    )
    keep = keeps_accumulator(cx, op)
    cx.chained_products[op.result] = cx.chained_products.get(op.acc, 0) % _MAX_CHAINED_PRODUCTS + 1

    # 1. Finish every write of the registers that the instructions take.
    sums: list[Tile]
    if keep is False:
        sums = [[emit.undefined(type)] * count for _ in range(plan.m_repeats * plan.n_repeats)]
    else:
        sums = [
            cx.registers.pinned(block, type) for block in batches(_accumulator(cx, op, type), count)
        ]
    a_words: list[Scalar] = []
    if is_tile(op.a):
        scalars = without_padding(cx, op.a, plan, 0 if plan.transpose_a else 1)
        words = cx.registers.words(scalars, held_as(element_name(op.a)))
        is_reused = (loop := enclosing(op, LOOPS)) is not None and not _is_fresh(op.a, loop)
        a_words = (
            [_copied(cx, word) for word in words]
            if is_reused
            else cx.registers.pinned(words, "i32")
        )

    # 2. Issue all instructions as one group. Upstream's op takes A only by descriptor, and `keep`
    # only as a constant.
    emit.op("nvvm.wgmma.fence.aligned")
    issue = _as_text if a_words or not isinstance(keep, bool) else _as_ops
    issue(cx, form, type, sums, _steps(cx, op, plan, a_words, keep))
    emit.op("nvvm.wgmma.commit.group.sync.aligned")

    # 3. Wait, unless a later op does.
    if not op.in_flight:
        wait(cx, 0)
        sums = [cx.registers.pinned(block, type) for block in sums]
    return [scalar for block in sums for scalar in block]


def _steps(
    cx: Lowering, op: tile.GemmOp, plan: MmaPlan, a_words: Tile, keep: Condition
) -> list[Step]:
    """The instructions for this warpgroup's part of the result."""
    group, groups_down = cx.ints.quotient(cx.range.warp, _WARPS), plan.warps_m // _WARPS
    top = cx.ints.remainder(group, groups_down) * WGMMA_ROWS
    left = cx.ints.quotient(group, groups_down) * plan.warp_columns

    is_crowded = cx.emit.memo(("crowded", identity(parent(op))), lambda: _is_crowded(parent(op)))
    descriptors = Descriptors(cx, stay_here=is_crowded, for_tcgen05=False)
    steps, ranges = [], map(range, (plan.k_steps, plan.m_repeats, plan.n_repeats))
    for step, down, across in itertools.product(*ranges):
        depth = Int(step * plan.instruction_k)
        if a_words:
            first = (down * plan.k_steps + step) * _A_WORDS
            a = [cx.registers.value(word, "i32") for word in a_words[first : first + _A_WORDS]]
        else:
            row = top + down * WARP_ROWS * plan.warps_m
            a = [descriptors.matrix(cx.one(op.a), row, depth, plan.a_is_k_major)]
        column = left + across * plan.instruction_n
        b = descriptors.matrix(cx.one(op.b), column, depth, plan.b_is_k_major)
        steps.append(Step(down * plan.n_repeats + across, a, b, True if step else keep))
    return steps


def _accumulator(cx: Lowering, op: tile.GemmOp, type: str) -> Tile:
    """The registers that a product adds to. A long chain moves to new ones now and then."""
    scalars: Tile = cx.one(op.acc)
    if cx.chained_products.get(op.acc, 0) < _MAX_CHAINED_PRODUCTS:
        return scalars
    if isinstance(last := definer(op.acc), tile.GemmOp) and last.in_flight:
        wait(cx, 0)
    # ptxas removes these moves. LLVM would remove them too soon, unless they are in an `asm`.
    constraints = [f"={constraint_of(type)}", constraint_of(type)]
    values = (cx.registers.value(scalar, type) for scalar in scalars)
    return [cx.emit.assembly("mov.b32 $0, $1;", constraints, [v], type).result for v in values]


def wait(cx: Lowering, pending: int) -> None:
    cx.emit.op("nvvm.wgmma.wait.group.sync.aligned", group=i64(pending))


def _is_fresh(value: ir.Value, loop: Op) -> bool:
    """Whether each iteration of `loop` certainly computes a tile anew."""
    values = [value]
    for each in values:
        if not is_defined_in(each, loop):
            continue
        op = definer(each)
        if op is None or isinstance(op, tile.GemmOp):
            return True
        if len(op.results) == 1 and accesses(op, "shared", "tmem"):
            return True
        values += [operand for operand in op.operands if is_tile(operand) and operand not in values]
    return False


def _copied(cx: Lowering, word: Scalar) -> Scalar:
    """A copy that `ptxas` keeps, as it would not keep a `mov`.

    Version 13.0 may take the registers of A to be free after a wgmma, though the next iteration of
    the loop needs them again.
    """
    value = cx.registers.value(word, "i32")
    return cx.emit.assembly("prmt.b32 $0, $1, 0, 0x3210;", ["=r", "r"], [value], "i32").result


def _is_crowded(outer: Op) -> bool:
    """Whether the descriptors of the products in `outer` outnumber the uniform registers."""
    count = 0
    for gemm in walk(outer, tile.GemmOp):
        if gemm.via.value == "wgmma":
            plan = plan_mma(gemm)
            count += plan.k_steps * (plan.n_repeats + plan.m_repeats * (not is_tile(gemm.a)))
    return count > _MAX_HELD_DESCRIPTORS


def _as_ops(cx: Lowering, form: Form, type: str, sums: list[Tile], steps: list[Step]) -> None:
    one = enum_attr("WGMMAScaleInAttr", "one")
    attributes = {
        "shape": mma_shape(WGMMA_ROWS, form.n, form.k),
        "typeA": enum_attr("WGMMATypesAttr", form.a_type),
        "typeB": enum_attr("WGMMATypesAttr", form.b_type),
        "typeD": enum_attr("WGMMATypesAttr", form.d_type),
        "scaleA": one,
        "scaleB": one,
        "layoutA": enum_attr("MMALayoutAttr", "row" if form.a_is_k_major else "col"),
        "layoutB": enum_attr("MMALayoutAttr", "col" if form.b_is_k_major else "row"),
    }
    for block, a, b, keep in steps:
        whole = cx.registers.struct(sums[block], type)
        scale = enum_attr("WGMMAScaleOutAttr", "one" if keep else "zero")
        issued = cx.emit.op(
            "nvvm.wgmma.mma_async", [whole, *a, b], [whole.type], scaleD=scale, **attributes
        )
        sums[block] = cx.registers.fields(issued.result, form.registers, type)


def _as_text(cx: Lowering, form: Form, type: str, sums: list[Tile], steps: list[Step]) -> None:
    values = [cx.registers.value(scalar, type) for block in sums for scalar in block]
    issued = cx.emit.assembly(*form.assembly(values, steps), struct_of([type] * len(values)))
    sums[:] = batches(cx.registers.fields(issued.result, len(values), type), form.registers)
