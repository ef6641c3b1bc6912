"""The operators as `torch.ops.tilewright`, for `torch.compile` and autograd."""

# mypy: allow-untyped-decorators

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.math import cdiv
from tilewright.runtime.torch_dispatch import argument_names, blaming_wrappers, define

from . import attending, products, rows
from .kernels.sums import SCALE_BLOCK
from .operands import FLOATS, FP8, dtype_name, refusal

_ACTIVATIONS: dict[str, Any] = {
    "relu": torch.relu,
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
}


def _operator(name: str, describe: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    return lambda run: define(f"tilewright::{name}", name, run, describe)


def _call(op: Any, *args: Any) -> Any:
    if torch.compiler.is_compiling():
        return op(*args)
    given = dict(zip(argument_names(op), args, strict=True))
    for name in given.keys() & {"scale", "eps"}:
        if isinstance(given[name], Tensor):  # PyTorch would take its value and drop its gradient.
            raise refusal(op._name, name, "it is a tensor, and must be a number")
    with blaming_wrappers(op._name, given):
        return op(*args)


def _like_first(first: Tensor, *rest: Any) -> Tensor:
    return first.new_empty(first.shape)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    activation: str | None,
    transpose_a: bool,
    transpose_b: bool,
    out_dtype: Any,
    fast_accumulation: bool,
) -> Tensor:
    if out_dtype is None:
        out_dtype = torch.bfloat16 if a.element_size() == 1 else a.dtype
    out_dtype = getattr(torch, dtype_name("matmul", "out_dtype", out_dtype, FLOATS))
    # The gradient of an activation needs its input, so that has to reach memory.
    is_apart = activation in _ACTIVATIONS and _needs_gradient(a, b, bias)
    fused = None if is_apart else activation
    options = fused, transpose_a, transpose_b, out_dtype, fast_accumulation
    out = _call(_matmul, a, b, bias, scale_a, scale_b, *options)
    return _ACTIVATIONS[activation](out) if is_apart and activation else out


def _like_product(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    transpose_a, transpose_b, out_dtype = rest[4:7]
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    leading = (*b.shape[:-2], a.shape[-2]) if b.ndim > 2 else a.shape[:-1]
    return a.new_empty((*leading, b.shape[-1]), dtype=out_dtype)


@_operator("matmul", _like_product)
def _matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    activation: str | None,
    transpose_a: bool,
    transpose_b: bool,
    out_dtype: torch.dtype,
    fast_accumulation: bool,
) -> Tensor:
    options = activation, transpose_a, transpose_b, out_dtype, fast_accumulation
    return products.run_matmul((a, b, bias, scale_a, scale_b), *options)


def _keep_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _, _, _, ctx.activation, ctx.transpose_a, ctx.transpose_b, _, _ = inputs
    ctx.save_for_backward(a, b)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return _matmul(a, b, None, None, None, None, False, False, a.dtype, False)


def _matmul_gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    if a.element_size() == 1 or ctx.activation:
        raise NotImplementedError("matmul has no gradient for fp8 operands or a fused activation")
    a, b = a.mT if ctx.transpose_a else a, b.mT if ctx.transpose_b else b
    d_a = d_b = d_bias = None
    if ctx.needs_input_grad[2]:
        d_bias = d_out.flatten(end_dim=-2) if d_out.ndim > 1 else d_out[None]
        d_bias = d_bias.sum(0, dtype=torch.float32)
    d_out = d_out.to(a.dtype)
    if ctx.needs_input_grad[0]:
        d_a = _product(d_out, b.mT).sum_to_size(a.shape)
        d_a = d_a.mT if ctx.transpose_a else d_a
    if ctx.needs_input_grad[1]:
        if b.ndim == 2:
            count = a.shape[:-1].numel()
            a, d_out = a.reshape(count, b.shape[0]), d_out.reshape(count, b.shape[1])
        # It is computed in the layout that `b` has in memory, which is how PyTorch keeps it.
        d_b = _product(a.mT, d_out) if b.stride(-1) == 1 else _product(d_out.mT, a).mT
        d_b = d_b.mT if ctx.transpose_b else d_b
    return d_a, d_b, d_bias, *[None] * 7


_matmul.register_autograd(_matmul_gradients, setup_context=_keep_factors)


def _like_groups(a: Tensor, b: Tensor, sizes: Tensor, transpose_b: bool) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1 if transpose_b else 2]))


@_operator("grouped_matmul", _like_groups)
def _grouped_matmul(a: Tensor, b: Tensor, sizes: Tensor, transpose_b: bool) -> Tensor:
    return products.run_grouped_matmul((a, b, sizes), transpose_b)


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None) -> Any:
    if _needs_gradient(q, k, v):
        return _call(_attention_forward, q, k, v, causal, scale)[0]
    return _call(_attention, q, k, v, causal, scale)


@_operator("attention", _like_first)
def _attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None) -> Tensor:
    return attending.run_attention((q, k, v), causal, scale, False)


def _like_attention(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((*q.shape[:-1], 2), dtype=torch.float32)


@_operator("attention_forward", _like_attention)
def _attention_forward(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    out, log_sums = attending.run_attention((q, k, v), causal, scale, True)
    return out, log_sums


def _like_gradients(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@_operator("attention_backward", _like_gradients)
def _attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    d_out: Tensor,
    causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    d_q, d_k, d_v = attending.run_attention_backward((q, k, v, out, log_sums, d_out), causal, scale)
    return d_q, d_k, d_v


def _keep_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[3:]
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(output[1])


def _attention_gradients(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_attention_backward(*ctx.saved_tensors, d_out, *ctx.options), None, None


_attention_forward.register_autograd(_attention_gradients, setup_context=_keep_attention)


@_operator("decode", _like_first)
def _decode(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    return attending.run_decode((q, k, v, lengths), causal, scale)


def _like_latents(q: Tensor, *rest: Any) -> Tensor:
    return q.new_empty((*q.shape[:-1], attending.LATENT_SIZE))


@_operator("mla_decode", _like_latents)
def _mla_decode(
    q: Tensor, cache: Tensor, lengths: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    return attending.run_mla_decode((q, cache, None, lengths), causal, scale)


@_operator("softmax", _like_first)
def _softmax(x: Tensor) -> Tensor:
    return rows.run_softmax((x,))


@_operator("normalize", _like_first)
def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, is_centred: bool
) -> Tensor:
    return rows.run_normalize((x, weight, bias), eps, is_centred)


def quantize_fp8(x: Tensor, dtype: Any, blocked: bool) -> Any:
    return _call(_quantize_fp8, x, dtype_name("quantize_fp8", "dtype", dtype, FP8), blocked)


def _like_quantized(x: Tensor, dtype: str, blocked: bool) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], cdiv(x.shape[-1], SCALE_BLOCK) if blocked else 1)
    return x.new_empty(x.shape, dtype=getattr(torch, dtype)), x.new_empty(
        shape, dtype=torch.float32
    )


@_operator("quantize_fp8", _like_quantized)
def _quantize_fp8(x: Tensor, dtype: str, blocked: bool) -> tuple[Tensor, Tensor]:
    values, scales = rows.run_quantize((x,), dtype, blocked)
    return values, scales


grouped_matmul = functools.partial(_call, _grouped_matmul)
decode = functools.partial(_call, _decode)
mla_decode = functools.partial(_call, _mla_decode)
softmax = functools.partial(_call, _softmax)
normalize = functools.partial(_call, _normalize)
