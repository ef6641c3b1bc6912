"""`attention`, `decode` and `mla_decode`."""

from __future__ import annotations

from typing import Any

from . import tiling
from .calls import Call, goes_through_pytorch, planned, pytorch
from .kernels import attention as kernels
from .kernels import decoding
from .operands import HALVES, INDICES, Operand, flag, real

MAX_HEAD_SIZE = 256
LATENT_SIZE, ROTARY_SIZE = 512, 64
_FEW_QUERIES = 16


def attention(q: Any, k: Any, v: Any, causal: bool = False, *, scale: float | None = None) -> Any:
    """`softmax(q @ k.T * scale) @ v` for each head.

    Args:
        q: (batch, heads, queries, size) of float16 or bfloat16. The size is 8, 16, ... or 256.
        k: (batch, kv_heads, keys, size). Each of its heads serves `heads / kv_heads` neighbours.
        v: Like `k`.
        causal: The queries are the last of the sequence, and see no later key.
        scale: By default `size ** -0.5`.
    """
    if goes_through_pytorch(q, k, v):
        return pytorch().attention(q, k, v, causal, scale)
    return run_attention((q, k, v), causal, scale, False)


def decode(
    q: Any, k: Any, v: Any, lengths: Any = None, *, causal: bool = True, scale: float | None = None
) -> Any:
    """`attention` of a few new queries to a cache, split along the keys to fill the GPU.

    Args:
        lengths: (batch,) of int32 or int64: how many keys each sequence has, the new ones
            included. The host never reads it, and the kernel reads no key beyond. A query that sees
            no key gives zeros.
    """
    if goes_through_pytorch(q, k, v, lengths):
        return pytorch().decode(q, k, v, lengths, causal, scale)
    return run_decode((q, k, v, lengths), causal, scale)


def mla_decode(
    q: Any, cache: Any, lengths: Any = None, *, causal: bool = True, scale: float | None = None
) -> Any:
    """`decode` for multi-head latent attention. It returns (batch, heads, queries, 512).

    Args:
        q: (batch, heads, queries, 576), with the keys' up-projection absorbed.
        cache: (batch, keys, 576), for all heads: 512 latent entries, which are the values too,
            then 64 rotary ones.
    """
    if goes_through_pytorch(q, cache, lengths):
        return pytorch().mla_decode(q, cache, lengths, causal, scale)
    return run_mla_decode((q, cache, None, lengths), causal, scale)


@planned
def run_attention(q: Any, k: Any, v: Any, causal: bool, scale: Any, keeps_sums: bool) -> Call:
    q, k, v = _heads("attention", q, k, v)
    queries, keys, causal = q.shape[2], k.shape[2], flag("attention", "causal", causal)
    if keys < (least := queries if causal else min(queries, 1)):
        raise k.refusal(f"it has {keys} keys, and needs {least} so that every query sees one")
    if queries <= _FEW_QUERIES and not keeps_sums:
        return _decoding(q, k, v, None, causal, scale)
    return Call(
        kernels.forward,
        [q, k, v],
        [_scale(q, scale)],
        tiles=tiling.for_attention(q.shape, keys, causal, tiling.chip(q.device)),
        causal=causal,
        keeps_sums=keeps_sums,
    )


@planned
def run_attention_backward(
    q: Any, k: Any, v: Any, out: Any, log_sums: Any, d_out: Any, causal: bool, scale: Any
) -> Call:
    """Takes what `run_attention` took and gave, and the gradient of its output."""
    q, k, v = _heads("attention", q, k, v)
    out, d_out = (
        Operand.of("attention", name, array, [q.dtype]).with_contiguous_rows()
        for name, array in (("out", out), ("d_out", d_out))
    )
    tiles = tiling.for_attention_backward(q.shape[-1], tiling.chip(q.device))
    return Call(
        kernels.backward,
        [q, k, v, out, Operand.of("attention", "log_sums", log_sums, ["float32"]), d_out],
        [_scale(q, scale)],
        tiles=tiles,
        group=q.shape[1] // k.shape[1],
        causal=causal,
        is_ragged=not causal and k.shape[2] % tiles.n > 0,
    )


@planned
def run_decode(q: Any, k: Any, v: Any, lengths: Any, causal: bool, scale: Any) -> Call:
    return _decoding(*_heads("decode", q, k, v), lengths, causal, scale)


@planned
def run_mla_decode(q: Any, cache: Any, _: None, lengths: Any, causal: bool, scale: Any) -> Call:
    size = LATENT_SIZE + ROTARY_SIZE
    q = Operand.of("mla_decode", "q", q, HALVES)
    q.require_shape(q.shape[3:] == (size,), f"(batch, heads, queries, {size})")
    cache = Operand.of("mla_decode", "cache", cache, [q.dtype])
    wanted = f"({q.shape[0]}, keys, {size})"
    cache.require_shape(len(cache.shape) == 3 and cache.shape[::2] == (q.shape[0], size), wanted)
    k = cache.with_contiguous_rows().reshaped((q.shape[0], 1, *cache.shape[1:]))
    return _decoding(q.with_contiguous_rows(), k, None, lengths, causal, scale)


def _heads(operator: str, q: Any, k: Any, v: Any) -> tuple[Operand, Operand, Operand]:
    q = Operand.of(operator, "q", q, HALVES)
    k, v = Operand.of(operator, "k", k, [q.dtype]), Operand.of(operator, "v", v, [q.dtype])
    q.require_shape(len(q.shape) == 4, "(batch, heads, queries, size)")
    batch, heads, _, size = q.shape
    if size % 8 or not 0 < size <= MAX_HEAD_SIZE:
        raise q.refusal(f"its head size is {size}, and must be 8, 16, ... or {MAX_HEAD_SIZE}")
    fits = len(k.shape) == 4 and k.shape[::3] == (batch, size)
    k.require_shape(fits, f"({batch}, kv_heads, keys, {size})")
    if not k.shape[1] or heads % k.shape[1]:
        raise k.refusal(f"its {k.shape[1]} heads do not divide the {heads} of `q`")
    v.require_shape(v.shape == k.shape, f"{k.shape}, like that of `k`")
    return q.with_contiguous_rows(), k.with_contiguous_rows(), v.with_contiguous_rows()


def _scale(q: Operand, scale: Any) -> float:
    return real(q.operator, "scale", q.shape[-1] ** -0.5 if scale is None else scale)


def _decoding(
    q: Operand, k: Operand, v: Operand | None, lengths: Any, causal: bool, scale: Any
) -> Call:
    if lengths is not None:
        lengths = Operand.of(q.operator, "lengths", lengths, INDICES).as_vector(q.shape[0])
    tiles = tiling.for_decoding(q.shape, k.shape, v is None, tiling.chip(q.device))
    return Call(
        decoding.decode,
        [q, k, v, lengths],
        [_scale(q, scale), tiles.splits],
        tiles=tiles._replace(splits=1),
        causal=flag(q.operator, "causal", causal) and q.shape[2] > 1,
        latent_size=LATENT_SIZE if v is None else None,
    )
