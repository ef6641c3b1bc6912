"""Checks the arguments of attention, and picks its kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from . import cache_plans, tiling
from .calls import Call, planned
from .head_operands import HeadOperands, sinks_of
from .kernels import attention, attention_backward, masks
from .kernels.masks import BLOCK
from .kernels.scoring import Function, Rules
from .operands import FLOATS, INDICES, Operand, refusal
from .users_functions import MAX_ARRAYS, check_signature, ignores

_FEW_QUERIES = 16


class Arrays(NamedTuple):
    q: Any
    k: Any
    v: Any
    bias: Any = None
    sinks: Any = None
    mask: Any = None
    offsets: Any = None
    key_offsets: Any = None
    lists: Any = None
    key_lists: Any = None
    seed: Any = None
    array_0: Any = None
    array_1: Any = None
    array_2: Any = None
    array_3: Any = None


class Options(NamedTuple):
    operator: str
    before: int | None = None
    after: int | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0
    by_tokens: bool = False
    keeps_sums: bool = False
    score_function: Function | None = None
    mask_function: Function | None = None


def run_attention(arrays: Arrays, options: Options) -> tuple[Any, ...]:
    """The output, and if it `keeps_sums` the log-sum-exp and what the backward pass needs."""
    if _lacks_lists(arrays, options) and not _is_for_cache_kernel(arrays, options):
        arrays = _with_lists(arrays, options)
    results = _run_forward(arrays, options)
    return results if isinstance(results, tuple) else (results,)


def run_attention_backward(
    arrays: Arrays, options: Options, rest: tuple[Any, ...], is_deterministic: bool
) -> tuple[Any, ...]:
    """`rest` is `out`, `log_sums`, `d_out`, `d_lse` and `d_bias`. The last two may be None."""
    if _lacks_lists(arrays, options):
        arrays = _with_lists(arrays, options)
    return tuple(_run_backward((*arrays, *rest), options, is_deterministic))


def _lacks_lists(arrays: Arrays, options: Options) -> bool:
    return arrays.lists is None and (arrays.mask is not None or options.mask_function is not None)


def _with_lists(arrays: Arrays, options: Options) -> Arrays:
    lists, key_lists = run_block_lists(arrays, options)
    return arrays._replace(lists=lists, key_lists=key_lists)


def _is_for_cache_kernel(arrays: Arrays, options: Options) -> bool:
    """Whether there are so few queries that their keys are better split among blocks."""
    shape = getattr(arrays.q, "shape", ())
    if len(shape) != 4 or shape[2 - options.by_tokens] > _FEW_QUERIES or options.keeps_sums:
        return False
    has_functions = options.score_function or options.mask_function
    return not (has_functions or options.dropout) and arrays.bias is None


class _Checked:
    def __init__(self, given: Arrays, options: Options) -> None:
        name, is_packed = options.operator, given.offsets is not None
        self.heads = heads = HeadOperands.dense(name, *given[:3], options.by_tokens, is_packed)
        self.options, self.is_packed = options, is_packed
        self.scores = scores = (heads.batch, heads.heads, heads.queries, heads.keys)
        least = heads.queries if options.after == 0 else min(heads.queries, 1)
        if heads.keys < least and not is_packed:
            reason = f"it has {heads.keys} keys, and needs {least} so that every query sees one"
            raise heads.k.refusal(reason)
        bias = Operand.optional(name, "bias", given.bias, FLOATS)
        mask = Operand.optional(name, "mask", given.mask, ["bool"])
        offsets = [
            Operand.optional(name, x, getattr(given, x), INDICES) for x in given._fields[6:8]
        ]
        if offsets[0] and offsets[1]:
            shape = offsets[0].shape
            offsets[0].require_shape(len(shape) == 1 and shape[0], "(sequences + 1,)")
            offsets = [each and each.as_vector(shape[0]) for each in offsets]
        lists = [Operand.optional(name, "mask", each, ["int32"]) for each in given[8:10]]
        if lists[0] and any(
            n not in (1, m) for n, m in zip(lists[0].shape, scores[:2], strict=False)
        ):
            raise refusal(name, "mask", "it was made for another batch size or number of heads")
        self.operands = Arrays._make(
            (
                heads.q,
                heads.k,
                heads.v,
                bias and bias.broadcasting_to(scores),
                sinks_of(name, given.sinks, heads.heads),
                mask and mask.broadcasting_to(scores),
                *offsets,
                *lists,
                Operand.optional(name, "seed", given.seed, ["int32"]),
                *(_users_array(name, each) for each in given[-MAX_ARRAYS:]),
            )
        )
        if options.score_function:
            check_signature(name, "score", options.score_function, "score, batch, head, query, key")
        if options.mask_function:
            check_signature(name, "mask", options.mask_function, "batch, head, query, key")
        self.rules = Rules(
            options.before,
            options.after,
            options.softcap,
            options.dropout,
            options.score_function,
            options.mask_function,
            bias is not None and self.operands.bias.shape[2] > 1,
        )
        self.has_users_code = bool(options.score_function or options.mask_function)
        self.scale = options.scale or heads.size**-0.5
        extras = bias, lists[0], options.score_function, options.dropout or None
        self.is_plain = all(each is None for each in extras)

    def taken(self, names: str) -> tuple[list[Operand | None], list[int]]:
        """Those operands and the arrays of the functions, and their positions."""
        fields = Arrays._fields
        positions = [fields.index(name) for name in (*names.split(), *fields[-MAX_ARRAYS:])]
        return [self.operands[position] for position in positions], positions


def _users_array(operator: str, array: Any) -> Operand | None:
    return None if array is None else Operand.of(operator, "an array of a function", array, None)


def listed_sizes(sizes: Sequence[int], mask_shape: Any, function: Function | None) -> list[int]:
    """The batch size and the heads, or 1 where a mask is the same for all."""
    alike = [ignores(function, dim) if function else mask_shape[dim] == 1 for dim in range(2)]
    return [1 if is_alike else size for is_alike, size in zip(alike, sizes, strict=True)]


@planned
def run_block_lists(*given: Any) -> Call:
    checked = _Checked(Arrays(*given[:-1]), options := given[-1])
    function, mask = options.mask_function, checked.operands.mask
    sizes = [*listed_sizes(checked.scores[:2], mask and mask.shape, function), *checked.scores[2:]]
    operands, positions = checked.taken("q mask offsets key_offsets")
    return Call(
        masks.list_blocks,
        operands,
        sizes,
        has_users_code=function is not None,
        rules=Rules(options.before, options.after, mask=function),
    ).taking(*positions)


@planned
def _run_forward(*given: Any) -> Call:
    arrays, options = Arrays(*given[:-1]), given[-1]
    checked = _Checked(arrays, options)
    heads, operands = checked.heads, checked.operands
    if _is_for_cache_kernel(arrays, options):
        call = cache_plans.plan(
            heads, checked.rules, checked.scale, sinks=operands.sinks, mask=operands.mask
        )
        return call.taking(0, 1, 2, *[None] * 3, 4, 5)
    batch, count, queries, keys = checked.scores
    seen = keys // max(operands.offsets.shape[0] - 1, 1) if checked.is_packed else keys
    if options.after == 0:
        seen -= min(queries, seen) // 2
    if options.before is not None and options.after is not None:
        seen = min(seen, options.before + options.after + 1)
    work = tiling.AttentionWork(
        (batch, count, queries, heads.size),
        heads.value_size,
        heads.q.dtype,
        seen,
        options.after == 0,
        checked.is_plain,
        checked.rules.bias_has_rows or options.dropout > 0,
        operands.bias is not None or options.score_function is not None,
    )
    tiles, has_fixed_top = tiling.for_attention(work, tiling.chip(heads.q.device))
    shapes = [(queries, count, heads.value_size), (count, queries), (1, count, queries, 2)]
    taken, positions = checked.taken("q k v bias sinks mask offsets key_offsets lists seed")
    return Call(
        attention.forward,
        taken,
        [checked.scale],
        shapes if checked.is_packed else (),
        checked.has_users_code,
        tiles=tiles,
        rules=checked.rules,
        by_tokens=options.by_tokens,
        keeps_sums=options.keeps_sums,
        is_ragged=operands.lists is None or keys % BLOCK > 0,
        has_fixed_top=has_fixed_top,
    ).taking(*positions)


@planned
def _run_backward(*given: Any) -> Call:
    *arrays, out, log_sums, d_out, d_lse, d_bias, options, is_deterministic = given
    checked, name = _Checked(Arrays(*arrays), options), options.operator
    heads, rows = checked.heads, checked.scores[:3]
    shape = (*heads.q.shape[:3], heads.value_size)
    out, d_out = (
        Operand.of(name, label, array, [heads.q.dtype]).with_contiguous_rows().reshaped(shape)
        for label, array in (("out", out), ("d_out", d_out))
    )
    log_sums, d_lse, d_bias = (
        Operand.optional(name, label, array, ["float32"])
        for label, array in (("log_sums", log_sums), ("d_lse", d_lse), ("d_bias", d_bias))
    )
    d_lse = d_lse and d_lse.with_contiguous_rows().reshaped(rows)
    chip = tiling.chip(heads.q.device)
    tiles = tiling.for_attention_backward(
        heads.size, heads.value_size, checked.is_plain, d_bias is not None, chip
    )
    shapes = [*(each.shape[1:] for each in checked.operands[:3]), rows[1:]]
    taken, positions = checked.taken("q k v bias mask offsets key_offsets lists key_lists seed")
    return Call(
        attention_backward.backward,
        [*taken, out, log_sums, d_out, d_lse, d_bias],
        [checked.scale],
        shapes if checked.is_packed else (),
        checked.has_users_code,
        tiles=tiles,
        rules=checked.rules,
        by_tokens=options.by_tokens,
        group=heads.heads // heads.kv_heads,
        has_lists_by_head=bool(checked.operands.lists and checked.operands.lists.shape[1] > 1),
        is_ragged=options.after != 0 and heads.keys % BLOCK > 0,
        is_deterministic=is_deterministic,
    ).taking(*positions, *range(len(arrays), len(given)))
