"""What kernels written instruction by instruction need: inline PTX and tensor maps."""

from __future__ import annotations

from mlir import ir

from ..emitter import constraint_of
from ..engine import Lowering, alone, pointwise
from ..nodes import Node
from ..registers import Scalar
from ..tma import TensorMap
from ..upstream import i64s, struct_of, type_of
from ..views import GlobalMemory, View


@alone("tile.ptx")
def _ptx(cx: Lowering, node: Node) -> None:
    op, emit, types = node.op, cx.emit, [type_of(value) for value in node.results]
    tied = 0 if op.tied is None else op.tied.value
    constraints = [f"={constraint_of(type)}" for type in types]
    constraints += [*map(str, range(tied)), *map(constraint_of, node.operand_types[tied:])]
    result = struct_of(types) if len(types) > 1 else next(iter(types), None)
    whole = emit.assembly(op.text.value, constraints, list(map(cx.value, node.operands)), result)
    if len(types) < 2:
        cx.give(node, *whole.results)
        return
    fields = (
        emit.pure("llvm.extractvalue", type, whole.result, position=i64s(number))
        for number, type in enumerate(types)
    )
    cx.give(node, *fields)


@pointwise("tile.tensor_map")
def _tensor_map(cx: Lowering, node: Node, view: View) -> Scalar:
    assert isinstance(view.memory, GlobalMemory)
    op = node.op
    tensor_map = TensorMap.of(
        cx, view.memory, tuple(op.box), op.swizzle.value, 1, tuple(op.dims or ())
    )
    address: ir.Value = cx.emit.pure("llvm.ptrtoint", "i64", tensor_map.pointer)
    return address
