"""The forward pass of attention."""

import math

import tilewright as tw
import tilewright.language as T

from .common import (
    FAST_MATH,
    LOWEST,
    SPARE_BLOCKS,
    allow_dependent_launch,
    declared,
    fragments,
    named,
)
from .fixed_softmax import PARTS, fixed_end, fixed_step
from .heads import Heads
from .masks import Sight, View, declared_masks, hide
from .online_softmax import beside_sink, softmax_end, softmax_step
from .scoring import Scoring, users_arrays

_CHECKED_TILES = 32
"""So many are looked over at once for rows that need the online softmax."""


def declared_heads(q, k, v, by_tokens):
    batch, heads, kv_heads = T.dynamic("batch, heads, kv_heads")
    queries, keys, size, value_size = T.dynamic("queries, keys, size, value_size")
    return (
        Heads.given(q, "q", (batch, heads, queries, size), by_tokens),
        Heads.given(k, "k", (batch, kv_heads, keys, size), by_tokens),
        Heads.given(v, "v", (batch, kv_heads, keys, value_size), by_tokens),
    )


@tw.jit(pass_configs=FAST_MATH)
def forward(
    q, k, v, bias, sinks, mask, offsets, key_offsets, lists, seed,
    array_0, array_1, array_2, array_3, scale, *, tiles, rules, by_tokens, keeps_sums,
    is_ragged, has_fixed_top,
):  # fmt: skip
    """With `keeps_sums` it also returns each row's log-sum-exp, and what `backward` needs of it.

    That is a score that none exceeds, and log2 of its denominator if that score's weight is 1.
    If it `has_fixed_top`, a second kernel repeats with the online softmax the rows that need it.
    """
    named("attention", tiles.m, tiles.n, tiles.width)
    q, k, v = declared_heads(q, k, v, by_tokens)
    (batch, heads, queries, _), (_, kv_heads, keys, value_size) = q.shape, v.shape
    scale: T.float32
    sinks = declared(sinks, "sinks", (heads,))
    arrays = users_arrays(array_0, array_1, array_2, array_3)
    scoring = Scoring(rules, scale, bias, seed, arrays)
    out = q.empty(value_size)
    if keeps_sums:
        lse = T.empty((batch, heads, queries), dtype="float32")
        log_sums = T.empty((batch, heads, queries, 2), dtype="float32")
    masks = declared_masks(mask, offsets, key_offsets, lists)
    sight = Sight(rules, queries, keys, *masks, arrays, is_ragged)

    grid = T.ceildiv(queries, tiles.m), heads, batch
    if has_fixed_top:
        has_failed = T.alloc_global((grid[0] * heads * batch, tiles.m), "int8")

    @T.macro
    def attend(x, h, b, is_fixed):
        q_tile = T.alloc_shared((tiles.m, tiles.width), q.dtype)
        k_tile = T.alloc_shared((tiles.n, tiles.width), q.dtype)
        v_tile = T.alloc_shared((tiles.n, tiles.value_width), q.dtype)
        scores = T.alloc_fragment((tiles.m, tiles.n), "float32")
        weights = T.alloc_fragment((tiles.m, tiles.n), q.dtype)
        acc = T.alloc_fragment((tiles.m, tiles.value_width), "float32")
        top, total, shrink = fragments(3, (tiles.m,))
        first, kv_head, work = x * tiles.m, h // (heads // kv_heads), (b * heads + h) * grid[0] + x
        view = View(sight, b, first, tiles.m, tiles.n)
        is_kept = scoring.dropper(b, h) if rules.dropout else None

        T.copy(q.window(b, h, first, q_tile), q_tile)
        T.clear(acc)
        totals = T.alloc_fragment((tiles.m, PARTS), "float32") if is_fixed else total
        T.clear(totals)
        T.fill(top, LOWEST)
        for step in T.Pipelined(*view.steps(h), num_stages=tiles.stages):
            key = view.tile(h, step) * tiles.n
            T.copy(k.window(b, kv_head, key, k_tile), k_tile)
            T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True)
            if not scoring.is_plain:
                added = scoring.bias_tile(b, h, first, key, tiles)
                for i, j in T.Parallel(tiles.m, tiles.n):
                    position = b, h, first + i, key + j
                    scores[i, j] = scoring.score(scores[i, j], position, added(i, j))
            hide(scores, view, h, step)
            if is_fixed:
                fixed_step(scores, scoring.log2_scale, top, totals, view.may_be_first(h, step))
            else:
                softmax_step(scores, scoring.log2_scale, top, total, shrink, q.dtype)
            if rules.dropout:
                for i, j in T.Parallel(tiles.m, tiles.n):
                    scores[i, j] = T.if_then_else(is_kept(first + i, key + j), scores[i, j], 0.0)
            T.copy(scores, weights)
            if not is_fixed:
                for i, j in T.Parallel(tiles.m, tiles.value_width):
                    acc[i, j] *= shrink[i]
            T.copy(v.window(b, kv_head, key, v_tile), v_tile)
            T.gemm(weights, v_tile, acc)

        if is_fixed:
            fixed_end(scoring.log2_scale, top, totals, total, shrink, acc, has_failed[work, :])
        else:
            softmax_end(scoring.log2_scale, top, total, shrink, q.dtype)
        is_repeat = has_fixed_top and not is_fixed
        sink = None if sinks is None else T.float32(sinks[h])
        for i in T.Parallel(tiles.m):
            share, row_lse, log_total = beside_sink(top[i], total[i], scoring.log2_scale, sink)
            shrink[i] *= share / (1 - rules.dropout)
            if keeps_sums and (not is_repeat or has_failed[work, i]):
                lse[b, h, first + i] = row_lse
                log_sums[b, h, first + i, 0] = top[i]
                log_sums[b, h, first + i, 1] = T.if_then_else(total[i] == 0, math.inf, log_total)
        # A row's bits do not depend on whether its neighbours failed.
        for i, j in T.Parallel(tiles.m, tiles.value_width):
            if not is_repeat or has_failed[work, i]:
                out[b, h, first + i, j] = acc[i, j] * shrink[i]

    with T.Kernel(*grid, threads=tiles.threads) as (x, h, b):
        attend(x, h, b, has_fixed_top)

    if has_fixed_top:
        count = has_failed.shape[0]
        with T.Kernel(T.min(count, SPARE_BLOCKS), threads=tiles.threads) as block:
            allow_dependent_launch()
            by_row = T.alloc_fragment((_CHECKED_TILES, tiles.m), "int32")
            by_tile = T.alloc_shared((_CHECKED_TILES,), "int32")
            for start in T.serial(block, count, SPARE_BLOCKS * _CHECKED_TILES):
                for n, i in T.Parallel(*by_row.shape):
                    by_row[n, i] = has_failed[start + n * SPARE_BLOCKS, i]
                T.reduce_max(by_row, by_tile, dim=1)
                for n in T.serial(_CHECKED_TILES):
                    if by_tile[n]:
                        head, x = divmod(start + n * SPARE_BLOCKS, grid[0])
                        attend(x, head % heads, head // heads, is_fixed=False)
    return (out.tensor, lse, log_sums) if keeps_sums else out.tensor
