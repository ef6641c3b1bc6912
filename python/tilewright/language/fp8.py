"""TileLang's way to name the fp8 types, which there depend on the GPU's maker."""

from __future__ import annotations

from typing import Any

from .dtypes import DType


def determine_fp8_type(fp8_format: str = "e4m3") -> DType:
    return DType(f"float8_{fp8_format}")


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> Any:
    return determine_fp8_type(fp8_format).as_torch()
