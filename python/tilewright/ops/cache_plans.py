"""Checks the arguments of attention to a cache, and picks its kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.runtime.views import Shape

from . import tiling
from .calls import Call, planned
from .head_operands import LATENT_SIZE, ROTARY_SIZE, HeadOperands, queries_of, sinks_of
from .kernels import decoding
from .kernels.scoring import Rules
from .operands import FP8, INDICES, Operand

_MOST_KEYS = 2**28


class Arrays(NamedTuple):
    q: Any
    k: Any
    v: Any
    page_table: Any = None
    lengths: Any = None
    offsets: Any = None
    sinks: Any = None
    k_scale: Any = None
    v_scale: Any = None


class Options(NamedTuple):
    operator: str
    before: int | None
    after: int | None
    scale: float | None
    softcap: float | None
    keeps_lse: bool
    k_factor: float
    v_factor: float
    """The scales of an fp8 cache that were given as numbers."""


def run_cached(arrays: Arrays, options: Options) -> tuple[Any, ...]:
    results = _run(arrays, options)
    return results if isinstance(results, tuple) else (results,)


def checked_heads(given: Arrays, name: str) -> HeadOperands:
    if name == "decode":
        return HeadOperands.dense(name, *given[:3], cache_types=FP8)
    is_paged = name == "paged_attention"
    q = queries_of(name, given.q, is_paged, is_paged)
    k = Operand.of(name, "k_cache" if is_paged else "cache", given.k, [q.dtype, *FP8])
    if given.v is not None:
        wanted = f"(pages, page_size, kv_heads, {q.shape[3]})"
        k.require_shape(k.shape[3:] == q.shape[3:], wanted)
        return HeadOperands.of(q, k, Operand.of(name, "v_cache", given.v, [k.dtype]), True)
    size = LATENT_SIZE + ROTARY_SIZE
    if q.shape[3] != size:
        wanted = f"(tokens, heads, {size})" if is_paged else f"(batch, heads, queries, {size})"
        raise q.refusal(f"its shape is {tuple(given.q.shape)}, and must be {wanted}")
    is_flat = given.page_table is None
    fits = k.shape[2:] == (size,) and (not is_flat or k.shape[0] == q.shape[0])
    k.require_shape(
        fits, f"({q.shape[0]}, keys, {size})" if is_flat else f"(pages, page_size, {size})"
    )
    middle = (k.shape[1], 1) if is_paged else (1, k.shape[1])
    return HeadOperands(
        q, k.with_contiguous_rows().reshaped((k.shape[0], *middle, size)), None, is_paged
    )


@planned
def _run(*given: Any) -> Call:
    arrays, options = Arrays(*given[:-1]), given[-1]
    name, heads = options.operator, checked_heads(arrays, options.operator)
    batch, tokens, shapes = heads.batch, heads.queries, []
    offsets = Operand.optional(name, "offsets", arrays.offsets, INDICES)
    if name == "paged_attention":
        shapes = [(tokens, heads.heads, heads.value_size), (tokens, heads.heads)]
        if offsets is None:
            batch, q = tokens, heads.q.reshaped((tokens, 1, *heads.q.shape[2:]))
            heads = HeadOperands(q, heads.k, heads.v, True)
        else:
            offsets.require_shape(len(offsets.shape) == 1 and offsets.shape[0], "(sequences + 1,)")
            batch, offsets = offsets.shape[0] - 1, offsets.with_contiguous_rows()
    table = lengths = None
    if arrays.page_table is not None or name == "paged_attention":
        table = Operand.of(name, "page_table", arrays.page_table, INDICES)
        fits = len(table.shape) == 2 and table.shape[0] == batch
        table.require_shape(fits, f"({batch}, pages of a sequence)")
        if not heads.keys:
            raise heads.k.refusal("its pages have no rows")
        if table.shape[1] * heads.keys > _MOST_KEYS:
            raise table.refusal(f"a sequence can have {_MOST_KEYS} keys, and its rows hold more")
    if arrays.lengths is not None or table:
        lengths = Operand.of(name, "lengths", arrays.lengths, INDICES).as_vector(batch)
    call = plan(
        heads,
        Rules(options.before, options.after, options.softcap),
        (options.scale or heads.size**-0.5) * options.k_factor,
        table and table.with_contiguous_rows(),
        lengths,
        offsets,
        sinks_of(name, arrays.sinks, heads.heads),
        None,
        [scales_of(name, x, getattr(arrays, x), heads.kv_heads) for x in ("k_scale", "v_scale")],
        options.v_factor,
        options.keeps_lse,
        shapes,
    )
    return call.taking(*range(7), None, 7, 8)


def scales_of(operator: str, name: str, array: Any, heads: int) -> Operand | None:
    if array is None:
        return None
    operand = Operand.of(operator, name, array, ["float32"])
    operand.require_shape(operand.shape in ((), (1,), (heads,)), f"({heads},) or (1,)")
    return operand.with_contiguous_rows() if operand.shape else operand.reshaped((1,))


def plan(
    heads: HeadOperands,
    rules: Rules,
    scale: float,
    table: Operand | None = None,
    lengths: Operand | None = None,
    offsets: Operand | None = None,
    sinks: Operand | None = None,
    mask: Operand | None = None,
    scales: Sequence[Operand | None] = (None, None),
    out_scale: float = 1.0,
    keeps_lse: bool = False,
    shapes: Sequence[Shape] = (),
) -> Call:
    capacity = heads.keys * (table.shape[1] if table else 1)
    if rules.before is not None and rules.after is not None:
        capacity = min(capacity, rules.before + rules.after + heads.queries)
    work = tiling.CacheWork(
        offsets.shape[0] - 1 if offsets else heads.batch,
        heads.batch * heads.queries,
        offsets is not None,
        heads.heads,
        heads.kv_heads,
        heads.size,
        heads.value_size,
        1 if heads.k.dtype in FP8 else 2,
        capacity,
    )
    tiles, packing, workers = tiling.for_caches(work, tiling.chip(heads.q.device))
    return Call(
        decoding.attend,
        [heads.q, heads.k, heads.v, table, lengths, offsets, sinks, mask, *scales],
        [scale, out_scale, workers],
        shapes,
        tiles=tiles,
        packing=packing,
        rules=rules,
        page_size=heads.keys if table else None,
        latent_size=LATENT_SIZE if heads.v is None else None,
        by_tokens=heads.by_tokens,
        keeps_lse=keeps_lse,
    )
