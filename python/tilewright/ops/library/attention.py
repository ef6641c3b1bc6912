"""`attention` and its block masks."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.math import cdiv
from tilewright.runtime.torch_state import is_tracing

from .. import attention_plans as plans
from ..attention_plans import Arrays, Options
from ..calls import goes_through_pytorch, routed
from ..kernels.masks import BLOCK, FIRST_ENTRY
from ..kernels.scoring import Function
from .common import (
    autocast,
    call,
    floats_like,
    like_first,
    needs_gradient,
    operator_of_tuples,
    unpacked,
)


class _Options(NamedTuple):
    """`Options`, with a number that stands for its functions, since no operator takes any."""

    operator: str
    before: int | None
    after: int | None
    scale: float | None
    softcap: float | None
    dropout: float
    by_tokens: bool
    keeps_sums: bool
    functions: int


@dataclass(frozen=True, eq=False)
class _Functions:
    score: Function | None
    mask: Function | None
    number: int


_NUMBERS = itertools.count(1)
_LIVE = weakref.WeakValueDictionary[int, _Functions]()
_TRACED: list[_Functions] = []
"""Those of graphs, which may run at any later time."""
_KINDS = Arrays, _Options
_BackwardArrays = NamedTuple(  # type: ignore[misc]
    "_BackwardArrays",
    [(name, Any) for name in (*Arrays._fields, "out", "log_sums", "d_out", "d_lse")],
)


def _registered(score: Function | None, mask: Function | None) -> _Functions:
    functions = _Functions(score, mask, next(_NUMBERS))
    _LIVE[functions.number] = functions
    return functions


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _traced_number(score: Any, mask: Any, *closures: Any) -> int:
    """It takes what the functions have closed over only so that the graph depends on that."""
    _TRACED.append(_registered(score and Function(*score), mask and Function(*mask)))
    return _TRACED[-1].number


def _call(op: Any, arrays: Arrays, options: Options, keeps_sums: bool) -> Any:
    functions, number = options[-2:], 0
    if any(each is not None for each in functions):
        if torch.compiler.is_compiling() or is_tracing():
            given = [each.function for each in functions if each is not None]
            cells = [cell for each in given for cell in getattr(each, "__closure__", None) or ()]
            parts = [None if each is None else tuple(each) for each in functions]
            number = _traced_number(*parts, *[cell.cell_contents for cell in cells])
        else:
            alive = _registered(options.score_function, options.mask_function)
            number = alive.number
    return call(op, *arrays, *options[:7], keeps_sums, number)


def _plain(options: _Options) -> Options:
    if not options.functions:
        return Options(*options[:-1])
    functions = _LIVE[options.functions]
    return Options(*options[:-1], functions.score, functions.mask)


def attention(arrays: Arrays, options: Options) -> Any:
    arrays = Arrays._make([*autocast(*arrays[:3]), *arrays[3:]])
    return _call(_forward, arrays, options, options.keeps_sums or needs_gradient(arrays))


def block_lists(arrays: Arrays, options: Options) -> Any:
    arrays = Arrays(*[x.detach() if isinstance(x, Tensor) else x for x in arrays])
    return _call(_block_lists, arrays, options, False)


def random_words(like: Tensor) -> Tensor:
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=like.device)


def _rows(q: Tensor, options: _Options) -> tuple[int, ...]:
    """The shape of the log-sum-exp."""
    *batch, first, second, _ = q.shape
    return (*batch, second, first) if options.by_tokens else (*batch, first, second)


def _like_forward(arrays: Arrays, options: _Options) -> list[Tensor]:
    q, rows = arrays.q, _rows(arrays.q, options)
    out = q.new_empty((*q.shape[:-1], arrays.v.shape[-1]))
    if not options.keeps_sums:
        return [out]
    return [out, floats_like(q, *rows), floats_like(q, *(1, *rows)[-3:], 2)]


def _like_lists(arrays: Arrays, options: _Options) -> list[Tensor]:
    *leading, queries = _rows(arrays.q, options)
    down, across = cdiv(queries, BLOCK), cdiv(_rows(arrays.k, options)[-1], BLOCK)
    shape = None if arrays.mask is None else (1, 1, 1, *arrays.mask.shape)[-4:]
    leading = plans.listed_sizes(leading, shape, _plain(options).mask_function)
    shapes = (down, FIRST_ENTRY + across), (across, FIRST_ENTRY + down)
    return [arrays.q.new_empty((*leading, *shape), dtype=torch.int32) for shape in shapes]


_forward = operator_of_tuples(
    "attention",
    _KINDS,
    "Tensor[]",
    lambda arrays, options: list(plans.run_attention(arrays, _plain(options))),
    _like_forward,
)
_block_lists = operator_of_tuples(
    "block_lists",
    _KINDS,
    "Tensor[]",
    lambda arrays, options: list(plans.run_block_lists(arrays, _plain(options))),
    _like_lists,
)


def _run_backward(given: Any, options: _Options) -> list[Tensor]:
    """In it, `keeps_sums` asks for the gradient of the bias."""
    arrays, d_bias = Arrays(*given[:-4]), None
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    if options.keeps_sums:
        shape = (1, 1, 1, *arrays.bias.shape)[-4:]
        if is_deterministic:  # Each score then has an entry of its own.
            shape = (1, *_rows(arrays.q, options), shape[-1])[-4:]
        d_bias = arrays.q.new_zeros(shape, dtype=torch.float32)
    rest = *given[-4:], d_bias
    results = list(plans.run_attention_backward(arrays, _plain(options), rest, is_deterministic))
    return results if d_bias is None else [*results, d_bias.sum_to_size(arrays.bias.shape)]


def _like_backward(arrays: Any, options: _Options) -> list[Tensor]:
    results = [*map(like_first, arrays[:3]), floats_like(arrays.q, *_rows(arrays.q, options))]
    return [*results, floats_like(arrays.q, *arrays.bias.shape)] if options.keeps_sums else results


_backward = operator_of_tuples(
    "attention_backward", (_BackwardArrays, _Options), "Tensor[]", _run_backward, _like_backward
)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    arrays, ctx.options = unpacked(_KINDS, inputs)
    ctx.functions = _LIVE.get(ctx.options.functions)
    ctx.save_for_backward(*arrays, *output)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_outs: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    *arrays, out, lse, log_sums = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_outs[0] is None else d_outs[0]
    needs_bias, needs_sinks = ctx.needs_input_grad[3:5]
    options = ctx.options._replace(keeps_sums=needs_bias)
    d_q, d_k, d_v, dots, *d_bias = call(
        _backward, *arrays, out, log_sums, d_out, d_outs[1], *options
    )
    d_sinks = None
    if needs_sinks:
        sinks = arrays[4].float()[:, None]
        shares = torch.where(sinks > -torch.inf, (sinks - lse).exp(), 0)
        d_sinks = -(shares * dots).sum(-1).sum_to_size(sinks.shape[:1])
    found = d_q, d_k, d_v, d_bias[0] if d_bias else None, d_sinks
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


_forward.register_autograd(_gradients, setup_context=_keep)


@functools.lru_cache
def plain_attention(options: Options) -> Callable[..., Tensor]:
    """For plain tensors that only autograd follows, and no array but `q`, `k` and `v`."""
    options = options._replace(keeps_sums=True)

    @routed
    def attention(q: Any, k: Any, v: Any) -> Any:
        return plans.run_attention(Arrays(q, k, v), options)[::2]

    @routed
    def attention_backward(saved: Any, d_out: Any, is_deterministic: bool) -> Any:
        arrays, rest = Arrays(*saved[:3]), (*saved[3:], d_out, None)
        if goes_through_pytorch(d_out, *saved):
            return tuple(call(_backward, *arrays, *rest, *options[:7], False, 0)[:3])
        return plans.run_attention_backward(arrays, options, (*rest, None), is_deterministic)[:3]

    class PlainAttention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out, log_sums = attention(q, k, v)
            ctx.save_for_backward(q, k, v, out, log_sums)
            return out

        @staticmethod
        def backward(ctx: Any, d_out: Tensor) -> Any:
            is_deterministic = torch.are_deterministic_algorithms_enabled()
            return attention_backward(ctx.saved_tensors, d_out, is_deterministic)

    # The class's own `apply` only adds a search for the transforms of `torch.func`.
    apply = super(torch.autograd.Function, PlainAttention).apply
    return lambda q, k, v, *_, **__: apply(q, k, v)
