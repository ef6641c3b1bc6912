"""`tile.gemm`, and the ops that order products in flight."""

from __future__ import annotations

from tilewright_ir.diagnostics import KernelError

from ...analysis.mma import plan_mma
from .. import mma, wgmma
from ..engine import Lowering, alone
from ..nodes import Node
from ..upstream import element_name


def _require_wgmma(cx: Lowering, node: Node) -> None:
    if not cx.target.has_wgmma:
        raise KernelError(
            node.op.location, f"wgmma needs sm_90a, but the target is {cx.target.name}"
        )


@alone("tile.gemm")
def _gemm(cx: Lowering, node: Node) -> None:
    op = node.op
    if element_name(op.a) == "f32" and not op.tf32 and not (cx.fast_math and op.via.value == "mma"):
        raise KernelError(
            op.location,
            "tensor cores truncate float32 operands, which needs `tf32`",
            help="run the earlier stages first",
        )
    if form := {"tcgen05": "a `tile.tensor_mma`", "fma": "a loop"}.get(op.via.value):
        message = f"a {op.via.value} product must become {form} before it is lowered"
        raise KernelError(op.location, message, help="run the earlier stages first")
    if op.via.value == "wgmma":
        _require_wgmma(cx, node)
    cx.give(node, (wgmma if op.via.value == "wgmma" else mma).multiply(cx, node, plan_mma(op)))


@alone("tile.mma_wait")
def _wait(cx: Lowering, node: Node) -> None:
    _require_wgmma(cx, node)
    wgmma.wait(cx, node.op.pending.value)


@alone("tile.settle")
def _settle(cx: Lowering, node: Node) -> None:
    (value,) = node.operands
    cx.chained_products[node.results[0]] = cx.chained_products.get(value, 0)
    cx.give(node, cx.registers.pinned(cx.one(value), element_name(value)))
