"""What the library is measured on: each piece of work, its peer and its float64 reference."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from plain_attention import plain_attention
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw

_ROTATED_BYTES = 150 << 20
"""Three times an H100's L2 cache."""
_MOST_SETS = 24


@dataclass(frozen=True)
class Contest:
    ours: Callable[..., Any]
    peer: Callable[..., Any]
    inputs: Sequence[Sequence[Tensor]]
    """Sets of arguments, which are used in turn so that none stays in L2."""
    expected: Callable[..., Any]
    """Takes the first set in float64."""
    flops: float = 0
    moved_bytes: float = 0
    tolerance: float = 3e-3
    part: tuple[slice, ...] = ()
    """What is checked of every argument and result, where the whole would not fit in float64."""
    is_capturable: bool = True


@dataclass(frozen=True)
class Suite:
    title: str
    peer: str
    contests: dict[str, Callable[[], Contest]]


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def rotated(make: Callable[[], Sequence[Tensor]]) -> list[Sequence[Tensor]]:
    first = make()
    count = min(tw.cdiv(_ROTATED_BYTES, sum(x.nbytes for x in first)), _MOST_SETS)
    return [first, *(make() for _ in range(count - 1))]


def exact_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ v


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


_LAST_HEAD = (slice(-1, None),) * 2


def attention_sizes(size: int, length: int, causal: bool) -> tuple[tuple[int, ...], float]:
    """The shape for 16k tokens of a model 2048 wide, and the operations of the forward pass."""
    batch, heads = 16384 // length, 2048 // size
    return (batch, heads, length, size), 4 * batch * heads * length**2 * size / (1 + causal)


def attention(size: int, length: int, causal: bool, is_plain: bool = False) -> Contest:
    shape, flops = attention_sizes(size, length, causal)
    ours = partial(tw.ops.attention, causal=causal)
    return Contest(
        plain_attention(*shape, causal, "bfloat16") if is_plain else ours,
        partial(cudnn_attention, causal=causal),
        [[normal(*shape) for _ in "qkv"]],
        partial(exact_attention, causal=causal),
        flops,
        part=_LAST_HEAD,
    )


def attention_backward(size: int, length: int, causal: bool) -> Contest:
    shape, flops = attention_sizes(size, length, causal)
    inputs = [normal(*shape) for _ in range(4)]

    def backward_of(forward: Callable[..., Tensor], *qkv: Tensor) -> Callable[..., Any]:
        leaves = [x.detach().requires_grad_() for x in qkv]
        out = forward(*leaves, causal=causal)
        return lambda *inputs: torch.autograd.grad(out, leaves, inputs[3], retain_graph=True)

    return Contest(
        backward_of(tw.ops.attention, *inputs[:3]),
        backward_of(cudnn_attention, *inputs[:3]),
        [inputs],
        lambda *exact: backward_of(exact_attention, *exact[:3])(*exact),
        2.5 * flops,
        tolerance=4e-3,
        part=_LAST_HEAD,
        is_capturable=False,
    )


def linear(m: int, n: int, k: int) -> Contest:
    inputs = rotated(lambda: (normal(m, k), normal(n, k).T))
    return Contest(tw.ops.matmul, torch.mm, inputs, torch.mm, 2 * m * n * k)


def fp8_product(n: int, fast: bool) -> Contest:
    def make() -> Sequence[Tensor]:
        a, b = normal(2, n, n).to(torch.float8_e4m3fn)
        return a, b.T, *(torch.rand(1, device="cuda") + 0.5 for _ in "ab")

    return Contest(
        lambda a, b, x, y: tw.ops.matmul(a, b, scale_a=x, scale_b=y, fast_accumulation=fast),
        partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=fast),
        rotated(make),
        lambda a, b, x, y: a @ b * x * y,
        2 * n**3,
        tolerance=6e-3 if fast else 3e-3,
    )


def linear_gelu(m: int, n: int, k: int) -> Contest:
    def layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.gelu(functional.linear(x, weight, bias))

    return Contest(
        partial(tw.ops.matmul, transpose_b=True, activation="gelu"),
        torch.compile(layer),
        rotated(lambda: (normal(m, k), normal(n, k) * k**-0.5, normal(n))),
        layer,
        2 * m * n * k,
    )


def by_rows(name: str, columns: int) -> Contest:
    x = normal((128 << 20) // columns, columns)
    inputs, expected = {
        "softmax": ([x], partial(torch.softmax, dim=-1)),
        "rms_norm": ([x, normal(columns)], lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6)),
    }[name]
    ours = getattr(tw.ops, name)
    return Contest(ours, lambda x, *_: x.clone(), [inputs] * 2, expected, moved_bytes=2 * x.nbytes)


def reading(cache: Tensor) -> Callable[..., Tensor]:
    return lambda *_: cache.view(torch.float32).sum()


def decoding(batch: int, keys: int) -> Contest:
    cache = normal(2, batch, 8, keys, 128)
    return Contest(
        tw.ops.decode,
        reading(cache),
        [(normal(batch, 32, 1, 128), *cache)],
        lambda q, k, v: exact_attention(q.view(batch, 8, 4, 128), k, v).view(q.shape),
        moved_bytes=cache.nbytes,
    )


def latent_decoding(batch: int, keys: int, heads: int) -> Contest:
    cache = normal(batch, keys, 576)
    return Contest(
        tw.ops.mla_decode,
        reading(cache),
        [(normal(batch, heads, 1, 576), cache)],
        lambda q, cache: exact_attention(q[:, :, 0], cache, cache[..., :512])[:, :, None],
        moved_bytes=cache.nbytes,
    )


def of_attention(make: Callable[..., Contest]) -> dict[str, Callable[[], Contest]]:
    cases = itertools.product((64, 128), (4096, 16384), (False, True))
    return {
        f"head {size}, {length // 1024}k{', causal' * causal}": partial(make, size, length, causal)
        for size, length, causal in cases
    }


LINEAR_LAYERS = [
    (16, 6144, 4096, "Llama 3 8B, QKV"),
    (16, 4096, 14336, "Llama 3 8B, down"),
    (32, 28672, 4096, "Llama 3 8B, gate and up"),
    (64, 10240, 8192, "Llama 3 70B, QKV"),
    (128, 4096, 4096, "Llama 3 8B, output"),
    (256, 3584, 18944, "Qwen 2.5 7B, down"),
    (512, 6144, 4096, "Llama 3 8B, QKV"),
    (1024, 3072, 768, "GPT-2, up"),
    (2048, 4096, 14336, "Llama 3 8B, down"),
    (4096, 28672, 4096, "Llama 3 8B, gate and up"),
    (8192, 768, 3072, "GPT-2, down"),
    (8192, 10240, 8192, "Llama 3 70B, QKV"),
]

AWKWARD_SIZES = [
    (1, 4608, 3584),
    (24, 8192, 8192),
    (80, 6144, 4096),
    (96, 11008, 4096),
    (160, 8192, 3584),
    (320, 4608, 3584),
    (777, 4096, 11008),
    (5000, 2304, 2304),
]

SUITES = {
    "attention": Suite("Attention forward", "cuDNN", of_attention(attention)),
    "plain": Suite(
        "Attention forward, plain source", "cuDNN", of_attention(partial(attention, is_plain=True))
    ),
    "backward": Suite("Attention backward", "cuDNN", of_attention(attention_backward)),
    "matmul": Suite(
        "bf16 matmul",
        "cuBLAS",
        {f"{m} x {n} x {k} ({use})": partial(linear, m, n, k) for m, n, k, use in LINEAR_LAYERS},
    ),
    "awkward": Suite(
        "bf16 matmul, awkward sizes",
        "cuBLAS",
        {f"{m} x {n} x {k}": partial(linear, m, n, k) for m, n, k in AWKWARD_SIZES},
    ),
    "fp8": Suite(
        "fp8 matmul",
        "cuBLAS",
        {
            f"{n} cubed{', fast accumulation' * fast}": partial(fp8_product, n, fast)
            for fast in (False, True)
            for n in (4096, 8192)
        },
    ),
    "gelu": Suite(
        "matmul with bias and GELU",
        "torch.compile",
        {"8192 x 8192 x 1024": partial(linear_gelu, 8192, 8192, 1024)},
    ),
    **{
        name: Suite(
            name,
            "a device copy",
            {f"rows of {k}k": partial(by_rows, name, k * 1024) for k in (1, 2, 4, 8, 16, 32)},
        )
        for name in ("softmax", "rms_norm")
    },
    "decode": Suite(
        "Decoding, 1 GiB of cache",
        "reading it once",
        {
            "32 sequences of 8k, 32 heads on 8": partial(decoding, 32, 8192),
            "1 sequence of 256k, 32 heads on 8": partial(decoding, 1, 262144),
            "MLA, 64 sequences of 14k, 16 heads": partial(latent_decoding, 64, 14592, 16),
        },
    ),
}
