"""The derivative of one run-time number with respect to another that it was computed from."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from . import maths
from .arithmetic import select
from .buffers import Element, Variable
from .casts import cast
from .dtypes import at_least_float32
from .places import refusal
from .scalars import Scalar, scalar

_ERF_SLOPE = 2 / math.sqrt(math.pi)

_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "float": lambda y, a: (1,),
    "negate": lambda y, a: (-1,),
    "+": lambda y, a, b: (1, 1),
    "-": lambda y, a, b: (1, -1),
    "*": lambda y, a, b: (b, a),
    "fma": lambda y, a, b, c: (b, a, 1),
    "/": lambda y, a, b: (1 / b, -y / b),
    "divide": lambda y, a, b: (1 / b, -y / b),
    "fmod": lambda y, a, b: (1, -maths.trunc(a / b)),
    "pow": lambda y, a, b: (b * a ** (b - 1), y * maths.log(a)),
    "abs": lambda y, a: (select(a == 0, 0, maths.copysign(1, a)),),
    "copysign": lambda y, a, b: (maths.copysign(1, a) * maths.copysign(1, b), 0),
    "exp": lambda y, a: (y,),
    "exp2": lambda y, a: (y * math.log(2),),
    "expm1": lambda y, a: (y + 1,),
    "log": lambda y, a: (1 / a,),
    "log2": lambda y, a: (math.log2(math.e) / a,),
    "log10": lambda y, a: (math.log10(math.e) / a,),
    "log1p": lambda y, a: (1 / (1 + a),),
    "sqrt": lambda y, a: (0.5 / y,),
    "rsqrt": lambda y, a: (-0.5 * y / a,),
    "cbrt": lambda y, a: (y / (3 * a),),
    "erf": lambda y, a: (_ERF_SLOPE * maths.exp(-a * a),),
    "erfc": lambda y, a: (-_ERF_SLOPE * maths.exp(-a * a),),
    "sin": lambda y, a: (maths.cos(a),),
    "cos": lambda y, a: (-maths.sin(a),),
    "tan": lambda y, a: (1 + y * y,),
    "asin": lambda y, a: (maths.rsqrt(1 - a * a),),
    "acos": lambda y, a: (-maths.rsqrt(1 - a * a),),
    "atan": lambda y, a: (1 / (1 + a * a),),
    "atan2": lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "sinh": lambda y, a: (maths.cosh(a),),
    "cosh": lambda y, a: (maths.sinh(a),),
    "tanh": lambda y, a: (1 - y * y,),
    "asinh": lambda y, a: (maths.rsqrt(a * a + 1),),
    "acosh": lambda y, a: (maths.rsqrt(a * a - 1),),
    "atanh": lambda y, a: (1 / (1 - a * a),),
}
"""With respect to each operand, from the result and the operands."""
_STEPS = ("floor", "ceil", "trunc", "round", "roundeven")


def derivative(y: Any, x: Any) -> Scalar:
    """Of `y` with respect to the float `x`, through the arithmetic that led from one to the other.

    What was read from a tensor or a buffer is a constant.
    """
    x = scalar(x)
    if not x.dtype.is_float or x.is_expression:
        raise refusal(
            "a derivative is taken with respect to a float that a kernel computes or loads"
        )
    found: dict[int, Any] = {}
    pending = [y := scalar(y)]
    while pending:
        node = pending[-1]
        is_leaf = node is x or not node.dtype.is_float or node.is_expression
        if not is_leaf and (missing := [n for n in node.operands if id(n) not in found]):
            pending += missing
        elif node.dtype.is_float and not node.is_expression and node.value == x.value:
            found[id(pending.pop())] = 1
        else:
            slopes = [] if is_leaf else [found[id(each)] for each in node.operands]
            found[id(pending.pop())] = 0 if is_leaf else _chained(node, slopes)
    return cast(found[id(y)], at_least_float32(x.dtype))


def _is(slope: Any, number: int) -> bool:
    return isinstance(slope, int) and slope == number


def _chained(node: Scalar, slopes: list[Any]) -> Any:
    """The derivative of a node, from those of its operands."""
    name, operands = node.operator.removeprefix("fast_"), node.operands
    if not operands and (not isinstance(node, Element) or isinstance(node.cell, Variable)):
        raise refusal(
            "no derivative can be taken through a variable, a loop or an `if` statement",
            help="write one expression, and choose with `T.if_then_else`",
        )
    if all(_is(slope, 0) for slope in slopes) or name in _STEPS:
        return 0
    if name == "select":
        return select(operands[0], *slopes[1:])
    if name in ("min", "max"):
        return select(node == operands[0], *slopes)
    if name not in _PARTIALS:
        raise refusal(f"the operation `{name}` has no derivative")
    pairs = zip(_PARTIALS[name](node, *operands), slopes, strict=True)
    first, *rest = (p if _is(slope, 1) else p * slope for p, slope in pairs if not _is(slope, 0))
    return sum(rest, first)
