"""The operators as `torch.ops.tilewright`, for `torch.compile`, autograd and autocast."""

from .attention import attention, block_lists, plain_attention, random_words
from .caches import cached_attention, rotate_and_store
from .experts import experts, grouped_matmul, route
from .losses import cross_entropy
from .products import dequantize, matmul
from .rows import normalize, quantize_fp8, softmax

__all__ = [
    "attention",
    "block_lists",
    "cached_attention",
    "cross_entropy",
    "dequantize",
    "experts",
    "grouped_matmul",
    "matmul",
    "normalize",
    "plain_attention",
    "quantize_fp8",
    "random_words",
    "rotate_and_store",
    "route",
    "softmax",
]
