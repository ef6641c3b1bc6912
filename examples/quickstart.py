"""A GEMM with a fused bias and ReLU. It runs on a GPU, or in the simulator if there is none."""

import numpy as np

import tilewright as tw
import tilewright.language as T


@tw.jit(out_idx=[-1])
def linear_relu(M, N, K, tile_m=128, tile_n=256, tile_k=64):
    @T.prim_func
    def main(
        a: T.Tensor((M, K), "float16"),
        b: T.Tensor((K, N), "float16"),
        bias: T.Tensor((N,), "float32"),
        out: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, tile_n), T.ceildiv(M, tile_m), threads=256) as (x, y):
            a_tile = T.alloc_shared((tile_m, tile_k), "float16")
            b_tile = T.alloc_shared((tile_k, tile_n), "float16")
            acc = T.alloc_fragment((tile_m, tile_n), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, tile_k), num_stages=4):
                T.copy(a[y * tile_m, k * tile_k], a_tile)
                T.copy(b[k * tile_k, x * tile_n], b_tile)
                T.gemm(a_tile, b_tile, acc)
            for i, j in T.Parallel(tile_m, tile_n):
                acc[i, j] = T.max(acc[i, j] + bias[x * tile_n + j], 0)
            T.copy(acc, out[y * tile_m, x * tile_n])

    return main


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a = rng.standard_normal((256, 512)).astype(np.float16)
    b = rng.standard_normal((512, 512)).astype(np.float16)
    bias = rng.standard_normal(512).astype(np.float32)

    kernel = linear_relu(256, 512, 512)
    expected = np.maximum(a.astype(np.float64) @ b + bias, 0)
    np.testing.assert_allclose(kernel(a, b, bias), expected, rtol=1e-3, atol=1e-3)
    print("The result matches NumPy.")
    print(tw.check(kernel, a, b, bias))
