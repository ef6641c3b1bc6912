"""Integer and boolean arithmetic. Values of 32 and 64 bits stay linear forms where they can."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mlir import ir
from mlir.dialects.arith import CmpIPredicate

from tilewright_ir.linear import Int

from ..emitter import Condition, Emitter
from ..engine import Lowering, lockstep, pointwise
from ..integers import compare, floor_divide
from ..literals import literal
from ..nodes import Node
from ..registers import FORM_TYPES, Scalar, bits_of
from .foreign import operand_values, unchanged

FormRule = Callable[[Lowering, Node, Int, Int, int], Scalar | None]


def on_forms(*names: str) -> Callable[[FormRule], FormRule]:
    """Registers a binary rule on forms of some width, which may decline by returning None."""

    def register(function: FormRule) -> FormRule:
        pointwise(*names)(lambda cx, node, left, right: _apply(function, cx, node, left, right))
        return function

    return register


def _apply(function: FormRule, cx: Lowering, node: Node, left: Scalar, right: Scalar) -> Scalar:
    type = node.operand_types[0]
    if type in FORM_TYPES:
        forms = cx.registers.form(left, type), cx.registers.form(right, type)
        if (result := function(cx, node, *forms, bits_of(type))) is not None:
            return result
    elif type == "i1" and node.name in _LOGIC:
        return _LOGIC[node.name](cx, cx.registers.condition(left), cx.registers.condition(right))
    return unchanged(cx, node, left, right)


def _differ(cx: Lowering, first: Condition, second: Condition) -> Condition:
    for known, other in ((first, second), (second, first)):
        if isinstance(known, bool):
            return cx.emit.negate(other) if known else other
    return cx.emit.pure("arith.xori", "i1", first, second)


_LOGIC: dict[str, Callable[[Lowering, Condition, Condition], Condition]] = {
    "arith.andi": lambda cx, first, second: cx.emit.both(first, second),
    "arith.ori": lambda cx, first, second: cx.emit.either(first, second),
    "arith.xori": _differ,
}


def is_natural(form: Int, bits: int) -> bool:
    """Whether it is the same signed and unsigned."""
    return form.low >= 0 and form.fits(bits)


@pointwise("arith.constant")
def _constant(cx: Lowering, node: Node) -> Scalar:
    return literal(cx, node.op.value)


@on_forms("arith.addi")
def _add(cx: Lowering, node: Node, left: Int, right: Int, bits: int) -> Int:
    if bits == 32 and (word := cx.registers.bits.of_sum(left + right)) is not None:
        return cx.ints.atom(word)
    return cx.ints.shortened(left + right, bits)


@on_forms("arith.subi")
def _subtract(cx: Lowering, node: Node, left: Int, right: Int, bits: int) -> Int:
    return cx.ints.shortened(left - right, bits)


@on_forms("arith.muli")
def _multiply(cx: Lowering, node: Node, left: Int, right: Int, bits: int) -> Int:
    ints = cx.ints
    return ints.shortened(
        ints.multiply(ints.exact(left, bits), ints.exact(right, bits), bits), bits
    )


def _shift_of(amount: Int, bits: int) -> int | None:
    return 1 << amount.const if amount.is_constant and 0 <= amount.const < bits - 1 else None


@on_forms("arith.shli")
def _shift_left(cx: Lowering, node: Node, left: Int, right: Int, bits: int) -> Int | None:
    factor = _shift_of(right, bits)
    return None if factor is None else cx.ints.exact(left, bits) * factor


@on_forms("arith.shrsi", "arith.shrui")
def _shift_right(cx: Lowering, node: Node, left: Int, right: Int, bits: int) -> Int | None:
    by = _shift_of(right, bits)
    if by is None or by == 1:
        return None if by is None else left
    if node.name == "arith.shrsi" or is_natural(left, bits):
        return cx.ints.quotient(cx.ints.exact(left, bits), by, bits)
    value = cx.ints.binary(node.name, left, right, bits)
    return cx.ints.atom(value, bits, 0, (1 << bits) // by - 1)


@on_forms("arith.andi")
def _and(cx: Lowering, node: Node, left: Int, right: Int, bits: int) -> Int:
    left, right = cx.ints.exact(left, bits), cx.ints.exact(right, bits)
    if left.is_constant and right.is_constant:
        return Int(left.const & right.const)
    if right.is_constant and 0 < right.const < (1 << bits - 1) - 1 and _is_mask(right.const):
        return cx.ints.remainder(left, right.const + 1, bits)
    value = cx.ints.binary(node.name, left, right, bits)
    return cx.ints.masked(value, bits, left.possible_bits & right.possible_bits)


def _is_mask(number: int) -> bool:
    return not number & (number + 1)


@on_forms("arith.ori")
def _or(cx: Lowering, node: Node, left: Int, right: Int, bits: int) -> Int:
    left, right = cx.ints.exact(left, bits), cx.ints.exact(right, bits)
    if not left.possible_bits & right.possible_bits:
        return cx.ints.shortened(left + right, bits)
    value = cx.ints.binary(node.name, left, right, bits)
    return cx.ints.masked(value, bits, left.possible_bits | right.possible_bits)


@on_forms("arith.xori")
def _xor(cx: Lowering, node: Node, left: Int, right: Int, bits: int) -> Int:
    result = cx.ints.xor(cx.ints.exact(left, bits), cx.ints.exact(right, bits), bits)
    return cx.ints.shortened(result, bits)


@on_forms("arith.minsi", "arith.maxsi")
def _extreme(cx: Lowering, node: Node, left: Int, right: Int, bits: int) -> Int:
    left, right = cx.ints.exact(left, bits), cx.ints.exact(right, bits)
    pick, difference = min if node.name == "arith.minsi" else max, left - right
    if difference.high <= 0 or difference.low >= 0:
        return left if (difference.high <= 0) == (pick is min) else right
    value = cx.ints.binary(node.name, left, right, bits)
    upper = (left, right) if pick is min else ()
    return cx.ints.ranging(value, bits, left.range.extreme(right.range, pick), upper=upper)


@on_forms("arith.cmpi")
def _compare(cx: Lowering, node: Node, left: Int, right: Int, bits: int) -> Condition | None:
    order = CmpIPredicate(node.attributes["predicate"].value).name
    if order[0] == "u" and not (is_natural(left, bits) and is_natural(right, bits)):
        return None
    left, right = cx.ints.exact(left, bits), cx.ints.exact(right, bits)
    if order in ("eq", "ne"):
        result = cx.ints.equal(left, right, bits)
    else:
        swap = order[1:] in ("gt", "le")
        result = cx.ints.less(*((right, left) if swap else (left, right)), bits)
    return cx.emit.negate(result) if order[-2:] in ("ne", "le", "ge") else result


_QUOTIENTS = ("arith.floordivsi", "arith.divsi", "arith.divui")
_REMAINDERS = ("tile.floormod", "arith.remsi", "arith.remui")


@lockstep(*_QUOTIENTS, *_REMAINDERS, "arith.ceildivsi")
def _division(cx: Lowering, node: Node) -> None:
    lefts, rights = cx.columns(node)
    if any(guard is not True for guard in cx.guards) and not all(map(_is_nonzero, rights)):
        # LLVM may assume that a division by zero is never reached, even where it goes unused.
        one = Int(1) if node.type in FORM_TYPES else cx.emit.constant(1, node.type)
        pairs = zip(cx.guards, cx.spread(rights), strict=True)
        rights = [cx.registers.select(guard, right, one, node.type) for guard, right in pairs]
        lefts = cx.spread(lefts)
    divide = _divide_up if node.name == "arith.ceildivsi" else _divide
    cx.define(node.results[0], [divide(cx, node, *row) for row in zip(lefts, rights, strict=True)])


def _is_nonzero(scalar: Any) -> bool:
    return isinstance(scalar, Int) and (scalar.low > 0 or scalar.high < 0)


def _divide(cx: Lowering, node: Node, left: Scalar, right: Scalar) -> Scalar:
    name, type, bits = node.name, node.type, bits_of(node.type)
    floors, wanted = "floor" in name, name in _REMAINDERS
    if type in FORM_TYPES:
        dividend, by = cx.registers.exact(left, type), cx.registers.exact(right, type)
        if floors or (dividend.low >= 0 and by.low >= 0):
            return _floor_divide(cx, dividend, by, bits, wanted)
        if name.endswith("ui") and by.is_constant and by.const > 1:
            high = by.const - 1 if wanted else ((1 << bits) - 1) // by.const
            return cx.ints.atom(unchanged(cx, node, left, right), bits, 0, high)
    if not floors:
        return unchanged(cx, node, left, right)
    return floor_divide(cx.emit, type, *operand_values(cx, node, (left, right)))[wanted]


def _divide_up(cx: Lowering, node: Node, left: Scalar, right: Scalar) -> Scalar:
    emit, type, bits = cx.emit, node.type, bits_of(node.type)
    if type not in FORM_TYPES:
        return _rounded_up(emit, type, *operand_values(cx, node, (left, right)))
    dividend, by = cx.registers.exact(left, type), cx.registers.exact(right, type)
    if by.low >= 0 and (dividend + by - 1).fits(bits):
        return _floor_divide(cx, dividend + by - 1, by, bits, False)
    if not by.is_constant or by.const <= 0:
        value = _rounded_up(emit, type, *operand_values(cx, node, (left, right)))
        return (
            cx.ints.atom(value, bits, 0, dividend.high) if min(dividend.low, by.low) >= 0 else value
        )
    if (dividend - 1).fits(bits):
        return cx.ints.quotient(dividend - 1, by.const, bits) + 1
    is_whole = cx.ints.equal(cx.ints.remainder(dividend, by.const, bits), Int(), bits)
    rest = cx.registers.select(is_whole, Int(), Int(1), type)
    return cx.ints.quotient(dividend, by.const, bits) + cx.registers.form(rest, type)


def _rounded_up(emit: Emitter, type: str, left: ir.Value, right: ir.Value) -> ir.Value:
    quotient, rest = floor_divide(emit, type, left, right)
    inexact = compare(emit, CmpIPredicate.ne, rest, emit.zero(type))
    return emit.pure("arith.addi", type, quotient, emit.pure("arith.extui", type, inexact))


def _floor_divide(cx: Lowering, left: Int, right: Int, bits: int, remainder: bool) -> Scalar:
    ints = cx.ints
    if right.is_constant and right.const > 0:
        return (ints.remainder if remainder else ints.quotient)(left, right.const, bits)
    value = ints.floor_divide(left, right, bits)[remainder]
    if remainder and right.low >= 0:
        return ints.ranging(value, bits, left.range.remainder(right.range))
    if left.low >= 0 and right.low >= 0:
        return ints.atom(value, bits, 0, left.high)
    return value


@pointwise("arith.extsi", "arith.extui")
def _extend(cx: Lowering, node: Node, scalar: Scalar) -> Scalar:
    source, signed = node.operand_types[0], node.name == "arith.extsi"
    if source == "i32" and (signed or is_natural(cx.registers.form(scalar), 32)):
        return cx.registers.exact(scalar)
    value, count = unchanged(cx, node, scalar), 1 << bits_of(source)
    if node.type not in FORM_TYPES:
        return value
    low = -count // 2 if signed else 0
    return cx.ints.atom(value, bits_of(node.type), low, low + count - 1)


@pointwise("arith.trunci")
def _truncate(cx: Lowering, node: Node, scalar: Scalar) -> Scalar:
    if node.type == "i32" and isinstance(scalar, Int):
        narrow = all(atom.bits == 32 or atom.high < 1 << 31 for atom, _ in scalar.sum.terms)
        if narrow:
            return scalar
    return unchanged(cx, node, scalar)
