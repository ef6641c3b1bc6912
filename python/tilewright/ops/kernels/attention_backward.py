"""The gradients of attention.

A block owns a tile of keys, and works on transposed scores so that they can stay in registers as
the left operand of its products. Blocks add their shares of q's gradient atomically.

Integer sums do not depend on their order, so a deterministic call adds those shares in fixed point.
Each row gets its unit from a bound on its gradient. Where that leaves a tile of queries too few
digits, one block computes it again in float32.
"""

import math

import tilewright as tw
import tilewright.language as T

from .attention import declared_heads
from .common import FAST_MATH, SPARE_BLOCKS, STEEP, broadcast, declared, fragments, named, sizes_of
from .heads import Heads
from .masks import Sight, View, declared_masks, hide, longest_first
from .scoring import Scoring, users_arrays

_SECTION_BLOCKS = 512
"""Blocks of uneven length run in sections of about four waves, the longest of each first."""
_ALL_THE_WEIGHT = 1 - 2**-18
_FULL_SCALE, _ENOUGH_UNITS = 2.0**30, 2.0**12
"""What a row's bound becomes in fixed point, and what a tile's greatest sum should reach."""
_STEEP_ROWS, _COARSE = 0, 1
"""Flags that say whether any rows, or any tiles in fixed point, need a kernel of their own."""
_DOT, _UNITS = 1, 2
"""For each query: what to take from its scaled scores and from the gradients of its weights, and
how many fixed-point units make one."""


@tw.jit(pass_configs=FAST_MATH)
def backward(
    q, k, v, bias, mask, offsets, key_offsets, lists, key_lists, seed,
    array_0, array_1, array_2, array_3, out, log_sums, d_out, d_lse, d_bias, scale,
    *, tiles, rules, by_tokens, group, has_lists_by_head, is_ragged, is_deterministic,
):  # fmt: skip
    """Gives the gradients of q, k and v, and each row's dot product of weights and their gradients.

    It adds to `d_bias`. `group` is `heads / kv_heads`, and `is_ragged` says that the last tile of
    keys may be partial.
    """
    named("attention_backward", tiles.m, tiles.n, tiles.width)
    q, k, v = declared_heads(q, k, v, by_tokens)
    (batch, heads, queries, _), (_, kv_heads, keys, value_size) = q.shape, v.shape
    scale: T.float32
    out = Heads.given(out, "out", (batch, heads, queries, value_size), by_tokens)
    d_out = Heads.given(d_out, "d_out", out.shape, by_tokens)
    log_sums: T.Tensor((batch, heads, queries, 2), "float32")
    d_lse = declared(d_lse, "d_lse", (batch, heads, queries))
    d_bias = declared(d_bias, "d_bias", sizes_of("d_bias", 4))
    arrays = users_arrays(array_0, array_1, array_2, array_3)
    scoring = Scoring(rules, scale, bias, seed, arrays)
    mask, offsets, lists, key_lists = declared_masks(mask, offsets, key_offsets, lists, key_lists)
    d_q, d_k, d_v = q.empty(), k.empty(), v.empty()
    dots = T.empty((batch, heads, queries), dtype="float32")

    dtype, m, n = q.dtype, tiles.m, tiles.n
    query_tiles, key_tiles = T.ceildiv(queries, m), T.ceildiv(keys, n)
    # No bound is known on the slope of a user's function.
    sum_type = "float32" if not is_deterministic else None if rules.score else "int32"
    is_fixed, d_q_shape = sum_type == "int32", (m, tiles.width)
    d_q_sum = T.alloc_global((batch, heads, query_tiles, *d_q_shape), sum_type or "float32")
    statistics = T.alloc_global((batch, heads, query_tiles, (2 + is_fixed) * m), "float32")
    seldom = T.zeros(2, "int32")
    needs_float = T.alloc_global((batch, heads, query_tiles), "int32")
    sight = Sight(rules, queries, keys, mask, offsets, key_lists, arrays, is_ragged, from_keys=True)

    @T.macro
    def score_gradients(b, h, x, key, k_tile, v_tile, rows, hide_unseen):
        """For a tile of queries, transposed: the weights, and the gradients of the products.

        `rows` is "usual", "steep" or "all". The others get no weight.
        """
        q_tile = T.alloc_shared((m, tiles.width), dtype)
        d_out_tile = T.alloc_shared((m, tiles.value_width), dtype)
        known = T.alloc_shared((statistics.shape[3],), "float32")
        scores, d_weights, slopes = fragments(3, (n, m))
        d_scores, first = T.alloc_fragment((n, m), dtype), x * m
        T.copy(q.window(b, h, first, q_tile), q_tile)
        T.copy(statistics[b, h, x, :], known)
        if rows != "usual":
            exact = T.alloc_shared((m, 2), "float32")
            for j in T.Parallel(m):
                is_wanted = T.isinf(known[j]) if rows == "steep" else True
                exact[j, 0] = log_sums[b, h, first + j, 0]
                log_sum = log_sums[b, h, first + j, 1]
                exact[j, 1] = log_sum if is_wanted & (first + j < queries) else math.inf
        T.gemm(k_tile, q_tile, scores, transpose_B=True, clear_accum=True)
        T.copy(d_out.window(b, h, first, d_out_tile), d_out_tile)
        T.gemm(v_tile, d_out_tile, d_weights, transpose_B=True, clear_accum=True)
        has_slopes = rules.softcap is not None or rules.score is not None
        if not scoring.is_plain:
            added = scoring.bias_tile(b, h, first, key, tiles)
            for i, j in T.Parallel(n, m):
                position = b, h, first + j, key + i
                scores[i, j], slope = scoring.score_and_slope(scores[i, j], position, added(j, i))
                if rules.score is not None:
                    scores[i, j] = T.if_then_else(first + j < queries, scores[i, j], 0.0)
                if has_slopes:
                    slopes[i, j] = slope
        hide_unseen(scores)
        for i, j in T.Parallel(n, m):
            if rows == "usual":
                scores[i, j] = T.exp2(T.fma(scores[i, j], scoring.log2_scale, -known[j]))
            else:
                below = T.min(scores[i, j] - exact[j, 0], 0)
                scores[i, j] = T.exp2(below * scoring.log2_scale - exact[j, 1])
        is_kept = scoring.dropper(b, h) if rules.dropout else None
        for i, j in T.Parallel(n, m):
            weight, d_weight = scores[i, j], d_weights[i, j]
            if rules.dropout:
                kept = T.if_then_else(is_kept(first + j, key + i), 1 / (1 - rules.dropout), 0.0)
                scores[i, j], d_weight = weight * kept, d_weight * kept
            d_score = weight * (d_weight - known[_DOT * m + j])
            if rows != "usual":
                # With all the weight on one key it is only rounding, which `scale` swells.
                rest = 0.0 if d_lse is None else d_lse[b, h, first + j]
                d_score = T.if_then_else(weight > _ALL_THE_WEIGHT, rest, d_score)
            if d_bias is not None and rows != "all":
                T.atomic_add(d_bias[(*broadcast(d_bias, b, h, first + j), key + i)], d_score)
            if rules.score is not None:  # Its slope may be anything where there is no weight.
                d_score = T.if_then_else(weight == 0, 0.0, d_score * slopes[i, j])
            elif has_slopes:
                d_score *= slopes[i, j]
            d_scores[i, j] = d_score
        return scores, d_scores, q_tile, d_out_tile, known

    def place(i, j):
        """Where a tile of float sums has an entry: a warp of an MMA then adds to whole lines."""
        quad = (i // 16 * (tiles.width // 8) + j // 8) * 32 + i % 8 * 4 + j % 8 // 2
        return divmod(quad * 4 + i % 16 // 8 * 2 + j % 2, tiles.width)

    @T.macro
    def by_keys(x, g, b, rows):
        k_tile = T.alloc_shared((n, tiles.width), dtype)
        v_tile = T.alloc_shared((n, tiles.value_width), dtype)
        d_scores_tile = T.alloc_shared((n, m), dtype)
        # With fewer than 64 keys for each warpgroup, several need the same left operands.
        are_shared = n * 2 < tiles.threads
        weights = (T.alloc_shared if are_shared else T.alloc_fragment)((n, m), dtype)
        d_q_acc = T.alloc_fragment(d_q_shape, "float32")
        d_k_acc = T.alloc_fragment((n, tiles.width), "float32")
        d_v_acc = T.alloc_fragment((n, tiles.value_width), "float32")
        key, adds_d_q = x * n, not is_deterministic or (is_fixed and rows == "usual")
        view = View(sight, b, key, n, m)

        T.copy(k.window(b, g, key, k_tile), k_tile)
        T.copy(v.window(b, g, key, v_tile), v_tile)
        T.clear(d_k_acc)
        T.clear(d_v_acc)
        members = 1 if has_lists_by_head else group
        for lap in T.serial(group // members):
            start, stop = view.steps(g * group + lap)
            stages = tiles.stages if rows == "usual" else 0
            for turn in T.Pipelined(T.max(stop - start, 0) * members, num_stages=stages):
                # Blocks that run together find their queries and sums in L2: all start from the
                # last query if that is common to them, and else are only a few tiles apart.
                if view.is_plain and rules.before is None:
                    ahead, member = divmod(turn, members)
                    descends = rules.after is not None and 2 * x < key_tiles
                    step = T.Select(descends, stop - 1 - ahead, start + ahead)
                else:
                    member, ahead = divmod(turn, T.max(stop - start, 1))
                    step = start + ahead
                h = g * group + lap + member
                y = view.tile(h, step)
                scores, d_scores, q_tile, d_out_tile, known = score_gradients(
                    b, h, y, key, k_tile, v_tile, rows, lambda tile: hide(tile, view, h, step)
                )
                T.copy(scores, weights)
                if adds_d_q or are_shared:
                    T.copy(d_scores, d_scores_tile)
                # This product is first, so that the others run while its result is added.
                if adds_d_q:
                    T.gemm(d_scores_tile, k_tile, d_q_acc, transpose_A=True, clear_accum=True)
                T.gemm(weights, d_out_tile, d_v_acc)
                if adds_d_q and is_fixed:
                    units = T.alloc_fragment(d_q_shape, "int32")
                    for i, j in T.Parallel(*d_q_shape):
                        units[i, j] = T.round(d_q_acc[i, j] * known[_UNITS * m + i])
                elif adds_d_q:
                    for i, j in T.Parallel(*d_q_shape):
                        T.atomic_add(d_q_sum[(b, h, y, *place(i, j))], d_q_acc[i, j])
                T.gemm(d_scores_tile if are_shared else d_scores, q_tile, d_k_acc)
                if adds_d_q and is_fixed:
                    T.atomic_add(d_q_sum[b, h, y, :, :], units)

        for i, j in T.Parallel(n, tiles.width):
            d_k_acc[i, j] *= scale
        for result, acc in ((d_v, d_v_acc), (d_k, d_k_acc)):
            if rows == "usual":
                T.copy(acc, result.window(b, g, key, acc))
            else:
                T.atomic_add(result.window(b, g, key, acc), acc)

    @T.macro
    def by_queries(x, h, b, forward_sight):
        k_tile = T.alloc_shared((n, tiles.width), dtype)
        v_tile = T.alloc_shared((n, tiles.value_width), dtype)
        d_scores_tile = T.alloc_shared((n, m), dtype)
        acc = T.alloc_fragment(d_q_shape, "float32")
        view = View(forward_sight, b, x * m, m, n)
        T.clear(acc)
        for step in T.serial(*view.steps(h)):
            key = view.tile(h, step) * n
            T.copy(k.window(b, h // group, key, k_tile), k_tile)
            T.copy(v.window(b, h // group, key, v_tile), v_tile)
            d_scores = score_gradients(
                b, h, x, key, k_tile, v_tile, "all", lambda tile: hide(tile, view, h, step, True)
            )[1]
            T.copy(d_scores, d_scores_tile)
            T.gemm(d_scores_tile, k_tile, acc, transpose_A=True)
        for i, j in T.Parallel(m, tiles.width):
            d_q[b, h, x * m + i, j] = acc[i, j] * scale

    if is_fixed:
        greatest = _greatest(k, v, tiles)

    with T.Kernel(query_tiles, heads, batch, threads=256) as (x, h, b):
        products = T.alloc_fragment((m, tiles.value_width), "float32")
        sums, norms = fragments(2, (m,))
        first = x * m
        for i, j in T.Parallel(m, tiles.value_width):
            products[i, j] = T.float32(out[b, h, first + i, j]) * d_out[b, h, first + i, j]
        T.reduce_sum(products, sums, dim=1)
        if is_fixed:
            for i, j in T.Parallel(m, tiles.value_width):
                products[i, j] = T.float32(d_out[b, h, first + i, j]) ** 2
            T.reduce_sum(products, norms, dim=1)
        for i in T.Parallel(m):
            scaled_top = log_sums[b, h, first + i, 0] * scoring.log2_scale
            log_sum = log_sums[b, h, first + i, 1]
            is_empty = T.isinf(log_sum) | (first + i >= queries)
            is_steep = (T.abs(scaled_top) > STEEP) & ~is_empty
            # Infinity gives a row no weight.
            statistics[b, h, x, i] = math.inf if is_steep | is_empty else scaled_top + log_sum
            if is_steep:
                T.atomic_max(seldom[_STEEP_ROWS], 1)
            dot = sums[i] if d_lse is None else sums[i] - d_lse[b, h, first + i]
            statistics[b, h, x, _DOT * m + i] = dots[b, h, first + i] = dot
            if is_fixed:
                key_entry, value_square = (greatest[b, h // group, n] for n in range(2))
                d_weight = T.sqrt(norms[i]) * T.sqrt(value_square) / (1 - rules.dropout)
                bound = (d_weight + T.abs(dot)) * key_entry
                has_underflowed = (d_weight < 1e-15) & (dot != 0)
                statistics[b, h, x, _UNITS * m + i] = 0 if has_underflowed else _FULL_SCALE / bound
        T.clear(d_q_sum[b, h, x, :, :])

    if key_lists is None and offsets[0] is None:
        with T.Kernel(key_tiles, kv_heads, batch, threads=tiles.threads) as (x, g, b):
            by_keys(x, g, b, "usual")
    else:
        order, all_heads = longest_first(sight, batch, kv_heads, group, n, m), kv_heads * batch
        sections = T.max(key_tiles * all_heads // _SECTION_BLOCKS, 1)
        width = T.max(T.ceildiv(all_heads, sections), 1)
        grid = width, key_tiles, T.ceildiv(all_heads, width)
        with T.Kernel(*grid, threads=tiles.threads) as (head, rank, section):
            b, g = divmod(section * width + head, T.max(kv_heads, 1))
            if b < batch:
                by_keys(T.clamp(order[b, g, rank], 0, key_tiles - 1), g, b, "usual")

    count = key_tiles * kv_heads * batch
    with T.Kernel(T.min(count, SPARE_BLOCKS), threads=tiles.threads) as block:
        for work in T.serial(block, count * seldom[_STEEP_ROWS], SPARE_BLOCKS):
            head, x = divmod(work, key_tiles)
            by_keys(x, head % kv_heads, head // kv_heads, "steep")

    if sum_type is not None:
        with T.Kernel(query_tiles, heads, batch, threads=256) as (x, h, b):
            sums = T.alloc_fragment(d_q_shape, "float32")
            for i, j in T.Parallel(*d_q_shape):
                sums[i, j] = d_q_sum[(b, h, x, *((i, j) if is_fixed else place(i, j)))]
            for i, j in T.Parallel(m, tiles.width):
                units = statistics[b, h, x, _UNITS * m + i] if is_fixed else 1.0
                d_q[b, h, x * m + i, j] = sums[i, j] * (scale / units)
            if is_fixed:
                peaks, peak = T.alloc_fragment((m,), "float32"), T.alloc_fragment((1,), "float32")
                T.reduce_absmax(sums, peaks, dim=1)
                T.reduce_max(peaks, peak, dim=0)
                faults, fault = T.alloc_fragment((m,), "int32"), T.alloc_fragment((1,), "int32")
                for i in T.Parallel(m):
                    units = statistics[b, h, x, _UNITS * m + i]
                    is_coarse = peak[0] < _ENOUGH_UNITS * T.sqrt(T.float32(key_tiles))
                    is_usual = T.isfinite(statistics[b, h, x, i]) & (units > 0)
                    is_empty = T.isinf(log_sums[b, h, x * m + i, 1]) | (x * m + i >= queries)
                    faults[i] = (is_coarse | ~is_usual) & ~is_empty & ~T.isinf(units)
                T.reduce_max(faults, fault, dim=0)
                T.copy(fault, needs_float[b, h, x : x + 1])
                for i in T.Parallel(1):
                    if fault[i]:
                        T.atomic_max(seldom[_COARSE], 1)

    if is_deterministic:
        forward_sight = Sight(rules, queries, keys, mask, offsets, lists, arrays, is_ragged)
        count = query_tiles * heads * batch
        with T.Kernel(T.min(count, SPARE_BLOCKS), threads=tiles.threads) as block:
            end = count * seldom[_COARSE] if is_fixed else count
            for work in T.serial(block, end, SPARE_BLOCKS):
                head, x = divmod(work, query_tiles)
                b, h = divmod(head, heads)
                if not is_fixed or needs_float[b, h, x]:
                    by_queries(x, h, b, forward_sight)
    return d_q.tensor, d_k.tensor, d_v.tensor, dots


@T.macro
def _greatest(k, v, tiles):
    """For each head: the greatest magnitude among its keys, and squared norm among its values."""
    batch, kv_heads, keys, _ = k.shape
    bits = T.zeros((batch, kv_heads, 2), "float32")
    with T.Kernel(T.ceildiv(keys, tiles.n), kv_heads, batch, threads=256) as (x, g, b):
        entries = T.alloc_fragment((tiles.n, tiles.width), "float32")
        squares = T.alloc_fragment((tiles.n, tiles.value_width), "float32")
        by_row, peak = fragments(2, (tiles.n,)), fragments(2, (1,))
        T.copy(k.window(b, g, x * tiles.n, entries), entries)
        for i, j in T.Parallel(tiles.n, tiles.value_width):
            squares[i, j] = T.float32(v[b, g, x * tiles.n + i, j]) ** 2
        T.reduce_absmax(entries, by_row[0], dim=1)
        T.reduce_sum(squares, by_row[1], dim=1)
        for n in range(2):
            T.reduce_max(by_row[n], peak[n], dim=0)
            T.atomic_max(bits[b, g, n : n + 1], peak[n])
    return bits
