"""What several kernels share."""

import math
from typing import NamedTuple

import tilewright as tw
import tilewright.language as T

FAST_MATH = {tw.PassConfigKey.TL_ENABLE_FAST_MATH: True}
LOG2_E = math.log2(math.e)
LOWEST = -1e30
"""Starts a running maximum. Unlike minus infinity, it can be subtracted from itself."""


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


def follow_closely():
    """Lets a kernel start up while the one before it ends, and the next while this one does."""
    T.pdl_sync()
    T.pdl_trigger()


def strided(name, shape, dtype):
    """Declares a tensor whose rows are contiguous, and whose other strides are anything."""
    strides = [T.dynamic(f"{name}_stride_{dim}") for dim in range(len(shape) - 1)]
    return T.StridedTensor(shape, (*strides, 1), dtype)


@T.macro
def softmax_step(scores, scale, top, total, shrink):
    """Turns a tile of scores into weights `2 ** (scores * scale - top)`.

    `top` and `total` are each row's running maximum and sum. What was accumulated with the
    weights of earlier tiles must be multiplied by `shrink`.
    """
    rows, columns = scores.shape
    highest = T.alloc_fragment((rows,), "float32")
    sums = T.alloc_fragment((rows,), "float32")
    T.reduce_max(scores, highest, dim=1)
    for i in T.Parallel(rows):
        new_top = T.max(top[i], highest[i] * scale)
        shrink[i] = T.exp2(top[i] - new_top)
        top[i] = new_top
    for i, j in T.Parallel(rows, columns):
        scores[i, j] = T.exp2(scores[i, j] * scale - top[i])
    T.reduce_sum(scores, sums, dim=1)
    for i in T.Parallel(rows):
        total[i] = total[i] * shrink[i] + sums[i]
