"""A product on Blackwell's tensor cores, for the one thread that issues it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from mlir import ir

from tilewright_ir import descriptors, tile
from tilewright_ir.builders import enum_attr
from tilewright_ir.descriptors import Instruction
from tilewright_ir.linear import Int
from tilewright_ir.shared_layout import PATTERN_ROWS
from tilewright_ir.tensor_layout import CELL_BYTES, QUARTER_LANES
from tilewright_ir.types import shape_of

from ..analysis.tcgen05 import NVFP4_BLOCK, TensorPlan, is_fp4, scale_columns
from .descriptors import Descriptors
from .engine import Lowering
from .gemm_operands import operand_types
from .registers import batches
from .tensor_memory import tensor_pointer
from .upstream import segments
from .views import SharedMemory, View

_KINDS = {"f16": "f16", "bf16": "f16", "tf32": "tf32", "s8": "i8", "u8": "i8"}
_BURST = 12
"""ptxas computes all descriptors of a branch first, and more would outrun the uniform registers."""
Step = tuple[int, int, int]
"""Where one instruction starts along K, M and N."""
_COPY_COLUMNS = 4
"""One `tcgen05.cp` of scales moves 32 rows of this many cells."""


def cta_group(op: ir.OpView) -> str:
    return enum_attr("CTAGroupKindAttr", f"cta_{2 if op.pair else 1}")


def bursts(plan: TensorPlan) -> Iterator[Sequence[Step]]:
    """The instructions of a product, in runs that each get a branch of their own."""
    steps = itertools.product(
        range(0, plan.k, plan.instruction_k),
        range(0, plan.m, plan.instruction_m),
        range(0, plan.n, plan.instruction_n),
    )
    return batches(list(steps), _BURST)


def multiply(cx: Lowering, op: tile.TensorMmaOp, plan: TensorPlan, steps: Sequence[Step]) -> None:
    emit, names, (a, b, d) = cx.emit, _Operands(cx), map(cx.one, (op.a, op.b, op.d))
    instruction, keep = _instruction(op, plan), cx.registers.condition(cx.one(op.keep))
    for depth, row, column in steps:
        operands = [
            names.cells(d, row, column),
            names.matrix(a, row, depth, plan.a_is_k_major),
            names.matrix(b, column, depth, plan.b_is_k_major),
        ]
        adds = emit.flag(True if depth else keep)
        if instruction.scale_type is None:
            emit.op(
                "nvvm.tcgen05.mma",
                [*operands, emit.constant(instruction.descriptor), adds],
                kind=enum_attr("Tcgen05MMAKindAttr", instruction.kind),
                ctaGroup=cta_group(op),
                operandSegmentSizes=segments(1, 1, 1, 1, 1, 0, 0),
            )
            continue
        (a_scales, a_byte), (b_scales, b_byte) = (
            _scales(cx, op, side, depth, start, size)
            for side, (start, size) in enumerate(((row, plan.m), (column, plan.n)))
        )
        bits = a_byte * (1 << descriptors.A_SCALE_SHIFT) + b_byte * (1 << descriptors.B_SCALE_SHIFT)
        emit.op(
            "nvvm.tcgen05.mma.block_scale",
            [*operands, cx.ints.value(bits + instruction.descriptor), adds, a_scales, b_scales],
            kind=enum_attr("MMABlockScaleKindAttr", instruction.kind),
            ctaGroup=cta_group(op),
            blockScale=enum_attr("Tcgen05MMABlockScaleAttr", f"block{min(op.scale_blocks[0], 32)}"),
        )


def copy_scales(cx: Lowering, op: tile.TensorCopyOp) -> None:
    names, source, target = _Operands(cx), cx.one(op.source), cx.one(op.target)
    for column in range(0, shape_of(op.target)[1], _COPY_COLUMNS):
        offset = source.locate(cx, [column * QUARTER_LANES]).offset
        descriptor = names.at(offset, 0, PATTERN_ROWS * _COPY_COLUMNS * CELL_BYTES, 0)
        cx.emit.op(
            "nvvm.tcgen05.cp",
            [names.cells(target, 0, column), descriptor],
            shape=enum_attr("Tcgen05CpShapeAttr", "shape_32x128b"),
            multicast=enum_attr("Tcgen05CpMulticastAttr", "warpx4"),
            group=cta_group(op),
        )


def _instruction(op: tile.TensorMmaOp, plan: TensorPlan) -> Instruction:
    types, scale_type = operand_types(op), None
    kind = _KINDS.get(types[0], "f8f6f4")
    if op.scale_blocks is not None:
        scale_type = "ue4m3" if op.scale_blocks[0] == NVFP4_BLOCK else "ue8m0"
        kind, types = ("mxf4nvf4", ("e2m1", "e2m1")) if kind == "i8" else ("mxf8f6f4", types)
    shape = plan.instruction_m * plan.blocks, plan.instruction_n
    sums = "s32" if kind == "i8" else "f32"
    return Instruction(kind, *shape, *types, sums, plan.a_is_k_major, plan.b_is_k_major, scale_type)


def _scales(
    cx: Lowering, op: tile.TensorMmaOp, side: int, depth: int, start: int, size: int
) -> tuple[ir.Value, Int]:
    """The cells of the scales of A or B, from row `start` of `size`, and their first byte.

    A cell has four scales along K, and a group is a cell for each row. Every product starts in the
    first group. One of fp4 goes on to the next, but one of fp8 stays there, as in TileLang.
    """
    ints, scales, width = cx.ints, op.scales[side], scale_columns(size)
    first, block = cx.index(op.scale_start), op.scale_blocks[side]
    number, group = ints.quotient(first + depth * (2 if is_fp4(op) else 1), block), Int()
    if is_fp4(op):
        passed = ints.quotient(
            ints.remainder(first, CELL_BYTES * block) + 2 * depth, CELL_BYTES * block
        )
        group = ints.remainder(passed, shape_of(scales)[1] // width)
    pointer = cx.one(scales).pointer(cx, [0, group * width + start // QUARTER_LANES])
    return pointer, ints.remainder(number, CELL_BYTES)


class _Operands(Descriptors):
    """Adds the operands that lie in tensor memory."""

    def __init__(self, cx: Lowering) -> None:
        super().__init__(cx, stay_here=True, for_tcgen05=True)

    def cells(self, view: View, row: Int | int, column: Int | int) -> ir.Value:
        return tensor_pointer(self._cx, self._near(view.locate(self._cx, [row, column]).offset))

    def matrix(self, view: View, across: Int | int, depth: Int | int, is_k_major: bool) -> ir.Value:
        if isinstance(view.memory, SharedMemory):
            return super().matrix(view, across, depth, is_k_major)
        return self.cells(view, *((across, depth) if is_k_major else (depth, across)))
