"""The gradients of the row operators. Blocks cut up rows as in the forward pass."""

import tilewright as tw
import tilewright.language as T

from .common import FAST_MATH, declared, fragments, named
from .rows import pieces

_SUMMED_ROWS, _SUMMED_COLUMNS = 64, 64


@tw.jit
def softmax(out, d_out, *, tiles, is_long):
    named("softmax_backward", tiles.m, tiles.n)
    rows, columns = T.dynamic("rows, columns")
    out, d_out = declared(out, "out", (rows, columns)), declared(d_out, "d_out", (rows, columns))
    d_x = T.empty((rows, columns), dtype=out.dtype)
    with T.Kernel(T.ceildiv(rows, tiles.m), threads=tiles.threads) as block:
        weights, slopes = fragments(2, (tiles.m, tiles.n), out.dtype)
        terms, dots = (
            T.alloc_fragment((tiles.m, tiles.n), "float32"),
            T.alloc_fragment((tiles.m,), "float32"),
        )
        row = block * tiles.m
        T.clear(dots)
        for column in pieces(columns, tiles, is_long):
            T.copy(out[row, column], weights)
            T.copy(d_out[row, column], slopes)
            for i, j in T.Parallel(tiles.m, tiles.n):
                terms[i, j] = T.float32(weights[i, j]) * slopes[i, j]
            T.reduce_sum(terms, dots, dim=1, clear=False)
        for column in pieces(columns, tiles, is_long):
            if is_long:
                T.copy(out[row, column], weights)
                T.copy(d_out[row, column], slopes)
            for i, j in T.Parallel(tiles.m, tiles.n):
                d_x[row + i, column + j] = weights[i, j] * (slopes[i, j] - dots[i])
    return d_x


@tw.jit(pass_configs=FAST_MATH)
def normalize(x, weight, d_out, eps, blocks, *, tiles, is_long, is_centred):
    """The gradient of `x`, and in float32 those of the weight and the bias.

    Each block adds up its rows' shares of those, and a second kernel the blocks', in a fixed order.
    """
    named("layer_norm_backward" if is_centred else "rms_norm_backward", tiles.m, tiles.n)
    rows, columns = T.dynamic("rows, columns")
    x, d_out = declared(x, "x", (rows, columns)), declared(d_out, "d_out", (rows, columns))
    weight = declared(weight, "weight", (columns,))
    eps: T.float32
    blocks: T.int32
    d_x = T.empty((rows, columns), dtype=x.dtype)
    d_weight, d_bias = T.empty((columns,), dtype="float32"), T.empty((columns,), dtype="float32")
    kinds = 1 + is_centred
    shares = (T.zeros if is_long else T.alloc_global)((kinds, blocks * tiles.m, columns), "float32")

    with T.Kernel(blocks, threads=tiles.threads) as block:
        shape = tiles.m, tiles.n
        values, slopes = fragments(2, shape, x.dtype)
        held = fragments(kinds, shape)
        means, squares, dots, totals = fragments(4, (tiles.m,))
        for each in held:
            T.clear(each)
        for row in T.serial(block * tiles.m, rows, blocks * tiles.m):

            def load(column, row=row):
                T.copy(x[row, column], values)
                T.copy(d_out[row, column], slopes)

            def centred(i, j, column):
                if not is_centred:
                    return T.float32(values[i, j])
                return T.if_then_else(column + j < columns, values[i, j] - means[i] / columns, 0.0)

            def scaled(i, j, column):
                return T.float32(slopes[i, j]) * (1.0 if weight is None else weight[column + j])

            def add_up(sums, term, column):
                terms = T.alloc_fragment(shape, "float32")
                for i, j in T.Parallel(*shape):
                    terms[i, j] = term(i, j, column)
                T.reduce_sum(terms, sums, dim=1, clear=False)

            for each in (means, squares, dots, totals):
                T.clear(each)
            if not is_long:
                load(0)
            for column in pieces(columns, tiles, is_long) if is_centred else ():
                if is_long:
                    load(column)
                add_up(means, lambda i, j, _: values[i, j], column)
                add_up(totals, scaled, column)
            for column in pieces(columns, tiles, is_long):
                if is_long:
                    load(column)
                add_up(squares, lambda *at: centred(*at) ** 2, column)
                add_up(dots, lambda *at: centred(*at) * scaled(*at), column)
            for column in pieces(columns, tiles, is_long):
                if is_long:
                    load(column)
                for i, j in T.Parallel(*shape):
                    inverse = T.Select(row + i < rows, T.rsqrt(squares[i] / columns + eps), 0.0)
                    normal = centred(i, j, column) * inverse
                    mean = (normal * (dots[i] * inverse) + totals[i]) / columns
                    d_x[row + i, column + j] = (scaled(i, j, column) - mean) * inverse
                    for kind, share in enumerate([slopes[i, j] * normal, slopes[i, j]][:kinds]):
                        if is_long:
                            shares[kind, block * tiles.m + i, column + j] += share
                        else:
                            held[kind][i, j] += share
        for kind in () if is_long else range(kinds):
            T.copy(held[kind], shares[kind, block * tiles.m, 0])

    with T.Kernel(T.ceildiv(columns, _SUMMED_COLUMNS), threads=256) as y:
        terms = T.alloc_fragment((_SUMMED_ROWS, _SUMMED_COLUMNS), "float32")
        sums, column = T.alloc_fragment((_SUMMED_COLUMNS,), "float32"), y * _SUMMED_COLUMNS
        for kind, result in enumerate((d_weight, d_bias)):
            T.clear(terms)
            for start in T.serial(0, shares.shape[1], _SUMMED_ROWS) if kind < kinds else ():
                for i, j in T.Parallel(_SUMMED_ROWS, _SUMMED_COLUMNS):
                    terms[i, j] += shares[kind, start + i, column + j]
            T.reduce_sum(terms, sums, dim=0)
            T.copy(sums, result[column])
    return d_x, d_weight, d_bias
