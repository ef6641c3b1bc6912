"""Ready-made operators, written in the tile language. docs/ops.md is their reference."""

from .attending import attention, decode, mla_decode
from .products import grouped_matmul, matmul
from .rows import layer_norm, quantize_fp8, rms_norm, softmax

__all__ = [
    "attention",
    "decode",
    "grouped_matmul",
    "layer_norm",
    "matmul",
    "mla_decode",
    "quantize_fp8",
    "rms_norm",
    "softmax",
]
