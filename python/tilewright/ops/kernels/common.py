"""What several kernels share."""

import math
from typing import NamedTuple

import numpy as np

import tilewright as tw
import tilewright.language as T

FAST_MATH = {tw.PassConfigKey.TL_ENABLE_FAST_MATH: True}
LOG2_E = math.log2(math.e)
LOWEST = -float(np.finfo(np.float32).max)
"""Starts a running maximum. Unlike minus infinity, it can be subtracted from itself."""

_STEEPEST = 27
"""Scaled scores stay below `2 ** (_STEEPEST + 1)`, where float32 rounds them by at most 8."""


class Tiles(NamedTuple):
    """How a kernel cuts up its work. It changes speed, and the order in which sums are rounded."""

    m: int
    """Rows, or queries."""
    n: int
    """Columns, or keys."""
    k: int
    """The depth of a product's step, the padded head size, or a row's width in shared memory."""
    stages: int
    threads: int
    splits: int = 1
    """How many blocks share the steps of one tile."""
    panel: int = 0
    """For `T.use_swizzle`, which also lets pairs of blocks share loads. Zero leaves it out."""
    stays_inside: bool = False
    """Whether a product's last tiles move back to end with the matrix, overlapping the others."""
    streams_b: bool = False
    """Whether a product's B passes through L2 without displacing what is there."""

    @property
    def turns_in_shared_memory(self) -> bool:
        """Whether a product is computed transposed, and too tall for threads to store it so."""
        return self.m > 64 and self.m % 64 > 0 and self.splits == 1


def allow_dependent_launch():
    """Lets a kernel start up while the one before it ends, and the next while this one does."""
    T.pdl_sync()
    T.pdl_trigger()


def strided(name, shape, dtype):
    """Declares a tensor whose rows are contiguous, and whose other strides are anything."""
    strides = [T.dynamic(f"{name}_stride_{dim}") for dim in range(len(shape) - 1)]
    return T.StridedTensor(shape, (*strides, 1), dtype)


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
    # Values of bfloat16 reach as far as their float32 sum does, so their weights leave it room.
    return T.fma(top, slope, 32.0 if dtype == T.bfloat16 else 0.0)


@T.macro
def softmax_step(scores, scale, top, total, shrink, dtype):
    """Turns a tile of scores into weights, in proportion to `2 ** (scores * scale)`.

    `top` and `total` are each row's greatest score and sum of weights so far. What was accumulated
    with the weights of earlier tiles must be multiplied by `shrink`. They will become `dtype`.
    """
    rows, columns = scores.shape
    highest, slope, offset, sums = (T.alloc_fragment((rows,), "float32") for _ in range(4))
    T.reduce_max(scores, highest, dim=1)
    for i in T.Parallel(rows):
        new_top = T.max(top[i], highest[i])
        slope[i], offset[i] = exponent_line(new_top, scale, dtype)
        shrink[i] = T.exp2(_offset(top[i], slope[i], dtype) - offset[i])
        top[i] = new_top
    for i, j in T.Parallel(rows, columns):
        scores[i, j] = T.exp2(T.fma(scores[i, j], slope[i], -offset[i]))
    T.reduce_sum(scores, sums, dim=1)
    for i in T.Parallel(rows):
        total[i] = total[i] * shrink[i] + sums[i]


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
