"""Attention to paged caches and a whole decoding step, beside FlashMLA and the memory."""

import random
import runpy
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from contests import Contest, Suite, normal
from torch import Tensor
from torch.nn import functional

import tilewright as tw

_EXAMPLE = Path(__file__).parents[1] / "examples" / "generate.py"


def integers(values: Any) -> Tensor:
    return torch.as_tensor(values, device="cuda").int()


def page_table(lengths: Sequence[int], page_size: int) -> tuple[Tensor, int]:
    """With pages in a random order, and how many there are."""
    counts = [tw.cdiv(length, page_size) for length in lengths]
    rows = integers(torch.randperm(sum(counts))).split(counts)
    return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True), sum(counts)


def exact_paged(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    """Each sequence has the same number of queries."""
    results = []
    for own, pages, length in zip(q.chunk(len(table)), table, lengths.tolist(), strict=True):
        keys, values = (
            x[pages[: tw.cdiv(length, k.shape[1])]].flatten(0, 1)[:length] for x in (k, v)
        )
        scores = torch.einsum("qhgd,khd->hgqk", own.unflatten(1, (k.shape[2], -1)), keys)
        is_later = scores.new_ones(len(own), length, dtype=torch.bool).triu(length - len(own) + 1)
        weights = (scores * q.shape[-1] ** -0.5).masked_fill_(is_later, -torch.inf).softmax(-1)
        results.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2))
    return torch.cat(results)


def paged(lengths: Sequence[int], page_size: int = 16, dtype: Any = torch.bfloat16) -> Contest:
    table, pages = page_table(lengths, page_size)
    live = sum(lengths) * 2 * 8 * 128

    def make() -> Sequence[Tensor]:
        cache = normal(2, pages, page_size, 8, 128).to(dtype)
        return (
            normal(len(lengths), 32, 128),
            *cache,
            table,
            integers(lengths),
            cache.flatten()[:live],
        )

    return Contest(
        lambda *inputs: tw.ops.paged_attention(*inputs[:5]),
        lambda *inputs: inputs[5].view(torch.float32).sum(),
        [make() for _ in range(tw.cdiv(150 << 20, live * dtype.itemsize))],
        lambda *inputs: exact_paged(*inputs[:5]),
        moved_bytes=live * dtype.itemsize,
    )


def prefill(batch: int, queries: int, keys: int) -> Contest:
    from flash_attn.cute import flash_attn_func

    table, pages = page_table([keys] * batch, 16)
    q, (k, v) = normal(batch * queries, 32, 128), normal(2, pages, 16, 8, 128)
    unpaged = q.unflatten(0, (batch, -1)), *(x[table].flatten(1, 2) for x in (k, v))
    offsets = integers(range(0, batch * queries + 1, queries))
    return Contest(
        partial(tw.ops.paged_attention, offsets=offsets),
        lambda *_: flash_attn_func(*unpaged, causal=True),
        [(q, k, v, table, integers([keys] * batch))],
        exact_paged,
        4 * batch * 32 * queries * (keys - queries / 2) * 128,
        is_capturable=False,
    )


def latent(batch: int, heads: int, keys: int) -> Contest:
    from flash_mla import flash_mla_with_kvcache, get_mla_metadata

    rng = random.Random(0)
    lengths = [rng.randrange(keys // 2, keys) for _ in range(batch)]
    (table, pages), (plan, _) = page_table(lengths, 64), get_mla_metadata()
    return Contest(
        lambda q, cache, *rest: tw.ops.paged_attention(q, cache[:, :, 0], None, *rest),
        lambda q, *rest: flash_mla_with_kvcache(q[:, None], *rest, 512, plan, use_legacy=True),
        [(normal(batch, heads, 576), normal(pages, 64, 1, 576), table, integers(lengths))],
        lambda q, cache, *rest: exact_paged(q, cache, cache[..., :512], *rest),
        moved_bytes=sum(lengths) * 576 * 2,
        is_capturable=False,
    )


def one_token(keys: int) -> Contest:
    """Of a model with the shape of Llama 3.2 1B, and random weights."""
    example = runpy.run_path(str(_EXAMPLE))
    width, inner, vocabulary = 2048, 8192, 128256

    def weight(*shape: int) -> Tensor:
        return normal(*shape) * shape[1] ** -0.5 if shape[1:] else 1 + normal(*shape) / 8

    shapes = (width,), (3072, width), (width, width), (width,), (2 * inner, width), (width, inner)
    layers = [example["Layer"](*(weight(*shape) for shape in shapes)) for _ in range(16)]
    head, angles = weight(vocabulary, width), torch.rand(keys, 32, device="cuda") * 6
    llama = example["Llama"](
        head, layers, weight(width), head, 32, 8, (angles.cos(), angles.sin()), 1e-5
    )
    table, pages = page_table([keys], 16)
    cache = [[x.normal_() for x in both] for both in llama.new_cache(pages)]
    slot, lengths = table[0, -1:] * 16 + (keys - 1) % 16, integers([keys])
    batch = example["Batch"](integers([7]).long(), lengths - 1, slot, table, lengths, None)
    moved_bytes = head.nbytes + sum(x.nbytes for each in (*layers, *cache) for x in each)
    source = torch.zeros(moved_bytes // 8, device="cuda")

    def linear(x: Tensor, weight: Tensor, norm: Tensor | None = None) -> Tensor:
        x = x if norm is None else functional.rms_norm(x, norm.shape, norm.double(), llama.eps)
        return x @ weight.double().T

    def expected() -> Tensor:
        x, turn = head[batch.tokens].double(), torch.exp(1j * angles[-1].double())
        for layer, both in zip(layers, cache, strict=True):
            qk, v = linear(x, layer.qkv, layer.first_norm).view(1, 48, 64).split([40, 8], 1)
            qk = torch.complex(*qk.chunk(2, -1)) * turn
            q, k = torch.cat([qk.real, qk.imag], -1).split([32, 8], 1)
            exact = [each.double() for each in both]
            for each, new in zip(exact, (k, v), strict=True):
                each.flatten(0, 1)[slot] = new
            x = x + linear(exact_paged(q, *exact, table, lengths).flatten(1), layer.mix)
            gate, other = linear(x, layer.gate_up, layer.second_norm).chunk(2, -1)
            x = x + linear(functional.silu(gate) * other, layer.down)
        return linear(x, head, llama.norm)

    ours = partial(llama, batch, cache)
    return Contest(ours, source.neg, [()], expected, moved_bytes=moved_bytes, tolerance=3e-2)


def mixed(count: int, least: int, most: int) -> list[int]:
    rng = random.Random(1)
    return [rng.randrange(least, most) for _ in range(count)]


LENGTHS = {
    "31 of 512 and one of 32k": [512] * 31 + [32768],
    "127 of 512 and one of 16k": [512] * 127 + [16384],
    "64 of 512 to 8k": mixed(64, 512, 8192),
    "4 of 2k to 8k": [8192, 5000, 3000, 2048],
    "256 of 100 to 1k": mixed(256, 100, 1024),
    "one of 128k": [131072],
}
LATENTS = [(128, 128, 4096), (128, 16, 4096), (4, 128, 8192), (32, 64, 16384)]
_READING = "reading the live bytes"

SUITES = {
    "paged": Suite(
        "Decoding, pages of 16",
        _READING,
        {name: partial(paged, each) for name, each in LENGTHS.items()},
    ),
    "pages": Suite(
        "Decoding, other caches",
        _READING,
        {
            name: partial(paged, LENGTHS["64 of 512 to 8k"], *case)
            for name, *case in (
                ("pages of 1", 1),
                ("pages of 256", 256),
                ("fp8, pages of 16", 16, torch.float8_e4m3fn),
            )
        },
    ),
    "prefill": Suite(
        "Prefill, pages of 16",
        "FlashAttention-4, unpaged",
        {
            "{} x {} queries to {} keys".format(*case): partial(prefill, *case)
            for case in ((4, 2048, 2048), (2, 1024, 16384))
        },
        "flash_attn.cute",
    ),
    "mla": Suite(
        "MLA decoding",
        "FlashMLA",
        {
            "{} sequences, {} heads, up to {} keys".format(*case): partial(latent, *case)
            for case in LATENTS
        },
        "flash_mla",
    ),
    "token": Suite(
        "One token of a Llama 3.2 1B shape",
        "a copy of as many bytes",
        {f"{keys} keys": partial(one_token, keys) for keys in (128, 2048)},
    ),
}
