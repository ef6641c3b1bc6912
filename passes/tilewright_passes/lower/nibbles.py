"""Stores of four bits."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from tilewright_ir.linear import Int

from . import accesses
from .emitter import constraint_of
from .engine import Lowering
from .nodes import Node
from .registers import Scalar
from .views import Memory, Place, shared_address


def store_nibbles(
    cx: Lowering, node: Node, memory: Memory, rows: Sequence[tuple[Place, Scalar, Scalar]]
) -> None:
    """Each row has a byte's place, four bits, and their half. Whole bytes are plain stores."""
    halves: dict[Place, dict[object, tuple[Scalar, Scalar]]] = {}
    for place, bits, half in rows:
        found = halves.setdefault(place, {})
        is_known = isinstance(half, Int) and half.is_constant
        found[half if is_known else object()] = bits, half
    whole = {place: found for place, found in halves.items() if found.keys() == {Int(), Int(1)}}
    joined = [_joined(cx, found[Int()][0], found[Int(1)][0]) for found in whole.values()]
    accesses.store(cx, node, memory, list(whole), joined)
    for place in (place for place in halves if place not in whole):
        for bits, half in halves[place].values():
            with cx.emit.when(place.guard):
                _store_one(cx, memory, place.offset, bits, half)


def _joined(cx: Lowering, low: Scalar, high: Scalar) -> ir.Value:
    emit, value = cx.emit, cx.registers.value
    moved = emit.pure("arith.shli", "i8", value(high, "i8"), emit.constant(4, "i8"))
    return emit.pure("arith.ori", "i8", value(low, "i8"), moved)


def _store_one(cx: Lowering, memory: Memory, offset: Int, bits: Scalar, half: Scalar) -> None:
    """Clears and sets its bits of the word, since another thread may own the other half."""
    emit = cx.emit
    if memory.space == "shared":
        address, type = cx.ints.value(shared_address(cx, offset)), "i32"
    else:
        address, type = emit.pure("llvm.ptrtoint", "i64", memory.pointer(cx, offset)), "i64"
    low = address if type == "i32" else emit.pure("arith.trunci", "i32", address)
    word = emit.pure("arith.andi", type, address, emit.constant(-4, type))
    wide = emit.pure("arith.extui", "i32", cx.registers.value(bits, "i8"))
    text = (
        "{ .reg .b32 shift, mask; and.b32 shift, $1, 3; mad.lo.u32 shift, shift, 2, $3; "
        "shl.b32 shift, shift, 2; shl.b32 mask, 15, shift; not.b32 mask, mask; "
        f"red.{memory.space}.and.b32 [$0], mask; shl.b32 mask, $2, shift; "
        f"red.{memory.space}.or.b32 [$0], mask; }}"
    )
    emit.assembly(
        text,
        [constraint_of(type), "r", "r", "r"],
        [word, low, wide, cx.registers.value(half, "i32")],
    )
