"""Repacks the quantised weights of checkpoints for `matmul`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tilewright.math import cdiv

from .calls import Call, goes_through_pytorch, planned, pytorch
from .kernels import weights as kernels
from .kernels.weights import CHUNK, Format
from .operands import FLOATS, HALVES, INDICES, Operand, dtype_name, flag, refusal, vector_beside

_LEAST_GROUP, _MX_GROUP = 32, 32


class QuantizedWeight(NamedTuple):
    """The weight of a linear layer, which `matmul` takes as `b`. Its layout may change between
    releases, so store the checkpoint's arrays and repack them."""

    words: Any
    table: Any
    order: Any
    kind: str
    group: int
    shape: tuple[int, int]
    """(N, K)."""

    def dequantize(self, dtype: Any = "bfloat16") -> Any:
        """The (N, K) numbers that `matmul` multiplies by, with activations of that type."""
        arrays = self.words, self.table, self.order
        options = (
            self.kind,
            self.group,
            *self.shape,
            dtype_name("dequantize", "dtype", dtype, HALVES),
        )
        if goes_through_pytorch(*arrays):
            return pytorch().dequantize(*arrays, *options)
        return run_dequantize(arrays, *options)


def repack_gptq(
    qweight: Any, scales: Any, qzeros: Any = None, g_idx: Any = None, *, is_v2: bool = False
) -> QuantizedWeight:
    """From 4-bit GPTQ.

    Args:
        qweight: (K / 8, N) of int32.
        scales: (groups, N).
        qzeros: (groups, N / 8) of int32. By default every zero point is 8.
        g_idx: (K,): each entry's group, if they are not in order.
        is_v2: The checkpoint's format is `gptq_v2`. The first format stores zero points less one.
    """
    codes = Operand.of("repack_gptq", "qweight", qweight, ["int32"])
    codes.require_shape(len(codes.shape) == 2, "(K / 8, N)")
    k, n = 8 * codes.shape[0], codes.shape[1]
    offset = 0 if flag("repack_gptq", "is_v2", is_v2) else 1
    return _int4("gptq", codes, (qweight, scales, qzeros), g_idx, n, k, offset)


def repack_awq(qweight: Any, scales: Any, qzeros: Any) -> QuantizedWeight:
    """From 4-bit AWQ, in its GEMM layout.

    Args:
        qweight: (K, N / 8) of int32.
        scales: (groups, N).
        qzeros: (groups, N / 8) of int32.
    """
    codes = Operand.of("repack_awq", "qweight", qweight, ["int32"])
    codes.require_shape(len(codes.shape) == 2, "(K, N / 8)")
    return _int4(
        "awq", codes, (qweight, scales, qzeros), None, 8 * codes.shape[1], codes.shape[0], 0
    )


def repack_mxfp4(blocks: Any, scales: Any) -> QuantizedWeight:
    """From MXFP4.

    Args:
        blocks: (N, K / 2) or (N, K / 32, 16) of uint8. The first of two is in the low half.
        scales: (N, K / 32) of uint8: powers of two, with a bias of 127.
    """
    codes = Operand.of("repack_mxfp4", "blocks", blocks, ["uint8"])
    fits = codes.shape[2:] in ((), (16,)) and len(codes.shape) > 1
    n, k = codes.shape[:1], 2 * math.prod(codes.shape[1:])
    codes.require_shape(
        fits and k % _MX_GROUP == 0, "(N, K / 2) or (N, K / 32, 16), in whole blocks"
    )
    table = Operand.of("repack_mxfp4", "scales", scales, ["uint8"])
    table.require_shape(table.shape == (*n, k // _MX_GROUP), (*n, k // _MX_GROUP))
    operands = [codes.reshaped((*n, k // 2)), table, None]
    return _repacked("mxfp4", operands, (blocks, scales, None), None, n[0], k, _MX_GROUP)


def repack_int8(weight: Any, scales: Any) -> QuantizedWeight:
    """From symmetric int8: `weight` (N, K), and `scales` (N,) or (N, groups)."""
    codes = Operand.of("repack_int8", "weight", weight, ["int8"])
    codes.require_shape(len(codes.shape) == 2, "(N, K)")
    (n, k), table = codes.shape, Operand.of("repack_int8", "scales", scales, FLOATS)
    table.require_shape(
        table.shape[:1] == (n,) and len(table.shape) < 3, f"({n},) or ({n}, groups)"
    )
    table = table.reshaped((n, math.prod(table.shape[1:])))
    group = _group_size(table, table.shape[1], k)
    return _repacked("int8", [codes, table, None], (weight, scales, None), None, n, k, group)


def _group_size(scales: Operand, groups: int, k: int) -> int:
    size = k // groups if groups else 0
    if groups != 1 and (size * groups != k or not size or size % _LEAST_GROUP):
        reason = f"its {groups} groups must cut the {k} entries into multiples of {_LEAST_GROUP}"
        raise scales.refusal(reason)
    return cdiv(max(k, 1), CHUNK) * CHUNK if groups == 1 else size


def _int4(
    source: str, codes: Operand, arrays: tuple[Any, ...], g_idx: Any, n: int, k: int, offset: int
) -> QuantizedWeight:
    scales = Operand.of(codes.operator, "scales", arrays[1], FLOATS)
    scales.require_shape(scales.shape[1:] == (n,), f"(groups, {n})")
    groups = scales.shape[0]
    group, order = _group_size(scales, groups, k), None
    zeros = Operand.optional(codes.operator, "qzeros", arrays[2], ["int32"])
    if zeros:
        zeros.require_shape(zeros.shape == (groups, cdiv(n, 8)), (groups, cdiv(n, 8)))
    if g_idx is not None:
        Operand.of(codes.operator, "g_idx", g_idx, INDICES).as_vector(k)
        owners, in_order = g_idx.tolist(), [entry // group for entry in range(k)]
        if sorted(owners) != in_order:
            raise refusal(codes.operator, "g_idx", f"it must name each of {groups} groups as often")
        if owners != in_order:
            order = vector_beside(codes.operator, g_idx, sorted(range(k), key=owners.__getitem__))
    return _repacked(source, [codes, scales, zeros], arrays, order, n, k, group, offset)


def _repacked(
    source: str,
    operands: list[Operand | None],
    arrays: tuple[Any, ...],
    order: Any,
    n: int,
    k: int,
    group: int,
    zero_offset: int = 0,
) -> QuantizedWeight:
    format = Format("int4" if source in ("gptq", "awq") else source, math.gcd(group, CHUNK))
    operands = [*operands, Operand.optional(f"repack_{source}", "g_idx", order, ["int32"])]
    call = Call(kernels.repack, operands, [n, k, group, zero_offset], source=source, format=format)
    words, table = call([x.detach() if hasattr(x, "detach") else x for x in (*arrays, order)])
    return QuantizedWeight(words, table, order, *format, (n, k))


def operands_of(
    operator: str, words: Any, table: Any, format: Format, n: int, k: int
) -> tuple[Operand, Operand]:
    packed = Operand.of(operator, "b", words, ["int32"])
    scales = Operand.of(operator, "b", table, [*FLOATS, "uint8"])
    fits = packed.shape == (cdiv(k, CHUNK), n, format.words) and len(scales.shape) == 3
    if not fits or scales.shape[2] < n * format.entries:
        raise packed.refusal(f"its arrays are not those of a repacked {n} x {k} weight")
    return packed, scales


@planned
def run_dequantize(
    words: Any, table: Any, order: Any, kind: str, group: int, n: int, k: int, dtype: str
) -> Call:
    operands = operands_of("dequantize", words, table, format := Format(kind, group), n, k)
    order = Operand.optional("dequantize", "order", order, ["int32"])
    return Call(kernels.dequantize, [*operands, order], [k], format=format, dtype=dtype)
