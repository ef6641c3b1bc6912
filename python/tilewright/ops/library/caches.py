"""Attention to caches, writes to them, and the rotary embedding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import cache_plans, rotation
from ..attending import attention
from ..head_operands import LATENT_SIZE
from ..operands import refusal
from .common import (
    autocast_type,
    by_recomputing,
    call,
    differentiate,
    floats_like,
    like_first,
    needs_gradient,
    operator_of_tuples,
)
from .products import product

_CACHES = cache_plans.Arrays, cache_plans.Options
_ROTATIONS = rotation.Arrays, rotation.Options


def cached_attention(arrays: cache_plans.Arrays, options: cache_plans.Options) -> Any:
    """Under autocast, the queries take the type of a 16-bit cache, which is too large to cast."""
    q, k = arrays.q, arrays.k
    if (dtype := autocast_type(q)) is not None and isinstance(k, Tensor):
        dtype = k.dtype if k.element_size() == 2 else dtype
        given = [x.to(dtype) if getattr(x, "dtype", 0) == torch.float32 else x for x in arrays[1:3]]
        arrays = cache_plans.Arrays._make([q.to(dtype), *given, *arrays[3:]])
    return call(_attend, *arrays, *options)


def _like_attention(arrays: cache_plans.Arrays, options: cache_plans.Options) -> list[Tensor]:
    q, size = arrays.q, LATENT_SIZE if arrays.v is None else arrays.v.shape[-1]
    return [q.new_empty((*q.shape[:-1], size)), floats_like(q, *q.shape[:-1])][
        : 1 + options.keeps_lse
    ]


def _densely(arrays: cache_plans.Arrays, options: cache_plans.Options) -> list[Tensor]:
    """The same attention from operators that have gradients, on a copy of each sequence's keys."""
    q, is_paged = arrays.q, options.operator == "paged_attention"
    if arrays.k.element_size() == 1 or needs_gradient(arrays[-2:]):
        raise NotImplementedError(
            f"{options.operator} has no gradient for an fp8 cache or its scales"
        )

    def sequences(cache: Tensor) -> Tensor:
        """As (batch, kv_heads, keys, size)."""
        if options.operator == "decode":
            return cache
        if (table := arrays.page_table) is not None:
            is_inside = (table >= 0) & (table < len(cache))
            pages = cache[table.clamp(0, len(cache) - 1)]
            cache = torch.where(is_inside.view(*table.shape, *[1] * (cache.ndim - 1)), pages, 0)
            cache = cache.flatten(1, 2)
        return cache[:, None] if cache.ndim == 3 else cache.transpose(1, 2)

    k = sequences(arrays.k)
    v = k[..., :LATENT_SIZE] if arrays.v is None else sequences(arrays.v)
    k, v = (
        _scaled(k, options.k_factor, arrays.k_scale),
        _scaled(v, options.v_factor, arrays.v_scale),
    )
    keys = torch.arange(k.shape[2], device=q.device)
    lengths = keys.new_full(k.shape[:1], len(keys)) if arrays.lengths is None else arrays.lengths
    lengths = lengths.clamp(0, len(keys))[:, None]
    if arrays.offsets is not None:  # All sequences become one, with a mask.
        tokens = torch.arange(len(q), device=q.device)
        from_end = tokens - arrays.offsets[1:, None]
        is_own = (tokens >= arrays.offsets[:-1, None]) & (from_end < 0)
        q = q.transpose(0, 1)[None]
    else:
        q = q[:, :, None] if is_paged else q
        from_end = torch.arange(-q.shape[2], 0, device=q.device)[None]
        is_own = torch.ones_like(from_end, dtype=torch.bool)
    ahead = keys - (lengths + from_end)[:, :, None]
    seen = is_own[:, :, None] & (keys < lengths[:, :, None])
    if options.before is not None:
        seen = seen & (ahead >= -options.before)
    if options.after is not None:
        seen = seen & (ahead <= options.after)
    k, v = (torch.where(seen.any(1)[:, None, :, None], x, 0) for x in (k, v))
    if arrays.offsets is not None:
        k, v = (x.transpose(0, 1).flatten(1, 2)[None] for x in (k, v))
        seen = seen.transpose(0, 1).flatten(1)[None]
    scale = options.scale or q.shape[-1] ** -0.5
    rules = {
        "scale": scale,
        "mask": seen[:, None],
        "softcap": options.softcap,
        "sinks": arrays.sinks,
    }
    if arrays.v is None:
        out, lse = _of_wide_heads(q, k, v, **rules)
    else:
        out, lse = attention(q, k, v, return_lse=True, **rules)
    if is_paged:
        return [x[:, :, 0] if arrays.offsets is None else x[0].transpose(0, 1) for x in (out, lse)]
    return [out, lse]


def _scaled(heads: Tensor, factor: float, scales: Tensor | None) -> Tensor:
    return (heads * (factor if scales is None else factor * scales.view(-1, 1, 1))).to(heads.dtype)


def _of_wide_heads(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor, softcap: Any, sinks: Any
) -> tuple[Tensor, Tensor]:
    rows = q.shape[1:3]
    scores = product(q.flatten(1, 2), k[:, 0].mT, "float32").unflatten(1, rows) * scale
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    # The last column takes the weight of a row that sees nothing.
    sink = scores.new_tensor(-1e30) if sinks is None else sinks.float()[:, None, None]
    scores = torch.cat([scores.masked_fill(~mask, -torch.inf), sink.expand(*q.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., :-1].to(q.dtype)
    return product(weights.flatten(1, 2), v[:, 0]).unflatten(1, rows), scores.logsumexp(-1)


_attend = operator_of_tuples(
    "cached_attention",
    _CACHES,
    "Tensor[]",
    lambda *both: list(cache_plans.run_cached(*both)),
    _like_attention,
)
differentiate(_attend, _CACHES, by_recomputing(_densely))


def rotate_and_store(arrays: rotation.Arrays, options: rotation.Options) -> Any:
    if options.operator == "rotary":
        return call(_rotary, *arrays, *options)
    if needs_gradient(arrays):
        name = next(n for n, x in zip(arrays._fields, arrays, strict=True) if needs_gradient([x]))
        reason = "it needs a gradient, which a cache cannot carry; call it under `torch.no_grad()`"
        raise refusal(options.operator, name, reason)
    return call(_write_cache if arrays.q is None else _rotary_and_cache, *arrays, *options)


def _rotary_gradients(
    arrays: rotation.Arrays, options: rotation.Options, needed: list[str], _: Any, d_out: Tensor
) -> dict[str, Any]:
    inverse = options._replace(is_inverse=not options.is_inverse)
    found = {"q": _rotary(d_out, *arrays[1:], *inverse)}
    if needed != ["q"]:
        (rows, pairs), length = arrays.cos.shape, d_out.shape[-3]
        halves = (2, pairs)[:: -1 if options.interleaved else 1]
        (x, y), (d_x, d_y) = (
            each[..., : 2 * pairs].float().unflatten(-1, halves).unbind(-2 + options.interleaved)
            for each in (arrays.q, d_out)
        )
        at = torch.arange(length, device=x.device) if arrays.positions is None else arrays.positions
        at = torch.where((at >= 0) & (at < rows), at, rows).expand(x.shape[:-2]).flatten()
        turned = (d_y * x - d_x * y) * (-1 if options.is_inverse else 1)
        for name, terms in (("cos", d_x * x + d_y * y), ("sin", turned)):
            table = terms.new_zeros(rows + 1, pairs)
            found[name] = table.index_add(0, at, terms.sum(-2).flatten(end_dim=-2))[:rows]
    return found


def _like_queries(arrays: rotation.Arrays, _: Any) -> Tensor | None:
    return None if arrays.q is None else like_first(arrays.q)


_rotary, _rotary_and_cache, _write_cache = (
    operator_of_tuples(name, _ROTATIONS, results, rotation.run_rotation, _like_queries, written)
    for name, results, written in (
        ("rotary", "Tensor", ()),
        ("rotary_and_cache", "Tensor", ("k_cache", "v_cache")),
        ("write_cache", "()", ("k_cache", "v_cache")),
    )
)
differentiate(_rotary, _ROTATIONS, _rotary_gradients)
