"""How `tcgen05.mma` instructions cover a product."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.layout import Layout
from tilewright_ir.tensor_layout import (
    BLOCK_ROWS,
    CELL_BYTES,
    INSTRUCTION_COLUMNS,
    LANES,
    QUARTER_LANES,
    TensorLayout,
)
from tilewright_ir.types import element_bytes, element_of, is_tile, shape_of, space_of

from ..records import record
from .mma import STEP_BYTES
from .structure import Op, target_of, threads_of
from .tensor_memory import tensor_layout

PAIR = 2
NVFP4_BLOCK = 16
"""Scales of blocks this short are e4m3 numbers. Those of longer ones are powers of two."""


@record
class TensorPlan:
    """`m` is one block's share of a pair's rows. `n` counts the columns of B in both."""

    m: int
    n: int
    k: int
    element_bytes: int
    a_is_k_major: bool
    b_is_k_major: bool
    threads: int
    blocks: int
    """Two for a pair."""
    instruction_m: int
    """The rows that one instruction computes in each block."""
    instruction_n: int

    @property
    def instruction_k(self) -> int:
        return STEP_BYTES // self.element_bytes

    @property
    def result_layout(self) -> Layout:
        shape = self.m, self.n
        return TensorLayout(shape, CELL_BYTES).in_registers(shape, self.threads)

    @property
    def a_layout(self) -> Layout:
        shape = self.m, self.k
        return TensorLayout(shape, self.element_bytes).in_registers(shape, self.threads)

    @property
    def b_layout(self) -> None:
        """B is always in shared memory."""

    def __str__(self) -> str:
        return f"m{self.instruction_m * self.blocks}n{self.instruction_n}k{self.instruction_k}"


def is_tcgen05(op: Op) -> bool:
    return isinstance(op, tile.GemmOp) and op.via is not None and op.via.value == "tcgen05"


def is_fp4(op: Op) -> bool:
    """Whether each byte of its operands holds two e2m1 numbers."""
    return "scale_blocks" in op.attributes and isinstance(element_of(op.a), ir.IntegerType)


def plan_tcgen05(op: Op) -> TensorPlan | str:
    """The plan of a `tile.gemm` or `tile.tensor_mma`, or why whole instructions cannot tile it."""
    result = op.result if isinstance(op, tile.GemmOp) else op.d
    (m, n), size = shape_of(result), element_bytes(op.a)
    k, blocks = shape_of(op.a)[0 if op.transpose_a else 1], PAIR if op.pair else 1
    is_int8 = isinstance(element_of(op.a), ir.IntegerType) and not is_fp4(op)
    if is_int8 and not target_of(op).has_tcgen05_int8:
        return f"tcgen05 multiplies no integers on {target_of(op).name}"
    if m % BLOCK_ROWS[-1]:
        return f"M is {m}, not a multiple of {BLOCK_ROWS[-1]}"
    if k * size % STEP_BYTES:
        return f"K is {k}, not a multiple of {STEP_BYTES // size}"
    if size == CELL_BYTES and not op.transpose_b:
        return "tcgen05 reads a float32 B only as N x K"
    sums = TensorLayout.of_sums((m, n)) if is_tile(result) else tensor_layout(result)
    rows, side_by_side = sums.block_rows, sums.block_columns if sums.is_folded else n
    if blocks == PAIR and rows != BLOCK_ROWS[0]:
        return f"M is {m}, and a pair needs a multiple of {BLOCK_ROWS[0]} in each block"
    if space_of(op.a) == "tmem" and (op.transpose_a or tensor_layout(op.a).block_rows != rows):
        return "an A in tensor memory must be M x K, in the same lanes as the result"
    grain = _column_grain(op, rows, blocks)
    if n % grain:
        return f"N is {n}, not a multiple of {grain}"
    if blocks == PAIR and n > INSTRUCTION_COLUMNS:
        return f"N is {n}, and a pair takes at most {INSTRUCTION_COLUMNS}"
    width = next(w for w in range(INSTRUCTION_COLUMNS, 0, -grain) if side_by_side % w == 0)
    majors = not op.transpose_a, bool(op.transpose_b)
    return TensorPlan(m, n, k, size, *majors, threads_of(op).count, blocks, rows, width)


def tensor_plan(op: Op) -> TensorPlan:
    plan = plan_tcgen05(op)
    assert isinstance(plan, TensorPlan), "the product was checked when it was selected"
    return plan


def scale_columns(rows: int) -> int:
    """The columns that hold one cell of scales for each row of A, or column of B."""
    return -(-rows // LANES) * (LANES // QUARTER_LANES)


def _column_grain(op: Op, rows: int, blocks: int) -> int:
    """The stricter of what the PTX ISA and CUTLASS allow."""
    coarse = rows == BLOCK_ROWS[0] or isinstance(element_of(op.a), ir.IntegerType)
    # Columns of an N-major B must start and end on the narrowest swizzle span.
    span = 1 if op.transpose_b else STEP_BYTES // element_bytes(op.b)
    return max(16 if coarse else 8, span) * blocks
