"""Attention of a few queries to many keys, which are split among blocks."""

import tilewright as tw
import tilewright.language as T

from .common import (
    FAST_MATH,
    LOG2_E,
    LOWEST,
    allow_dependent_launch,
    softmax_end,
    softmax_step,
    strided,
)

MAX_SPLITS = 256
_SPLITS_AT_ONCE = 16


@tw.jit(pass_configs=FAST_MATH)
def decode(q, k, v, lengths, scale, splits, *, tiles, causal, latent_size=None):
    """A tile's rows are the queries of all heads that share keys, so those are read only once.

    Without `v`, the values are the first `latent_size` entries of the keys. Tiles of keys are
    counted back from a sequence's end, so whatever the cache holds beyond it is never read.
    """
    batch, heads, kv_heads, queries, keys, size = T.dynamic(
        "batch, heads, kv_heads, queries, keys, size"
    )
    q: strided("q", (batch, heads, queries, size), q.dtype)
    k: strided("k", (batch, kv_heads, keys, size), q.dtype)
    if v is not None:
        v: strided("v", (batch, kv_heads, keys, size), q.dtype)
    if lengths is not None:
        lengths: T.StridedTensor((batch,), (T.dynamic("lengths_stride"),), lengths.dtype)
    scale: T.float32
    splits: T.int32
    width, group = latent_size or tiles.k, heads // kv_heads
    rows = group * queries
    row_tiles = T.ceildiv(rows, tiles.m)
    out = T.empty((batch, heads, queries, latent_size or size), dtype=q.dtype)
    partial = T.alloc_global((batch, kv_heads, splits, rows, width), "float32")
    # For each row, the greatest score of each split, and then the sum of its weights.
    statistics = T.alloc_global((batch, kv_heads, rows, 2, MAX_SPLITS), "float32")

    with T.Kernel(row_tiles * splits, kv_heads, batch, threads=tiles.threads) as (x, g, b):
        allow_dependent_launch()
        q_tile = T.alloc_shared((tiles.m, tiles.k), q.dtype)
        k_tile = T.alloc_shared((tiles.n, tiles.k), q.dtype)
        scores = T.alloc_fragment((tiles.m, tiles.n), "float32")
        weights = T.alloc_fragment((tiles.m, tiles.n), q.dtype)
        acc = T.alloc_fragment((tiles.m, width), "float32")
        top = T.alloc_fragment((tiles.m,), "float32")
        total = T.alloc_fragment((tiles.m,), "float32")
        shrink = T.alloc_fragment((tiles.m,), "float32")
        last_seen = T.alloc_fragment((tiles.m,), "int32")
        # A product of sizes may wrap for all the compiler knows, and TMA stores need signs.
        split, row_tile = divmod(x, T.max(row_tiles, 1))
        first = row_tile * tiles.m
        length = keys if lengths is None else T.int32(T.clamp(lengths[b], 0, keys))
        steps = T.ceildiv(length, tiles.n)
        share = T.ceildiv(steps, splits)

        for i, j in T.Parallel(tiles.m, tiles.k):
            member, query = (first + i) // queries, (first + i) % queries
            q_tile[i, j] = q[b, g * group + member, query, j] if member < group else 0
        for i in T.Parallel(tiles.m):
            last_seen[i] = length - queries + (first + i) % queries
        T.clear(acc)
        T.clear(total)
        T.fill(top, LOWEST)
        for step in T.Pipelined(
            split * share, T.min((split + 1) * share, steps), num_stages=tiles.stages
        ):
            key = length - (steps - step) * tiles.n
            T.copy(k[b, g, key, 0], k_tile)
            T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(tiles.m, tiles.n):
                is_seen = 0 <= key + j <= last_seen[i] if causal else key + j >= 0
                scores[i, j] = T.if_then_else(is_seen, scores[i, j], -T.infinity("float32"))
            softmax_step(scores, scale * LOG2_E, top, total, shrink, q.dtype)
            T.copy(scores, weights)
            for i, j in T.Parallel(tiles.m, width):
                acc[i, j] *= shrink[i]
            if v is None:
                T.gemm(weights, k_tile[:, :width], acc)
            else:
                v_tile = T.alloc_shared((tiles.n, width), q.dtype)
                T.copy(v[b, g, key, 0], v_tile)
                T.gemm(weights, v_tile, acc)

        softmax_end(scale * LOG2_E, top, total, shrink, q.dtype)
        for i, j in T.Parallel(tiles.m, width):
            acc[i, j] *= shrink[i]
        T.copy(acc, partial[b, g, split, first, 0])
        for i in T.Parallel(tiles.m):
            statistics[b, g, first + i, 0, split] = top[i]
            statistics[b, g, first + i, 1, split] = total[i]

    with T.Kernel(rows, kv_heads, batch, threads=128) as (row, g, b):
        allow_dependent_launch()
        T.annotate_min_blocks_per_sm(4)
        tops = T.alloc_fragment((1, MAX_SPLITS), "float32")
        sums = T.alloc_fragment((1, MAX_SPLITS), "float32")
        top = T.alloc_fragment((1,), "float32")
        total = T.alloc_fragment((1,), "float32")
        shares = T.alloc_shared((MAX_SPLITS,), "float32")
        terms = T.alloc_fragment((_SPLITS_AT_ONCE, width), "float32")
        merged = T.alloc_fragment((width,), "float32")

        for i, s in T.Parallel(1, MAX_SPLITS):
            tops[i, s] = statistics[b, g, row, 0, s] if s < splits else LOWEST
            sums[i, s] = statistics[b, g, row, 1, s] if s < splits else 0.0
        T.reduce_max(tops, top, dim=1)
        for i, s in T.Parallel(1, MAX_SPLITS):
            sums[i, s] *= T.exp2((tops[i, s] - top[i]) * (scale * LOG2_E))
        T.reduce_sum(sums, total, dim=1)
        for i, s in T.Parallel(1, MAX_SPLITS):
            shares[s] = T.if_then_else(total[i] == 0, 0.0, sums[i, s] / total[i])
        T.clear(terms)
        for start in T.serial(0, splits, _SPLITS_AT_ONCE):
            for s, j in T.Parallel(_SPLITS_AT_ONCE, width):
                terms[s, j] += shares[start + s] * partial[b, g, start + s, row, j]
        T.reduce_sum(terms, merged, dim=0)
        T.copy(merged, out[b, g * group + row // queries, row % queries, 0])
    return out
