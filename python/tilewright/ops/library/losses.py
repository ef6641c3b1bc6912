"""`linear_cross_entropy`."""

# mypy: allow-untyped-decorators

from typing import Any

import torch
from torch import Tensor

from ..losses import Arrays, Options, run_cross_entropy, run_logit_gradients
from ..product_plans import Arrays as Factors
from ..product_plans import Options as Form
from ..product_plans import run_matmul
from .common import (
    autocast,
    call,
    differentiate,
    floats_like,
    like_first,
    operator,
    operator_of_tuples,
)

CHUNK_BYTES = 256 << 20
"""Of the logits' gradients that exist at once."""
_CLASS_GRAIN = 256
_KINDS = Arrays, Options


def cross_entropy(arrays: Arrays, options: Options) -> Any:
    return call(_forward, *autocast(arrays.x, arrays.weight), *arrays[2:], *options)


def _like_losses(arrays: Arrays, _: Options) -> list[Tensor]:
    return [floats_like(arrays.x, *shape) for shape in [arrays.targets.shape] * 2 + [()] * 2]


_forward = operator_of_tuples(
    "linear_cross_entropy",
    _KINDS,
    "Tensor[]",
    lambda *both: list(run_cross_entropy(*both)),
    _like_losses,
)


def _like_gradients(x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    results = like_first(x), like_first(weight), floats_like(x, len(weight))
    return [each for each, is_wanted in zip(results, rest[-1], strict=True) if is_wanted]


@operator("linear_cross_entropy_backward", _like_gradients)
def _backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    lse: Tensor,
    d_losses: Tensor,
    softcap: float | None,
    wanted: list[bool],
) -> list[Tensor]:
    rows, classes = x.reshape(targets.numel(), x.shape[-1]), len(weight)
    step = max(CHUNK_BYTES // (2 * _CLASS_GRAIN * max(len(rows), 1)), 1) * _CLASS_GRAIN
    d_x = floats_like(x, *rows.shape) if wanted[0] else None
    d_weight = like_first(weight) if wanted[1] else None
    d_bias = floats_like(x, classes) if wanted[2] else None
    for first in range(0, classes, step):
        part = slice(first, first + step)
        given = x, weight[part], None if bias is None else bias[part], targets - first
        d_logits = run_logit_gradients((*given, lse, d_losses), softcap)[:, : classes - first]
        if d_x is not None:
            run_matmul(Factors(d_logits, weight[part], out=d_x), Form(accumulate=first > 0))
        if d_weight is not None:
            run_matmul(Factors(d_logits.T, rows, out=d_weight[part]), Form())
        if d_bias is not None:
            d_bias[part] = d_logits.sum(0, dtype=torch.float32)
    d_x = None if d_x is None else d_x.to(x.dtype).view(x.shape)
    return [each for each in (d_x, d_weight, d_bias) if each is not None]


def _gradients(
    arrays: Arrays, options: Options, needed: list[str], kept: Any, d_outs: list[Tensor]
) -> dict[str, Any]:
    d_losses, _, d_sum, d_mean = d_outs
    counts = arrays.targets != options.ignore_index
    d_losses = torch.where(counts, d_losses + d_sum + d_mean / counts.sum(), 0)
    wanted = [name in needed for name in arrays._fields[:3]]
    found = _backward(*arrays, kept[1], d_losses, options.softcap, wanted)
    return dict(zip(needed, found, strict=True))


differentiate(_forward, _KINDS, _gradients, keeps=2)
