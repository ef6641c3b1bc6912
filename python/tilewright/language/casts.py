"""Conversions between element types. Each rounds once."""

from __future__ import annotations

import functools
from typing import Any

from .dtypes import DType, bfloat16, boolean, float32, float64, int32, int64, unsigned
from .places import refusal
from .scalars import Scalar, apply, constant, intrinsic, op, operand, plain, scalar, with_precise


def cast(value: Any, dtype: object, round: str = "", sat: bool = True, rbits: Any = None) -> Scalar:
    """`value` as a `dtype`. docs/language.md gives the rounding."""
    target, value = DType(dtype).stored, plain(value)
    if target.lanes > 1:
        from .vectors import lanewise, spread

        lane = functools.partial(cast, dtype=target.element, round=round, sat=sat, rbits=rbits)
        return lanewise(lane)(spread(value, target.lanes))
    if round or not sat or rbits is not None:
        from .roundings import rounded

        return rounded(scalar(value), target, round, sat, rbits)
    value = operand(value)
    if not isinstance(value, Scalar):
        return constant(value, target)
    if value.precise is not None:
        is_wider = target.bits > value.dtype.bits
        return cast(value.precise if is_wider else with_precise(value, None), target)
    if value.dtype is target:
        return value
    if value.number is not None:
        return constant(value.number, target)
    if value.dtype.is_coded or target.is_coded:
        from . import codes

        return (
            cast(codes.decode(value, target), target)
            if value.dtype.is_coded
            else codes.encode(value, target)
        )
    if target is boolean:
        nonzero: Scalar = value != 0
        return nonzero
    if target.is_float:
        return _to_float(value, target)
    return _float_to_integer(value, target) if value.dtype.is_float else _resize(value, target)


def reinterpret(value: Any, dtype: Any) -> Scalar:
    """The bits of `value` as another type of the same width. The arguments may be swapped."""
    if isinstance(value, str):
        value, dtype = dtype, value
    if (target := DType(dtype).stored).lanes > 1 or hasattr(value := plain(value), "lanes"):
        from .vectors import regrouped

        return regrouped(plain(value), target)
    source = scalar(value)
    widths = {source.dtype.bits, target.bits}
    if widths <= {4, 8} and (source.dtype.is_coded or target.is_coded):
        from .codes import bits_of, from_bits

        return from_bits(bits_of(source), target)
    if len(widths) > 1:
        raise refusal(
            f"cannot reinterpret the {source.dtype.bits} bits of a {source.dtype} "
            f"as the {target.bits} of a {target}",
            help="cast to a type of that width first",
        )
    if source.dtype is target or not (source.dtype.is_float or target.is_float):
        return cast(source, target)
    return apply("reinterpret", target, [source], op("arith.bitcast", target))


def _resize(value: Scalar, target: DType) -> Scalar:
    source = value.dtype
    if target.bits == source.bits == 32:
        # The detour, which folds away, keeps `tile-widen-indices` out of unsigned arithmetic.
        out, back = op("arith.extsi", int64), op("arith.trunci", target)
        return apply("int", target, [value], lambda bits: back(out(bits)))
    if target.bits == source.bits:
        return apply("int", target, [value], lambda same: same)
    if target.bits < source.bits:
        return apply("int", target, [value], op("arith.trunci", target))
    name = "arith.extsi" if source.is_signed else "arith.extui"
    keeps_form = source is int32 and target.is_signed
    return apply("int", target, [value], op(name, target), value.linear if keeps_form else None)


def _float_to_integer(value: Scalar, target: DType) -> Scalar:
    wide = value if value.dtype is float64 else cast(value, float32)
    name = "llvm.fptosi.sat" if target.is_signed else "llvm.fptoui.sat"
    return apply("int", target, [wide], intrinsic(name, target))


def _to_float(value: Scalar, target: DType) -> Scalar:
    source = value.dtype
    if target.bits < 32 and source is not float32:
        value = float32_for_narrowing(value, target)
    elif target is float64 and source.is_float and source is not float32:
        value = cast(value, float32)
    if value.dtype.is_float:
        name = "arith.extf" if target.bits > value.dtype.bits else "arith.truncf"
    else:
        name = "arith.sitofp" if source.is_signed else "arith.uitofp"
    return apply("float", target, [value], op(name, target))


def float32_for_narrowing(value: Scalar, target: DType) -> Scalar:
    """A float32 that rounds to `target` as `value` does: exact, or else rounded to odd."""
    from .arithmetic import select

    source = value.dtype
    if source is float64:
        near = cast(value, float32)
        bits = reinterpret(near, int32)
        toward_zero = bits - cast(abs(near) > abs(value), int32)
        inexact = (near < value) | (near > value)
        return reinterpret(select(inexact, toward_zero | 1, bits), float32)
    # The other narrow floats overflow long before an integer needs rounding to fit float32.
    if source.is_float or source.bits <= 16 or target is not bfloat16:
        return cast(value, float32)
    exact, digits = (float32, 24) if source.bits == 32 else (float64, 53)
    low = (1 << source.bits - digits) - 1
    sticky = (value | (value & low) + low) >> low.bit_length() << low.bit_length()
    magnitude = cast(abs(value), unsigned(source.bits))
    wide = cast(select(magnitude >> digits != 0, sticky, value), exact)
    return wide if exact is float32 else float32_for_narrowing(wide, target)
