"""Triton's side of `compile_time.py`: kernels with TMA, and the tiles of our plain ones."""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _gemm(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = tl.cdiv(M, BM), tl.cdiv(N, BN)
    panel, rest = tl.program_id(0) // (16 * columns), tl.program_id(0) % (16 * columns)
    height = tl.minimum(rows - 16 * panel, 16)
    row, column = (16 * panel + rest % height) * BM, rest // height * BN
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        acc = tl.dot(a.load([row, k]), b.load([column, k]).T, acc)
    c.store([row, column], acc.to(c.dtype))


def gemm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n, (rows, columns, depth) = a.shape, b.shape[0], (128, 256, 64)
    c, boxes = a.new_empty(m, n), ([rows, depth], [columns, depth], [rows, columns])
    maps = [TensorDescriptor.from_tensor(*pair) for pair in zip((a, b, c), boxes, strict=True)]
    launch = _gemm[(triton.cdiv(m, rows) * triton.cdiv(n, columns),)]
    launch(*maps, m, n, k, rows, columns, depth, num_warps=8, num_stages=4)
    return c


@triton.jit
def _attention(q, k, v, out, length, scale, TILE: tl.constexpr, SIZE: tl.constexpr):
    first, head = tl.program_id(0) * TILE, tl.program_id(1) * length
    queries, offsets = q.load([head + first, 0]), tl.arange(0, TILE)
    acc = tl.zeros((TILE, SIZE), tl.float32)
    top, total = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    for key in range(0, first + TILE, TILE):
        scores = tl.dot(queries, k.load([head + key, 0]).T) * scale
        is_seen = key + offsets[None, :] <= first + offsets[:, None]
        scores = tl.where(is_seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v.load([head + key, 0]), acc * shrink[:, None])
    out.store([head + first, 0], (acc / total[:, None]).to(out.dtype))


def causal_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """The length must be a multiple of the tile."""
    (batch, heads, length, size), tile, out = q.shape, 128, torch.empty_like(q)
    maps = [TensorDescriptor.from_tensor(x.view(-1, size), [tile, size]) for x in (q, k, v, out)]
    launch, scale = _attention[length // tile, batch * heads], math.log2(math.e) / math.sqrt(size)
    launch(*maps, length, scale, tile, size, num_warps=8, num_stages=2)
    return out
