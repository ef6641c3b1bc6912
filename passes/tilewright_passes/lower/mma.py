"""A product on `mma.sync`, which takes every operand from registers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects.arith import CmpFPredicate

from tilewright_ir.builders import enum_attr
from tilewright_ir.layout import Layout
from tilewright_ir.types import is_tile, shape_of

from ..analysis.mma import COLUMN_GRAIN, STEP_BYTES, WARP_ROWS, MmaPlan
from . import fp8, transfer
from .engine import Lowering
from .gemm_operands import keeps_accumulator, operand_types, without_padding
from .nodes import Node
from .points import offsets_of
from .registers import Scalar, Tile, batches, held_as, is_fp8
from .upstream import element_name, i64, mma_shape, segments, struct_of, vector_of

_A_WORDS, _B_WORDS, _SUMS = 4, 2, 4
"""The registers of one instruction."""
_TF32_LAST_PLACE = 1 << 13
_ROUNDS_TO_INFINITY = (2 - 2.0**-11) * 2.0**127
_SIGN_AND_ONE = 0xBF800000

Fragments = list[Sequence[ir.Value]]
"""The words of each of a warp's instructions along M or N."""


def multiply(cx: Lowering, node: Node, plan: MmaPlan) -> Tile:
    op, registers = node.op, cx.registers
    type, keep = element_name(op.result), keeps_accumulator(cx, op)
    zero = cx.emit.zero(type)
    given = [zero] * plan.result_layout.registers if op.acc is None else cx.one(op.acc)
    sums = list(batches([registers.select(keep, scalar, zero, type) for scalar in given], _SUMS))
    a_of = _operand(cx, node, op.a, plan, plan.a_layout, _A_WORDS, int(not plan.transpose_a))
    b_of = _operand(cx, node, op.b, plan, plan.b_layout, _B_WORDS, int(plan.transpose_b))
    types = ("f16", "f16") if is_fp8(element_name(op.a)) else operand_types(op)
    for step in range(plan.k_steps):
        for a_words, b_words in zip(a_of(step), b_of(step), strict=True):
            passes = [(a_words, b_words)]
            if types[0] == "tf32" and not op.tf32:
                (a_near, a_error), (b_near, b_error) = _split(cx, a_words), _split(cx, b_words)
                passes = [(a_error, b_near), (a_near, b_error), (a_near, b_near)]
            for operands in passes:
                for block, (a, b) in enumerate(itertools.product(*operands)):
                    sums[block] = _issue(cx, a, b, sums[block], types, type)
    return [scalar for block in sums for scalar in block]


def _operand(
    cx: Lowering, node: Node, value: ir.Value, plan: MmaPlan, layout: Layout, words: int, k_dim: int
) -> Callable[[int], list[Fragments]]:
    """What gives a step's fragments for each instruction along K. Buffers are read by steps."""
    type, size = element_name(value), words * 4 // plan.element_bytes
    offsets = offsets_of(layout, 2)
    held = without_padding(cx, value, plan, k_dim) if is_tile(value) else None

    def fragments(step: int) -> list[Fragments]:
        numbers = [n for n in range(len(offsets)) if n // size % plan.k_steps == step]
        if held is not None:
            scalars = [held[n] for n in numbers]
        else:
            chosen = [offsets[n] for n in numbers]
            elements = transfer.Elements(layout, chosen, shape_of(value), cx.range.thread)
            scalars = transfer.read(cx, node, cx.one(value), elements)
        if not is_fp8(type):
            return [list(batches(cx.registers.words(scalars, held_as(type)), words))]
        halves = list(batches(scalars, size // 2))
        return [[_widened(cx, half, type) for half in halves[first::2]] for first in (0, 1)]

    return fragments


def _split(cx: Lowering, fragments: Fragments) -> tuple[Fragments, Fragments]:
    """Float32 numbers as the nearest TF32 ones, and what those lack.

    A near part meets the other operand's error, which has any sign or is zero, so it must be
    finite. Where rounding would give no finite number, it is a small one of the same sign.
    """
    emit = cx.emit

    def rounded(word: ir.Value) -> ir.Value:
        size = emit.pure("math.absf", "f32", emit.bitcast(word, "f32"))
        limit = emit.constant(_ROUNDS_TO_INFINITY, "f32")
        fits = emit.pure("arith.cmpf", "i1", size, limit, predicate=i64(CmpFPredicate.OLT.value))
        raised = emit.pure("arith.addi", "i32", word, emit.constant(_TF32_LAST_PLACE // 2))
        near = emit.pure("arith.andi", "i32", raised, emit.constant(-_TF32_LAST_PLACE))
        small = emit.pure("arith.andi", "i32", word, emit.constant(_SIGN_AND_ONE))
        return emit.select(fits, "i32", near, small)

    def error(word: ir.Value) -> ir.Value:
        return emit.pure(
            "arith.subf", "f32", *(emit.bitcast(w, "f32") for w in (word, rounded(word)))
        )

    near, errors = ([list(map(part, words)) for words in fragments] for part in (rounded, error))
    return [*near], [*errors]


def _widened(cx: Lowering, scalars: Sequence[Scalar], type: str) -> list[ir.Value]:
    """Half of an fp8 fragment as a whole f16 one.

    Each word's lower pair takes the place of the lower half of K. A and B are permuted alike.
    """
    pairs = [fp8.widen(cx, pair, type) for pair in batches(scalars, 2)]
    return pairs[::2] + pairs[1::2]


def _issue(
    cx: Lowering,
    a: Sequence[ir.Value],
    b: Sequence[ir.Value],
    sums: Tile,
    types: tuple[str, str],
    sum_type: str,
) -> list[Scalar]:
    emit = cx.emit
    word = vector_of(2, "f16") if types[0] == "f16" else "i32"
    depth = STEP_BYTES // {"f16": 2, "bf16": 2, "tf32": 4}.get(types[0], 1)
    operands = [emit.bitcast(value, word) for value in (*a, *b)]
    operands += [cx.registers.value(scalar, sum_type) for scalar in sums]
    wraps = (
        {"intOverflowBehavior": enum_attr("MMAIntOverflowAttr", "wrapped")}
        if sum_type == "i32"
        else {}
    )
    whole = emit.op(
        "nvvm.mma.sync",
        operands,
        [struct_of([sum_type] * _SUMS)],
        shape=mma_shape(WARP_ROWS, COLUMN_GRAIN, depth),
        layoutA=enum_attr("MMALayoutAttr", "row"),
        layoutB=enum_attr("MMALayoutAttr", "col"),
        multiplicandAPtxType=enum_attr("MMATypesAttr", types[0]),
        multiplicandBPtxType=enum_attr("MMATypesAttr", types[1]),
        operandSegmentSizes=segments(_A_WORDS, _B_WORDS, _SUMS),
        **wraps,
    ).result
    return cx.registers.fields(whole, _SUMS, sum_type)
