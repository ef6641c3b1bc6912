"""The cross-entropy of a linear layer's logits, which stay in registers."""

import math

import tilewright as tw
import tilewright.language as T

from .common import FAST_MATH, LOG2_E, LOWEST, declared, fragments, named
from .factors import Factors
from .sums import plain_sum

_ROWS, _COLUMNS = 8, 128
_SUMMED_AT_ONCE = 2048


@T.macro
def _logits(x, weight, bias, tiles, softcap, row, column):
    factors = Factors(x, weight, False, True, tiles, 0, row, [column])
    [(_, [acc])] = plain_sum(factors, 0, T.ceildiv(x.shape[1], tiles.k))
    if bias is not None:
        bias_tile = T.alloc_shared((tiles.n,), bias.dtype)
        T.copy(bias[column], bias_tile)
        for i, j in T.Parallel(tiles.m, tiles.n):
            acc[i, j] += bias_tile[j]
    if softcap is not None:
        for i, j in T.Parallel(tiles.m, tiles.n):
            # The approximate tanh is too coarse for a loss.
            acc[i, j] = softcap - 2 * softcap / (1 + T.exp2(acc[i, j] * (2 * LOG2_E / softcap)))
    return acc


def _declared_layer(x, weight, bias, targets):
    tokens, size, classes = T.dynamic("tokens, size, classes")
    return (
        declared(x, "x", (tokens, size)),
        declared(weight, "weight", (classes, size)),
        declared(bias, "bias", (classes,)),
        declared(targets, "targets", (tokens,)),
    )


@tw.jit(pass_configs=FAST_MATH)
def forward(x, weight, bias, targets, ignore_index, *, tiles, softcap):
    """Each token's loss and log-sum-exp, and the sum and the mean of the losses."""
    named("linear_cross_entropy", tiles.m, tiles.n, tiles.k)
    x, weight, bias, targets = _declared_layer(x, weight, bias, targets)
    ignore_index: T.int64
    tokens, classes = x.shape[0], weight.shape[0]
    across = T.ceildiv(classes, tiles.n)
    losses, lse = T.empty((tokens,), dtype="float32"), T.empty((tokens,), dtype="float32")
    total, mean = T.empty((1,), dtype="float32"), T.empty((1,), dtype="float32")
    partial = T.alloc_global((across, 2, tokens), "float32")
    hits = T.alloc_global((tokens,), "float32")

    with T.Kernel(T.ceildiv(tokens, tiles.m), across, threads=tiles.threads) as (block, y):
        T.use_swizzle(tiles.panel, order="column", enable=tiles.panel > 0)
        row, column = block * tiles.m, y * tiles.n
        wanted = T.alloc_fragment((tiles.m,), "int32")
        for i in T.Parallel(tiles.m):
            wanted[i] = T.clamp(targets[row + i], -1, classes) - column
        acc = _logits(x, weight, bias, tiles, softcap, row, column)
        top, sums, hit = fragments(3, (tiles.m,))
        picked = T.alloc_fragment((tiles.m, tiles.n), "float32")
        if column + tiles.n > classes:
            for i, j in T.Parallel(tiles.m, tiles.n):
                acc[i, j] = T.if_then_else(j < classes - column, acc[i, j], -math.inf)
        for i, j in T.Parallel(tiles.m, tiles.n):
            picked[i, j] = T.if_then_else(j == wanted[i], acc[i, j], 0.0)
        T.reduce_sum(picked, hit, dim=1)
        T.fill(top, LOWEST)
        T.reduce_max(acc, top, dim=1, clear=False)
        for i, j in T.Parallel(tiles.m, tiles.n):
            acc[i, j] = T.exp2((acc[i, j] - top[i]) * LOG2_E)
        T.reduce_sum(acc, sums, dim=1)
        for i in T.Parallel(tiles.m):
            partial[y, 0, row + i], partial[y, 1, row + i] = top[i], sums[i]
            if 0 <= wanted[i] < tiles.n:
                hits[row + i] = hit[i]

    with T.Kernel(T.ceildiv(tokens, _ROWS)) as block:
        tops, sums = fragments(2, (_COLUMNS, _ROWS))
        top, earlier, row_sum = fragments(3, (_ROWS,))
        row = block * _ROWS
        T.fill(top, LOWEST)
        T.clear(row_sum)
        for start in T.serial(0, across, _COLUMNS):
            for j, i in T.Parallel(_COLUMNS, _ROWS):
                tops[j, i] = partial[start + j, 0, row + i] if start + j < across else LOWEST
            T.copy(top, earlier)
            T.reduce_max(tops, top, dim=0, clear=False)
            for i in T.Parallel(_ROWS):
                row_sum[i] *= T.exp(earlier[i] - top[i])
            for j, i in T.Parallel(_COLUMNS, _ROWS):
                sums[j, i] = partial[start + j, 1, row + i] * T.exp(tops[j, i] - top[i])
            T.reduce_sum(sums, row_sum, dim=0, clear=False)
        for i in T.Parallel(_ROWS):
            target = targets[row + i]
            lse[row + i] = top[i] + T.log(row_sum[i])
            loss = top[i] - hits[row + i] + T.log(row_sum[i]) if 0 <= target < classes else math.nan
            losses[row + i] = 0.0 if target == ignore_index else loss

    with T.Kernel(1, threads=256):
        terms = T.alloc_fragment((2, _SUMMED_AT_ONCE), "float32")
        sums = T.alloc_shared((2,), "float32")
        T.clear(terms)
        for start in T.serial(0, tokens, _SUMMED_AT_ONCE):
            for n, i in T.Parallel(2, _SUMMED_AT_ONCE):
                counts = (start + i < tokens) & (targets[start + i] != ignore_index)
                terms[n, i] += T.Select(n == 0, losses[start + i], T.float32(counts))
        T.reduce_sum(terms, sums, dim=1)
        for i in T.Parallel(1):
            total[i], mean[i] = sums[0], T.ieee_fdiv(sums[0], sums[1])
    return losses, lse, total, mean


@tw.jit(pass_configs=FAST_MATH)
def logit_gradients(x, weight, bias, targets, lse, d_losses, *, tiles, softcap):
    """For some of the classes. `targets` count from the first of those."""
    named("linear_cross_entropy_backward", tiles.m, tiles.n, tiles.k)
    x, weight, bias, targets = _declared_layer(x, weight, bias, targets)
    tokens, classes = x.shape[0], weight.shape[0]
    lse, d_losses = declared(lse, "lse", (tokens,)), declared(d_losses, "d_losses", (tokens,))
    out = T.empty((tokens, T.align_up(classes, 8)), dtype=x.dtype)

    grid = T.ceildiv(tokens, tiles.m), T.ceildiv(classes, tiles.n)
    with T.Kernel(*grid, threads=tiles.threads) as (block, y):
        T.use_swizzle(tiles.panel, order="column", enable=tiles.panel > 0)
        row, column = block * tiles.m, y * tiles.n
        wanted, (offset, factor) = T.alloc_fragment((tiles.m,), "int32"), fragments(2, (tiles.m,))
        for i in T.Parallel(tiles.m):
            wanted[i] = T.clamp(targets[row + i], -1, classes) - column
            offset[i], factor[i] = lse[row + i], d_losses[row + i]
        acc = _logits(x, weight, bias, tiles, softcap, row, column)
        for i, j in T.Parallel(tiles.m, tiles.n):
            share = T.exp2((acc[i, j] - offset[i]) * LOG2_E)
            slope = factor[i] * T.if_then_else(j == wanted[i], share - 1, share)
            acc[i, j] = slope if softcap is None else slope * (1 - (acc[i, j] * (1 / softcap)) ** 2)
        T.copy(acc, out[row, column])
    return out
