"""Activations for the epilogue of a product, from float32 to float32."""

import math

import tilewright.language as T

from .common import LOG2_E

_LOG2_TAIL = (-1.0000262, -1.1505958, -0.46075955, -0.050981656, 0.0067312722, -0.00042377322)
"""A minimax polynomial for log2 of the normal distribution's tail. It falls for ever."""


def relu(x):
    return T.if_then_else(x < 0, 0.0, x)


def silu(x):
    return x / (1 + T.exp2(x * -LOG2_E))


def gelu(x):
    return x * 0.5 * T.erfc(x * -math.sqrt(0.5))


def narrow_gelu(x):
    """Within 4e-6 of `gelu`, which 16 bits cannot tell apart, in a third of the instructions."""
    exponent = _LOG2_TAIL[-1]
    for coefficient in _LOG2_TAIL[-2::-1]:
        exponent = exponent * T.abs(x) + coefficient
    tail = T.exp2(exponent)
    return x * T.if_then_else(x > 0, 1 - tail, tail)


def gelu_tanh(x):
    factor = -2 * LOG2_E * math.sqrt(2 / math.pi)
    return x / (1 + T.exp2(x * (factor + 0.044715 * factor * x * x)))


ACTIVATIONS = {"relu": relu, "silu": silu, "gelu": gelu, "gelu_tanh": gelu_tanh}
GATES = {"swiglu": "silu", "geglu": "gelu_tanh"}
"""Each multiplies the second half of the columns by this function of the first half."""


def finish(parts, name, dtype):
    """`name` may be None, and `dtype` is what the result will be rounded to."""
    if name in GATES:
        return ACTIVATIONS[GATES[name]](parts[0]) * parts[1]
    if name == "gelu" and dtype.bits < 32:
        return narrow_gelu(parts[0])
    return ACTIVATIONS[name](parts[0]) if name else parts[0]
