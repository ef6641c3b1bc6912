"""Matrix products, beside cuBLAS, DeepGEMM and Humming."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from contests import Contest, Suite, normal, rotated
from torch import Tensor
from torch.nn import functional

import tilewright as tw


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


def unscaled(values: Tensor, scales: Tensor, rows: int) -> Tensor:
    return values * scales.repeat_interleave(rows, -2).repeat_interleave(128, -1)


def block_scaled(m: int, n: int, k: int) -> Contest:
    import deep_gemm

    a, a_scales = tw.ops.quantize_fp8(normal(m, k), blocked=True)
    b, b_scales = normal(n, k).to(a.dtype), torch.rand(n // 128, k // 128, device="cuda")
    by_columns, out = a_scales.T.contiguous().T, normal(m, n)
    return Contest(
        lambda a, b, x, y: tw.ops.matmul(a, b, transpose_b=True, scale_a=x, scale_b=y),
        lambda *_: deep_gemm.fp8_gemm_nt((a, by_columns), (b, b_scales), out),
        [(a, b, a_scales, b_scales)],
        lambda a, b, x, y: unscaled(a, x, 1) @ unscaled(b, y, 128).T,
        2 * m * n * k,
        is_capturable=False,
    )


def grouped(groups: int, rows: int, n: int, k: int) -> Contest:
    import deep_gemm

    sizes, out = torch.full((groups,), rows, device="cuda"), normal(groups * rows, n)
    owners = torch.repeat_interleave(sizes).int()
    return Contest(
        lambda a, b: tw.ops.grouped_matmul(a, b, sizes, transpose_b=True),
        lambda a, b: deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, out, owners),
        [(normal(groups * rows, k), normal(groups, n, k))],
        lambda a, b: (a.view(groups, rows, k) @ b.mT).view(-1, n),
        2 * groups * rows * n * k,
        is_capturable=False,
    )


def int4(m: int, n: int, k: int) -> Contest:
    from humming.layer import HummingLayer

    config = {"dtype": "int4", "group_size": 128}
    peer = HummingLayer(
        shape_n=n, shape_k=k, weight_config=config, torch_dtype=torch.bfloat16
    ).cuda()
    peer.load_from_unquantized(normal(n, k))
    peer.transform()
    words = torch.randint(-(2**31), 2**31, (k // 8, n), device="cuda", dtype=torch.int32)
    scales = normal(k // 128, n)
    weight = tw.ops.repack_gptq(words, scales)

    def expected(x: Tensor) -> Tensor:
        codes = (
            words[:, None] >> torch.arange(0, 32, 4, device="cuda", dtype=torch.int32)[:, None] & 15
        )
        return x @ ((codes.view(-1, 128, n) - 8) * scales.double()[:, None]).view(k, n)

    ours = partial(tw.ops.matmul, b=weight)
    return Contest(ours, peer, [(normal(m, k),)], expected, 2 * m * n * k, is_capturable=False)


def random_shapes(count: int, seed: int) -> list[tuple[int, int, int]]:
    """M from 1 to 8192, and N and K from 1024 to 16384 by 128, all evenly in their logarithms."""
    rng = random.Random(seed)

    def size(least: int, most: int) -> int:
        return round(least * (most / least) ** rng.random())

    return [(size(1, 8192), 128 * size(8, 128), 128 * size(8, 128)) for _ in range(count)]


def of_sizes(make: Callable[..., Contest], cases: Any) -> dict[str, Callable[[], Contest]]:
    return {" x ".join(map(str, case)): partial(make, *case) for case in cases}


MIDDLE_SIZES = [(416, 6144, 4096), (450, 3584, 5120), (520, 11008, 4096), (600, 4096, 14336)]
BLOCK_SCALED = [(4096, 7168, 2048), (4096, 7168, 16384), (4096, 24576, 1536), (4096, 4096, 7168)]
GROUPS = [(8, 4096, 4096, 7168), (128, 256, 1536, 2048), (32, 1024, 7168, 2048)]
INT4_SIZES = [(m, *rest) for rest in ((28672, 4096), (8192, 28672)) for m in (1, 16, 64, 256, 4096)]

SUITES = {
    "matmul": Suite(
        "bf16 matmul, random shapes", "cuBLAS", of_sizes(linear, random_shapes(32, 11))
    ),
    "middle": Suite("bf16 matmul, 400 to 600 rows", "cuBLAS", of_sizes(linear, MIDDLE_SIZES)),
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
    "blocks": Suite(
        "Block-scaled fp8", "DeepGEMM", of_sizes(block_scaled, BLOCK_SCALED), "deep_gemm"
    ),
    "grouped": Suite("Grouped bf16", "DeepGEMM", of_sizes(grouped, GROUPS), "deep_gemm"),
    "int4": Suite("int4 weights", "Humming", of_sizes(int4, INT4_SIZES), "humming"),
}
