"""Grouped products, routing and the layer of experts."""

# mypy: allow-untyped-decorators

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import group_plans as plans
from ..group_plans import ExpertArrays, GroupArrays, GroupOptions
from ..kernels.activations import GATES
from .common import (
    autocast,
    by_recomputing,
    call,
    differentiate,
    floats_like,
    like_first,
    needs_gradient,
    operator,
    operator_of_tuples,
    unscaled,
)
from .products import activated


class _ExpertOptions(NamedTuple):
    activation: str


_GROUPS, _EXPERTS = (GroupArrays, GroupOptions), (ExpertArrays, _ExpertOptions)


def grouped_matmul(arrays: GroupArrays, options: GroupOptions) -> Tensor:
    arrays = GroupArrays._make([*autocast(arrays.a, arrays.b), *arrays[2:]])
    if needs_gradient(arrays):
        return activated(call(_grouped, *arrays, options.transpose_b, None), options.activation)
    return call(_grouped, *arrays, *options)


def _like_groups(arrays: GroupArrays, options: GroupOptions) -> Tensor:
    a, columns = arrays.a, arrays.b.shape[1 if options.transpose_b else 2]
    shape = a.shape[0], columns // (1 + (options.activation in GATES))
    return a.new_empty(shape, dtype=torch.bfloat16 if a.element_size() == 1 else a.dtype)


@operator("outer_products", lambda a, b, sizes: a.new_empty((len(sizes), a.shape[1], b.shape[1])))
def _outer_products(a: Tensor, b: Tensor, sizes: Tensor) -> Tensor:
    return plans.run_outer_products((a, b, sizes))


def _group_gradients(
    arrays: GroupArrays, options: GroupOptions, needed: list[str], _: Any, d_out: Tensor
) -> dict[str, Any]:
    (a, b, sizes, *_), found = arrays, {}
    if a.element_size() == 1:
        raise NotImplementedError("grouped_matmul has no gradient for fp8 operands or their scales")
    if "a" in needed:
        found["a"] = _grouped(*GroupArrays(d_out, b, sizes), not options.transpose_b, None)
    if "b" in needed:
        found["b"] = _outer_products(*((d_out, a) if options.transpose_b else (a, d_out)), sizes)
    return found


_grouped = operator_of_tuples(
    "grouped_matmul", _GROUPS, "Tensor", plans.run_grouped_matmul, _like_groups
)
differentiate(_grouped, _GROUPS, _group_gradients)


def _like_routes(logits: Tensor, _: str, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    weights = floats_like(logits, *logits.shape[:-1], top_k)
    return weights, torch.empty_like(weights, dtype=torch.int32)


@operator("route", _like_routes)
def _route(logits: Tensor, name: str, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    return plans.run_route((logits,), name, top_k, renormalize)


def _keep_routes(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], *output)
    ctx.renormalize = inputs[3]


def _route_gradients(ctx: Any, d_weights: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    logits, weights, ids = ctx.saved_tensors
    terms, zeros = weights * d_weights, torch.zeros_like(logits, dtype=torch.float32)
    shares = (
        zeros.scatter(-1, ids.long(), weights) if ctx.renormalize else logits.float().softmax(-1)
    )
    d_logits = zeros.scatter(-1, ids.long(), terms) - shares * terms.sum(-1, keepdim=True)
    return d_logits, None, None, None


_route.register_autograd(_route_gradients, setup_context=_keep_routes)
route = functools.partial(call, _route)


def experts(arrays: ExpertArrays, activation: str) -> Tensor:
    return call(_experts, *autocast(*arrays[:3]), *arrays[3:], activation)


def _unfused(arrays: ExpertArrays, options: _ExpertOptions) -> list[Tensor]:
    """The same layer from operators that have gradients."""
    if needs_gradient(arrays[1:3] + arrays[5:]) and arrays.gate_up.element_size() == 1:
        raise NotImplementedError("moe has no gradient for fp8 weights or their scales")
    x, ids, count = arrays.x, arrays.ids.flatten(), len(arrays.gate_up)
    top_k, size = arrays.ids.shape[-1], x.shape[-1]
    owners, order = torch.where((ids >= 0) & (ids < count), ids, count).sort(stable=True)
    sizes = torch.searchsorted(owners, torch.arange(count + 1, device=x.device)).diff()
    gate_up, down = (
        unscaled(values, scales, 2).to(x.dtype)
        for values, scales in zip(arrays[1:3], arrays[5:], strict=True)
    )
    rows = x.reshape(-1, size).index_select(0, order // top_k)
    hidden = grouped_matmul(
        GroupArrays(rows, gate_up, sizes), GroupOptions(True, options.activation)
    )
    results = grouped_matmul(GroupArrays(hidden, down, sizes), GroupOptions(True))
    results = results.index_select(0, order.argsort()).view(*arrays.ids.shape, size)
    return [(results * arrays.weights[..., None].float()).sum(-2).to(x.dtype)]


_experts = operator_of_tuples(
    "experts",
    _EXPERTS,
    "Tensor",
    lambda arrays, options: plans.run_experts(arrays, *options),
    lambda arrays, _: like_first(arrays.x),
)
differentiate(_experts, _EXPERTS, by_recomputing(_unfused))
