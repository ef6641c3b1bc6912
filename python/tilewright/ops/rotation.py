"""`rotary`, `rotary_and_cache` and `write_cache`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .cache_plans import scales_of
from .caches import number_or_array
from .calls import Call, goes_through_pytorch, planned, pytorch, routed
from .kernels.rotary import Rotation, rotate_and_store
from .operands import FLOATS, FP8, INDICES, Operand, flag, refusal

_MAX_SIZE = 4096


class Arrays(NamedTuple):
    q: Any = None
    k: Any = None
    v: Any = None
    cos: Any = None
    sin: Any = None
    positions: Any = None
    k_cache: Any = None
    v_cache: Any = None
    slots: Any = None
    k_scale: Any = None
    v_scale: Any = None


class Options(NamedTuple):
    operator: str
    interleaved: bool = False
    is_inverse: bool = False
    k_factor: float = 1.0
    v_factor: float = 1.0


@routed
def rotary(x: Any, cos: Any, sin: Any, positions: Any = None, *, interleaved: bool = False) -> Any:
    """Turns pairs of each head's entries by the angles of its token's position.

    Args:
        x: (..., tokens, heads, size).
        cos: (positions, pairs), and likewise `sin`. The entries after the first `2 * pairs` stay.
        positions: (..., tokens) of int32 or int64. By default they count from zero. One that the
            tables lack gives zeros.
        interleaved: A pair is two neighbours. Otherwise its entries are `pairs` apart.
    """
    options = Options("rotary", flag("rotary", "interleaved", interleaved))
    return _run(Arrays(x, cos=cos, sin=sin, positions=positions), options)


@routed
def rotary_and_cache(
    q: Any,
    k: Any,
    v: Any,
    cos: Any,
    sin: Any,
    positions: Any,
    k_cache: Any,
    v_cache: Any,
    slots: Any,
    *,
    interleaved: bool = False,
    k_scale: Any = None,
    v_scale: Any = None,
) -> Any:
    """In one kernel, gives `rotary` of `q`, and does `write_cache` of `rotary` of `k`, and `v`."""
    arrays = Arrays(q, k, v, cos, sin, positions, k_cache, v_cache, slots)
    options = Options("rotary_and_cache", flag("rotary_and_cache", "interleaved", interleaved))
    return _run(*_scaled(arrays, options, k_scale, v_scale))


@routed
def write_cache(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    slots: Any,
    *,
    k_scale: Any = None,
    v_scale: Any = None,
) -> None:
    """Puts tokens' keys and values in a paged cache.

    Args:
        k: (..., tokens, kv_heads, size), and likewise `v`, which may be None with its cache.
        k_cache: (pages, page_size, kv_heads, size). A latent cache, and its `k`, have no heads.
        slots: (..., tokens) of int32 or int64: `page * page_size + row` for each. A token whose
            slot is negative or beyond the cache is left out.
        k_scale: What an fp8 cache's entries are multiplied by when read: a number, or float32 for
            each head.
    """
    arrays = Arrays(k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots)
    _run(*_scaled(arrays, Options("write_cache"), k_scale, v_scale))


def _scaled(arrays: Arrays, options: Options, k_scale: Any, v_scale: Any) -> tuple[Arrays, Options]:
    k_factor, k_scale = number_or_array(options.operator, "k_scale", k_scale)
    v_factor, v_scale = number_or_array(options.operator, "v_scale", v_scale)
    return Arrays(*arrays[:-2], k_scale, v_scale), Options(*options[:-2], k_factor, v_factor)


def _run(arrays: Arrays, options: Options) -> Any:
    if goes_through_pytorch(arrays.k if arrays.q is None else arrays.q, *arrays):
        return pytorch().rotate_and_store(arrays, options)
    return run_rotation(arrays, options)


@planned
def run_rotation(*given: Any) -> Call:
    arrays, options = Arrays(*given[:-1]), given[-1]
    name = options.operator
    is_latent = name == "write_cache" and len(getattr(arrays.k_cache, "shape", ())) == 3
    label = {"rotary": "x", "write_cache": "k"}.get(name, "q")
    first = Operand.of(name, label, arrays.k if label == "k" else arrays.q, FLOATS)
    rank = 2 - is_latent
    fits = len(first.shape) > rank and 0 < first.shape[-1] <= _MAX_SIZE
    first.require_shape(
        fits, f"(..., tokens, {'heads, ' * (rank - 1)}size), with a size up to {_MAX_SIZE}"
    )
    tokens, size = first.shape[:-rank], first.shape[-1]

    def by_token(label: str, array: Any) -> Operand:
        operand = Operand.of(name, label, array, INDICES)
        operand.require_shape(operand.shape == tokens, tokens)
        return operand.flattened()

    def stored(label: str, source: Any, cache: Any, scale: Any, factor: float) -> list[Any]:
        x = Operand.of(name, label, source, FLOATS)
        x.require_shape(
            x.shape[:-rank] == tokens and 0 < x.shape[-1] <= _MAX_SIZE,
            f"({str(tokens)[1:-1].rstrip(',')}, kv_heads, size)",
        )
        target = Operand.of(name, f"{label}_cache", cache, [x.dtype, *FP8])
        inner = x.shape[-rank:]
        target.require_shape(
            target.shape[2:] == inner, f"(pages, page_size, {str(inner)[1:-1].rstrip(',')})"
        )
        target.require_writable()
        if target.dtype not in FP8 and (scale is not None or factor != 1):
            raise refusal(name, f"{label}_scale", "only an fp8 cache has a scale")
        inner = (1, *inner)[-2:]
        x = x.with_contiguous_rows().reshaped((math.prod(tokens), *inner))
        scales = scales_of(name, f"{label}_scale", scale, inner[0])
        return [x, target.reshaped((*target.shape[:2], *inner)), scales]

    operands, rotation = Arrays(), None
    if name != "write_cache":
        cos, sin = (Operand.of(name, x, getattr(arrays, x), FLOATS) for x in ("cos", "sin"))
        fits = len(cos.shape) == 2 and 0 < 2 * cos.shape[1] <= size
        cos.require_shape(fits, f"(positions, pairs), with at most {size // 2} pairs")
        sin.require_shape(sin.shape == cos.shape, f"{cos.shape}, like that of `cos`")
        if arrays.positions is None and cos.shape[0] < tokens[-1]:
            raise cos.refusal(f"it has {cos.shape[0]} positions, for {tokens[-1]} tokens")
        rotation = Rotation(cos.shape[1], options.interleaved, options.is_inverse)
        operands = Arrays(
            first.with_rank(3),
            cos=cos.with_contiguous_rows(),
            sin=sin.with_contiguous_rows(),
            positions=None if arrays.positions is None else by_token("positions", arrays.positions),
        )
    if name != "rotary":
        k, k_cache, k_scale = stored(
            "k", arrays.k, arrays.k_cache, arrays.k_scale, options.k_factor
        )
        if k.shape[-1] != size:
            raise k.refusal(f"its head size is {k.shape[-1]}, and that of `q` is {size}")
        slots = by_token("slots", arrays.slots)
        operands = operands._replace(k=k, k_cache=k_cache, k_scale=k_scale, slots=slots)
    if arrays.v is not None or arrays.v_cache is not None:
        v, v_cache, v_scale = stored(
            "v", arrays.v, arrays.v_cache, arrays.v_scale, options.v_factor
        )
        if v_cache.shape[:3] != k_cache.shape[:3]:
            raise v_cache.refusal("it must have the pages, page size and heads of `k_cache`")
        operands = operands._replace(v=v, v_cache=v_cache, v_scale=v_scale)
    return Call(
        rotate_and_store,
        operands,
        [options.k_factor, options.v_factor, tokens[-1]],
        [first.shape] if operands.q and len(tokens) > 1 else (),
        rotation=rotation,
        widths=(size, operands.v and operands.v.shape[-1]),
    )
