"""Attention for training, beside FlashAttention-4, cuDNN and `flex_attention`."""

import dataclasses
import itertools
import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from contests import Contest, Suite, normal
from plain_attention import plain_attention
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
"""On tensors of (batch, length, heads, size)."""
Mask = Callable[..., Any]


def by_heads(function: Attention) -> Attention:
    return lambda *inputs: function(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)


def exactly(mask: Mask | None) -> Attention:
    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores, positions = q @ k.mT * q.shape[-1] ** -0.5, torch.arange(q.shape[2], device="cuda")
        if mask is not None:
            scores = scores.masked_fill(~mask(0, 0, positions[:, None], positions), -torch.inf)
        return scores.softmax(-1) @ v

    return by_heads(attention)


def contest(
    ours: Attention,
    peer: Attention,
    mask: Mask | None,
    shape: tuple[int, int, int, int, int],
    seen: float,
    is_backward: bool,
) -> Contest:
    """`shape` is the batch, length, heads, kv_heads and size. A query sees `seen` keys."""
    batch, length, heads, kv_heads, size = shape
    inputs = [normal(batch, length, count, size) for count in (heads, kv_heads, kv_heads, heads)]
    flops, group = 4 * batch * heads * length * seen * size, heads // kv_heads

    def last_group(x: Tensor) -> Tensor:
        return x[-1:, :, -group if x.shape[2] == heads else -1 :]

    if not is_backward:
        return Contest(
            ours, peer, [inputs[:3]], exactly(mask), flops, part=last_group, is_capturable=False
        )

    def backward_of(forward: Attention, *qkv: Tensor) -> Callable[..., Any]:
        leaves = [x.detach().requires_grad_() for x in qkv]
        out = forward(*leaves)
        return lambda *inputs: torch.autograd.grad(out, leaves, inputs[3], retain_graph=True)

    return Contest(
        backward_of(ours, *inputs[:3]),
        backward_of(peer, *inputs[:3]),
        [inputs],
        lambda *exact: backward_of(exactly(mask), *exact[:3])(*exact),
        2.5 * flops,
        tolerance=4e-3,
        part=last_group,
        is_capturable=False,
    )


def flash_attention(causal: bool) -> Attention:
    from flash_attn.cute import flash_attn_func

    return lambda *inputs: flash_attn_func(*inputs, causal=causal)[0]


def cudnn_attention(causal: bool) -> Attention:
    def attention(*inputs: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(
                *inputs, is_causal=causal, enable_gqa=True
            )

    return by_heads(attention)


def our_attention(causal: bool) -> Attention:
    return partial(tw.ops.attention, causal=causal, layout="bshd")


def is_earlier(batch: Any, head: Any, query: Any, key: Any) -> Any:
    return key <= query


def dense(peer: Callable[[bool], Attention], is_backward: bool, *case: Any) -> Contest:
    shape, causal = case[:-1], case[-1]
    mask, seen = (is_earlier, shape[1] / 2) if causal else (None, shape[1])
    return contest(our_attention(causal), peer(causal), mask, shape, seen, is_backward)


def plain(size: int, length: int, causal: bool) -> Contest:
    shape = 16384 // length, 2048 // size, length, size
    return Contest(
        plain_attention(*shape, causal, "bfloat16"),
        by_heads(cudnn_attention(causal)),
        [[normal(*shape) for _ in "qkv"]],
        by_heads(exactly(is_earlier if causal else None)),
        4 * math.prod(shape) * length / (1 + causal),
        part=lambda x: x[-1:, -1:],
    )


def deterministic(*case: Any) -> Contest:
    usual = dense(our_attention, True, *case)

    def ours(*inputs: Tensor) -> Any:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
        try:
            return usual.ours(*inputs)
        finally:
            torch.use_deterministic_algorithms(False)

    return dataclasses.replace(usual, ours=ours)


def same_document(owners: Tensor, batch: Any, head: Any, query: Any, key: Any) -> Any:
    return (owners[query] == owners[key]) & (key <= query)


def masked(kind: str, width: int, size: int, is_backward: bool) -> Contest:
    """A window of that width, or documents of that mean length, by offsets or by a function."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length = 16384
    shape = 1, length, 2048 // size, 512 // size, size
    ends = sorted(random.Random(0).sample(range(1, length), length // width - 1))
    offsets = torch.tensor([0, *ends, length], device="cuda", dtype=torch.int32)
    positions = torch.arange(length, device="cuda")
    owners = torch.searchsorted(offsets, positions, right=True, out_int32=True)

    def mask(batch: Any, head: Any, query: Any, key: Any) -> Any:
        if kind == "window":
            return (key <= query) & (query - key < width)
        return same_document(owners, batch, head, query, key)

    def packed(*inputs: Tensor) -> Tensor:
        return tw.ops.packed_attention(*(x.squeeze(0) for x in inputs), offsets, causal=True)[None]

    ours: Attention = packed
    if kind == "window":
        ours = partial(our_attention(True), window=width)
    elif kind == "function":
        like = normal(1, 1, length, size)
        ours = partial(
            our_attention(False), mask=tw.ops.block_mask(partial(same_document, owners), like, like)
        )
    torch.compiler.reset()
    torch._functorch.config.donated_buffer = False  # The backward pass is repeated.
    blocks = create_block_mask(mask, None, None, length, length)
    peer = partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks, enable_gqa=True)
    seen = mask(0, 0, positions[:, None], positions).sum().item() / length
    return contest(ours, by_heads(peer), mask, shape, seen, is_backward)


SHAPES = [
    (2, 8192, 32, 8, 128, False),
    (2, 8192, 32, 8, 128, True),
    (8, 2048, 32, 8, 128, True),
    (4, 4096, 32, 8, 64, True),
    (4, 4096, 32, 32, 64, False),
    (1, 16384, 16, 16, 128, True),
    (3, 5000, 28, 4, 128, True),
    (16, 1024, 16, 16, 128, False),
]


def of_shapes(
    make: Callable[..., Contest], count: int | None = None
) -> dict[str, Callable[[], Contest]]:
    names = (
        "{} x {}, {} heads on {} of {}".format(*case) + ", causal" * case[-1] for case in SHAPES
    )
    return {name: partial(make, *case) for name, case in zip(names, SHAPES[:count], strict=False)}


def of_masks(is_backward: bool) -> dict[str, Callable[[], Contest]]:
    cases = {
        "window of 1024, heads of 128": ("window", 1024, 128),
        "window of 4096, heads of 64": ("window", 4096, 64),
        "documents of about 2k by offsets, heads of 128": ("offsets", 2048, 128),
        "documents of about 2k by a function, heads of 128": ("function", 2048, 128),
    }
    return {name: partial(masked, *case, is_backward) for name, case in cases.items()}


_FLASH = "FlashAttention-4"
SUITES = {
    "attention": Suite(
        "Attention forward",
        _FLASH,
        of_shapes(partial(dense, flash_attention, False)),
        "flash_attn.cute",
    ),
    "backward": Suite(
        "Attention backward",
        _FLASH,
        of_shapes(partial(dense, flash_attention, True)),
        "flash_attn.cute",
    ),
    "cudnn": Suite(
        "Attention forward", "cuDNN", of_shapes(partial(dense, cudnn_attention, False), 4)
    ),
    "cudnn-backward": Suite(
        "Attention backward", "cuDNN", of_shapes(partial(dense, cudnn_attention, True), 4)
    ),
    "plain": Suite(
        "Attention forward, plain source",
        "cuDNN",
        {
            f"head {size}, 4k{', causal' * causal}": partial(plain, size, 4096, causal)
            for size, causal in itertools.product((64, 128), (False, True))
        },
    ),
    "deterministic": Suite("Deterministic backward", "our usual one", of_shapes(deterministic, 4)),
    "masks": Suite("Masked attention forward", "flex_attention", of_masks(False)),
    "masks-backward": Suite("Masked attention backward", "flex_attention", of_masks(True)),
}
