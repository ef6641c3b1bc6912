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
STEEP = 8192
"""Beside a scaled score beyond this, a logarithm has too few digits."""
SPARE_BLOCKS = 127
"""Of a kernel that seldom has anything to do. So few start at once, and since it is a prime, each
has both long and short tiles."""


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
    shares_last_wave: bool = False
    """Whether blocks may share the steps of the tiles of a partial last wave (stream-K)."""


def named(operator, *sides):
    """For profilers, the operator and the sides of its tile."""
    T.annotate_name("_".join(filter(None, ("tw", operator, "x".join(map(str, sides))))))


def allow_dependent_launch(is_early=False):
    """Lets a kernel start up while the one before it ends, and the next while this one does.

    If it `is_early`, the next may start up even before this one's work does.
    """
    for call in (T.pdl_trigger, T.pdl_sync) if is_early else (T.pdl_sync, T.pdl_trigger):
        call()


def strided(name, shape, dtype):
    """Declares a tensor whose rows are contiguous, and whose other strides are anything."""
    strides = [T.dynamic(f"{name}_stride_{dim}") for dim in range(len(shape) - 1)]
    return T.StridedTensor(shape, (*strides, 1), dtype)


def declared(tensor, name, shape, dtype=None):
    """A parameter as a `strided` tensor, by default of its own element type. None stays None."""
    if tensor is None:
        return None
    spec = strided(name, shape, dtype or tensor.dtype)
    return T.match_buffer(tensor, shape, spec.dtype, spec.strides)


def sizes_of(name, rank):
    """Dynamic sizes that no other tensor shares."""
    return [T.dynamic(f"{name}_size_{dim}") for dim in range(rank)]


def any_array(tensor, name):
    """Declares a parameter of any shape and strides. None stays None."""
    if tensor is None:
        return None
    shape, strides = (sizes_of(each, tensor.ndim) for each in (name, f"{name}_stride"))
    return T.match_buffer(tensor, shape, tensor.dtype, strides)


def broadcast(tensor, *index):
    """The index at which a tensor has that entry, where a dimension of size one serves all."""
    return tuple(T.min(i, size - 1) for i, size in zip(index, tensor.shape, strict=False))


def fragments(count, shape, dtype="float32"):
    return [T.alloc_fragment(shape, dtype) for _ in range(count)]


@T.macro
def count_up_to(ascending, value):
    """How many entries of a vector are at most `value`."""
    low, high = 0, ascending.shape[0]
    while low < high:
        middle = (low + high) // 2
        if ascending[middle] <= value:
            low = middle + 1
        else:
            high = middle
    return low
