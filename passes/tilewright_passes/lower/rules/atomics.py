"""`tile.atomic`, at the scope of the device."""

from __future__ import annotations

from mlir import ir

from ...analysis.structure import attribute, users
from .. import accesses, updates
from ..engine import Lowering, lockstep
from ..nibbles import store_nibbles
from ..nodes import Node
from ..registers import Scalar, bits_of, held_as
from ..views import Memory, Place
from .memory import element_places


@lockstep("tile.atomic")
def _atomic(cx: Lowering, node: Node) -> None:
    op = node.op
    kind, order = op.kind.value, attribute(op, "order")
    columns = [cx.points(value) for value in op.values]
    only_adds = kind == "add" and order is None and not users(op.result) and node.type != "i1"
    results: dict[int, Scalar] = {}
    for memory, places in element_places(cx, op.buffer, list(op.indices)).items():
        if kind == "nibble":
            rows = [(place, columns[0][n], columns[1][n]) for n, place in places.items()]
            store_nibbles(cx, node, memory, rows)
            continue
        if only_adds:
            accesses.accumulate(cx, memory, list(places.values()), [columns[0][n] for n in places])
            continue
        for point, place in places.items():
            results[point] = _update(cx, node, memory, place, [column[point] for column in columns])
    cx.define(op.result, [results.get(point) for point in range(len(cx.guards))])


def _update(
    cx: Lowering, node: Node, memory: Memory, place: Place, scalars: list[Scalar]
) -> Scalar:
    """A relaxed access, with a fence on each side that its order covers."""
    emit, kind, order = cx.emit, node.op.kind.value, attribute(node.op, "order")
    type = held_as(node.type)
    values = [cx.registers.value(scalar, type) for scalar in scalars]
    moved = accesses.stored_as(type) if kind in updates.ON_FLOATS else f"i{max(bits_of(type), 8)}"
    values = [
        emit.pure("arith.extui", moved, v) if type == "i1" else emit.bitcast(v, moved)
        for v in values
    ]

    def fence(side: str, applies: bool) -> None:
        # One that only acquires need not wait for the thread's stores.
        if order == "seq_cst" and (applies or side == "release"):
            updates.fence(cx, order)
        elif applies and order in (side, "acq_rel"):
            updates.fence(cx, side)

    def access() -> ir.Value:
        fence("release", kind != "load")
        result = updates.update(cx, kind, moved, memory.pointer(cx, place.offset), *values)
        fence("acquire", kind != "store")
        return result

    old = emit.guarded(place.guard, moved, access)
    return emit.pure("arith.trunci", type, old) if type == "i1" else emit.bitcast(old, type)
