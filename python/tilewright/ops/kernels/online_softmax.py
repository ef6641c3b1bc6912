"""A softmax over tiles of scores that come one after another."""

import math

import tilewright.language as T

from .common import LOG2_E, fragments

HEADROOM = 32.0
"""Values of bfloat16 reach as far as their float32 sum does, so weights leave it these bits."""
_STEEPEST = 27
"""Scaled scores stay below `2 ** (_STEEPEST + 1)`, where float32 rounds them by at most 8."""


def exponent_line(top, scale, dtype):
    """The slope and offset by which a row's weights are `2 ** (score * slope - offset)`.

    The slope is `scale`, until the rounding of `top * scale` would take the greatest weight out of
    range. From there on it is a smaller power of two, whose product is exact. It still puts a
    factor of 256 or more between neighbouring float32 scores.
    """
    # The bits of 2 ** (_STEEPEST - exponent of top), which order as floats do even past infinity.
    limit = (~T.reinterpret(top, "uint32") & 0x7F800000) + ((_STEEPEST - 1) << 23)
    slope = T.reinterpret(T.min(limit, T.reinterpret(scale, "uint32")), "float32")
    return slope, _offset(top, slope, dtype)


def _offset(top, slope, dtype):
    return T.fma(top, slope, HEADROOM if dtype == T.bfloat16 else 0.0)


@T.macro
def softmax_step(scores, scale, top, total, shrink, dtype):
    """Turns a tile of scores into weights, in proportion to `2 ** (scores * scale)`.

    `top` and `total` are each row's greatest score and sum of weights so far. What was accumulated
    with the weights of earlier tiles must be multiplied by `shrink`. They will become `dtype`.
    A `total` with columns sums that many parts of a row apart.
    """
    rows, columns = scores.shape
    highest, slope, offset = fragments(3, (rows,))
    sums = T.alloc_fragment(total.shape, "float32")
    T.reduce_max(scores, highest, dim=1)
    for i in T.Parallel(rows):
        new_top = T.max(top[i], highest[i])
        slope[i], offset[i] = exponent_line(new_top, scale, dtype)
        shrink[i] = T.exp2(_offset(top[i], slope[i], dtype) - offset[i])
        top[i] = new_top
    for i, j in T.Parallel(rows, columns):
        scores[i, j] = T.exp2(T.fma(scores[i, j], slope[i], -offset[i]))
    if len(total.shape) == 1:
        T.reduce_sum(scores, sums, dim=1)
        for i in T.Parallel(rows):
            total[i] = total[i] * shrink[i] + sums[i]
    else:
        T.reduce_sum(T.reshape(scores, (*total.shape, columns // total.shape[1])), sums, dim=2)
        for i, part in T.Parallel(*total.shape):
            total[i, part] = total[i, part] * shrink[i] + sums[i, part]


@T.macro
def softmax_end(scale, top, total, inverse, dtype):
    """Gives the factor that normalises what was accumulated, or 0 for a row that saw nothing.

    It leaves `total` as if the greatest weight had been 1.
    """
    for i in T.Parallel(top.shape[0]):
        slope, offset = exponent_line(top[i], scale, dtype)
        greatest = T.exp2(T.fma(top[i], slope, -offset))
        total[i] /= greatest
        # With its rounding divided out too, a key that takes all the weight gives its exact value.
        rounded = T.float32(T.cast(greatest, dtype))
        inverse[i] = T.if_then_else(total[i] == 0, 0.0, 1 / (total[i] * rounded))


def beside_sink(top, total, scale, sink):
    """A row's share of the weight, its log-sum-exp, and log2 of its `total`, with a sink's added.

    It takes them as `softmax_end` leaves them. `sink` is one more scaled score, or None.
    """
    log_total = T.log2(total)
    lse = T.if_then_else(total == 0, -math.inf, (top * scale + log_total) * math.log(2))
    if sink is None:
        return 1.0, lse, log_total
    lead = T.if_then_else(total == 0, math.inf, (sink - lse) * LOG2_E)
    rest = T.log2(1 + T.exp2(-T.abs(lead)))
    more = T.max(lead, 0) + rest
    return T.exp2(-more), T.max(lse, sink) + rest * math.log(2), log_total + more
