"""Attention and its gradients, on tensors of (batch, heads, length, size).

Tiles are `tiles.k` wide, which may exceed the head size: loads fill the rest with zeros. Under a
causal mask the last query sees the last key.
"""

import tilewright as tw
import tilewright.language as T

from .common import FAST_MATH, LOG2_E, LOWEST, softmax_end, softmax_step, strided

_STEEP_BLOCKS = 128
"""So few that they start at once, since they seldom have anything to do."""
_ALL_THE_WEIGHT = 1 - 2**-18


@tw.jit(pass_configs=FAST_MATH)
def forward(q, k, v, scale, *, tiles, causal, keeps_sums=False):
    """With `keeps_sums` it also returns what `backward` needs of each softmax.

    That is its greatest score, and log2 of its denominator if that score's weight is 1.
    """
    batch, heads, kv_heads, queries, keys, size = T.dynamic(
        "batch, heads, kv_heads, queries, keys, size"
    )
    q: strided("q", (batch, heads, queries, size), q.dtype)
    k: strided("k", (batch, kv_heads, keys, size), q.dtype)
    v: strided("v", (batch, kv_heads, keys, size), q.dtype)
    scale: T.float32
    out = T.empty((batch, heads, queries, size), dtype=q.dtype)
    if keeps_sums:
        log_sums = T.empty((batch, heads, queries, 2), dtype="float32")

    with T.Kernel(T.ceildiv(queries, tiles.m), heads, batch, threads=tiles.threads) as (x, h, b):
        T.use_swizzle(tiles.panel, enable=tiles.panel > 0)
        q_tile = T.alloc_shared((tiles.m, tiles.k), q.dtype)
        k_tile = T.alloc_shared((tiles.n, tiles.k), q.dtype)
        v_tile = T.alloc_shared((tiles.n, tiles.k), q.dtype)
        scores = T.alloc_fragment((tiles.m, tiles.n), "float32")
        weights = T.alloc_fragment((tiles.m, tiles.n), q.dtype)
        acc = T.alloc_fragment((tiles.m, tiles.k), "float32")
        top = T.alloc_fragment((tiles.m,), "float32")
        total = T.alloc_fragment((tiles.m,), "float32")
        shrink = T.alloc_fragment((tiles.m,), "float32")
        first, kv_head = x * tiles.m, h // (heads // kv_heads)
        diagonal = first + keys - queries
        seen = T.min(diagonal + tiles.m, keys) if causal else keys

        T.copy(q[b, h, first, 0], q_tile)
        T.clear(acc)
        T.clear(total)
        T.fill(top, LOWEST)
        for step in T.Pipelined(T.ceildiv(seen, tiles.n), num_stages=tiles.stages):
            key = step * tiles.n
            T.copy(k[b, kv_head, key, 0], k_tile)
            T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(tiles.m, tiles.n):
                is_seen = key + j <= diagonal + i if causal else key + j < keys
                scores[i, j] = T.if_then_else(is_seen, scores[i, j], -T.infinity("float32"))
            softmax_step(scores, scale * LOG2_E, top, total, shrink, q.dtype)
            T.copy(scores, weights)
            for i, j in T.Parallel(tiles.m, tiles.k):
                acc[i, j] *= shrink[i]
            T.copy(v[b, kv_head, key, 0], v_tile)
            T.gemm(weights, v_tile, acc)

        softmax_end(scale * LOG2_E, top, total, shrink, q.dtype)
        for i, j in T.Parallel(tiles.m, tiles.k):
            acc[i, j] *= shrink[i]
        T.copy(acc, out[b, h, first, 0])
        if keeps_sums:
            for i in T.Parallel(tiles.m):
                log_sums[b, h, first + i, 0] = top[i]
                log_sums[b, h, first + i, 1] = T.log2(total[i])
    return (out, log_sums) if keeps_sums else out


@tw.jit(pass_configs=FAST_MATH)
def backward(q, k, v, out, log_sums, d_out, scale, *, tiles, group, causal, is_ragged):
    """The gradients of q, k and v. `group` is `heads / kv_heads`.

    A block owns a tile of keys, and works on transposed scores so that they can stay in registers
    as the left operand of its products. Blocks add their shares of q's gradient atomically.
    `is_ragged` says that the last tile of keys may be partial. Steep rows, which need more work
    for each score, are left to a kernel of their own.
    """
    batch, heads, kv_heads, queries, keys, size = T.dynamic(
        "batch, heads, kv_heads, queries, keys, size"
    )
    dtype = q.dtype
    q: strided("q", (batch, heads, queries, size), dtype)
    k: strided("k", (batch, kv_heads, keys, size), dtype)
    v: strided("v", (batch, kv_heads, keys, size), dtype)
    out: strided("out", (batch, heads, queries, size), dtype)
    log_sums: T.Tensor((batch, heads, queries, 2), "float32")
    d_out: strided("d_out", (batch, heads, queries, size), dtype)
    scale: T.float32
    d_q = T.empty((batch, heads, queries, size), dtype=dtype)
    d_k = T.empty((batch, kv_heads, keys, size), dtype=dtype)
    d_v = T.empty((batch, kv_heads, keys, size), dtype=dtype)
    query_tiles = T.ceildiv(queries, tiles.m)
    d_q_sum = T.alloc_global((batch, heads, queries, tiles.k), "float32")
    # For each query, what to take from its scaled scores, and the dot product of `out` and `d_out`.
    statistics = T.alloc_global((batch, heads, query_tiles, 2 * tiles.m), "float32")
    has_steep_rows = T.zeros(1, "int32")
    key_tiles = T.ceildiv(keys, tiles.n)

    @T.macro
    def gradients(x, g, b, is_for_steep_rows):
        k_tile = T.alloc_shared((tiles.n, tiles.k), dtype)
        v_tile = T.alloc_shared((tiles.n, tiles.k), dtype)
        q_tile = T.alloc_shared((tiles.m, tiles.k), dtype)
        d_out_tile = T.alloc_shared((tiles.m, tiles.k), dtype)
        known = T.alloc_shared((2 * tiles.m,), "float32")
        d_scores_tile = T.alloc_shared((tiles.n, tiles.m), dtype)
        scores = T.alloc_fragment((tiles.n, tiles.m), "float32")
        d_weights = T.alloc_fragment((tiles.n, tiles.m), "float32")
        # With fewer than 64 keys for each warpgroup, several need the same left operands.
        are_shared = tiles.n * 2 < tiles.threads
        weights = (T.alloc_shared if are_shared else T.alloc_fragment)((tiles.n, tiles.m), dtype)
        d_scores = T.alloc_fragment((tiles.n, tiles.m), dtype)
        d_q_acc = T.alloc_fragment((tiles.m, tiles.k), "float32")
        d_k_acc = T.alloc_fragment((tiles.n, tiles.k), "float32")
        d_v_acc = T.alloc_fragment((tiles.n, tiles.k), "float32")
        key = x * tiles.n
        diagonal = key + queries - keys
        start = T.max(diagonal, 0) // tiles.m if causal else 0

        T.copy(k[b, g, key, 0], k_tile)
        T.copy(v[b, g, key, 0], v_tile)
        T.clear(d_k_acc)
        T.clear(d_v_acc)
        for member in T.serial(group):
            h = g * group + member
            stages = 0 if is_for_steep_rows else tiles.stages
            for step in T.Pipelined(start, query_tiles, num_stages=stages):
                first = step * tiles.m
                T.copy(q[b, h, first, 0], q_tile)
                T.copy(statistics[b, h, step, :], known)
                if is_for_steep_rows:
                    steep = T.alloc_shared((tiles.m, 2), "float32")
                    for j in T.Parallel(tiles.m):
                        steep[j, 0] = log_sums[b, h, first + j, 0]
                        log_sum = log_sums[b, h, first + j, 1]
                        steep[j, 1] = log_sum if T.isinf(known[j]) else T.infinity("float32")
                T.gemm(k_tile, q_tile, scores, transpose_B=True, clear_accum=True)
                T.copy(d_out[b, h, first, 0], d_out_tile)
                T.gemm(v_tile, d_out_tile, d_weights, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(tiles.n, tiles.m):
                    if is_for_steep_rows:
                        below = T.min(scores[i, j] - steep[j, 0], 0)
                        weight = T.exp2(below * (scale * LOG2_E) - steep[j, 1])
                    else:
                        weight = T.exp2(T.fma(scores[i, j], scale * LOG2_E, -known[j]))
                    if causal:
                        weight = T.if_then_else(diagonal + i <= first + j, weight, 0.0)
                    elif is_ragged:
                        weight = T.if_then_else(key + i < keys, weight, 0.0)
                    scores[i, j] = weight
                for i, j in T.Parallel(tiles.n, tiles.m):
                    d_score = scores[i, j] * (d_weights[i, j] - known[tiles.m + j])
                    if is_for_steep_rows:
                        # With all the weight on one key it is only rounding, which `scale` swells.
                        d_score = T.if_then_else(scores[i, j] > _ALL_THE_WEIGHT, 0.0, d_score)
                    d_scores[i, j] = d_score
                T.copy(scores, weights)
                T.copy(d_scores, d_scores_tile)
                T.gemm(weights, d_out_tile, d_v_acc)
                T.gemm(d_scores_tile, k_tile, d_q_acc, transpose_A=True, clear_accum=True)
                T.gemm(d_scores_tile if are_shared else d_scores, q_tile, d_k_acc)
                T.atomic_add(d_q_sum[b, h, first, 0], d_q_acc)

        for i, j in T.Parallel(tiles.n, tiles.k):
            d_k_acc[i, j] *= scale
        if is_for_steep_rows:
            T.atomic_add(d_v[b, g, key, 0], d_v_acc)
            T.atomic_add(d_k[b, g, key, 0], d_k_acc)
        else:
            T.copy(d_v_acc, d_v[b, g, key, 0])
            T.copy(d_k_acc, d_k[b, g, key, 0])

    prepare(out, d_out, log_sums, scale * LOG2_E, statistics, has_steep_rows, d_q_sum, tiles)
    with T.Kernel(key_tiles, kv_heads, batch, threads=tiles.threads) as (x, g, b):
        T.use_swizzle(tiles.panel, enable=tiles.panel > 0)
        gradients(x, g, b, False)

    count = key_tiles * kv_heads * batch
    with T.Kernel(T.min(count, _STEEP_BLOCKS), threads=tiles.threads) as block:
        for work in T.serial(block, count * has_steep_rows[0], _STEEP_BLOCKS):
            head, x = divmod(work, key_tiles)
            gradients(x, head % kv_heads, head // kv_heads, True)

    with T.Kernel(query_tiles, heads, batch, threads=256) as (x, h, b):
        for i, j in T.Parallel(tiles.m, tiles.k):
            d_q[b, h, x * tiles.m + i, j] = d_q_sum[b, h, x * tiles.m + i, j] * scale
    return d_q, d_k, d_v


@T.macro
def prepare(out, d_out, log_sums, scale, statistics, has_steep_rows, d_q_sum, tiles):
    batch, heads, query_tiles, _ = statistics.shape
    with T.Kernel(query_tiles, heads, batch, threads=256) as (x, h, b):
        products = T.alloc_fragment((tiles.m, tiles.k), "float32")
        dots = T.alloc_fragment((tiles.m,), "float32")
        first = x * tiles.m
        for i, j in T.Parallel(tiles.m, tiles.k):
            products[i, j] = T.float32(out[b, h, first + i, j]) * d_out[b, h, first + i, j]
        T.reduce_sum(products, dots, dim=1)
        for i in T.Parallel(tiles.m):
            scaled_top = log_sums[b, h, first + i, 0] * scale
            # Beside a steep row's, the logarithm has too few digits. Infinity gives it no weight.
            is_steep = T.abs(scaled_top) > 8192
            offset = scaled_top + log_sums[b, h, first + i, 1]
            statistics[b, h, x, i] = T.infinity("float32") if is_steep else offset
            if is_steep:
                T.atomic_max(has_steep_rows[0], 1)
            statistics[b, h, x, tiles.m + i] = dots[i]
        T.clear(d_q_sum[b, h, first : first + tiles.m, :])
