"""Checks the arguments of grouped products and mixtures of experts, and picks their kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright.math import cdiv, next_power_of_2

from . import tiling
from .calls import Call, planned
from .kernels import experts, grouped
from .kernels.factors import SCALE_BLOCK
from .operands import FLOATS, FP8, HALVES, INDICES, Operand, refusal, whole
from .product_plans import gated_parts, stored
from .rows import run_quantize

MAX_EXPERTS, MAX_TOP_K = 2048, 64


class GroupArrays(NamedTuple):
    a: Any
    b: Any
    sizes: Any
    scale_a: Any = None
    scale_b: Any = None


class GroupOptions(NamedTuple):
    transpose_b: bool = False
    activation: str | None = None


class ExpertArrays(NamedTuple):
    x: Any
    gate_up: Any
    down: Any
    weights: Any
    ids: Any
    gate_up_scales: Any
    down_scales: Any


def _block_scales(name: str, array: Any, of: Operand, blocked_dims: int) -> Operand | None:
    """Those of an fp8 operand, whose last dimensions are cut into blocks."""
    if of.dtype not in FP8:
        if array is not None:
            raise of.refusal(f"it is {of.dtype}, and only fp8 operands have scales")
        return None
    scales = Operand.of(of.operator, name, array, ["float32"])
    shape = (*of.shape[:-blocked_dims], *(cdiv(n, SCALE_BLOCK) for n in of.shape[-blocked_dims:]))
    scales.require_shape(scales.shape == shape, shape)
    return scales


@planned
def run_grouped_matmul(*given: Any) -> Call:
    arrays, (transpose_b, activation) = GroupArrays(*given[:-1]), given[-1]
    a = Operand.of("grouped_matmul", "a", arrays.a, HALVES + FP8)
    is_fp8 = a.dtype in FP8
    b = Operand.of("grouped_matmul", "b", arrays.b, FP8 if is_fp8 else [a.dtype])
    sizes = Operand.of("grouped_matmul", "sizes", arrays.sizes, INDICES)
    a.require_shape(len(a.shape) == 2, "(M, K)")
    m, k = a.shape
    wanted = f"(groups, N, {k})" if transpose_b else f"(groups, {k}, N)"
    b.require_shape(len(b.shape) == 3 and b.shape[1 + transpose_b] == k, wanted)
    groups, n = b.shape[0], b.shape[2 - transpose_b]
    parts = gated_parts(b, activation, n, is_fp8)
    scale_a = _block_scales("scale_a", arrays.scale_a, a, 1)
    scale_b = _block_scales("scale_b", arrays.scale_b, b, 2)
    b, flips_b = stored(b, transpose_b, 3)
    if scale_b and flips_b != transpose_b:
        scale_b = scale_b.transposed()
    chip = tiling.chip(a.device)
    return Call(
        grouped.grouped_matmul,
        [a.with_contiguous_rows(), b, sizes.as_vector(groups), scale_a, scale_b],
        blocks=chip.sms,
        tiles=tiling.for_groups(m // max(groups, 1), n, 1 if is_fp8 else 2, parts, chip),
        transpose_b=flips_b,
        activation=activation,
        dtype="bfloat16" if is_fp8 else a.dtype,
    )


@planned
def run_outer_products(a: Any, b: Any, sizes: Any) -> Call:
    a, b = (Operand.of("grouped_matmul", "a", x, HALVES).with_contiguous_rows() for x in (a, b))
    sizes = Operand.of("grouped_matmul", "sizes", sizes, INDICES).with_contiguous_rows()
    tiles = tiling.for_groups(a.shape[1], b.shape[1], 2, 1, tiling.chip(a.device))
    return Call(grouped.outer_products, [a, b, sizes], tiles=tiles._replace(m=max(tiles.m, 64)))


@planned
def run_route(logits: Any, operator: str, top_k: int, renormalize: bool) -> Call:
    logits = Operand.of(operator, "logits" if operator == "route" else "routing", logits, FLOATS)
    fits = logits.shape and 0 < logits.shape[-1] <= MAX_EXPERTS
    logits.require_shape(fits, f"(..., experts), with 1 to {MAX_EXPERTS} experts")
    *leading, count = logits.shape
    whole(operator, "top_k", top_k, 1, min(count, MAX_TOP_K))
    return Call(
        experts.route,
        [logits.with_rank(2)],
        shapes=[(*leading, top_k)] * 2,
        width=max(next_power_of_2(count), 32),
        top_k=top_k,
        renormalize=renormalize,
    )


def run_experts(arrays: ExpertArrays, activation: str) -> Any:
    x, x_scales, dtype = arrays.x, None, None
    if arrays.gate_up_scales is not None:
        dtype = Operand.of("moe", "x", x, HALVES).dtype
        x, x_scales = run_quantize((x,), "float8_e4m3fn", True)
    return _run_experts((x, *arrays[1:], x_scales), activation, dtype)


@planned
def _run_experts(*given: Any) -> Call:
    arrays, (x_scales, activation, dtype) = ExpertArrays(*given[:-3]), given[-3:]
    x = Operand.of("moe", "x", arrays.x, FP8 if dtype else HALVES)
    x.require_shape(x.shape, "(..., size)")
    *leading, size = x.shape
    gate_up = Operand.of("moe", "gate_up", arrays.gate_up, [x.dtype, *FP8])
    down = Operand.of("moe", "down", arrays.down, [gate_up.dtype])
    fits = gate_up.shape[2:] == (size,) and 0 < gate_up.shape[0] <= MAX_EXPERTS
    gate_up.require_shape(fits, f"(experts, 2 * inner, {size}), with 1 to {MAX_EXPERTS} experts")
    count, columns, _ = gate_up.shape
    gated_parts(gate_up, activation, columns, dtype is not None)
    down.require_shape(down.shape == (count, size, columns // 2), (count, size, columns // 2))
    gate_up_scales = _block_scales("gate_up_scales", arrays.gate_up_scales, gate_up, 2)
    down_scales = _block_scales("down_scales", arrays.down_scales, down, 2)
    weights = Operand.of("moe", "routing", arrays.weights, FLOATS)
    ids = Operand.of("moe", "routing", arrays.ids, INDICES)
    if weights.shape != ids.shape or ids.shape[:-1] != tuple(leading) or not ids.shape:
        reason = f"its shapes are {weights.shape} and {ids.shape}, and `x` has the tokens {leading}"
        raise refusal("moe", "routing", reason)
    top_k = whole("moe", "top_k", ids.shape[-1], 1, MAX_TOP_K)
    x_scales = Operand.optional("moe", "x", x_scales, ["float32"])
    chip, flat = tiling.chip(x.device), x.with_rank(2)
    rows, element_bytes = flat.shape[0] * top_k // count, 1 if dtype else 2
    return Call(
        experts.experts,
        [
            flat,
            x_scales and x_scales.with_rank(2),
            gate_up.with_contiguous_rows(),
            gate_up_scales,
            down.with_contiguous_rows(),
            down_scales,
            weights.with_rank(2),
            ids.with_rank(2),
        ],
        shapes=[x.shape],
        blocks=chip.sms,
        tiles=tuple(
            tiling.for_groups(rows, n, element_bytes, p, chip) for n, p in ((columns, 2), (size, 1))
        ),
        bins=max(next_power_of_2(count), 32),
        top_k=top_k,
        activation=activation,
        dtype=dtype or x.dtype,
    ).taking(0, 7, 1, 5, 2, 6, 3, 4)
