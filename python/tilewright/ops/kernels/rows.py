"""Kernels that reduce each row and then rescale it.

A block takes `tiles.m` rows, `tiles.n` columns at a time. A row that fits is read once and stays
in registers. One that `is_long` is read for each pass: from a copy in shared memory if `tiles.k`
gives the width of one, and otherwise from L2 as a rule.
"""

import tilewright as tw
import tilewright.language as T

from .common import FAST_MATH, named, strided


def pieces(columns, tiles, is_long):
    """The first column of each piece of a row."""
    return T.serial(0, columns, tiles.n) if is_long else [0]


@T.macro
def nearby(x, row, tiles):
    """Where the passes read the block's rows, and the first of them there."""
    if not tiles.k:
        return x, row
    held = T.alloc_shared((tiles.m, tiles.k), x.dtype)
    T.copy(x[row, 0], held)
    return held, 0


@tw.jit(pass_configs=FAST_MATH)
def softmax(x, *, tiles, is_long):
    named("softmax", tiles.m, tiles.n)
    rows, columns = T.dynamic("rows, columns")
    x: strided("x", (rows, columns), x.dtype)
    out = T.empty((rows, columns), dtype=x.dtype)

    with T.Kernel(T.ceildiv(rows, tiles.m), threads=tiles.threads) as block:
        T.annotate_safe_value({x: -T.infinity(x.dtype)})
        values = T.alloc_fragment((tiles.m, tiles.n), "float32")
        top = T.alloc_fragment((tiles.m,), "float32")
        total = T.alloc_fragment((tiles.m,), "float32")
        earlier = T.alloc_fragment((tiles.m,), "float32")
        row = block * tiles.m
        source, first = nearby(x, row, tiles)

        T.clear(total)
        T.fill(top, T.min_value("float32"))
        for column in pieces(columns, tiles, is_long):
            T.copy(source[first, column], values)
            T.copy(top, earlier)
            T.reduce_max(values, top, dim=1, clear=False)
            for i in T.Parallel(tiles.m):
                total[i] *= T.exp(earlier[i] - top[i])
            for i, j in T.Parallel(tiles.m, tiles.n):
                values[i, j] = T.exp(values[i, j] - top[i])
            T.reduce_sum(values, total, dim=1, clear=False)
        for column in pieces(columns, tiles, is_long):
            if is_long:
                for i, j in T.Parallel(tiles.m, tiles.n):
                    values[i, j] = T.exp(source[first + i, column + j] - top[i])
            for i, j in T.Parallel(tiles.m, tiles.n):
                out[row + i, column + j] = values[i, j] / total[i]
    return out


@tw.jit(pass_configs=FAST_MATH)
def normalize(x, weight, bias, eps, *, tiles, is_long, is_centred):
    """Divides by the root mean square, after subtracting the mean if `is_centred`."""
    named("layer_norm" if is_centred else "rms_norm", tiles.m, tiles.n)
    rows, columns = T.dynamic("rows, columns")
    x: strided("x", (rows, columns), x.dtype)
    if weight is not None:
        weight: T.Tensor((columns,), weight.dtype)
    if bias is not None:
        bias: T.Tensor((columns,), bias.dtype)
    eps: T.float32
    out = T.empty((rows, columns), dtype=x.dtype)

    with T.Kernel(T.ceildiv(rows, tiles.m), threads=tiles.threads) as block:
        values = T.alloc_fragment((tiles.m, tiles.n), x.dtype)
        terms = T.alloc_fragment((tiles.m, tiles.n), "float32")
        sums = T.alloc_fragment((tiles.m,), "float32")
        squares = T.alloc_fragment((tiles.m,), "float32")
        row = block * tiles.m
        source, first = nearby(x, row, tiles)

        def centred(i, j):
            value = T.float32(values[i, j])
            return value - sums[i] / columns if is_centred else value

        if not is_long:
            T.copy(source[first, 0], values)
        if is_centred:
            T.clear(sums)
            for column in pieces(columns, tiles, is_long):
                if is_long:
                    T.copy(source[first, column], values)
                T.reduce_sum(values, sums, dim=1, clear=False)
        T.clear(squares)
        for column in pieces(columns, tiles, is_long):
            if is_long:
                T.copy(source[first, column], values)
            for i, j in T.Parallel(tiles.m, tiles.n):
                is_padding = is_centred and column + j >= columns
                terms[i, j] = T.if_then_else(is_padding, 0.0, centred(i, j) * centred(i, j))
            T.reduce_sum(terms, squares, dim=1, clear=False)
        for column in pieces(columns, tiles, is_long):
            if is_long:
                T.copy(source[first, column], values)
            for i, j in T.Parallel(tiles.m, tiles.n):
                value = centred(i, j) * T.rsqrt(squares[i] / columns + eps)
                if weight is not None:
                    value *= weight[column + j]
                if bias is not None:
                    value += bias[column + j]
                out[row + i, column + j] = value
    return out


@tw.jit
def quantize(x, *, tiles, is_long, dtype, is_blocked):
    """Scales each row so that its greatest magnitude becomes that of `dtype`, and casts it.

    If `is_blocked`, each `tiles.n` columns have a scale of their own.
    """
    named("quantize_fp8", tiles.m, tiles.n)
    rows, columns = T.dynamic("rows, columns")
    x: strided("x", (rows, columns), x.dtype)
    across = T.ceildiv(columns, tiles.n) if is_blocked else 1
    out = T.empty((rows, columns), dtype=dtype)
    scales = T.empty((rows, across), dtype="float32")

    with T.Kernel(T.ceildiv(rows, tiles.m) * across, threads=tiles.threads) as block:
        values = T.alloc_fragment((tiles.m, tiles.n), x.dtype)
        largest = T.alloc_fragment((tiles.m,), "float32")
        inverse = T.alloc_fragment((tiles.m,), "float32")
        row, part = block // across * tiles.m, block % across
        source, first = nearby(x, row, tiles)

        T.fill(largest, 1e-12)  # So that a row of zeros has a scale that can be inverted.
        for column in pieces(columns, tiles, is_long):
            T.copy(source[first, part * tiles.n + column], values)
            T.reduce_absmax(values, largest, dim=1, clear=False)
        for i in T.Parallel(tiles.m):
            scales[row + i, part] = largest[i] / T.float32(T.max_value(dtype))
            inverse[i] = T.float32(T.max_value(dtype)) / largest[i]
        for column in pieces(columns, tiles, is_long):
            if is_long:
                T.copy(source[first, column], values)
            for i, j in T.Parallel(tiles.m, tiles.n):
                out[row + i, part * tiles.n + column + j] = values[i, j] * inverse[i]
    return out, scales
