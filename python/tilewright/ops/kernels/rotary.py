"""Rotary position embedding, and writes to a paged cache."""

from typing import NamedTuple

import tilewright as tw
import tilewright.language as T

from .common import allow_dependent_launch, broadcast, declared, named, sizes_of


class Rotation(NamedTuple):
    pairs: int
    """How many pairs of a head turn. Its other entries stay."""
    is_interleaved: bool
    """Whether a pair is two neighbours, rather than entries `pairs` apart."""
    is_inverse: bool = False


@tw.jit
def rotate_and_store(
    q, k, v, cos, sin, positions, k_cache, v_cache, slots, k_scale, v_scale, k_factor, v_factor,
    length, *, rotation, widths,
):  # fmt: skip
    """Returns `q` turned, and puts `k` turned and `v` in their caches, divided by their scales.

    All are (tokens, heads, size), and any may be None, as may `rotation`. `widths` are the sizes.
    Without `positions`, sequences of `length` tokens count from zero.
    """
    named("write_cache" if rotation is None else "rotary")
    tokens, kv_heads, pages, page_size = T.dynamic("tokens, kv_heads, pages, page_size")
    heads = 0 if q is None else T.dynamic("heads")
    q = declared(q, "q", (tokens, heads, widths[0]))
    k, v = (
        declared(k, "k", (tokens, kv_heads, widths[0])),
        declared(v, "v", (tokens, kv_heads, widths[1])),
    )
    k_cache = declared(k_cache, "k_cache", (pages, page_size, kv_heads, widths[0]))
    v_cache = declared(v_cache, "v_cache", (pages, page_size, kv_heads, widths[1]))
    table = (T.dynamic("angles"), rotation.pairs) if rotation else ()
    cos, sin = declared(cos, "cos", table), declared(sin, "sin", table)
    positions, slots = (
        declared(positions, "positions", (tokens,)),
        declared(slots, "slots", (tokens,)),
    )
    k_scale = declared(k_scale, "k_scale", sizes_of("k_scale", 1))
    v_scale = declared(v_scale, "v_scale", sizes_of("v_scale", 1))
    k_factor: T.float32
    v_factor: T.float32
    length: T.int32
    out = None if q is None else T.empty((tokens, heads, widths[0]), dtype=q.dtype)
    rows = max(2048 // tw.next_power_of_2(widths[0]), 1)

    @T.macro
    def turn(source, token, position, first, put, rotation):
        pairs, size = rotation.pairs if rotation else 0, source.shape[2]
        if pairs:
            for i, j in T.Parallel(rows, pairs):
                at = (2 * j, 2 * j + 1) if rotation.is_interleaved else (j, j + pairs)
                x, y = (T.float32(source[token, first + i, each]) for each in at)
                c, s = T.float32(cos[position, j]), T.float32(sin[position, j])
                s = -s if rotation.is_inverse else s
                put(first + i, at[0], x * c - y * s)
                put(first + i, at[1], y * c + x * s)
        if size > 2 * pairs:
            for i, j in T.Parallel(rows, size - 2 * pairs):
                put(first + i, 2 * pairs + j, source[token, first + i, 2 * pairs + j])

    q_blocks, kv_blocks = T.ceildiv(heads, rows), 0 if k is None else T.ceildiv(kv_heads, rows)
    with T.Kernel(tokens, q_blocks + kv_blocks * (1 + (v is not None))) as (token, y):
        allow_dependent_launch(is_early=True)
        position = token % T.max(length, 1) if positions is None else positions[token]

        def put_query(head, column, value):
            out[token, head, column] = value

        def putter(cache, factor, scales):
            # A slot that is negative, or beyond the cache, lies outside it too.
            slot = T.clamp(slots[token], -1, T.int64(pages) * page_size)
            page, row = (T.int32(n) for n in divmod(slot, T.max(page_size, 1)))

            def put(head, column, value):
                if cache.dtype.bits == 8:
                    value /= factor if scales is None else factor * scales[broadcast(scales, head)]
                cache[page, row, head, column] = value

            return put

        if q is not None and y < q_blocks:
            turn(q, token, position, y * rows, put_query, rotation)
        elif k is not None and y < q_blocks + kv_blocks:
            turn(
                k,
                token,
                position,
                (y - q_blocks) * rows,
                putter(k_cache, k_factor, k_scale),
                rotation,
            )
        elif v is not None:
            first = (y - q_blocks - kv_blocks) * rows
            turn(v, token, position, first, putter(v_cache, v_factor, v_scale), None)
    return out
