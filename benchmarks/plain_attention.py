"""Attention as TileLang's users write it: fixed sizes, 128 x 128 tiles, and nothing tuned.

The mask is written into the accumulator before the product, and the result leaves through shared
memory. Whatever speed it has is the compiler's.
"""

import math

import tilewright as tw
import tilewright.language as T

TILE = 128


@tw.jit(out_idx=[-1], pass_configs={tw.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def plain_attention(batch, heads, length, size, causal, dtype):
    shape, scale = (batch, heads, length, size), math.log2(math.e) / math.sqrt(size)
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        q: T.Tensor(shape, dtype),
        k: T.Tensor(shape, dtype),
        v: T.Tensor(shape, dtype),
        out: T.Tensor(shape, dtype),
    ):
        with T.Kernel(T.ceildiv(length, TILE), heads, batch, threads=256) as (x, h, b):
            q_tile, k_tile, v_tile, out_tile = [
                T.alloc_shared((TILE, size), dtype) for _ in range(4)
            ]
            scores = T.alloc_fragment((TILE, TILE), "float32")
            weights = T.alloc_fragment((TILE, TILE), dtype)
            acc = T.alloc_fragment((TILE, size), "float32")
            top, old_top, shrink, sums, total = [
                T.alloc_fragment((TILE,), "float32") for _ in range(5)
            ]
            lowest = -T.infinity("float32")

            T.copy(q[b, h, x * TILE : (x + 1) * TILE, :], q_tile)
            T.fill(acc, 0)
            T.fill(total, 0)
            T.fill(top, lowest)
            steps = T.ceildiv(length, TILE)
            for step in T.Pipelined(T.min(steps, x + 1) if causal else steps, num_stages=2):
                T.copy(k[b, h, step * TILE : (step + 1) * TILE, :], k_tile)
                for i, j in T.Parallel(TILE, TILE):
                    last = x * TILE + i if causal else length - 1
                    scores[i, j] = T.if_then_else(step * TILE + j <= last, 0, lowest)
                T.gemm(q_tile, k_tile, scores, transpose_B=True, policy=by_rows)
                T.copy(top, old_top)
                T.fill(top, lowest)
                T.reduce_max(scores, top, dim=1, clear=False)
                for i in T.Parallel(TILE):
                    top[i] = T.max(top[i], old_top[i])
                for i in T.Parallel(TILE):
                    shrink[i] = T.exp2(old_top[i] * scale - top[i] * scale)
                for i, j in T.Parallel(TILE, TILE):
                    scores[i, j] = T.exp2(scores[i, j] * scale - top[i] * scale)
                T.reduce_sum(scores, sums, dim=1)
                for i in T.Parallel(TILE):
                    total[i] = total[i] * shrink[i] + sums[i]
                T.copy(scores, weights)
                for i, j in T.Parallel(TILE, size):
                    acc[i, j] *= shrink[i]
                T.copy(v[b, h, step * TILE : (step + 1) * TILE, :], v_tile)
                T.gemm(weights, v_tile, acc, policy=by_rows)
            for i, j in T.Parallel(TILE, size):
                acc[i, j] /= total[i]
            T.copy(acc, out_tile)
            T.copy(out_tile, out[b, h, x * TILE : (x + 1) * TILE, :])

    return main
