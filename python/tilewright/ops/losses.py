"""`linear_cross_entropy`."""

from __future__ import annotations

from typing import Any, NamedTuple

from . import tiling
from .calls import Call, goes_through_pytorch, planned, pytorch, routed
from .kernels import cross_entropy
from .operands import FLOATS, HALVES, INDICES, Operand, one_of, real, whole

_NAME = "linear_cross_entropy"
_RESULTS = {"mean": 3, "sum": 2, "none": 0}


class Arrays(NamedTuple):
    x: Any
    weight: Any
    bias: Any
    targets: Any


class Options(NamedTuple):
    ignore_index: int
    softcap: float | None


@routed
def linear_cross_entropy(
    x: Any,
    weight: Any,
    targets: Any,
    bias: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
) -> Any:
    """The float32 cross-entropy of the logits `x @ weight.T + bias`, which are never stored.

    Args:
        x: (..., size) of float16 or bfloat16.
        weight: (classes, size).
        targets: (...) of int32 or int64. One that names no class gives NaN, unless it is
            `ignore_index`.
        reduction: "mean" over the tokens that are not ignored, "sum" or "none".
        softcap: Turns the logits into `softcap * tanh(logits / softcap)`.
    """
    wanted = _RESULTS[one_of(_NAME, "reduction", reduction, _RESULTS)]
    arrays = Arrays(x, weight, bias, targets)
    options = Options(
        whole(_NAME, "ignore_index", ignore_index, -(2**31), 2**31 - 1),
        None if softcap is None else real(_NAME, "softcap", softcap),
    )
    run = pytorch().cross_entropy if goes_through_pytorch(*arrays) else run_cross_entropy
    return run(arrays, options)[wanted]


def _operands(arrays: Arrays) -> tuple[list[Operand | None], tuple[int, ...], int | None]:
    """With the shape of the tokens, and their device."""
    x = Operand.of(_NAME, "x", arrays.x, HALVES)
    x.require_shape(x.shape, "(..., size)")
    weight = Operand.of(_NAME, "weight", arrays.weight, [x.dtype])
    fits = weight.shape[1:] == x.shape[-1:] and weight.shape[0]
    weight.require_shape(fits, f"(classes, {x.shape[-1]})")
    bias = Operand.optional(_NAME, "bias", arrays.bias, FLOATS)
    targets = Operand.of(_NAME, "targets", arrays.targets, INDICES)
    targets.require_shape(targets.shape == x.shape[:-1], x.shape[:-1])
    flat = x.with_rank(2)
    vectors = bias and bias.as_vector(weight.shape[0]), targets.flattened()
    return [flat, weight.with_contiguous_rows(), *vectors], targets.shape, x.device


@planned
def run_cross_entropy(*given: Any) -> Call:
    """Each token's loss and log-sum-exp, and the sum and the mean of the losses."""
    (operands, shape, device), options = _operands(Arrays(*given[:-1])), given[-1]
    return Call(
        cross_entropy.forward,
        operands,
        [options.ignore_index],
        [shape, shape, (), ()],
        tiles=tiling.for_losses(tiling.chip(device)),
        softcap=options.softcap,
    )


@planned
def run_logit_gradients(*given: Any) -> Call:
    *arrays, lse, d_losses, softcap = given
    operands, _, device = _operands(Arrays(*arrays))
    rows = [Operand.of(_NAME, "d_out", each, ["float32"]).flattened() for each in (lse, d_losses)]
    tiles = tiling.for_losses(tiling.chip(device))
    return Call(cross_entropy.logit_gradients, [*operands, *rows], tiles=tiles, softcap=softcap)
