"""Proposes tiles of a matrix product, for the autotuner to time."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.compat.devices import CUDA
from tilewright.language.dtypes import DType
from tilewright.math import cdiv

_SIDES = (64, 128, 256)
_ROW_BYTES = (128, 64)
_MOST_STAGES = 4
_SUMS_PER_WARP = 64 * 64
"""They fill half the registers of its threads."""


class NoRasterization:
    """The compiler chooses the order of the blocks."""


@dataclass(frozen=True)
class Hint:
    block: list[int]
    warp: list[int]
    rstep: list[int]
    pipeline_stage: int
    rasterization_plan: type = NoRasterization


@dataclass(frozen=True)
class MatmulTemplate:
    M: int
    N: int
    K: int
    trans_A: bool = False
    trans_B: bool = True
    in_dtype: Any = "float16"
    out_dtype: Any = "float16"
    accum_dtype: Any = "float16"
    with_bias: bool = False
    arch: CUDA = field(default_factory=CUDA)

    def with_arch(self, arch: CUDA) -> MatmulTemplate:
        return replace(self, arch=arch)

    def equivalent_function(self) -> MatmulTemplate:
        """Here the template is its own description."""
        return self

    def recommend_hints(self, topk: int = 10) -> list[Hint]:
        """Those that fit, by the bytes that the busiest SM loads."""
        hints, element_bytes = [], DType(self.in_dtype).bytes
        for rows, columns, row_bytes in itertools.product(_SIDES, _SIDES, _ROW_BYTES):
            warps = max(rows * columns // _SUMS_PER_WARP, 4)
            stages = min(self.arch.smem_cap // ((rows + columns) * row_bytes), _MOST_STAGES)
            if warps <= 8 and stages >= 2:
                warp = [rows // (warps // 2), columns // 2]
                hints.append(Hint([rows, columns], warp, [row_bytes // element_bytes], stages))
        return sorted(hints, key=self._loaded)[:topk]

    def _loaded(self, hint: Hint) -> int:
        (rows, columns), (depth,) = hint.block, hint.rstep
        waves = cdiv(cdiv(self.M, rows) * cdiv(self.N, columns), self.arch.compute_max_core)
        return int(waves * (rows + columns) * cdiv(self.K, depth) * depth)
