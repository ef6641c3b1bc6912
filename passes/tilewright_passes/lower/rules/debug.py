"""Printing and assertions. Their text is stored as bytes, never in an instruction."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import remark, spans

from ...analysis.structure import attribute, walk
from ..engine import Lowering, alone
from ..nodes import Node
from ..upstream import i32s, pointer_to, segments, struct_of, type_attr, type_of


def _text(cx: Lowering, text: bytes) -> ir.Value:
    symbol = cx.symbols.string(text)
    address = cx.emit.pure("llvm.mlir.addressof", pointer_to(1), global_name=symbol)
    return cx.emit.pure("llvm.addrspacecast", pointer_to(), address)


def _call(
    cx: Lowering, node: Node, name: str, results: list[str], operands: list[ir.Value]
) -> None:
    if any(attribute(op, "via") == "wgmma" for op in walk(cx.kernel, tile.GemmOp)):
        text = "`ptxas` waits for each wgmma of the kernel in turn, because this calls a function"
        help = 'once the kernel is right, remove it, or stop under an `if` by T.ptx.asm("trap;")'
        remark(node.op, "schedule", text, taken=False, help=help, cost=0.2)
    types = [type_of(value) for value in operands]
    cx.emit.op(
        "llvm.call",
        operands,
        results,
        callee=cx.symbols.external(name, results[0] if results else None, types),
        operandSegmentSizes=segments(len(operands), 0),
        op_bundle_sizes=i32s(),
    )


@alone("tile.print")
def _print(cx: Lowering, node: Node) -> None:
    emit, packed = cx.emit, cx.emit.zero(pointer_to())
    if node.operands:
        type = struct_of(node.operand_types)
        with emit.at_entry():
            packed = emit.op(
                "llvm.alloca", [emit.constant(1)], [pointer_to()], elem_type=type_attr(type)
            ).result
        for number, value in enumerate(node.operands):
            indices = i32s(0, number)
            field = emit.pure(
                "llvm.getelementptr",
                pointer_to(),
                packed,
                rawConstantIndices=indices,
                elem_type=type_attr(type),
            )
            emit.op("llvm.store", [cx.value(value), field])
    _call(cx, node, "vprintf", ["i32"], [_text(cx, node.op.format.value_bytes), packed])


@alone("tile.assert")
def _assert(cx: Lowering, node: Node) -> None:
    emit = cx.emit
    failed = emit.negate(cx.registers.condition(cx.one(node.operands[0])))
    if failed is False:
        return
    file, line = next(((span.file, span.line) for span in spans(node.op.location)), ("", 0))
    with emit.when(failed):
        message, function = node.op.message.value_bytes, cx.kernel.sym_name.value_bytes
        place = [_text(cx, file.encode()), emit.constant(line), _text(cx, function)]
        _call(cx, node, "__assertfail", [], [_text(cx, message), *place, emit.constant(1, "i64")])
