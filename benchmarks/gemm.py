"""Times a plain bf16 GEMM, C = A @ B.T, beside cuBLAS.

Five large shapes come first, then random ones, with their sizes known when compiling and known only
at launch. Run it on a Hopper GPU, with PyTorch.
"""

import argparse
import math
import random
import statistics

import torch
from rounds import relative_error, time_rounds

import tilewright as tw
import tilewright.language as T

SHAPES = [
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 14336, 4096),
    (8192, 8192, 1024),
]
TILE_M, TILE_N, TILE_K = 128, 256, 64
BF16_ERROR = 3e-3


def random_shapes(seed: int, count: int = 16) -> list[tuple[int, int, int]]:
    """Any M, and N in eights, from 2k to 12k, and K from 512 to 16k, each even in its logarithm."""
    draws = random.Random(seed)

    def size(least: int, most: int, grain: int) -> int:
        return round(math.exp(draws.uniform(math.log(least), math.log(most))) / grain) * grain

    return [
        (size(2048, 12288, 1), size(2048, 12288, 8), size(512, 16384, 64)) for _ in range(count)
    ]


def plain_gemm(M: int, N: int, K: int, dtype: str = "bfloat16") -> T.PrimFunc:
    @T.prim_func
    def main(
        a: T.Tensor((M, K), dtype),
        b: T.Tensor((N, K), dtype),
        c: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, TILE_N), T.ceildiv(M, TILE_M), threads=256) as (x, y):
            a_tile = T.alloc_shared((TILE_M, TILE_K), dtype)
            b_tile = T.alloc_shared((TILE_N, TILE_K), dtype)
            acc = T.alloc_fragment((TILE_M, TILE_N), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, TILE_K), num_stages=4):
                T.copy(a[y * TILE_M, k * TILE_K], a_tile)
                T.copy(b[x * TILE_N, k * TILE_K], b_tile)
                T.gemm(a_tile, b_tile, acc, transpose_B=True)
            T.copy(acc, c[y * TILE_M, x * TILE_N])

    return main


def operands(m: int, n: int, k: int) -> list[torch.Tensor]:
    shapes = ((m, k), (n, k), (m, n))
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]


def measure(m: int, n: int, k: int, dynamic: tw.Kernel) -> dict[str, float]:
    """TFLOP/s of each rival, after checking its result."""
    a, b, c = operands(m, n, k)
    kernel = tw.compile(plain_gemm(m, n, k))
    for used in (kernel.resources, dynamic.resources):
        assert not used.spill_bytes and not used.notes, used
    rivals = {
        "Tilewright": lambda: kernel(a, b, c),
        "Dynamic sizes": lambda: dynamic(a, b, c),
        "cuBLAS": lambda: torch.mm(a, b.T, out=c),
    }
    expected = a.double() @ b.double().T
    for name, call in rivals.items():
        c.fill_(float("nan"))
        call()
        assert relative_error(c, expected) < BF16_ERROR, f"{name} is wrong"
    return {name: 2e-9 * m * n * k / ms for name, ms in time_rounds(rivals, rounds=12).items()}


def report(shapes: list[tuple[int, int, int]], dynamic: tw.Kernel) -> None:
    print("\n| M x N x K | Waves | Static | Dynamic | cuBLAS | Of cuBLAS | Dynamic |")
    print("| --- " + "| --: " * 6 + "|")
    sms, ratios = torch.cuda.get_device_properties().multi_processor_count, []
    for m, n, k in shapes:
        speeds = measure(m, n, k, dynamic)
        ratios.append([speeds[name] / speeds["cuBLAS"] for name in ("Tilewright", "Dynamic sizes")])
        cells = [
            f"{m} x {n} x {k}",
            f"{tw.cdiv(m, TILE_M) * tw.cdiv(n, TILE_N) / sms:.2f}",
            *(f"{speed:.0f}" for speed in speeds.values()),
            *(f"{ratio:.3f}" for ratio in ratios[-1]),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print("\nGeometric mean: {:.3f} of cuBLAS, and {:.3f} with dynamic sizes".format(*means))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    seed = parser.parse_args().seed
    print(torch.cuda.get_device_name())
    dynamic = tw.compile(plain_gemm(*T.dynamic("M, N, K")))
    report(SHAPES, dynamic)
    report(random_shapes(seed), dynamic)


if __name__ == "__main__":
    main()
