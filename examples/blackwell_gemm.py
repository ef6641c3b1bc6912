"""A Blackwell GEMM scheduled by hand: one warp loads, one multiplies, and all four write.

With `pair`, two blocks compute 256 rows together, and each keeps half of B. A plain `T.gemm`, as
in quickstart.py, gets the same schedule from the compiler.
"""

import numpy as np

import tilewright as tw
import tilewright.language as T


@tw.jit(out_idx=[-1], target="sm_100a")
def gemm(M, N, K, pair=False, tile_n=128, tile_k=64, stages=3):
    tile_m, blocks = 128, 2 if pair else 1
    own_n = tile_n // blocks

    @T.prim_func
    def main(
        a: T.Tensor((M, K), "float16"),
        b: T.Tensor((K, N), "float16"),
        out: T.Tensor((M, N), "float16"),
    ):
        rows = T.ceildiv(M, tile_m * blocks) * blocks
        with T.ClusterKernel(rows, T.ceildiv(N, tile_n), cluster_dims=blocks) as (x, y):
            a_tiles = T.alloc_shared((stages, tile_m, tile_k), "float16")
            b_tiles = T.alloc_shared((stages, tile_k, own_n), "float16")
            sums = T.alloc_tmem((tile_m, tile_n), "float32")
            # In a pair, the loads of both blocks report to the even one, which multiplies.
            full = T.alloc_cluster_barrier([32 * blocks] * stages)
            empty = T.alloc_barrier([1] * stages)
            done = T.alloc_barrier(1)
            warp, rank = T.get_warp_idx(), T.block_rank_in_cluster()

            if warp == 0:
                for k in T.serial(T.ceildiv(K, tile_k)):
                    slot, left = k % stages, y * tile_n + rank * own_n
                    T.mbarrier_wait_parity(empty[slot], k // stages + 1)
                    T.tma_copy(a[x * tile_m, k * tile_k], a_tiles[slot], barrier=full[slot])
                    T.tma_copy(b[k * tile_k, left], b_tiles[slot], barrier=full[slot])
                    T.mbarrier_arrive(full[slot], 0 if pair else None)
            elif rank == 0 and warp == 1:
                for k in T.serial(T.ceildiv(K, tile_k)):
                    slot = k % stages
                    T.mbarrier_wait_parity(full[slot], k // stages)
                    T.tcgen05_gemm(
                        a_tiles[slot],
                        b_tiles[slot],
                        sums,
                        clear_accum=k == 0,
                        mbar=empty[slot],
                        use_2cta=pair,
                    )
                T.tcgen05_mma_arrive(done, arrive_2cta=pair)

            T.mbarrier_wait_parity(done, 0)
            T.copy(sums, out[x * tile_m, y * tile_n])

    return main


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a = rng.standard_normal((256, 320)).astype(np.float16)
    b = rng.standard_normal((320, 256)).astype(np.float16)
    for pair in (False, True):
        kernel = gemm(256, 256, 320, pair)
        print(report := tw.check(kernel, a, b))
        assert not report.findings
        np.testing.assert_allclose(kernel(a, b), a.astype(np.float64) @ b, rtol=1e-3, atol=1e-3)
    print("Both forms match NumPy.")
