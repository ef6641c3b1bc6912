"""`decode`, `mla_decode` and `paged_attention`."""

from __future__ import annotations

from typing import Any

from .attending import reach_of
from .cache_plans import Arrays, Options, run_cached
from .calls import goes_through_pytorch, pytorch, routed
from .operands import flag, real


@routed
def decode(
    q: Any,
    k: Any,
    v: Any,
    lengths: Any = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    **options: Any,
) -> Any:
    """`attention` of a few new queries to a cache, split along the keys to fill the GPU.

    Args:
        lengths: (batch,) of int32 or int64: how many keys each sequence has, the new ones
            included. The host never reads it, and no key beyond counts. A query that sees no key
            gives zeros.
        options: `window`, `softcap`, `sinks`, `k_scale`, `v_scale` and `return_lse`.
    """
    return _attend("decode", (q, k, v, None, lengths, None), causal, scale, **options)


@routed
def mla_decode(
    q: Any,
    cache: Any,
    lengths: Any = None,
    *,
    page_table: Any = None,
    causal: bool = True,
    scale: float | None = None,
    **options: Any,
) -> Any:
    """`decode` for multi-head latent attention. It returns (batch, heads, queries, 512).

    Args:
        q: (batch, heads, queries, 576), with the keys' up-projection absorbed.
        cache: (batch, keys, 576), for all heads: 512 latent entries, which are the values too,
            then 64 rotary ones. With a `page_table` it is (pages, page_size, 576).
    """
    arrays = q, cache, None, page_table, lengths, None
    return _attend("mla_decode", arrays, causal, scale, **options)


@routed
def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    page_table: Any,
    lengths: Any,
    offsets: Any = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    **options: Any,
) -> Any:
    """Attention of each sequence's newest tokens to its pages of a cache: prefill and decoding.

    Args:
        q: (tokens, heads, size).
        k_cache: (pages, page_size, kv_heads, size), of the type of `q` or fp8. It already has the
            keys of these tokens.
        v_cache: Like `k_cache`. For latent attention it is None, and `k_cache` is as `mla_decode`
            takes it.
        page_table: (sequences, pages of a sequence).
        lengths: (sequences,): how many keys each has.
        offsets: (sequences + 1,): where the queries of each start. By default each has one.
        options: As for `decode`.
    """
    arrays = q, k_cache, v_cache, page_table, lengths, offsets
    return _attend("paged_attention", arrays, causal, scale, **options)


def _attend(
    operator: str,
    given: tuple[Any, ...],
    causal: Any,
    scale: Any,
    *,
    window: Any = None,
    softcap: Any = None,
    sinks: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    return_lse: Any = False,
) -> Any:
    if given[2] is None and operator != "decode" and v_scale is None:
        v_scale = k_scale
    k_factor, k_scale = number_or_array(operator, "k_scale", k_scale)
    v_factor, v_scale = number_or_array(operator, "v_scale", v_scale)
    arrays = Arrays._make([*given, sinks, k_scale, v_scale])
    options = Options(
        operator,
        *reach_of(operator, causal, window),
        None if scale is None else real(operator, "scale", scale),
        None if softcap is None else real(operator, "softcap", softcap),
        flag(operator, "return_lse", return_lse),
        k_factor,
        v_factor,
    )
    run = pytorch().cached_attention if goes_through_pytorch(*arrays) else run_cached
    results = run(arrays, options)
    return (results[0], results[1]) if options.keeps_lse else results[0]


def number_or_array(operator: str, name: str, value: Any) -> tuple[float, Any]:
    """A scale as a number times an array, which may be None."""
    if value is None or hasattr(value, "__dlpack__"):
        return 1.0, value
    return real(operator, name, value), None
