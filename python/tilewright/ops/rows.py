"""`softmax`, `rms_norm`, `layer_norm` and `quantize_fp8`, all along the last dimension."""

from __future__ import annotations

from typing import Any

from tilewright.math import cdiv

from . import tiling
from .calls import Call, goes_through_pytorch, planned, pytorch, routed
from .kernels import row_gradients
from .kernels import rows as kernels
from .kernels.factors import SCALE_BLOCK
from .operands import FLOATS, FP8, Operand, dtype_name, flag, real


@routed
def softmax(x: Any) -> Any:
    """Of float16, bfloat16 or float32, computed in float32."""
    if goes_through_pytorch(x):
        return pytorch().softmax(x)
    return run_softmax((x,))


@routed
def rms_norm(x: Any, weight: Any = None, *, eps: float = 1e-6) -> Any:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, computed in float32."""
    if goes_through_pytorch(x, weight):
        return pytorch().normalize(x, weight, None, real("rms_norm", "eps", eps, True), False)
    return run_normalize((x, weight, None), eps, False)


@routed
def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, computed in float32."""
    if goes_through_pytorch(x, weight, bias):
        return pytorch().normalize(x, weight, bias, real("layer_norm", "eps", eps, True), True)
    return run_normalize((x, weight, bias), eps, True)


@routed
def quantize_fp8(x: Any, dtype: Any = "float8_e4m3fn", *, blocked: bool = False) -> Any:
    """Returns fp8 `values` and float32 `scales` whose product is close to `x`.

    Each row has one scale, or one for each 128 entries if `blocked`. Both suit `matmul`.
    """
    if goes_through_pytorch(x):
        return pytorch().quantize_fp8(x, dtype, blocked)
    return run_quantize((x,), dtype, blocked)


@planned
def run_softmax(x: Any) -> Call:
    x = _rows("softmax", x)
    return _call(kernels.softmax, x)


@planned
def run_normalize(x: Any, weight: Any, bias: Any, eps: Any, is_centred: bool) -> Call:
    operator = "layer_norm" if is_centred else "rms_norm"
    x = _rows(operator, x)
    others = [
        None if array is None else Operand.of(operator, name, array, FLOATS).as_vector(x.shape[-1])
        for name, array in (("weight", weight), ("bias", bias))
    ]
    scalars = [real(operator, "eps", eps, may_be_zero=True)]
    return _call(kernels.normalize, x, *others, scalars=scalars, is_centred=is_centred)


@planned
def run_quantize(x: Any, dtype: Any, blocked: bool) -> Call:
    x, blocked = _rows("quantize_fp8", x), flag("quantize_fp8", "blocked", blocked)
    *leading, columns = x.shape
    tiles = tiling.for_rows(SCALE_BLOCK if blocked else columns, x.dtype)
    scales = (*leading, cdiv(columns, SCALE_BLOCK) if blocked else 1)
    return Call(
        kernels.quantize,
        [x.with_rank(2)],
        shapes=[] if len(x.shape) == 2 else [x.shape, scales],
        tiles=tiles,
        is_long=not blocked and columns > tiles.n,
        dtype=dtype_name("quantize_fp8", "dtype", dtype, FP8),
        is_blocked=blocked,
    )


@planned
def run_softmax_backward(out: Any, d_out: Any) -> Call:
    x = _rows("softmax", out)
    operands = [x.with_rank(2), Operand.of("softmax", "d_out", d_out, [x.dtype]).with_rank(2)]
    tiles = tiling.for_row_gradients(x.shape[-1])
    is_long = x.shape[-1] > tiles.n
    return Call(row_gradients.softmax, operands, shapes=[x.shape], tiles=tiles, is_long=is_long)


@planned
def run_normalize_backward(x: Any, weight: Any, d_out: Any, eps: float, is_centred: bool) -> Call:
    x = _rows("normalize", x)
    weight = Operand.optional("normalize", "weight", weight, FLOATS)
    d_out = Operand.of("normalize", "d_out", d_out, [x.dtype]).with_rank(2)
    (rows, columns), tiles = d_out.shape, tiling.for_row_gradients(x.shape[-1])
    resident = tiling.chip(x.device).sms * max(512 // tiles.threads, 1)
    return Call(
        row_gradients.normalize,
        [x.with_rank(2), weight and weight.as_vector(columns), d_out],
        [eps, max(min(cdiv(rows, tiles.m), resident), 1)],
        [x.shape, (columns,), (columns,)],
        tiles=tiles,
        is_long=columns > tiles.n,
        is_centred=is_centred,
    )


def _rows(operator: str, x: Any) -> Operand:
    operand = Operand.of(operator, "x", x, FLOATS)
    operand.require_shape(operand.shape, "(..., columns)")
    return operand


def _call(kernel: Any, x: Operand, *others: Operand | None, **rest: Any) -> Call:
    tiles = tiling.for_rows(x.shape[-1], x.dtype, has_exponentials=kernel is kernels.softmax)
    shapes = [] if len(x.shape) == 2 else [x.shape]
    is_long = x.shape[-1] > tiles.n
    return Call(
        kernel, [x.with_rank(2), *others], shapes=shapes, tiles=tiles, is_long=is_long, **rest
    )
