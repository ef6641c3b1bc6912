"""Triton kernels whose PTX serves as other people's code for the simulator."""

import functools
from dataclasses import dataclass

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tilewright import sim

from .kernels import aligned, small_integers


@triton.jit
def tma_gemm(
    a, b, c, k,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, A_K: tl.constexpr, B_K: tl.constexpr,
):  # fmt: skip
    row, col = tl.program_id(0) * BM, tl.program_id(1) * BN
    acc = tl.zeros((BM, BN), tl.float32)
    for at in range(0, k, BK):
        left = a.load([row, at]) if A_K else a.load([at, row]).T
        right = b.load([col, at]).T if B_K else b.load([at, col])
        acc = tl.dot(left, right, acc)
    c.store([row, col], acc.to(tl.float16))


@triton.jit
def pointer_gemm(a, b, c, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    cols = tl.program_id(1) * BN + tl.arange(0, BN)
    inner = tl.arange(0, BK)
    acc = tl.zeros((BM, BN), tl.float32)
    for at in range(0, k, BK):
        left = tl.load(a + rows[:, None] * k + (at + inner)[None, :])
        right = tl.load(b + (at + inner)[:, None] * n + cols[None, :])
        acc = tl.dot(left, right, acc)
    tl.store(c + rows[:, None] * n + cols[None, :], acc)


@triton.jit
def softmax(x, y, width, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + cols
    values = tl.load(x + at, mask=cols < width, other=-float("inf"))
    weights = tl.exp(values - tl.max(values, 0))
    tl.store(y + at, weights / tl.sum(weights, 0), mask=cols < width)


@triton.jit
def attention(q, k, v, out, length, scale, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    row = tl.program_id(0) * BM
    queries = q.load([row, 0])
    peak = tl.full((BM,), -float("inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, D), tl.float32)
    for at in range(0, length, BN):
        scores = tl.dot(queries, k.load([at, 0]).T) * scale
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        shrink = tl.exp(peak - higher)
        total = total * shrink + tl.sum(weights, 1)
        acc = tl.dot(weights.to(tl.float16), v.load([at, 0]), acc * shrink[:, None])
        peak = higher
    out.store([row, 0], (acc / total[:, None]).to(tl.float16))


@triton.jit
def scaled_gemm(
    a, a_scales, b, b_scales, c, k,
    FORMAT: tl.constexpr, PACK: tl.constexpr, GROUP: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """One 128x128 tile. Scales come in the 32x4x4 blocks that tcgen05.cp moves."""
    COUNT: tl.constexpr = BK // GROUP
    lanes = tl.arange(0, COUNT // 4)[:, None] * 512 + tl.arange(0, 512)[None, :]
    acc = tl.zeros((128, 128), tl.float32)
    for step in range(0, k // BK):
        left = a.load([0, step * BK // PACK])
        right = b.load([0, step * BK // PACK]).T
        x = tl.load(a_scales + step * 128 * COUNT + lanes).reshape(1, COUNT // 4, 32, 4, 4)
        y = tl.load(b_scales + step * 128 * COUNT + lanes).reshape(1, COUNT // 4, 32, 4, 4)
        x = x.trans(0, 3, 2, 1, 4).reshape(128, COUNT)
        y = y.trans(0, 3, 2, 1, 4).reshape(128, COUNT)
        acc = tl.dot_scaled(left, x, FORMAT, right, y, FORMAT, acc)
    tl.store(c + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :], acc)


@dataclass(frozen=True)
class Tiles:
    """A tensor-descriptor argument."""

    array: np.ndarray
    box: tuple


@dataclass(frozen=True)
class Launch:
    ptx: str
    args: list
    options: dict

    def run(self, **options):
        return sim.run(self.ptx, self.args, **self.options | options)


_TYPES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "int8": "i8",
    "uint8": "u8",
    "float8_e4m3fn": "fp8e4nv",
}


def _type(arg):
    if isinstance(arg, Tiles):
        return f"tensordesc<{_TYPES[arg.array.dtype.name]}{list(arg.box)}>"
    if isinstance(arg, np.ndarray):
        return "*" + _TYPES[arg.dtype.name]
    return "i32" if isinstance(arg, int) else "fp32"


@functools.cache
def _compile(kernel, types, multiples, constants, arch, warps, stages):
    signature = dict(zip(kernel.arg_names, types, strict=False))
    signature |= {name: "constexpr" for name, _ in constants}
    attrs = {(index,): [["tt.divisibility", 16]] for index in multiples}
    return triton.compile(
        ASTSource(kernel, signature, dict(constants), attrs),
        target=GPUTarget("cuda", arch, 32),
        options={"num_warps": warps, "num_stages": stages},
    )


def prepare(kernel, args, grid, *, arch=90, warps=4, stages=3, **constants):
    """Compiles a kernel and lays out its arguments as Triton's launcher does."""
    multiples = tuple(
        index
        for index, arg in enumerate(args)
        if isinstance(arg, np.ndarray) or (isinstance(arg, int) and arg % 16 == 0)
    )
    types = tuple(map(_type, args))
    compiled = _compile(kernel, types, multiples, tuple(constants.items()), arch, warps, stages)
    maps = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
    flat = []
    for arg in args:
        if isinstance(arg, Tiles):
            meta = next(maps)
            swizzle = (0, 32, 64, 128)[meta["swizzle"]]
            flat.append(sim.TensorMap(arg.array, meta["block_size"], swizzle))
            flat += [*arg.array.shape, *(s // arg.array.itemsize for s in arg.array.strides)]
        else:
            flat.append(arg)
    options = {
        "grid": grid,
        "block": 32 * compiled.metadata.num_warps,
        "shared_bytes": compiled.metadata.shared,
    }
    scratch = aligned(np.zeros(compiled.metadata.global_scratch_size * np.prod(grid), np.uint8))
    return Launch(compiled.asm["ptx"], [*flat, scratch, 0], options)  # The last is for profiling.


def mma_sync_gemm(m, n, k):
    """A launch for sm_80, and a function that checks its result."""
    a, b = small_integers((m, k), np.float16), small_integers((k, n), np.float16, 1)
    c = aligned(np.zeros((m, n), np.float32))
    launch = prepare(
        pointer_gemm, [a, b, c, n, k], (m // 64, n // 64), arch=80, BM=64, BN=64, BK=32
    )
    return launch, lambda: np.testing.assert_array_equal(c, a.astype(np.float32) @ b)


def attention_of(length, arch=90):
    q, k, v, out = aligned(np.random.default_rng(0).normal(size=(4, length, 64)).astype(np.float16))
    tiles = [Tiles(q, (128, 64)), Tiles(k, (64, 64)), Tiles(v, (64, 64)), Tiles(out, (128, 64))]
    args = [*tiles, length, 0.125]
    weights = np.exp(q.astype(np.float64) @ k.T / 8)
    expected = weights / weights.sum(1, keepdims=True) @ v
    launch = prepare(attention, args, length // 128, arch=arch, BM=128, BN=64, D=64)
    return launch, lambda: np.testing.assert_allclose(out, expected, atol=1e-3)


@triton.jit
def device_maps(x, y, rows, columns):
    source = tl.make_tensor_descriptor(x, [rows, columns], [columns, 1], [16, 32])
    target = tl.make_tensor_descriptor(y, [rows, columns], [columns, 1], [16, 32])
    row = tl.program_id(0) * 16
    target.store([row, 0], 2 * source.load([row, 0]))
