"""Attention to a cache, which may be paged."""

import math
from typing import NamedTuple

import tilewright as tw
import tilewright.language as T

from .common import (
    FAST_MATH,
    LOWEST,
    allow_dependent_launch,
    broadcast,
    declared,
    fragments,
    named,
    sizes_of,
)
from .heads import Heads
from .online_softmax import beside_sink, softmax_end, softmax_step
from .scoring import HIDDEN, Scoring
from .splitting import Piece, Pieces, Units, find_run, merge, plan_runs
from .widening import Widening

_LEAST_BOX_ROWS = 8
_LATENT_PART = 128


class Packing(NamedTuple):
    """A tile's rows are queries of several heads that share keys, so those are read only once."""

    group: int
    """`heads / kv_heads`."""
    members: int
    """The heads in a tile. They change fastest along its rows."""
    queries: int
    is_planned: bool
    """Whether a kernel of its own shares out the work. Otherwise each block goes over the units."""
    has_few_units: bool
    """Whether the pieces are better listed by unit than by worker."""
    merged_rows: int
    has_one_token: bool
    """In each sequence. That spares a block many divisions before its first load."""


@tw.jit(pass_configs=FAST_MATH)
def attend(
    q, k, v, page_table, lengths, offsets, sinks, mask, k_scale, v_scale, scale, out_scale, workers,
    *, tiles, packing, rules, page_size, latent_size, by_tokens, keeps_lse,
):  # fmt: skip
    """`k` and `v` are (pages, kv_heads, page_size, size). With no table, a page is a sequence.

    Without `v`, the values are the first `latent_size` entries of the keys. With `offsets`, the
    sequences share the one batch entry of `q`.
    """
    named(
        "mla_decode" if latent_size else "paged_attention" if page_size else "decode",
        tiles.m,
        tiles.n,
        tiles.width,
    )
    entries, heads, kv_heads = T.dynamic("entries, heads, kv_heads")
    tokens = 1 if packing.has_one_token else T.dynamic("tokens")
    pages, size, value_size = T.dynamic("pages, size, value_size")
    batch = entries if offsets is None else T.dynamic("batch")
    rows_of_page = page_size or T.dynamic("keys")
    q = Heads.given(q, "q", (entries, heads, tokens, size), by_tokens)
    k = Heads.given(k, "k", (pages, kv_heads, rows_of_page, size), by_tokens)
    if v is not None:
        v = Heads.given(v, "v", (pages, kv_heads, rows_of_page, value_size), by_tokens)
    page_table = declared(page_table, "page_table", (batch, T.dynamic("table_width")))
    lengths = declared(lengths, "lengths", (batch,))
    offsets = declared(offsets, "offsets", (batch + 1,))
    sinks = declared(sinks, "sinks", (heads,))
    mask = declared(mask, "mask", sizes_of("mask", 4))
    k_scale = declared(k_scale, "k_scale", sizes_of("k_scale", 1))
    v_scale = declared(v_scale, "v_scale", sizes_of("v_scale", 1))
    scale: T.float32
    out_scale: T.float32
    workers: T.int32
    out = q.empty(latent_size or value_size)
    if keeps_lse:
        lse = T.empty((entries, heads, tokens), dtype="float32")

    group, members, m, n = packing.group, packing.members, tiles.m, tiles.n
    parts = T.ceildiv(group, members)
    lanes, rows = kv_heads * parts, members * packing.queries
    capacity = rows_of_page if page_table is None else page_table.shape[1] * page_size
    units = Units(batch, tokens, capacity, lengths, offsets, rules, packing.queries, n)
    pieces = Pieces(
        workers, units.count if packing.has_few_units else workers, lanes, rows, tiles.value_width
    )

    def factor(number, scales, lane):
        return number if scales is None else number * scales[broadcast(scales, lane // parts)]

    def scoring_of(lane):
        return Scoring(rules, factor(scale, k_scale, lane))

    def head_of(lane, row):
        return lane // parts * group + lane % parts * members + row % members

    def sink_of(lane, row):
        return None if sinks is None else T.float32(sinks[head_of(lane, row)])

    def row_at(place, lane, row):
        """Its batch entry, head and token. A row that is only padding lies outside the tensors."""
        sequence, token, count = place
        is_real = (row // members < count) & (lane % parts * members + row % members < group)
        entry = sequence if offsets is None else 0
        return entry, head_of(lane, row), T.Select(is_real, token + row // members, tokens)

    def store(place, lane, row, column, value):
        out[(*row_at(place, lane, row), column)] = value * factor(out_scale, v_scale, lane)

    def store_lse(place, lane, row, value):
        if keeps_lse:
            lse[row_at(place, lane, row)] = value

    # Rows of a cache are loaded in boxes of this height, none of which crosses the end of a page.
    box = n if page_table is None else math.gcd(page_size, n)
    box = box if box >= _LEAST_BOX_ROWS else 1

    is_read_once = packing.queries == 1 and parts == 1
    policy = "evict_first" if is_read_once else "evict_normal"

    def moved_back(unit, first):
        """How far a box moves back to end with the keys.

        A cache may hold NaN where it is unused, which no weight would cancel.
        """
        return T.clamp(first + box - unit.high, 0, box) if box > 1 else 0

    def key_at(unit, column):
        """Which key a column of the tiles has. If another column has it too, one that is hidden."""
        key = column - moved_back(unit, column // box * box)
        return T.Select(key < column // box * box, unit.high, key) if box > 1 else key

    @T.macro
    def loaded(cache, unit, g, key, columns):
        """Any page id will do, since what lies outside the cache reads as zero."""

        def box_at(first):
            page, row = unit.sequence, first
            if page_table is not None:
                number, row = divmod(first, page_size)
                page = T.int32(T.clamp(page_table[unit.sequence, number], -1, 2**30))
                page = T.Select((first < unit.high) & (first + box > unit.low), page, -1)
            return page, row - moved_back(unit, first)

        tile = T.alloc_shared((n, len(columns)), cache.dtype)
        if box == 1:
            for i, j in T.Parallel(*tile.shape):
                page, row = box_at(key + i)
                tile[i, j] = cache[page, g, row, columns.start + j]
        else:
            for top in range(0, n, box):
                page, row = box_at(key + top)
                source = cache[page, g, row : row + box, columns.start : columns.stop]
                T.copy(source, tile[top : top + box, :], eviction_policy=policy)
        return tile

    # With one stage, a latent tile is cut along its columns, and each part refills once it is used.
    is_cut = v is None and tiles.stages == 1
    span = _LATENT_PART if is_cut else tiles.value_width
    value_parts = [range(start, start + span) for start in range(0, tiles.value_width, span)]
    key_parts = [*value_parts, range(latent_size, tiles.width)] if is_cut else [range(tiles.width)]

    widening = Widening(k.dtype, q.dtype, tiles, is_latent=v is None)
    runs = plan_runs(units, workers) if packing.is_planned else None
    with T.Kernel(lanes, workers, threads=tiles.threads) as (lane, worker):
        allow_dependent_launch(is_early=True)
        q_tile = T.alloc_shared((m, tiles.width), q.dtype)
        scores = T.alloc_fragment((m, n), "float32")
        weights = T.alloc_fragment((m, n), widening.weight_dtype)
        sums = fragments(len(value_parts), (m, span))
        top, total, shrink = fragments(3, (m,))
        g, scoring = lane // parts, scoring_of(lane)

        def note_cut(cut, *entries):
            if T.get_thread_binding() == 0:
                for each, value in enumerate(entries):
                    pieces.cuts[cut, lane, each] = value

        if runs is None:
            first, last, position, length = find_run(units, worker, workers)
        else:
            first, last, position, length = (runs[worker, each] for each in range(4))

        if not packing.has_few_units:
            note_cut(worker, *[0] * 5)
        for number in T.serial(first, last):
            unit = units[number]
            piece, place = Piece(unit, position, worker, length), unit[:3]
            position += unit.cost
            if piece.is_first and (packing.has_few_units or piece.count > 1):
                note_cut(number if packing.has_few_units else worker, piece.count, worker, *place)
            if packing.queries == 1:
                entry, head = unit.sequence if offsets is None else 0, head_of(lane, 0)
                T.copy(q[entry, head : head + m, unit.token, 0 : tiles.width], q_tile)
            else:
                for i, j in T.Parallel(m, tiles.width):
                    q_tile[i, j] = q[(*row_at(place, lane, i), j)]
            queries = widening.queries(q_tile)
            # Each warpgroup keeps a sum of its own until the end.
            totals = T.alloc_fragment((m, 2), "float32") if is_cut else total
            for acc in (*sums, totals):
                T.clear(acc)
            T.fill(top, LOWEST)
            for step in T.Pipelined(piece.start, piece.stop, num_stages=tiles.stages):
                key, k_tiles = step * n, []
                for part in key_parts:
                    k_tiles.append(widening.keys(loaded(k, unit, g, key, part)))
                    left, clears = queries[:, part.start : part.stop], len(k_tiles) == 1
                    T.gemm(left, k_tiles[-1], scores, transpose_B=True, clear_accum=clears)
                if not scoring.is_plain:
                    for i, j in T.Parallel(m, n):
                        scores[i, j] = scoring.score(scores[i, j])
                if mask is not None or _is_partial(unit, rules, key, n, packing):
                    for i, j in T.Parallel(m, n):
                        is_seen = _sees(unit, rules, packing, i, key_at(unit, key + j))
                        if mask is not None:
                            at = broadcast(mask, *row_at(place, lane, i))
                            is_seen &= mask[(*at, key_at(unit, key + j))]
                        scores[i, j] = T.if_then_else(is_seen, scores[i, j], HIDDEN)
                softmax_step(scores, scoring.log2_scale, top, totals, shrink, weights.dtype)
                if is_cut:
                    # Warpgroups share their weights in the only room left: the rotary entries'.
                    for i, j in T.Parallel(m, n):
                        k_tiles[-1][j, i] = scores[i, j]
                else:
                    T.copy(scores, weights)
                for acc in sums:
                    for i, j in T.Parallel(m, span):
                        acc[i, j] *= shrink[i]
                v_tiles = k_tiles
                if v is not None:
                    v_tiles = [widening.values(loaded(v, unit, g, key, range(span)))]
                for acc, v_tile in zip(sums, v_tiles, strict=False):
                    left = k_tiles[-1] if is_cut else weights
                    T.gemm(left, v_tile[:, :span], acc, transpose_A=is_cut)

            if is_cut:
                T.reduce_sum(totals, total, dim=1)
            softmax_end(scoring.log2_scale, top, total, shrink, weights.dtype)
            if piece.exists and piece.count == 1:
                for i in T.Parallel(m):
                    sink = sink_of(lane, i)
                    share, row_lse, _ = beside_sink(top[i], total[i], scoring.log2_scale, sink)
                    shrink[i] *= share
                    store_lse(place, lane, i, row_lse)
                for part, acc in zip(value_parts, sums, strict=True):
                    for i, j in T.Parallel(m, span):
                        column = widening.value_column(part.start + j)
                        store(place, lane, i, column, acc[i, j] * shrink[i])
            elif piece.exists:
                for part, acc in zip(value_parts, sums, strict=True):
                    for i, j in T.Parallel(m, span):
                        column = widening.value_column(part.start + j)
                        pieces.sums[piece.slot, lane, i, column] = acc[i, j] * shrink[i]
                for i in T.Parallel(m):
                    pieces.statistics[piece.slot, lane, 0, i] = top[i]
                    pieces.statistics[piece.slot, lane, 1, i] = total[i]

    merge(units, pieces, scoring_of, sink_of, store, store_lse, packing.merged_rows)
    return (out.tensor, lse) if keeps_lse else out.tensor


def _is_partial(unit, rules, key, width, packing):
    """Whether some of its queries do not see some of these keys."""
    is_at_end = (key < unit.low) | (key + width > unit.high)
    if packing.queries > 1 and rules.before is not None:
        is_at_end |= key < unit.level + unit.count - 1 - rules.before
    if packing.queries > 1 and rules.after is not None:
        is_at_end |= key + width - 1 > unit.level + rules.after
    return is_at_end


def _sees(unit, rules, packing, row, key):
    low, high = unit.low, unit.high
    level = unit.level + row // packing.members
    if packing.queries > 1 and rules.before is not None:
        low = level - rules.before
    if packing.queries > 1 and rules.after is not None:
        high = T.min(level + rules.after + 1, high)
    return key < high if rules.before is None else (low <= key) & (key < high)
