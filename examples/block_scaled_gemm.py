"""Block-scaled GEMMs on Blackwell: mxfp8 and nvfp4.

mxfp8 has a power of two for each 32 fp8 numbers along K. nvfp4 has an e4m3 scale for each 16
four-bit numbers. The tensor cores apply the scales, which they read from tensor memory.
"""

import ml_dtypes
import numpy as np

import tilewright as tw
import tilewright.language as T

TILE, TILE_BYTES, STAGES = 128, 128, 3
FORMATS = {
    # The type of a byte, the numbers in it, and the numbers that share a scale.
    "mxfp8": ("float8_e4m3fn", 1, 32),
    "nvfp4": ("uint8", 2, 16),
}


@tw.jit(out_idx=[-1], target="sm_100a")
def scaled_gemm(M, N, K, form):
    """`a @ b.T`, for sizes that are multiples of the tiles. `tiled` arranges the scales."""
    dtype, per_byte, block = FORMATS[form]
    tile_k = TILE_BYTES * per_byte
    words = TILE * tile_k // block // 4

    @T.prim_func
    def main(
        a: T.Tensor((M, K // per_byte), dtype),
        b: T.Tensor((N, K // per_byte), dtype),
        a_scales: T.Tensor((M // TILE, K // tile_k, words), "uint32"),
        b_scales: T.Tensor((N // TILE, K // tile_k, words), "uint32"),
        out: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(M // TILE, N // TILE) as (x, y):
            tiles = T.alloc_shared((STAGES, 2, TILE, TILE_BYTES), dtype)
            fetched = T.alloc_shared((STAGES, 2, words), "uint32")
            scales = T.alloc_tmem((STAGES, 2, TILE, words // 32), "uint32")
            sums = T.alloc_tmem((TILE, TILE), "float32")
            full = T.alloc_barrier([32] * STAGES)
            empty = T.alloc_barrier([1] * STAGES)
            done = T.alloc_barrier(1)

            if T.get_warp_idx() == 0:
                for k in T.serial(K // tile_k):
                    slot = k % STAGES
                    T.mbarrier_wait_parity(empty[slot], k // STAGES + 1)
                    T.tma_copy(a[x * TILE, k * TILE_BYTES], tiles[slot, 0], barrier=full[slot])
                    T.tma_copy(b[y * TILE, k * TILE_BYTES], tiles[slot, 1], barrier=full[slot])
                    T.tma_copy(a_scales[x, k], fetched[slot, 0], barrier=full[slot])
                    T.tma_copy(b_scales[y, k], fetched[slot, 1], barrier=full[slot])
                    T.mbarrier_arrive(full[slot])
            elif T.get_warp_idx() == 1:
                for k in T.serial(K // tile_k):
                    slot = k % STAGES
                    T.mbarrier_wait_parity(full[slot], k // STAGES)
                    T.tcgen05_cp_warpx4(fetched[slot, 0], scales[slot, 0])
                    T.tcgen05_cp_warpx4(fetched[slot, 1], scales[slot, 1])
                    T.tcgen05_gemm_blockscaled(
                        tiles[slot, 0],
                        tiles[slot, 1],
                        sums,
                        scales[slot, 0],
                        scales[slot, 1],
                        transpose_B=True,
                        clear_accum=k == 0,
                        mbar=empty[slot],
                        k_start=k * tile_k,
                        sf_a_granularity_k=block,
                        sf_b_granularity_k=block,
                    )
                T.tcgen05_mma_arrive(done)

            T.mbarrier_wait_parity(done, 0)
            T.copy(sums, out[x * TILE, y * TILE])

    return main


def tiled(scales, form):
    """A matrix of one-byte scales in the order in which the tensor cores take them.

    A word has four scales of a row. 128 words are rows 0, 32, 64, 96, 1, 33, ... of one tile.
    """
    _, per_byte, block = FORMATS[form]
    words = np.ascontiguousarray(scales).view(np.uint32)
    rows = words.reshape(len(words) // TILE, 4, 32, -1).transpose(0, 3, 2, 1)
    return rows.reshape(len(rows), -1, TILE * TILE_BYTES * per_byte // block // 4)


def random_operand(rng, rows, K, form):
    """The bytes, the scales, and the numbers that they stand for."""
    block, numbers = FORMATS[form][2], rng.uniform(-6, 6, (rows, K))
    if form == "mxfp8":
        numbers = stored = numbers.astype(ml_dtypes.float8_e4m3fn)
        scales = np.exp2(rng.integers(-3, 3, (rows, K // block))).astype(ml_dtypes.float8_e8m0fnu)
    else:
        numbers = numbers.astype(ml_dtypes.float4_e2m1fn)
        stored = numbers.view(np.uint8)[:, ::2] | numbers.view(np.uint8)[:, 1::2] << 4
        scales = rng.uniform(0.1, 2, (rows, K // block)).astype(ml_dtypes.float8_e4m3fn)
    meant = numbers.astype(np.float64) * np.repeat(scales.astype(np.float64), block, axis=1)
    return stored, tiled(scales, form), meant


if __name__ == "__main__":
    rng, (M, N, K) = np.random.default_rng(0), (256, 128, 1024)
    for form in FORMATS:
        (a, a_scales, left), (b, b_scales, right) = (
            random_operand(rng, n, K, form) for n in (M, N)
        )
        kernel = scaled_gemm(M, N, K, form)
        print(report := tw.check(kernel, a, b, a_scales, b_scales))
        assert not report.findings
        result = kernel(a, b, a_scales, b_scales)
        np.testing.assert_allclose(result, left @ right.T, rtol=1e-4, atol=1e-2)
    print("Both formats match NumPy.")
