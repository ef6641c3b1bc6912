"""Floating-point arithmetic and conversions. Floats of 16 bits go two to an instruction."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects.arith import CmpFPredicate, MulFOp

from tilewright_ir.builders import enum_attr

from ...analysis.structure import definer
from .. import fp8
from ..engine import Lowering, lockstep, pointwise
from ..fields import Field
from ..nodes import Node
from ..registers import HALF_TYPES, Part, Scalar, batches, bits_of, held_as, is_fp8
from ..upstream import i64, vector_of
from .foreign import operand_values, refuse_fp8, unchanged

_FUSABLE = ("arith.addf", "arith.subf", "arith.mulf")
_PAIRED = (
    *_FUSABLE,
    "arith.negf",
    "arith.maxnumf",
    "arith.minnumf",
    "arith.maximumf",
    "arith.minimumf",
    "math.absf",
    "math.fma",
)


def by_pairs(
    cx: Lowering, node: Node, function: Callable[..., Sequence[Scalar]], size: int = 2
) -> None:
    """Defines a result from each operand's neighbouring points. The last may be left alone."""
    groups = zip(*(batches(column, size) for column in cx.columns(node)), strict=True)
    cx.define(node.results[0], [scalar for group in groups for scalar in function(*group)])


def _packed(cx: Lowering, node: Node, *groups: Sequence[Scalar]) -> list[Scalar]:
    """The op itself, on vectors."""
    registers, count = cx.registers, len(groups[0])
    pairs = zip(groups, node.operand_types, strict=True)
    operands = [registers.pack(group, type) for group, type in pairs]
    result = cx.emit.pure(node.name, vector_of(count, node.type), *operands, **node.attributes)
    return registers.unpack(result, count, node.type)


@lockstep(*_PAIRED)
def _arithmetic(cx: Lowering, node: Node) -> None:
    refuse_fp8(node)
    if node.type in HALF_TYPES:
        by_pairs(cx, node, lambda *groups: _packed(cx, node, *groups))
    elif node.name == "arith.addf" and _are_products(cx.columns(node)[0]):
        cx.map(node, _fused)
    else:
        cx.map(node, _fusable if node.name in _FUSABLE else unchanged)


def _are_products(scalars: Sequence[Scalar]) -> bool:
    """Whether each point has a product of its own."""
    is_each = all(isinstance(s, ir.Value) and isinstance(definer(s), MulFOp) for s in scalars)
    return is_each and len(set(scalars)) == len(scalars)


def _fused(cx: Lowering, node: Node, product: ir.Value, addend: Scalar) -> ir.Value:
    """Of two products LLVM would fuse either, so one formula could round in two ways."""
    factors = product.owner.operands
    return cx.emit.intrinsic("fma", node.type, *factors, cx.registers.value(addend, node.type))


def _fusable(cx: Lowering, node: Node, *scalars: Scalar) -> ir.Value:
    """A product and a sum may become one `fma`, as they do in CUDA."""
    operands = operand_values(cx, node, scalars)
    return cx.emit.pure(
        node.name, node.type, *operands, fastmath=enum_attr("Arith_FastMathAttr", "contract")
    )


@lockstep("arith.extf")
def _widen(cx: Lowering, node: Node) -> None:
    source = node.operand_types[0]
    if not is_fp8(source):
        cx.map(node, _widen_bf16 if (source, node.type) == ("bf16", "f32") else unchanged)
        return

    def convert(group: Sequence[Scalar]) -> list[Scalar]:
        pair = fp8.widen(cx, [group[0], group[-1]], source)
        halves = cx.registers.unpack(pair, 2, "f16")[: len(group)]
        if node.type == "f16":
            return halves
        values = (cx.registers.value(half, "f16") for half in halves)
        wide = [
            cx.emit.pure("arith.extf", "f64" if node.type == "f64" else "f32", v) for v in values
        ]
        return [cx.emit.pure("arith.truncf", "bf16", v) if node.type == "bf16" else v for v in wide]

    by_pairs(cx, node, convert)


def _widen_bf16(cx: Lowering, node: Node, scalar: Scalar) -> ir.Value:
    """The upper half of a pair takes one mask, where ptxas would move it down and up again."""
    if not (isinstance(scalar, Part) and scalar[1:] == (vector_of(2, "bf16"), 1)):
        return unchanged(cx, node, scalar)
    emit = cx.emit
    word = emit.bitcast(scalar.whole, "i32")
    return emit.bitcast(emit.pure("arith.andi", "i32", word, emit.constant(0xFFFF0000)), "f32")


@lockstep("arith.truncf", "arith.sitofp", "arith.uitofp")
def _round(cx: Lowering, node: Node) -> None:
    if is_fp8(node.type):

        def convert(group: Sequence[Scalar]) -> list[Scalar]:
            pair = [_as_f32(cx, node, scalar) for scalar in (group[0], group[-1])]
            return fp8.narrow(cx, pair, node.type)[: len(group)]

        by_pairs(cx, node, convert)
    elif node.operand_types[0] == "f32":
        by_pairs(cx, node, lambda group: _packed(cx, node, group))
    else:
        by_pairs(cx, node, lambda group: _converted(cx, node, group))


def _converted(cx: Lowering, node: Node, group: Sequence[Scalar]) -> Sequence[Scalar]:
    """The instruction for an integer runs at an eighth of the rate of arithmetic."""
    registers = cx.registers
    fields = [field for scalar in group if (field := _small_integer(cx, node, scalar))]
    if len(fields) < len(group) or node.type == "f64":
        return [unchanged(cx, node, scalar) for scalar in group]
    if node.type in HALF_TYPES and len(group) == 2:
        pair = registers.bits.to_floats(fields, node.type)
        if pair is not None:
            return registers.unpack(pair, 2, node.type)
    wide = [value for f in fields if (value := registers.bits.to_floats([f], "f32")) is not None]
    if node.type == "f32":
        return wide
    narrow = cx.emit.pure(
        "arith.truncf", vector_of(len(wide), node.type), registers.pack(wide, "f32")
    )
    return registers.unpack(narrow, len(wide), node.type)


def _small_integer(cx: Lowering, node: Node, scalar: Scalar) -> Field | None:
    """The operand of a conversion, if it is at most half of a word."""
    source, is_signed = node.operand_types[0], node.name == "arith.sitofp"
    if source not in ("i8", "i16", "i32") or (field := cx.registers.field(scalar)) is None:
        return None
    if field.width == bits_of(source):
        field = field._replace(is_signed=is_signed, is_exact=True)
    is_same = field.is_exact and (is_signed or not field.is_signed)
    return field if is_same and 0 < field.width <= 16 else None


def _as_f32(cx: Lowering, node: Node, scalar: Scalar) -> Scalar:
    """The operand of a conversion to fp8, as an `f32` that rounds to the same."""
    source = node.operand_types[0]
    if source == "f32":
        return scalar
    value = cx.registers.value(scalar, source)
    if source != "f64":
        return cx.emit.pure("arith.extf" if source in HALF_TYPES else node.name, "f32", value)
    # A sticky last bit keeps the second rounding from seeing a tie that the first one made.
    emit = cx.emit
    toward_zero = emit.intrinsic("nvvm.d2f.rz", "f32", value)
    exact = emit.pure("arith.extf", "f64", toward_zero)
    differs = emit.pure("arith.cmpf", "i1", exact, value, predicate=i64(CmpFPredicate.ONE.value))
    sticky = emit.pure("arith.extui", "i32", differs)
    return emit.bitcast(
        emit.pure("arith.ori", "i32", emit.bitcast(toward_zero, "i32"), sticky), "f32"
    )


@pointwise("arith.bitcast")
def _bitcast(cx: Lowering, node: Node, scalar: Scalar) -> Scalar:
    source, target = held_as(node.operand_types[0]), held_as(node.type)
    return (
        scalar if source == target else cx.emit.bitcast(cx.registers.value(scalar, source), target)
    )
