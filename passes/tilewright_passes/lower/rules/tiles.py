"""Ops that make tiles, or move their elements between registers."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from tilewright_ir.diagnostics import KernelError
from tilewright_ir.types import is_handle, is_tile, layout_of, shape_of

from ...analysis.unset import unset_name
from ...analysis.work import conversion_of
from .. import notes
from ..engine import Lowering, alone, lockstep, pointwise
from ..nodes import Node
from ..points import offsets_of
from ..registers import Scalar, Tile, held_as
from ..shuffles import convert_in_warps
from ..upstream import element_name
from .parallel import moves_between


@pointwise("tile.undef")
def _undefined(cx: Lowering, node: Node) -> Scalar | Tile:
    (result,), name = node.results, unset_name(node.results[0])
    if not is_tile(result):
        type = held_as(node.type)
        return cx.emit.zero(type) if name is None else notes.unset(cx, name, type, is_zero=True)
    type, count = held_as(element_name(result)), layout_of(result).registers
    if name is None:
        return [cx.emit.undefined(type)] * count
    return [scalar for group in notes.unset_many(cx, name, type, count) for scalar in group]


@pointwise("tile.splat")
def _splat(cx: Lowering, node: Node, scalar: Scalar) -> Tile:
    return [scalar] * layout_of(node.results[0]).registers


@pointwise("tile.convert")
def _convert(cx: Lowering, node: Node, scalars: Tile) -> Tile:
    (source,), (target,) = node.operands, node.results
    conversion = conversion_of(source, layout_of(target), node.op)
    if not conversion.is_free and conversion.warp_plan:
        return convert_in_warps(cx, conversion, scalars, held_as(element_name(source)))
    return [scalars[n] for n in moves_between(node, layout_of(source), layout_of(target), source)]


@alone("tile.unstack")
def _unstack(cx: Lowering, node: Node) -> None:
    scalars = cx.one(node.op.value)
    parts = _registers_of_parts(node, node.op.value, node.results)
    cx.give(node, *([scalars[register] for register in part] for part in parts))


@alone("tile.stack")
def _stack(cx: Lowering, node: Node) -> None:
    scalars: dict[int, Scalar] = {}
    parts = _registers_of_parts(node, node.results[0], node.operands)
    for value, registers in zip(node.operands, parts, strict=True):
        scalars.update(zip(registers, cx.one(value), strict=True))
    cx.give(node, [scalars[register] for register in range(len(scalars))])


def _registers_of_parts(node: Node, whole: ir.Value, parts: Sequence[ir.Value]) -> list[list[int]]:
    layout, axis, rank = layout_of(whole), node.op.axis.value, len(shape_of(whole))
    rest = layout.project([dim for dim in range(rank) if dim != axis])
    positions = layout.register_offsets(rank)[:, axis]
    if set(positions.tolist()) != set(range(len(parts))) or set(map(layout_of, parts)) != {rest}:
        raise KernelError(
            node.op.location,
            f"`{node.name}` needs layouts in which each thread holds the whole axis",
            help="run the earlier stages first",
        )
    return [(positions == number).nonzero()[0].tolist() for number in range(len(parts))]


@pointwise("tile.reshape")
def _reshape(cx: Lowering, node: Node, scalars: Tile) -> Tile:
    """Its layouts keep every element in its thread and register."""
    return scalars


@pointwise("tile.extract")
def _extract(cx: Lowering, node: Node, scalars: Tile) -> Scalar:
    return scalars[_register_of(node)]


@alone("tile.insert")
def _insert(cx: Lowering, node: Node) -> None:
    scalars = list(cx.one(node.op.value))
    scalars[_register_of(node)] = cx.one(node.op.element)
    cx.give(node, scalars)


def _register_of(node: Node) -> int:
    layout, position = layout_of(node.op.value), tuple(node.op.position)
    offsets = offsets_of(layout, len(position))
    if layout.replication != layout.threads or position not in offsets:
        raise KernelError(
            node.op.location,
            f"`{node.name}` needs a layout in which every thread holds the element",
            help="run the earlier stages first",
        )
    return offsets.index(position)


@lockstep("arith.select")
def _select(cx: Lowering, node: Node) -> None:
    registers, (result,) = cx.registers, node.results
    if not is_tile(result) and not is_handle(result):
        type = held_as(node.type)
        cx.map(
            node, lambda _, __, c, yes, no: registers.select(registers.condition(c), yes, no, type)
        )
        return
    condition = registers.condition(cx.one(node.operands[0]))
    choices = (cx.carry([result], [cx.frame.find(value)]) for value in node.operands[1:])
    rows = zip(cx.carried_types([result]), *choices, strict=True)
    cx.define(result, cx.receive([result], [cx.emit.select(condition, *row) for row in rows])[0])
