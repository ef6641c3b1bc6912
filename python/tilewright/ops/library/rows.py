"""The row operators."""

# mypy: allow-untyped-decorators

import functools
from typing import Any

import torch
from torch import Tensor

from tilewright.math import cdiv

from .. import rows
from ..kernels.factors import SCALE_BLOCK
from ..operands import FP8, dtype_name
from .common import call, floats_like, like_first, operator


@operator("softmax", like_first)
def _softmax(x: Tensor) -> Tensor:
    return rows.run_softmax((x,))


@operator("softmax_backward", like_first)
def _softmax_backward(out: Tensor, d_out: Tensor) -> Tensor:
    return rows.run_softmax_backward((out, d_out))


_softmax.register_autograd(
    lambda ctx, d_out: call(_softmax_backward, *ctx.saved_tensors, d_out),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


@operator("normalize", like_first)
def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, is_centred: bool
) -> Tensor:
    return rows.run_normalize((x, weight, bias), eps, is_centred)


def _like_norm_gradients(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return like_first(x), floats_like(x, x.shape[-1]), floats_like(x, x.shape[-1])


@operator("normalize_backward", _like_norm_gradients)
def _normalize_backward(
    x: Tensor, weight: Tensor | None, d_out: Tensor, eps: float, is_centred: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return rows.run_normalize_backward((x, weight, d_out), eps, is_centred)


def _keep_rows(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[3:]


def _norm_gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    found = call(_normalize_backward, *ctx.saved_tensors, d_out, *ctx.options)
    pairs = zip(found, ctx.needs_input_grad, strict=False)
    return *(each if needs else None for each, needs in pairs), None, None


_normalize.register_autograd(_norm_gradients, setup_context=_keep_rows)


def quantize_fp8(x: Tensor, dtype: Any, blocked: bool) -> Any:
    return call(_quantize_fp8, x, dtype_name("quantize_fp8", "dtype", dtype, FP8), blocked)


def _like_quantized(x: Tensor, dtype: str, blocked: bool) -> tuple[Tensor, Tensor]:
    across = cdiv(x.shape[-1], SCALE_BLOCK) if blocked else 1
    return x.new_empty(x.shape, dtype=getattr(torch, dtype)), floats_like(x, *x.shape[:-1], across)


@operator("quantize_fp8", _like_quantized)
def _quantize_fp8(x: Tensor, dtype: str, blocked: bool) -> tuple[Tensor, Tensor]:
    return rows.run_quantize((x,), dtype, blocked)


softmax = functools.partial(call, _softmax)
normalize = functools.partial(call, _normalize)
