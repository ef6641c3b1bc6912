"""Checks the arguments of `matmul`, and picks its kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.math import cdiv

from . import product_tiling, tiling
from .calls import Call, planned
from .kernels import matmul, matvec, weights
from .kernels.activations import GATES
from .kernels.factors import SCALE_BLOCK
from .operands import FLOATS, FP8, HALVES, Operand, apart_from, either, refusal
from .product_model import Product
from .quantized import operands_of
from .rows import run_normalize

_MANY_ROWS = 512


class Arrays(NamedTuple):
    a: Any
    b: Any
    bias: Any = None
    scale_a: Any = None
    scale_b: Any = None
    residual: Any = None
    out: Any = None
    norm: Any = None
    order: Any = None


class Options(NamedTuple):
    activation: str | None = None
    transpose_a: bool = False
    transpose_b: bool = False
    out_dtype: str | None = None
    fast_accumulation: bool = False
    accumulate: bool = False
    eps: float = 1e-6
    constant_b: bool = False
    kind: str | None = None
    """With `group` and `columns`, what a quantised weight says of itself."""
    group: int = 0
    columns: int = 0


def run_matmul(arrays: Arrays, options: Options) -> Any:
    if (out := arrays.out) is None:
        return _run(arrays, options)
    if arrays.residual is out and not options.accumulate:
        arrays, options = arrays._replace(residual=None), options._replace(accumulate=True)
    _run(Arrays(*apart_from("matmul", "out", arrays._asdict())), options)
    return out


@planned
def _run(*given: Any) -> Callable[..., Any]:
    arrays, options = Arrays(*given[:-1]), given[-1]
    a = Operand.of("matmul", "a", arrays.a, HALVES if options.kind else HALVES + FP8)
    is_fp8, transpose_a, transpose_b = a.dtype in FP8, options.transpose_a, options.transpose_b
    a.require_shape(len(a.shape) >= 1 + transpose_a, "(..., K, M)" if transpose_a else "(..., K)")
    *leading, k = a.transposed().shape if transpose_a else a.shape
    scaling, format, batch, flips_b = None, None, list[int](), True
    scale_a = scale_b = None
    if options.kind:
        format, n = weights.Format(options.kind, options.group), options.columns
        b, scale_b = operands_of("matmul", arrays.b, arrays.scale_b, format, n, k)
    else:
        b = Operand.of("matmul", "b", arrays.b, FP8 if is_fp8 else [a.dtype])
        b.require_shape(len(b.shape) >= 2, "that of a matrix, or of a batch of matrices")
        *batch, depth, n = b.transposed().shape if transpose_b else b.shape
        b.require_shape(depth == k, f"(..., N, {k})" if transpose_b else f"(..., {k}, N)")
        b, flips_b = stored(b, transpose_b, 3 if batch else 2)
    if batch:
        wanted = f"that of one matrix, or of a batch of {tuple(batch)}"
        a.require_shape(leading and leading[:-1] in ([], batch), wanted)
        leading[:-1] = batch
    bias = Operand.optional("matmul", "bias", arrays.bias, FLOATS)
    bias = bias and bias.as_vector(n)

    is_flat = len(leading) < 2 or not (transpose_a or a.is_column_major())
    is_one_product = not batch and (is_flat or format is not None)
    if format is None:
        a, flips_a = stored(a, transpose_a, 2 if is_one_product or len(a.shape) == 2 else 3)
    else:
        a, flips_a = (a.transposed() if transpose_a else a).with_rank(2), False
    rows = leading if is_one_product else leading[-1:]
    layers = () if is_one_product else (math.prod(leading[:-1]),)
    if format is None and (arrays.scale_a is not None or arrays.scale_b is not None):
        if not is_fp8:
            raise a.refusal(f"it is {a.dtype}, and only fp8 operands have scales")
        scaling, scale_a, scale_b = _scales(arrays.scale_a, arrays.scale_b, rows, n, k, transpose_b)
    parts = gated_parts(b, options.activation, n, scaling == "block")
    shape, flat = (*leading, n // parts), (*layers, math.prod(rows), n // parts)
    residual, out = _results(arrays, options, shape, flat)
    form = matmul.Form(
        out.dtype if out else options.out_dtype or ("bfloat16" if is_fp8 else a.dtype),
        flips_a,
        flips_b,
        options.activation,
        options.accumulate,
        scaling,
        scaling == "block" or (is_fp8 and not options.fast_accumulation),
        format,
        scaling == "block" and flat[-2] >= _MANY_ROWS,
    )
    shapes = [] if out or shape == flat else [shape]
    norm = Operand.optional("matmul", "norm", arrays.norm, FLOATS)
    norm = norm and norm.as_vector(k)
    if norm and (is_fp8 or transpose_a):
        raise norm.refusal("it applies only to a 16-bit `a` that is not transposed")

    is_vector = flat[:-1] == (1,) and flips_b and not (flips_a or is_fp8 or format)
    if is_vector and (tiles := tiling.for_vector(k, parts)):
        operands = [a, b.reshaped((parts, n // parts, k)), bias, norm, residual, out]
        constants = {"tiles": tiles, "form": form, "is_b_constant": options.constant_b}
        call = Call(matvec.matvec, operands, [options.eps], shapes, **constants)
        return call.taking(0, 1, 2, 7, 5, 6)
    if norm or arrays.order is not None:
        return lambda arrays: _run(*_with_a_prepared(arrays, options))
    problem = Product(
        m=flat[-2],
        n=n,
        k=k,
        layers=math.prod(layers),
        element_bytes=1 if is_fp8 else 2,
        is_k_major=(not flips_a, flips_b),
        promote=form.promote,
        is_blocked=scaling == "block",
        parts=parts,
        weight_bits=format.bits if format else 0,
    )
    return Call(
        matmul.matmul,
        [a, b, bias, scale_a, scale_b, residual, out],
        shapes=shapes,
        ranks=(len(a.shape), 2 if format else len(b.shape)),
        tiles=product_tiling.fastest(problem, tiling.chip(a.device)),
        form=form,
    )


def gated_parts(b: Operand, activation: str | None, n: int, is_blocked: bool) -> int:
    if activation not in GATES:
        return 1
    if n % (grain := 2 * SCALE_BLOCK if is_blocked else 2):
        raise b.refusal(f"it has {n} columns, and {activation} needs a multiple of {grain}")
    return 2


def _with_a_prepared(arrays: Arrays, options: Options) -> tuple[Arrays, Options]:
    """With `a` normalised and reordered by kernels of their own."""
    a = arrays.a.swapaxes(-1, -2) if options.transpose_a else arrays.a
    if arrays.norm is not None:
        a = run_normalize((a, arrays.norm, None), options.eps, False)
    if arrays.order is not None:
        a = _run_reorder((a, arrays.order))
    return arrays._replace(a=a, norm=None, order=None), options._replace(transpose_a=False)


@planned
def _run_reorder(a: Any, order: Any) -> Call:
    a = Operand.of("matmul", "a", a, HALVES)
    order = Operand.of("matmul", "b", order, ["int32"]).as_vector(a.shape[-1])
    return Call(weights.reorder, [a.with_rank(2), order], shapes=[a.shape])


def _results(
    arrays: Arrays, options: Options, shape: tuple[int, ...], flat: tuple[int, ...]
) -> tuple[Operand | None, Operand | None]:
    """The residual and `out`, of the shape `flat`."""
    residual = Operand.optional("matmul", "residual", arrays.residual, FLOATS)
    out = Operand.optional("matmul", "out", arrays.out, FLOATS)
    for each in filter(None, (residual, out)):
        each.require_shape(each.shape == shape, shape)
    if out and options.out_dtype not in (None, out.dtype):
        raise refusal("matmul", "out_dtype", f"it is {options.out_dtype}, and `out` is {out.dtype}")
    if out:
        out.require_writable(merged=slice(0, len(shape) - len(flat) + 1))
    return residual and residual.with_contiguous_rows().reshaped(flat), out and out.reshaped(flat)


def stored(operand: Operand, is_transposed: bool, rank: int) -> tuple[Operand, bool]:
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
