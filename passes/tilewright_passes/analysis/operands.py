"""Which shared layouts a buffer can have, and which of them the tensor cores can read."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.shared_layout import PATTERN_ROWS, SWIZZLE_SPANS_BYTES
from tilewright_ir.targets import WGMMA_ROWS
from tilewright_ir.types import element_bytes, shape_of

from .affine import Bounds
from .buffers import root_of, swizzle_of, views_of, window_of
from .mma import STEP_BYTES, MmaPlan, plan_mma
from .structure import Op, users
from .tcgen05 import TensorPlan, is_tcgen05, tensor_plan


def plan_product(op: Op) -> MmaPlan | TensorPlan:
    """The plan of a `tile.tensor_mma`, or of a `tile.gemm` whose `via` has been chosen."""
    return tensor_plan(op) if is_tcgen05(op) or isinstance(op, tile.TensorMmaOp) else plan_mma(op)


def possible_spans(root: ir.Value) -> list[int]:
    """The swizzle spans that a shared allocation may get, widest first, with 0 for none."""
    if (fixed := swizzle_of(root)) is not None:
        return [fixed]
    exposed = (tile.ReinterpretOp, tile.AddressOp, tile.TensorCopyOp)
    if len(shape_of(root)) < 2 or any(
        isinstance(user, exposed) for view in views_of(root) for user in users(view)
    ):
        return [0]
    row_bytes = shape_of(root)[-1] * element_bytes(root)
    return [span for span in SWIZZLE_SPANS_BYTES if row_bytes % span == 0] + [0]


def descriptor_spans(
    operand: ir.Value, is_a: bool, plan: MmaPlan | TensorPlan, bounds: Bounds
) -> list[int]:
    """The spans with which a descriptor can name this shared operand."""
    window = window_of(operand)
    rank, size = len(window.start), plan.element_bytes
    k_major = plan.a_is_k_major if is_a else plan.b_is_k_major
    if window.dims != (rank - 2, rank - 1) or window.base != root_of(operand):
        return []
    row, column = (bounds.divisor(bounds.form(index)) for index in window.start[-2:])
    if isinstance(plan, TensorPlan):
        transposes, steps = size <= 2, (plan.instruction_m, plan.instruction_n // plan.blocks)
    else:
        transposes, steps = size == 2, (WGMMA_ROWS, plan.instruction_n)
    if row % PATTERN_ROWS or not (k_major or transposes):
        return []
    spans = [span for span in possible_spans(window.base) if span]
    if k_major:
        return spans if column * size % STEP_BYTES == 0 else []
    step = steps[0 if is_a else 1]
    return [span for span in spans if column * size % span == 0 and step * size % span == 0]
