"""A mixture of experts: routing, and the layer itself."""

import math

import tilewright as tw
import tilewright.language as T

from .common import FAST_MATH, LOWEST, allow_dependent_launch, any_array, declared, fragments, named
from .factors import SCALE_BLOCK
from .grouped import list_run, multiply_runs
from .sums import by_columns

_SORTING_THREADS = 512
_COMBINED_COLUMNS = 2048


@tw.jit
def route(logits, *, width, top_k, renormalize):
    """The weights and numbers of each token's best experts. `width` is at least their count."""
    named("route", width)
    tokens, count = T.dynamic("tokens, count")
    logits = declared(logits, "logits", (tokens, count))
    weights = T.empty((tokens, top_k), dtype="float32")
    ids = T.empty((tokens, top_k), dtype="int32")
    rows = max(1024 // width, 4)

    with T.Kernel(T.ceildiv(tokens, rows)) as block:
        allow_dependent_launch()
        values, terms = fragments(2, (rows, width))
        best, top, total = fragments(3, (rows,))
        place, first = T.alloc_fragment((rows,), "int32"), block * rows
        chosen = T.alloc_shared((rows, top_k), "float32")
        for i, j in T.Parallel(rows, width):
            # Minus infinity marks those that are taken, and padding.
            logit = T.float32(logits[first + i, j])
            values[i, j] = T.if_then_else(j < count, T.max(logit, LOWEST), -math.inf)
        T.reduce_max(values, top, dim=1)
        for i, j in T.Parallel(rows, width):
            terms[i, j] = T.if_then_else(j < count, T.exp(logits[first + i, j] - top[i]), 0.0)
        T.reduce_sum(terms, total, dim=1)
        for i in T.Parallel(rows):
            total[i] *= 0.0 if renormalize else 1.0  # A NaN stays.
        for rank in T.serial(top_k):
            T.reduce_argmax(values, place, dim=1, values=best)
            for i in T.Parallel(rows):
                ids[first + i, rank] = place[i]
                chosen[i, rank] = weight = T.exp(best[i] - top[i])
                if renormalize:
                    total[i] += weight
            for i, j in T.Parallel(rows, width):
                values[i, j] = T.if_then_else(j == place[i], -math.inf, values[i, j])
        for i, rank in T.Parallel(rows, top_k):
            weights[first + i, rank] = chosen[i, rank] / total[i]
    return weights, ids


@T.macro
def _sort(ids, count, bins, height, listed, sources, places):
    """Gives each choice a row. An expert's rows are neighbours, and start a tile of their own."""
    tokens, top_k = ids.shape
    with T.Kernel(count, threads=_SORTING_THREADS) as expert:
        allow_dependent_launch()
        sizes, tile_ends = (T.alloc_shared((bins,), "int32") for _ in range(2))
        ranks = T.alloc_shared((_SORTING_THREADS,), "int32")
        thread, own = T.get_thread_binding(), 0
        T.clear(sizes)
        for token in T.serial(thread, tokens, _SORTING_THREADS):
            for chosen in [ids[token, rank] for rank in range(top_k)]:
                if 0 <= chosen < count:
                    T.atomic_add(sizes[chosen], 1)
                own += T.int32(chosen == expert)
        ranks[thread] = own
        for n in T.Parallel(bins):
            tile_ends[n] = T.ceildiv(sizes[n], height)
        T.cumsum(tile_ends)
        T.cumsum(ranks)
        first_tile = tile_ends[expert] - T.ceildiv(sizes[expert], height)
        first, end = first_tile * height, first_tile * height + sizes[expert]
        row = first + ranks[thread] - own
        for token in T.serial(thread, tokens, _SORTING_THREADS):
            for rank, chosen in enumerate([ids[token, rank] for rank in range(top_k)]):
                if chosen == expert:
                    sources[row], places[token, rank] = token, row
                    row += 1
                elif expert == 0 and not 0 <= chosen < count:
                    places[token, rank] = -1
        if end + thread < tile_ends[expert] * height:
            sources[end + thread] = -1
        if thread == 0:
            list_run(listed, height, expert, first, end, first_tile)
            if expert == 0:
                listed[listed.shape[0] - 1, 0] = tile_ends[bins - 1]


@tw.jit(pass_configs=FAST_MATH)
def experts(
    x, x_scales, gate_up, gate_up_scales, down, down_scales, weights, ids,
    *, tiles, blocks, bins, top_k, activation, dtype,
):  # fmt: skip
    """Each token's weighted sum of its experts. `tiles` are those of both products.

    The first gathers the tokens as it loads them. An id that names no expert adds nothing.
    """
    named("moe", *tiles[0][:3])
    tokens, count, size, inner = T.dynamic("tokens, count, size, inner")
    x = declared(x, "x", (tokens, size))
    gate_up = declared(gate_up, "gate_up", (count, 2 * inner, size))
    down = declared(down, "down", (count, size, inner))
    weights, ids = (
        declared(weights, "weights", (tokens, top_k)),
        declared(ids, "ids", (tokens, top_k)),
    )
    is_scaled, height = x_scales is not None, tiles[0].m
    given = (x_scales, "x_scales"), (gate_up_scales, "gate_up_scales"), (down_scales, "down_scales")
    x_scales, gate_up_scales, down_scales = (any_array(*each) for each in given)
    out = T.empty((tokens, size), dtype=dtype)
    most_tiles = tokens * top_k // height + T.min(count, tokens * top_k)
    listed = T.alloc_global((most_tiles + 1, 4), "int32")
    sources = T.alloc_global((most_tiles * height,), "int32")
    places = T.alloc_global((tokens, top_k), "int32")
    hidden = T.alloc_global((most_tiles * height, inner), x.dtype)
    hidden_scales = T.alloc_global((T.ceildiv(inner, SCALE_BLOCK), most_tiles * height), "float32")
    results = T.alloc_global((most_tiles * height, size), dtype)

    def store_in(target, acc, at, row, column):
        for i, j in T.Parallel(*at(*acc.shape)):
            target[row + i, column + j] = acc[at(i, j)]

    def store_hidden(acc, at, row, _, column):
        if is_scaled:
            largest, limit = T.alloc_fragment((height,), "float32"), T.float32(T.max_value(x.dtype))
            T.reduce_absmax(acc, largest, dim=at(0, 1)[1])
            for i in T.Parallel(height):
                largest[i] = T.max(largest[i], 1e-12)
                hidden_scales[column // SCALE_BLOCK, row + i] = largest[i] / limit
            for i, j in T.Parallel(height, SCALE_BLOCK):
                acc[at(i, j)] *= limit / largest[i]
        store_in(hidden, acc, at, row, column)

    def store_result(acc, at, row, _, column):
        store_in(results, acc, at, row, column)

    _sort(ids, count, bins, height, listed, sources, places)

    def source(row):
        return sources[row] if row < listed[most_tiles, 0] * height else -1

    scales = None
    if is_scaled:
        scales = by_columns(x_scales, most_tiles * height, source), gate_up_scales
    form = True, activation
    multiply_runs(listed, x, gate_up, scales, tiles[0], blocks, form, store_hidden, sources)
    scales = (lambda rows, block: hidden_scales[block, rows], down_scales) if is_scaled else None
    multiply_runs(listed, hidden, down, scales, tiles[1], blocks, (True, None), store_result)

    with T.Kernel(tokens, T.ceildiv(size, _COMBINED_COLUMNS), threads=256) as (token, y):
        allow_dependent_launch()
        total = T.alloc_fragment((_COMBINED_COLUMNS,), "float32")
        rows = [places[token, rank] for rank in range(top_k)]
        shares = [T.Select(row < 0, 0.0, weights[token, rank]) for rank, row in enumerate(rows)]
        for j in T.Parallel(_COMBINED_COLUMNS):
            terms = [results[row, y * _COMBINED_COLUMNS + j] for row in rows]
            total[j] = sum(
                T.float32(share) * term for share, term in zip(shares, terms, strict=True)
            )
        T.copy(total, out[token, y * _COMBINED_COLUMNS])
    return out
