"""`matmul` and `grouped_matmul`."""

from __future__ import annotations

import math
from typing import Any

from tilewright.math import cdiv

from . import product_tiling, tiling
from .calls import Call, goes_through_pytorch, planned, pytorch
from .kernels import matmul as kernels
from .kernels.activations import ACTIVATIONS
from .kernels.sums import SCALE_BLOCK
from .operands import FLOATS, FP8, HALVES, INDICES, Operand, dtype_name, either, flag, refusal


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
) -> Any:
    """`activation(a @ b + bias)`, summed in float32.

    Args:
        a: (..., M, K) of float16, bfloat16 or fp8. A transposed view costs no copy.
        b: (K, N), or (..., K, N) with the leading dimensions of `a` if that has any.
        bias: (N,).
        activation: "relu", "silu", "gelu" or "gelu_tanh".
        transpose_a: `a` is (..., K, M).
        transpose_b: `b` is (..., N, K).
        scale_a: For fp8, float32 factors of `a`: one, or (M, 1), or (M, ceil(K / 128)).
        scale_b: To match: one, or (1, N), or (ceil(K / 128), ceil(N / 128)). With `transpose_b`,
            this is transposed too.
        out_dtype: By default that of `a`, or bfloat16 for fp8.
        fast_accumulation: For fp8, leaves the whole sum to the tensor cores, which keep fewer bits.
    """
    arrays = a, b, bias, scale_a, scale_b
    options = activation, transpose_a, transpose_b, out_dtype, fast_accumulation
    if goes_through_pytorch(*arrays):
        return pytorch().matmul(*arrays, *options)
    return run_matmul(arrays, *options)


def grouped_matmul(a: Any, b: Any, sizes: Any, *, transpose_b: bool = False) -> Any:
    """Multiplies the first `sizes[0]` rows of `a` by `b[0]`, the next `sizes[1]` by `b[1]`, ...

    The host never reads `sizes`. Rows after the last group give zeros, a negative size counts as
    zero, and groups end where `a` does.

    Args:
        a: (M, K) of float16 or bfloat16.
        b: (groups, K, N), or (groups, N, K) with `transpose_b`.
        sizes: (groups,) of int32 or int64.
    """
    if goes_through_pytorch(a, b, sizes):
        return pytorch().grouped_matmul(a, b, sizes, transpose_b)
    return run_grouped_matmul((a, b, sizes), transpose_b)


@planned
def run_matmul(
    a: Any,
    b: Any,
    bias: Any,
    scale_a: Any,
    scale_b: Any,
    activation: str | None,
    transpose_a: bool,
    transpose_b: bool,
    out_dtype: Any,
    fast_accumulation: bool,
) -> Call:
    transpose_a = flag("matmul", "transpose_a", transpose_a)
    transpose_b = flag("matmul", "transpose_b", transpose_b)
    fast_accumulation = flag("matmul", "fast_accumulation", fast_accumulation)
    a = Operand.of("matmul", "a", a, HALVES + FP8)
    is_fp8 = a.dtype in FP8
    b = Operand.of("matmul", "b", b, FP8 if is_fp8 else [a.dtype])
    a.require_shape(len(a.shape) >= 1 + transpose_a, "(..., K, M)" if transpose_a else "(..., K)")
    b.require_shape(len(b.shape) >= 2, "that of a matrix, or of a batch of matrices")
    *leading, k = a.transposed().shape if transpose_a else a.shape
    *batch, depth, n = b.transposed().shape if transpose_b else b.shape
    b.require_shape(depth == k, f"(..., N, {k})" if transpose_b else f"(..., {k}, N)")
    if batch:
        wanted = f"that of one matrix, or of a batch of {tuple(batch)}"
        a.require_shape(leading and leading[:-1] in ([], batch), wanted)
        leading[:-1] = batch
    if activation not in (None, *ACTIVATIONS):
        reason = f"it is {activation!r}, and must be None, {either(ACTIVATIONS)}"
        raise refusal("matmul", "activation", reason)
    if out_dtype is None:
        out_dtype = "bfloat16" if is_fp8 else a.dtype
    if bias is not None:
        bias = Operand.of("matmul", "bias", bias, FLOATS).as_vector(n)

    is_one_product = not batch and (len(leading) < 2 or not (transpose_a or a.is_column_major()))
    a, flips_a = _stored(a, transpose_a, 2 if is_one_product or len(a.shape) == 2 else 3)
    b, flips_b = _stored(b, transpose_b, 3 if batch else 2)
    rows = leading if is_one_product else leading[-1:]
    layers = () if is_one_product else (math.prod(leading[:-1]),)
    scaling = None
    if scale_a is not None or scale_b is not None:
        if not is_fp8:
            raise a.refusal(f"it is {a.dtype}, and only fp8 operands have scales")
        scaling, scale_a, scale_b = _scales(scale_a, scale_b, rows, n, k, transpose_b)
    promote = scaling == "block" or (is_fp8 and not fast_accumulation)
    problem = product_tiling.Product(
        m=math.prod(rows),
        n=n,
        k=k,
        layers=math.prod(layers),
        element_bytes=1 if is_fp8 else 2,
        is_k_major=(not flips_a, flips_b),
        promote=promote,
        is_blocked=scaling == "block",
    )
    return Call(
        kernels.matmul,
        [a, b, bias, scale_a, scale_b],
        shapes=[] if len(leading) == 1 + len(layers) else [(*leading, n)],
        tiles=product_tiling.fastest(problem, tiling.chip(a.device)),
        out_dtype=dtype_name("matmul", "out_dtype", out_dtype, FLOATS),
        transpose_a=flips_a,
        transpose_b=flips_b,
        activation=activation,
        scaling=scaling,
        promote=promote,
    )


def _stored(operand: Operand, is_transposed: bool, rank: int) -> tuple[Operand, bool]:
    """A view with contiguous rows, and whether the product takes its transpose."""
    if operand.is_column_major():
        operand, is_transposed = operand.transposed(), not is_transposed
    return operand.with_rank(rank), is_transposed


def _scales(
    scale_a: Any, scale_b: Any, rows: list[int], n: int, k: int, transpose_b: bool
) -> tuple[str, Operand, Operand]:
    """Their kind, and both as matrices that lie like `a` and `b` before any transposition."""
    left = Operand.of("matmul", "scale_a", scale_a, ["float32"])
    right = Operand.of("matmul", "scale_b", scale_b, ["float32"])
    if math.prod(left.shape) == math.prod(right.shape) == 1:
        return "tensor", left.reshaped((1, 1)), right.reshaped((1, 1))
    blocks = cdiv(k, SCALE_BLOCK), cdiv(n, SCALE_BLOCK)
    order = -1 if transpose_b else 1
    kinds = {
        "row": ((*rows, 1), (1, n)[::order]),
        "block": ((*rows, blocks[0]), blocks[::order]),
    }
    for kind, shapes in kinds.items():
        if (left.shape, right.shape) == shapes:
            left = left.reshaped((math.prod(rows), left.shape[-1]))
            return kind, left, right.transposed() if transpose_b else right
    wanted = either(["one element each", *(f"{x} and {y}" for x, y in kinds.values())])
    raise left.refusal(f"it and `scale_b` are {left.shape} and {right.shape}, and must be {wanted}")


@planned
def run_grouped_matmul(a: Any, b: Any, sizes: Any, transpose_b: bool) -> Call:
    transpose_b = flag("grouped_matmul", "transpose_b", transpose_b)
    a = Operand.of("grouped_matmul", "a", a, HALVES)
    b = Operand.of("grouped_matmul", "b", b, [a.dtype])
    sizes = Operand.of("grouped_matmul", "sizes", sizes, INDICES)
    a.require_shape(len(a.shape) == 2, "(M, K)")
    m, k = a.shape
    wanted = f"(groups, N, {k})" if transpose_b else f"(groups, {k}, N)"
    b.require_shape(len(b.shape) == 3 and b.shape[1 + transpose_b] == k, wanted)
    groups, n = b.shape[0], b.shape[2 - transpose_b]
    b, flips_b = _stored(b, transpose_b, 3)
    return Call(
        kernels.grouped_matmul,
        [a.with_contiguous_rows(), b, sizes.as_vector(groups)],
        tiles=tiling.for_groups(m, n, groups, tiling.chip(a.device)),
        transpose_b=flips_b,
    )
