"""Products that are written with TileLang's emitters and single instructions."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tilewright.cuda.intrinsics import TensorCoreIntrinEmitter, make_mma_swizzle_layout
from tilewright.cuda.intrinsics.macro import wgmma_macro_generator

import tilewright as tw
import tilewright.language as T


def whole_numbers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize(
    "dtype, sums, b_transposed, is_m_first",
    [
        ("float16", "float32", True, False),
        ("float16", "float16", False, True),
        ("int8", "int32", True, False),
    ],
)
def test_the_mma_emitter(launch, dtype, sums, b_transposed, is_m_first):
    emitter = TensorCoreIntrinEmitter(
        dtype, dtype, sums, False, b_transposed, 2, 2, 32, 32, 64, is_m_first=is_m_first
    )

    @T.prim_func
    def main(
        a: T.Tensor((64, 64), dtype), b: T.Tensor((64, 64), dtype), c: T.Tensor((64, 64), sums)
    ):
        with T.Kernel(1, threads=emitter.threads):
            left, right = T.alloc_shared((64, 64), dtype), T.alloc_shared((64, 64), dtype)
            rows, columns = (T.alloc_local(2 * emitter.local_size_a, dtype) for _ in "ab")
            total = T.alloc_local(4 * emitter.local_size_out, sums)
            T.annotate_layout({left: make_mma_swizzle_layout(left)})
            T.clear(total)
            T.copy(a, left)
            T.copy(b, right)
            for k in range(64 // emitter.micro_size_k):
                emitter.ldmatrix_a(rows, left, k)
                emitter.ldmatrix_b(columns, right, k)
                emitter.mma(rows, columns, total)
            emitter.stmatrix(total, c, 0, 0)

    kernel, a, b = tw.compile(main, out_idx=2), *(whole_numbers((64, 64), dtype, n) for n in (1, 2))
    assert_array_equal(
        launch(kernel, a, b), a.astype(int) @ (b.T if b_transposed else b).astype(int)
    )
    assert kernel.resources.local_bytes == 0 and "ldmatrix" in kernel.get_kernel_source()


def test_the_layout_of_wgmma_sums_needs_no_conversion(launch):
    emitter = wgmma_macro_generator.TensorCoreIntrinEmitter(
        block_row_warps=4, block_col_warps=1, warp_row_tiles=32, warp_col_tiles=24
    )
    base = emitter.make_mma_store_layout(None)
    moved = T.Fragment(
        (128, 24),
        forward_thread_fn=lambda i, j: base.map_forward_thread([i, j])[0] + 128,
        forward_index_fn=lambda i, j: base.map_forward_index([i, j]),
    )

    @T.prim_func
    def main(
        a: T.Tensor((128, 16), "float16"), b: T.Tensor((24, 16), "float16"), c: T.Tensor((128, 24))
    ):
        with T.Kernel(1, threads=256), T.ws(1):
            total = T.alloc_fragment((128, 24), "float32")
            T.annotate_layout({total: moved})
            T.gemm(a, b, total, transpose_B=True, clear_accum=True)
            T.copy(total, c)

    kernel = tw.compile(main, out_idx=2, target="sm_90a")
    a, b = whole_numbers((128, 16), "float16"), whole_numbers((24, 16), "float16")
    assert_array_equal(launch(kernel, a, b), a @ b.T)
    assert "conversion" not in [remark.topic for remark in kernel.variants[0].remarks]


def test_ldmatrix_is_ordered_after_the_copy(launch):
    @T.prim_func
    def main(x: T.Tensor((32, 8), "int16"), out: T.Tensor((64, 8), "int16")):
        with T.Kernel(1, threads=64):
            me, rows, own = (
                T.get_thread_binding(),
                T.alloc_shared((32, 8), "int16"),
                T.alloc_local(8, "int16"),
            )
            T.copy(x, rows, disable_tma=True)
            T.ptx_ldmatrix(False, 4, T.access_ptr(rows[me % 32, 0]), T.access_ptr(own[0], "w"))
            T.copy(own, out[me, :])

    x = np.arange(256, dtype=np.int16).reshape(32, 8)
    expected = x.reshape(4, 32, 2).transpose(1, 0, 2).reshape(32, 8)
    assert_array_equal(launch(main, x, out_idx=1), np.tile(expected, (2, 1)))


def test_sums_in_a_local_buffer_get_their_registers():
    emitter = TensorCoreIntrinEmitter(
        "float16", "float16", "float32", False, True, 2, 2, 64, 64, 32
    )
    matrix = T.Tensor((4096, 4096), "float16")

    @T.prim_func
    def main(a: matrix, b: matrix, c: matrix):
        with T.Kernel(32, 32, threads=128) as (x, y):
            left, right = (T.alloc_shared((128, 32), "float16") for _ in "ab")
            rows, columns = (T.alloc_local(32, "float16") for _ in "ab")
            total, out = T.alloc_local(128, "float32"), T.alloc_shared((128, 128), "float16")
            T.clear(total)
            for k in T.Pipelined(128, num_stages=2):
                T.copy(a[x * 128, k * 32], left)
                T.copy(b[y * 128, k * 32], right)
                for step in T.serial(2):
                    emitter.ldmatrix_a(rows, left, step)
                    emitter.ldmatrix_b(columns, right, step)
                    emitter.mma(rows, columns, total)
            emitter.stmatrix(total, out)
            T.copy(out, c[x * 128, y * 128])

    assert tw.compile(main).resources.spill_bytes == 0
