"""Ready-made operators, written in the tile language. docs/ops.md is their reference."""

from .attending import BlockMask, attention, block_mask, packed_attention
from .caches import decode, mla_decode, paged_attention
from .experts import moe, route
from .losses import linear_cross_entropy
from .products import grouped_matmul, matmul
from .quantized import QuantizedWeight, repack_awq, repack_gptq, repack_int8, repack_mxfp4
from .rotation import rotary, rotary_and_cache, write_cache
from .rows import layer_norm, quantize_fp8, rms_norm, softmax

__all__ = [
    "BlockMask",
    "QuantizedWeight",
    "attention",
    "block_mask",
    "decode",
    "grouped_matmul",
    "layer_norm",
    "linear_cross_entropy",
    "matmul",
    "mla_decode",
    "moe",
    "packed_attention",
    "paged_attention",
    "quantize_fp8",
    "repack_awq",
    "repack_gptq",
    "repack_int8",
    "repack_mxfp4",
    "rms_norm",
    "rotary",
    "rotary_and_cache",
    "route",
    "softmax",
    "write_cache",
]
