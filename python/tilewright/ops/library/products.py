"""`matmul`."""

# mypy: allow-untyped-decorators

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.activations import GATES
from ..operands import refusal
from ..product_plans import Arrays, Options, run_matmul
from ..quantized import run_dequantize
from .common import autocast, call, differentiate, needs_gradient, operator, operator_of_tuples
from .rows import normalize

_KINDS = Arrays, Options
_ACTIVATIONS: dict[str, Any] = {
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def activated(x: Tensor, name: str | None) -> Tensor:
    if name in GATES:
        gate, other = x.chunk(2, -1)
        return _ACTIVATIONS[GATES[name]](gate) * other
    return x if name is None else _ACTIVATIONS[name](x)


def matmul(arrays: Arrays, options: Options) -> Tensor:
    if arrays.out is not None:
        if needs_gradient(arrays):
            reason = "an argument needs a gradient, which a result written in place cannot carry"
            raise refusal("matmul", "out", reason)
        call(_matmul_into, *arrays, *options)
        return arrays.out
    a, b = autocast(arrays.a, arrays.b)
    arrays, activation = Arrays(a, b, *arrays[2:]), options.activation
    if not needs_gradient(arrays):
        return call(_matmul, *arrays, *options)
    if arrays.norm is not None and not options.transpose_a:
        arrays = Arrays(
            normalize(a, arrays.norm, None, options.eps, False), *arrays[1:7], None, arrays.order
        )
    if activation is None:
        return call(_matmul, *arrays, *options)
    # The gradient of an activation needs its input, so that has to reach memory.
    product = call(_matmul, *arrays[:5], None, *arrays[6:], None, *options[1:])
    if activation in GATES and product.shape[-1] % 2:
        raise refusal("matmul", "b", f"its columns are odd, and {activation} needs two halves")
    out = activated(product, activation)
    return out if arrays.residual is None else (out + arrays.residual).to(out.dtype)


def _like_product(arrays: Arrays, options: Options) -> Tensor:
    a = arrays.a.mT if options.transpose_a else arrays.a
    leading, columns = a.shape[:-1], options.columns
    if not options.kind:
        b = arrays.b.mT if options.transpose_b else arrays.b
        leading, columns = (*b.shape[:-2], a.shape[-2]) if b.ndim > 2 else leading, b.shape[-1]
    dtype = torch.bfloat16 if a.element_size() == 1 else a.dtype
    dtype = getattr(torch, options.out_dtype) if options.out_dtype else dtype
    return a.new_empty((*leading, columns // (1 + (options.activation in GATES))), dtype=dtype)


def _run_into(arrays: Arrays, options: Options) -> None:
    run_matmul(arrays, options)


_matmul = operator_of_tuples("matmul", _KINDS, "Tensor", run_matmul, _like_product)
_matmul_into = operator_of_tuples("matmul_into", _KINDS, "()", _run_into, lambda *_: None, ["out"])


def product(a: Tensor, b: Tensor, out_dtype: str | None = None) -> Tensor:
    return _matmul(*Arrays(a, b), *Options(out_dtype=out_dtype))


def _gradients(
    arrays: Arrays, options: Options, needed: list[str], _: Any, d_out: Tensor
) -> dict[str, Any]:
    found = {"residual": d_out}
    if "bias" in needed:
        rows = d_out.flatten(end_dim=-2) if d_out.ndim > 1 else d_out[None]
        found["bias"] = rows.sum(0, dtype=torch.float32)
    a, b = arrays.a.mT if options.transpose_a else arrays.a, arrays.b
    if {"a", "b", "scale_a", "scale_b"}.isdisjoint(needed):
        return found
    if a.element_size() == 1 or "scale_b" in needed:
        raise NotImplementedError("matmul has no gradient for fp8 operands or their scales")
    if options.kind:
        sizes = options.group, options.columns, a.shape[-1]
        name = str(a.dtype).removeprefix("torch.")
        b = _dequantize(b, arrays.scale_b, arrays.order, options.kind, *sizes, name).mT
    b, d_out = b.mT if options.transpose_b else b, d_out.to(a.dtype)
    if "a" in needed:
        d_a = product(d_out, b.mT).sum_to_size(a.shape)
        found["a"] = d_a.mT if options.transpose_a else d_a
    if "b" in needed:
        if b.ndim == 2:
            count = a.shape[:-1].numel()
            a, d_out = a.reshape(count, b.shape[0]), d_out.reshape(count, b.shape[1])
        # It is computed in the layout that `b` has in memory, which is how PyTorch keeps it.
        d_b = product(a.mT, d_out) if b.stride(-1) == 1 else product(d_out.mT, a).mT
        found["b"] = d_b.mT if options.transpose_b else d_b
    return found


differentiate(_matmul, _KINDS, _gradients)


def _like_weights(words: Tensor, *rest: Any) -> Tensor:
    return words.new_empty(rest[4:6], dtype=getattr(torch, rest[6]))


@operator("dequantize", _like_weights)
def _dequantize(
    words: Tensor,
    table: Tensor,
    order: Tensor | None,
    kind: str,
    group: int,
    n: int,
    k: int,
    dtype: str,
) -> Tensor:
    return run_dequantize((words, table, order), kind, group, n, k, dtype)


dequantize = functools.partial(call, _dequantize)
