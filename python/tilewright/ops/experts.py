"""`route` and `moe`."""

from __future__ import annotations

from typing import Any

from .calls import goes_through_pytorch, pytorch, routed
from .group_plans import MAX_TOP_K, ExpertArrays, run_experts, run_route
from .kernels.activations import GATES
from .operands import flag, one_of, refusal, whole


@routed
def route(logits: Any, top_k: int, *, renormalize: bool = True) -> Any:
    """The float32 weights and int32 numbers of each token's `top_k` experts, the best first.

    The weights are the softmax of `logits` (..., experts): over those chosen if `renormalize`, and
    otherwise over all.
    """
    return _route("route", logits, top_k, renormalize)


def _route(operator: str, logits: Any, top_k: Any, renormalize: Any) -> Any:
    top_k = whole(operator, "top_k", top_k, 1, MAX_TOP_K)
    options = operator, top_k, flag(operator, "renormalize", renormalize)
    if goes_through_pytorch(logits):
        return pytorch().route(logits, *options)
    return run_route((logits,), *options)


@routed
def moe(
    x: Any,
    routing: Any,
    gate_up: Any,
    down: Any,
    top_k: int | None = None,
    *,
    renormalize: bool = True,
    activation: str = "swiglu",
    gate_up_scales: Any = None,
    down_scales: Any = None,
) -> Any:
    """A layer of gated experts: each token's weighted sum of those that it is routed to.

    Args:
        x: (..., size) of float16 or bfloat16.
        routing: The router's logits (..., experts), or a pair like the result of `route`. An id
            that names no expert adds nothing.
        gate_up: (experts, 2 * inner, size): each expert's gate, and then its other projection.
        down: (experts, size, inner).
        top_k: How many experts the logits choose.
        activation: "swiglu" or "geglu".
        gate_up_scales: For fp8 weights, a float32 factor for each 128 x 128 entries.
    """
    if not isinstance(routing, tuple | list):
        if (count := tuple(getattr(gate_up, "shape", ()))[:1]) != (
            shape := tuple(getattr(routing, "shape", count))
        )[-1:]:
            raise refusal(
                "moe",
                "routing",
                f"its shape is {shape}, and must end with the experts of `gate_up`",
            )
        routing = _route("moe", routing, top_k, renormalize)
    elif len(routing) != 2 or top_k not in (None, *getattr(routing[1], "shape", ())[-1:]):
        raise refusal("moe", "routing", "it must be logits, or `top_k` weights and ids for a token")
    arrays = ExpertArrays(x, gate_up, down, routing[0], routing[1], gate_up_scales, down_scales)
    activation = one_of("moe", "activation", activation, GATES)
    if goes_through_pytorch(*arrays):
        return pytorch().experts(arrays, activation)
    return run_experts(arrays, activation)
