"""`matmul` and `grouped_matmul`."""

from __future__ import annotations

from typing import Any

from .calls import goes_through_pytorch, pytorch, routed
from .group_plans import GroupArrays, GroupOptions, run_grouped_matmul
from .kernels.activations import ACTIVATIONS, GATES
from .operands import FLOATS, dtype_name, flag, one_of, real, refusal
from .product_plans import Arrays, Options, run_matmul
from .quantized import QuantizedWeight

_ACTIVATIONS = (None, *ACTIVATIONS, *GATES)


@routed
def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    scale_a: Any = None,
    scale_b: Any = None,
    out_dtype: Any = None,
    fast_accumulation: bool = False,
    residual: Any = None,
    out: Any = None,
    accumulate: bool = False,
    norm: Any = None,
    eps: float = 1e-6,
    constant_b: bool = False,
) -> Any:
    """`activation(a @ b + bias) + residual`, summed in float32.

    Args:
        a: (..., M, K) of float16, bfloat16 or fp8. A transposed view costs no copy.
        b: (K, N), or (..., K, N) with the leading dimensions of `a` if that has any, or a
            `QuantizedWeight`.
        bias: (N,).
        activation: "relu", "silu", "gelu" or "gelu_tanh". "swiglu" and "geglu" gate the second
            half of the columns by the first, and give N / 2.
        transpose_a: `a` is (..., K, M).
        transpose_b: `b` is (..., N, K).
        scale_a: For fp8, float32 factors of `a`: one, or (M, 1), or (M, ceil(K / 128)).
        scale_b: To match: one, or (1, N), or (ceil(K / 128), ceil(N / 128)). With `transpose_b`,
            this is transposed too.
        out_dtype: By default that of `a`, or bfloat16 for fp8.
        fast_accumulation: For fp8, leaves the whole sum to the tensor cores, which keep fewer bits.
        residual: Of the result's shape.
        out: An array that gets the result, and is returned.
        accumulate: Adds to what `out` holds.
        norm: (K,). `a` first becomes `rms_norm(a, norm, eps=eps)`.
        constant_b: Promises that no work still pending on the stream writes `b`, so that a product
            of one row may read it while that work ends.
    """
    kind, group, columns, order = None, 0, 0, None
    if isinstance(b, QuantizedWeight):
        given = {"scale_a": scale_a, "scale_b": scale_b, "transpose_b": transpose_b or None}
        for name, value in given.items():
            if value is not None:
                raise refusal("matmul", name, "it does not apply to a quantised weight")
        b, scale_b, order, kind, group, (columns, depth) = b
        if (shape := tuple(getattr(a, "shape", ())))[-1 - bool(transpose_a) :][:1] != (depth,):
            raise refusal("matmul", "a", f"its shape is {shape}, and the weight has K = {depth}")
    if flag("matmul", "accumulate", accumulate) and out is None:
        raise refusal("matmul", "accumulate", "it needs an `out` to add to")
    arrays = Arrays(a, b, bias, scale_a, scale_b, residual, out, norm, order)
    options = Options(
        one_of("matmul", "activation", activation, _ACTIVATIONS),
        flag("matmul", "transpose_a", transpose_a),
        flag("matmul", "transpose_b", transpose_b),
        None if out_dtype is None else dtype_name("matmul", "out_dtype", out_dtype, FLOATS),
        flag("matmul", "fast_accumulation", fast_accumulation),
        bool(accumulate),
        real("matmul", "eps", eps, may_be_zero=True),
        flag("matmul", "constant_b", constant_b),
        kind,
        group,
        columns,
    )
    if goes_through_pytorch(*arrays):
        return pytorch().matmul(arrays, options)
    return run_matmul(arrays, options)


@routed
def grouped_matmul(
    a: Any,
    b: Any,
    sizes: Any,
    *,
    transpose_b: bool = False,
    activation: str | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
) -> Any:
    """Multiplies the first `sizes[0]` rows of `a` by `b[0]`, the next `sizes[1]` by `b[1]`, ...

    The host never reads `sizes`. Rows after the last group give zeros, a negative size counts as
    zero, and groups end where `a` does.

    Args:
        a: (M, K) of float16, bfloat16 or fp8.
        b: (groups, K, N), or (groups, N, K) with `transpose_b`.
        sizes: (groups,) of int32 or int64.
        activation: As for `matmul`.
        scale_a: For fp8, float32 factors for blocks of 128: (M, ceil(K / 128)).
        scale_b: Shaped like `b`, with one for each 128 x 128 entries.
    """
    arrays = GroupArrays(a, b, sizes, scale_a, scale_b)
    options = GroupOptions(
        flag("grouped_matmul", "transpose_b", transpose_b),
        one_of("grouped_matmul", "activation", activation, _ACTIVATIONS),
    )
    if goes_through_pytorch(*arrays):
        return pytorch().grouped_matmul(arrays, options)
    return run_grouped_matmul(arrays, options)
