"""Conversions of 8-bit floats, in pairs. Targets without the instructions compute them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects.arith import CmpIPredicate

from tilewright_ir.builders import enum_attr

from .engine import Lowering
from .integers import compare
from .registers import Scalar
from .upstream import type_attr, type_of, vector_of


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    largest: float


_FORMATS = {"f8E4M3FN": _Format(3, 7, 448.0), "f8E5M2": _Format(2, 15, 57344.0)}
_NAN = 0x7F
_F32_FRACTION_BITS = 23
_F32_BIAS = 127
_F32_INFINITY = 0x7F800000


def widen(cx: Lowering, pair: Sequence[Scalar], type: str) -> ir.Value:
    """Two of them as a `vector<2xf16>`, which is exact."""
    emit = cx.emit
    if cx.target.has_tma:
        packed = cx.registers.pack(pair, "i8")
        return emit.pure(
            "nvvm.convert.f8x2.to.f16x2", vector_of(2, "f16"), packed, srcType=type_attr(type)
        )
    return cx.registers.pack([_widen_one(cx, scalar, type) for scalar in pair], "f16")


def narrow(cx: Lowering, pair: Sequence[Scalar], type: str) -> list[Scalar]:
    """Rounds two `f32` to nearest even, and to the largest finite value if they are beyond it."""
    low, high = (cx.registers.value(scalar, "f32") for scalar in pair)
    if not cx.target.has_tma:
        return [_narrow_one(cx, value, _FORMATS[type]) for value in (low, high)]
    packed = cx.emit.pure(
        "nvvm.convert.f32x2.to.f8x2",
        vector_of(2, "i8"),
        high,
        low,
        rnd=enum_attr("FPRoundingModeAttr", "rn"),
        sat=enum_attr("SaturationModeAttr", "satfinite"),
        dstTy=type_attr(type),
    )
    return cx.registers.unpack(packed, 2, "i8")


def _apply(cx: Lowering, name: str, value: ir.Value, other: ir.Value | int) -> ir.Value:
    type = type_of(value)
    other = cx.emit.constant(other, type) if isinstance(other, int) else other
    return cx.emit.pure(f"arith.{name}", type, value, other)


def _widen_one(cx: Lowering, scalar: Scalar, type: str) -> ir.Value:
    emit = cx.emit
    high = _apply(cx, "shli", emit.pure("arith.extui", "i16", cx.registers.value(scalar, "i8")), 8)
    if type == "f8E5M2":
        return emit.bitcast(high, "f16")
    magnitude = _apply(cx, "andi", high, _NAN << 8)
    moved = _apply(cx, "ori", _apply(cx, "andi", high, 0x8000), _apply(cx, "shrui", magnitude, 1))
    # Read as f16, these bits have a bias that is 8 too large, subnormals included.
    scaled = _apply(cx, "mulf", emit.bitcast(moved, "f16"), emit.constant(256.0, "f16"))
    is_nan = compare(emit, CmpIPredicate.eq, magnitude, emit.constant(_NAN << 8, "i16"))
    return emit.select(is_nan, "f16", emit.bitcast(emit.constant(0x7FFF, "i16"), "f16"), scaled)


def _narrow_one(cx: Lowering, value: ir.Value, format: _Format) -> ir.Value:
    emit, dropped = cx.emit, _F32_FRACTION_BITS - format.fraction_bits
    bits = emit.bitcast(value, "i32")
    magnitude = _apply(cx, "andi", bits, 0x7FFFFFFF)
    clamped = _apply(cx, "minui", magnitude, _f32_bits(format.largest))

    rebias = (format.bias - _F32_BIAS << _F32_FRACTION_BITS) + (1 << dropped - 1) - 1
    is_odd = _apply(cx, "andi", _apply(cx, "shrui", clamped, dropped), 1)
    rounded = _apply(cx, "addi", _apply(cx, "addi", clamped, rebias), is_odd)
    normal = _apply(cx, "shrui", rounded, dropped)

    # Adding a number whose last place is the least subnormal rounds to a count of those.
    anchor = emit.constant(_f32_bits(2.0 ** (1 - format.bias + dropped)))
    total = _apply(cx, "addf", emit.bitcast(clamped, "f32"), emit.bitcast(anchor, "f32"))
    subnormal = _apply(cx, "subi", emit.bitcast(total, "i32"), anchor)

    least_normal = emit.constant(_f32_bits(2.0 ** (1 - format.bias)))
    is_small = compare(emit, CmpIPredicate.ult, clamped, least_normal)
    sign = _apply(cx, "andi", _apply(cx, "shrui", bits, 24), 0x80)
    signed = _apply(cx, "ori", emit.select(is_small, "i32", subnormal, normal), sign)
    is_nan = compare(emit, CmpIPredicate.ugt, magnitude, emit.constant(_F32_INFINITY))
    return emit.pure("arith.trunci", "i8", emit.select(is_nan, "i32", emit.constant(_NAN), signed))


def _f32_bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")
