"""Division and the functions that are no single exact instruction.

They come from libdevice, unless fast maths allows an approximate instruction.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from mlir import ir

from tilewright_ir.builders import enum_attr

from ..engine import Lowering, lockstep
from ..nodes import Node
from ..registers import HALF_TYPES, Scalar
from ..upstream import allows_approximation, vector_of
from .floats import by_pairs
from .foreign import call, operand_values, refuse_fp8

_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 "
    "log log10 log1p log2 rsqrt sin sinh tan tanh"
)
_LIBDEVICE = {
    **{f"math.{name}": name for name in _SAME_NAME.split()},
    "math.powf": "pow",
    "math.fpowi": "powi",
    "arith.remf": "fmod",
}

Formula = Callable[..., ir.Value]


def _instruction(name: str) -> Formula:
    return lambda cx, x: cx.emit.intrinsic(f"nvvm.{name}", "f32", x)


def _times(cx: Lowering, x: ir.Value, factor: ir.Value | float) -> ir.Value:
    if isinstance(factor, float):
        factor = cx.emit.constant(factor, "f32")
    return cx.emit.pure(
        "arith.mulf", "f32", x, factor, fastmath=enum_attr("Arith_FastMathAttr", "contract")
    )


_EXP2, _LOG2 = _instruction("ex2.approx.ftz"), _instruction("lg2.approx.ftz.f")
_SIN, _COS = _instruction("sin.approx.ftz.f"), _instruction("cos.approx.ftz.f")


def _divide(cx: Lowering, x: ir.Value, y: ir.Value) -> ir.Value:
    """Quotients with one divisor share its reciprocal."""
    return _times(cx, x, cx.emit.pure("nvvm.rcp.approx.ftz.f", "f32", y))


_APPROXIMATE: dict[str, Formula] = {
    "arith.divf": _divide,
    "math.exp2": _EXP2,
    "math.exp": lambda cx, x: _EXP2(cx, _times(cx, x, math.log2(math.e))),
    "math.log2": _LOG2,
    "math.log": lambda cx, x: _times(cx, _LOG2(cx, x), math.log(2)),
    "math.log10": lambda cx, x: _times(cx, _LOG2(cx, x), math.log10(2)),
    "math.sin": _SIN,
    "math.cos": _COS,
    "math.tan": lambda cx, x: _divide(cx, _SIN(cx, x), _COS(cx, x)),
    "math.tanh": lambda cx, x: cx.emit.pure(
        "math.tanh", "f32", x, fastmath=enum_attr("Arith_FastMathAttr", "afn")
    ),
    "math.sqrt": _instruction("sqrt.approx.ftz.f"),
    "math.rsqrt": _instruction("rsqrt.approx.ftz.f"),
}
_AS_LIBDEVICE: dict[str, Formula] = {
    "math.exp2": _instruction("ex2.approx"),
    "math.rsqrt": _instruction("rsqrt.approx.f"),
}
"""Where libdevice's function on `f32` is itself one instruction."""


@lockstep(*_LIBDEVICE, "arith.divf", "math.sqrt")
def _function(cx: Lowering, node: Node) -> None:
    refuse_fp8(node)
    if node.type not in HALF_TYPES:
        cx.map(node, lambda cx, node, *row: _evaluate(cx, node, operand_values(cx, node, row)))
        return

    def through_f32(*groups: Sequence[Scalar]) -> list[Scalar]:
        results: list[Scalar] = []
        for row in zip(*groups, strict=True):
            pairs = zip(operand_values(cx, node, row), node.operand_types, strict=True)
            wide = [cx.emit.pure("arith.extf", "f32", v) if t == node.type else v for v, t in pairs]
            results.append(_evaluate(cx, node, wide))
        count, vector = len(results), cx.registers.pack(results, "f32")
        narrow = cx.emit.pure("arith.truncf", vector_of(count, node.type), vector)
        return cx.registers.unpack(narrow, count, node.type)

    by_pairs(cx, node, through_f32)


def _evaluate(cx: Lowering, node: Node, operands: list[ir.Value]) -> ir.Value:
    type = "f64" if node.type == "f64" else "f32"
    if type == "f32":
        is_fast = cx.fast_math or allows_approximation(node.attributes.get("fastmath"))
        formula = (_APPROXIMATE if is_fast else _AS_LIBDEVICE).get(node.name)
        if formula is not None:
            return formula(cx, *operands)
    if node.name not in _LIBDEVICE:
        return cx.emit.pure(node.name, type, *operands)
    return call(cx, f"__nv_{_LIBDEVICE[node.name]}{'f' if type == 'f32' else ''}", type, operands)
