"""Products whose first operand keeps half of each small group along K. They run as dense ones."""

from __future__ import annotations

from typing import Any

import tilewright.language as T
from tilewright.language.allocation import scratch
from tilewright.language.buffers import buffer_of
from tilewright.language.places import refusal

__all__ = ["gemm_sp", "wgmma_gemm_sp"]

_GROUP_BITS = 4
_NARROW = (T.float16, T.bfloat16, T.int8, T.uint8, T.float8_e4m3fn, T.float8_e5m2)
GROUP_CONFIG = {T.float32: (1, 2), T.tfloat32: (1, 2)} | dict.fromkeys(_NARROW, (2, 4))
"""For each type, how many elements are kept of how many."""


def get_e_factor(a_dtype: object, meta_dtype: object) -> int:
    """The elements of the dense operand that one element of metadata describes."""
    return T.dtype(meta_dtype).bits // _GROUP_BITS * GROUP_CONFIG[T.dtype(a_dtype)][1]


def get_e_replicate_factor(a_dtype: object) -> int:
    return 1 + (T.dtype(a_dtype).bits > 8)


def gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: Any = T.GemmWarpPolicy.Square,
    clear_accum: Any = False,
    annotations: Any = None,
    *,
    k_pack: int = 1,
    wg_wait: int = 0,
) -> None:
    """`E` has four bits for each group: the two quarters of it that are kept, the lower first."""
    values, places = buffer_of(A_sparse, "the sparse operand"), buffer_of(E, "the metadata")
    if values.dtype not in GROUP_CONFIG or places.dtype.is_float or places.dtype.bits < 8:
        raise refusal(f"there is no sparse product of {values.dtype} with {places.dtype} metadata")
    if values.ndim != 2 or places.ndim != 2:
        raise refusal("a sparse operand and its metadata have two dimensions")
    kept, group = GROUP_CONFIG[values.dtype]
    own, theirs = (-1 if flag else 1 for flag in (transpose_A, transpose_E))
    rows, half = values.static_shape("a sparse operand")[::own]
    factor = get_e_factor(values.dtype, places.dtype)
    lines, words = places.static_shape("metadata")[::theirs]
    if (lines, words * factor) != (rows, 2 * half):
        needed = f"{rows} rows of {2 * half}, with {factor} to each of its elements"
        raise refusal(f"the metadata must describe {needed}", places.describe())

    dense = scratch("shared", (rows, 2 * half), values.dtype, "expanded operand")
    with T.Parallel(rows, 2 * half) as (i, k):
        word = T.cast(places[(i, k // factor)[::theirs]], T.int32 if factor <= 32 else T.int64)
        code, quarter = word >> k % factor // group * _GROUP_BITS, k % group * (4 // group)
        element = T.cast(0, values.dtype)
        for n in range(kept):
            stored = values[(i, k // group * kept + n)[::own]]
            element = T.Select(code >> 2 * n & 3 == quarter, stored, element)
        dense[i, k] = element
    T.gemm(dense, B, C, False, transpose_B, policy, clear_accum)


wgmma_gemm_sp = gemm_sp
