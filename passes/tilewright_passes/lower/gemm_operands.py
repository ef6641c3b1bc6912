"""What `wgmma` and `mma.sync` need alike of their operands."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.linear import Int
from tilewright_ir.types import layout_of

from ..analysis.mma import MmaPlan
from .emitter import Condition
from .engine import Lowering
from .points import offsets_of
from .registers import Tile, held_as
from .upstream import element_name

_PTX_TYPES = {"f32": "tf32", "f8E4M3FN": "e4m3", "f8E5M2": "e5m2", "i8": "s8"}


def operand_types(gemm: tile.GemmOp) -> tuple[str, str]:
    """The elements of A and B, by their names in PTX."""

    def name(value: ir.Value, is_unsigned: bool) -> str:
        type = element_name(value)
        return "u8" if is_unsigned else _PTX_TYPES.get(type, type)

    return name(gemm.a, bool(gemm.unsigned_a)), name(gemm.b, bool(gemm.unsigned_b))


def keeps_accumulator(cx: Lowering, gemm: tile.GemmOp) -> Condition:
    if gemm.acc is None or gemm.keep is None:
        return gemm.acc is not None
    return cx.registers.condition(cx.one(gemm.keep))


def without_padding(cx: Lowering, value: ir.Value, plan: MmaPlan, k_dim: int) -> Tile:
    """An operand's registers, with zero wherever K is padded."""
    scalars: Tile = cx.one(value)
    if plan.k % plan.instruction_k == 0:
        return scalars
    layout, type = layout_of(value), held_as(element_name(value))
    origin, zero = cx.range.coordinates(layout, 2)[k_dim], cx.emit.zero(type)
    return [
        cx.registers.select(cx.ints.less(origin + offset[k_dim], Int(plan.k)), scalar, zero, type)
        for scalar, offset in zip(scalars, offsets_of(layout, 2), strict=True)
    ]
