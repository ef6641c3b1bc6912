"""`attention`, `packed_attention` and `block_mask`."""

from __future__ import annotations

import functools
import secrets
from typing import Any, NamedTuple

from .attention_plans import Arrays, Options, run_attention, run_block_lists
from .calls import goes_through_pytorch, pytorch, routed
from .operands import flag, one_of, real, refusal, vector_beside, whole
from .users_functions import bound, by_field


class BlockMask(NamedTuple):
    """A mask, with the lists of its blocks that are not wholly hidden. `block_mask` makes one."""

    mask: Any
    reach: tuple[int | None, int | None]
    by_queries: Any
    by_keys: Any
    lengths: tuple[int, int]


def _plain_with_gradient(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    *,
    scale: float | None = None,
    layout: str = "bhsd",
    **options: Any,
) -> Any:
    """A small call takes less time on the GPU than the general way to autograd does on the host."""
    by_tokens = _is_by_tokens("attention", layout)
    arrays, checked = _checked("attention", Arrays(q, k, v), causal, scale, by_tokens, **options)
    is_plain = all(each is None for each in arrays[3:]) and not checked.keeps_sums
    return pytorch().plain_attention(checked) if is_plain else None


@functools.partial(routed, with_gradient=_plain_with_gradient)
def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    *,
    scale: float | None = None,
    layout: str = "bhsd",
    **options: Any,
) -> Any:
    """`softmax(q @ k.T * scale) @ v` for each head.

    Args:
        q: (batch, heads, queries, size) of float16 or bfloat16. The size is 8, 16, ... or 256.
        k: (batch, kv_heads, keys, size). Each of its heads serves `heads / kv_heads` neighbours.
        v: Like `k`, but its last size may be smaller.
        causal: The queries are the last of the sequence, and see no later key.
        scale: By default `size ** -0.5`.
        layout: With "bshd", the heads of `q`, `k`, `v` and the result come after the tokens.
        options: `window`, `mask`, `bias`, `softcap`, `sinks`, `score`, `dropout`, `seed` and
            `return_lse`. docs/ops-attention.md describes them.
    """
    by_tokens = _is_by_tokens("attention", layout)
    return _attend("attention", Arrays(q, k, v), causal, scale, by_tokens, **options)


@routed
def packed_attention(
    q: Any,
    k: Any,
    v: Any,
    offsets: Any,
    key_offsets: Any = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    **options: Any,
) -> Any:
    """`attention` within each of several sequences that lie end to end.

    Args:
        q: (tokens, heads, size), and likewise `k` and `v`.
        offsets: (sequences + 1,) of int32 or int64: where each sequence starts, and the last ends.
        key_offsets: The same for `k` and `v`, if theirs differ.
    """
    arrays = Arrays(q, k, v, offsets=offsets)
    arrays = arrays._replace(key_offsets=offsets if key_offsets is None else key_offsets)
    if offsets is None:
        raise refusal("packed_attention", "offsets", "it is None, and must be an array")
    return _attend("packed_attention", arrays, causal, scale, True, **options)


def block_mask(
    mask: Any, q: Any, k: Any, causal: bool = False, *, window: Any = None, layout: str = "bhsd"
) -> BlockMask:
    """Finds a mask's dead blocks once, for all calls of `attention` with these lengths.

    Of `q` and `k` it takes only the shapes and the device.
    """
    reach, by_tokens = reach_of("block_mask", causal, window), _is_by_tokens("block_mask", layout)
    function, held = bound("block_mask", "mask", mask, []) if callable(mask) else (None, [])
    if mask is None:
        raise refusal("block_mask", "mask", "it is None, and must be an array or a function")
    arrays = Arrays(q, k, k, mask=None if function else mask, **by_field(held))
    options = Options("block_mask", *reach, by_tokens=by_tokens, mask_function=function)
    if goes_through_pytorch(*arrays):
        lists = pytorch().block_lists(arrays, options)
    else:
        lists = run_block_lists(arrays, options)
    return BlockMask(mask, reach, lists[0], lists[1], _lengths(q, k, by_tokens))


def _is_by_tokens(operator: str, layout: Any) -> bool:
    return bool(one_of(operator, "layout", layout, ("bhsd", "bshd")) == "bshd")


def _lengths(q: Any, k: Any, by_tokens: bool) -> Any:
    return tuple(tuple(getattr(x, "shape", ()))[2 - by_tokens : 3 - by_tokens] for x in (q, k))


def reach_of(operator: str, causal: Any, window: Any) -> tuple[int | None, int | None]:
    """How many keys a query sees before and after its own. None is no limit."""
    if isinstance(window, tuple | list) and len(window) == 2:
        before, after = (None if n is None else whole(operator, "window", n) for n in window)
    else:
        before = after = None if window is None else whole(operator, "window", window, 1) - 1
    return before, 0 if flag(operator, "causal", causal) else after


def _attend(*args: Any, **keywords: Any) -> Any:
    arrays, options = _checked(*args, **keywords)
    if goes_through_pytorch(*arrays):
        results = pytorch().attention(arrays, options)
    else:
        results = run_attention(arrays, options)
    return (results[0], results[1]) if options.keeps_sums else results[0]


def _checked(
    operator: str,
    arrays: Arrays,
    causal: Any,
    scale: Any,
    by_tokens: bool,
    *,
    window: Any = None,
    mask: Any = None,
    bias: Any = None,
    softcap: Any = None,
    sinks: Any = None,
    score: Any = None,
    dropout: Any = 0.0,
    seed: Any = None,
    return_lse: Any = False,
) -> tuple[Arrays, Options]:
    reach = reach_of(operator, causal, window)
    if isinstance(mask, BlockMask):
        _check_block_mask(operator, mask, arrays, reach, by_tokens)
        arrays = arrays._replace(lists=mask.by_queries, key_lists=mask.by_keys)
        mask, reach = mask.mask, mask.reach
    mask_function, held = bound(operator, "mask", mask, []) if callable(mask) else (None, [])
    if score is not None:
        score, held = bound(operator, "score", score, held)
    if (dropout := real(operator, "dropout", dropout, may_be_zero=True)) >= 1:
        raise refusal(operator, "dropout", f"it is {dropout}, and must be less than 1")
    if seed is not None:
        seed = whole(operator, "seed", seed, 0, 2**64 - 1)
    mask = None if mask_function else mask
    arrays = arrays._replace(bias=bias, sinks=sinks, mask=mask, **by_field(held))
    options = Options(
        operator,
        *reach,
        None if scale is None else real(operator, "scale", scale),
        None if softcap is None else real(operator, "softcap", softcap),
        dropout,
        by_tokens,
        flag(operator, "return_lse", return_lse),
        score,
        mask_function,
    )
    if dropout:
        arrays = arrays._replace(seed=_seed_array(operator, arrays.q, seed))
    return arrays, options


def _check_block_mask(
    operator: str, mask: BlockMask, arrays: Arrays, reach: Any, by_tokens: bool
) -> None:
    if arrays.offsets is not None:
        raise refusal(operator, "mask", "it is a block mask; pass its array or function itself")
    if reach not in ((None, None), mask.reach):
        reason = "it was made with another `causal` or `window`; give them to `block_mask`"
        raise refusal(operator, "mask", reason)
    if mask.lengths != _lengths(arrays.q, arrays.k, by_tokens):
        raise refusal(operator, "mask", "it was made for another number of queries or keys")


def _seed_array(operator: str, like: Any, seed: int | None) -> Any:
    """Two words on the device of `like`. PyTorch draws them there, so a graph's replays differ."""
    if seed is None and hasattr(like, "new_empty"):
        return pytorch().random_words(like)
    words = divmod(secrets.randbits(64) if seed is None else seed, 2**32)
    return vector_beside(operator, like, [(word ^ 2**31) - 2**31 for word in words])
