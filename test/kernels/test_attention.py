"""Loops of product, elementwise work and product are right once rotated, split and staggered."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T


def attention(heads, length, size, mask, after=False, rows=128, columns=128, stages=2):
    shape, scale, window = (heads, length, size), 1.44269504 / size**0.5, 200

    @T.macro
    def is_seen(row, column):
        if mask == "causal":
            return row >= column
        if mask == "window":
            return row >= column and row - window < column
        return column < length

    @T.prim_func
    def main(
        q: T.Tensor(shape, "float16"),
        k: T.Tensor(shape, "float16"),
        v: T.Tensor(shape, "float16"),
        out: T.Tensor(shape, "float16"),
    ):
        with T.Kernel(T.ceildiv(length, rows), heads, threads=2 * rows) as (x, head):
            q_tile = T.alloc_shared((rows, size), "float16")
            k_tile = T.alloc_shared((columns, size), "float16")
            v_tile = T.alloc_shared((columns, size), "float16")
            scores = T.alloc_fragment((rows, columns), "float32")
            weights = T.alloc_fragment((rows, columns), "float16")
            acc = T.alloc_fragment((rows, size), "float32")
            peak = T.alloc_fragment((rows,), "float32")
            before = T.alloc_fragment((rows,), "float32")
            total = T.alloc_fragment((rows,), "float32")
            T.copy(q[head, x * rows : (x + 1) * rows, :], q_tile)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -1e30)
            first = T.max(x * rows - window, 0) // columns if mask == "window" else 0
            last = T.ceildiv(length if mask == "none" else T.min((x + 1) * rows, length), columns)
            for step in T.Pipelined(first, last, num_stages=stages):
                T.copy(k[head, step * columns : (step + 1) * columns, :], k_tile)
                for i, j in T.Parallel(rows, columns):
                    seen = after or is_seen(x * rows + i, step * columns + j)
                    scores[i, j] = 0 if seen else -T.infinity("float32")
                T.gemm(q_tile, k_tile, scores, transpose_B=True)
                if after:
                    for i, j in T.Parallel(rows, columns):
                        if not is_seen(x * rows + i, step * columns + j):
                            scores[i, j] = -T.infinity("float32")
                T.copy(peak, before)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i, j in T.Parallel(rows, columns):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                for i in T.Parallel(rows):
                    before[i] = T.exp2((before[i] - peak[i]) * scale)
                    total[i] *= before[i]
                T.reduce_sum(scores, total, dim=1, clear=False)
                for i, j in T.Parallel(rows, size):
                    acc[i, j] *= before[i]
                T.copy(scores, weights)
                T.copy(v[head, step * columns : (step + 1) * columns, :], v_tile)
                T.gemm(weights, v_tile, acc)
            for i, j in T.Parallel(rows, size):
                acc[i, j] /= total[i]
            T.copy(acc, out[head, x * rows : (x + 1) * rows, :])

    return tw.compile(main)


def expected(q, k, v, mask):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    scores = q @ k.transpose(0, 2, 1) / q.shape[-1] ** 0.5
    lag = np.subtract.outer(np.arange(q.shape[1]), np.arange(q.shape[1]))
    hidden = {"none": False, "causal": lag < 0, "window": (lag < 0) | (lag >= 200)}[mask]
    weights = np.exp(np.where(hidden, -np.inf, scores))
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize(
    "length, size, mask, options",
    [
        (100, 64, "none", {}),
        (500, 64, "none", {"after": True}),
        (600, 64, "causal", {}),
        (384, 128, "causal", {"after": True, "stages": 1}),
        (600, 64, "window", {"columns": 64, "stages": 3}),
        (400, 64, "causal", {"rows": 192, "columns": 64}),
        (200, 64, "causal", {"rows": 64, "columns": 64}),
    ],
    ids=str,
)
@pytest.mark.slow(after=3)
def test_matches_numpy(launch, monkeypatch, length, size, mask, options):
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "2")
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, length, size)).astype(np.float16)
    kernel, out = attention(2, length, size, mask, **options), np.full_like(q, np.nan)
    launch(kernel, q, k, v, out)
    np.testing.assert_allclose(out, expected(q, k, v, mask), atol=3e-3, rtol=0)
    assert kernel.resources.spill_bytes == 0


@pytest.mark.parametrize(
    "low, high", [(0, 320), (70, 250), (64, 256), (300, 10), (-(2**31), 2**31 - 1)]
)
def test_a_mask_under_the_authors_own_test_of_the_edges(launch, low, high):
    @T.prim_func
    def main(
        x: T.Tensor((320, 64), "float16"),
        y: T.Tensor((64, 64), "float32"),
        low: T.int32,
        high: T.int32,
    ):
        with T.Kernel(1):
            tile, first = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            scores, total = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            T.copy(x[0, 0], first)
            T.clear(total)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(x[k * 64, 0], tile)
                T.gemm(first, tile, scores, transpose_B=True, clear_accum=True)
                if (k * 64 < low) | (k * 64 + 64 > high):
                    for i, j in T.Parallel(64, 64):
                        is_seen = (k * 64 + j >= low) & (k * 64 + j < high)
                        scores[i, j] = T.if_then_else(is_seen, scores[i, j], 0.0)
                for i, j in T.Parallel(64, 64):
                    total[i, j] = T.max(total[i, j], scores[i, j])
            T.copy(total, y)

    x = np.random.default_rng(0).integers(-3, 4, (320, 64)).astype(np.float16)
    launch(kernel := tw.compile(main), x, y := np.zeros((64, 64), np.float32), low, high)
    scores = x[:64] @ x.T * ((np.arange(320) >= low) & (np.arange(320) < high))
    np.testing.assert_array_equal(y, scores.reshape(64, 5, 64).max(1).clip(0))
    assert "cannot affect skip it" in str(kernel.explain())
