"""Ops that a thread runs just as they are."""

from __future__ import annotations

from mlir import ir

from tilewright_ir.diagnostics import KernelError
from tilewright_ir.types import is_tile

from ...analysis.effects import is_effect_free
from ...analysis.structure import definer
from ..engine import OTHER_OPS, Lowering, lockstep
from ..nodes import Node
from ..registers import Scalar, held_as, is_fp8
from ..upstream import i32s, segments, type_of

_DIALECTS = ("arith.", "math.", "vector.", "llvm.", "nvvm.")
_SATURATING = {"llvm.fptosi.sat": "f2i", "llvm.fptoui.sat": "f2ui"}
_ROUNDINGS = {"math.roundeven": "rn", "math.floor": "rm", "math.ceil": "rp", "math.trunc": "rz"}


def operand_values(cx: Lowering, node: Node, scalars: tuple[Scalar, ...]) -> list[ir.Value]:
    pairs = zip(scalars, node.operand_types, strict=True)
    return [cx.registers.value(scalar, held_as(type)) for scalar, type in pairs]


def unchanged(cx: Lowering, node: Node, *scalars: Scalar) -> ir.Value:
    """The same pure op on one point's operands."""
    operands = operand_values(cx, node, scalars)
    return cx.emit.pure(node.name, node.type, *operands, **node.attributes)


def refuse_fp8(node: Node) -> None:
    if any(is_fp8(type_of(value)) for value in node.operands + node.results):
        raise KernelError(
            node.op.location,
            f"`{node.name}` does not work on 8-bit floats",
            help="convert them to f32 first",
        )


@lockstep(OTHER_OPS)
def _other(cx: Lowering, node: Node) -> None:
    on_tiles = any(map(is_tile, node.operands + node.results))
    if node.bodies or on_tiles or not node.name.startswith(_DIALECTS):
        raise KernelError(
            node.op.location,
            f"`{node.name}`{' on tiles' if on_tiles else ''} cannot be lowered to threads",
            help="run the earlier stages first" if node.name.startswith("tile.") else "",
        )
    refuse_fp8(node)
    if len(node.results) == 1 and is_effect_free(node.op):
        cx.map(node, unchanged)
    else:
        cx.each(node, _copy)


@lockstep("llvm.call_intrinsic")
def _intrinsic(cx: Lowering, node: Node) -> None:
    name = node.attributes["intrin"].value
    if name.startswith("__nv_"):
        cx.map(
            node, lambda cx, node, *row: call(cx, name, node.type, operand_values(cx, node, row))
        )
    elif name in _SATURATING and (type_of(node.op.operands[0]), node.type) == ("f32", "i32"):
        cx.map(node, _to_integer)
    elif len(node.results) == 1 and not name.startswith("llvm.nvvm."):
        cx.map(node, unchanged)
    else:
        cx.each(node, _copy)


def _to_integer(cx: Lowering, node: Node, *row: Scalar) -> ir.Value:
    """`cvt` saturates, gives zero for NaN and rounds in any mode. LLVM would spell all that out."""
    (value,), mode = operand_values(cx, node, row), "rz"
    if (source := definer(value)) is not None and source.name in _ROUNDINGS:
        value, mode = source.operands[0], _ROUNDINGS[source.name]
    return cx.emit.intrinsic(
        f"nvvm.{_SATURATING[node.attributes['intrin'].value]}.{mode}", "i32", value
    )


def call(cx: Lowering, name: str, result: str, operands: list[ir.Value]) -> ir.Value:
    """A function of libdevice."""
    return cx.emit.pure(
        "llvm.call",
        result,
        *operands,
        callee=cx.symbols.external(name, result, [type_of(value) for value in operands]),
        operandSegmentSizes=segments(len(operands), 0),
        op_bundle_sizes=i32s(),
    )


def _copy(cx: Lowering, node: Node) -> None:
    operands = [cx.value(value) for value in node.operands]
    types = [type_of(value) for value in node.results]
    cx.give(node, *cx.emit.op(node.name, operands, types, **node.attributes).results)
