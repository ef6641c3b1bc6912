"""Products with half of the first operand left out."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tilewright.cuda.intrinsics.sparse_layout import GROUP_CONFIG, get_e_factor

import tilewright as tw
import tilewright.language as T

M, N, K = 64, 32, 64


def product(dtype, meta, transposes, operation, words=None):
    order, sums = -1 if transposes else 1, "int32" if dtype == "int8" else "float32"
    shapes = (M, K // 2)[::order], (M, words or K // get_e_factor(dtype, meta))[::order]

    @T.prim_func
    def main(
        a: T.Tensor(shapes[0], dtype),
        e: T.Tensor(shapes[1], meta),
        b: T.Tensor((N, K), dtype),
        out: T.Tensor((M, N), sums),
    ):
        with T.Kernel(1, threads=128):
            values, places = T.alloc_shared(shapes[0], dtype), T.alloc_shared(shapes[1], meta)
            right, total = T.alloc_shared((N, K), dtype), T.alloc_fragment((M, N), sums)
            T.copy(a, values)
            T.copy(e, places)
            T.copy(b, right)
            operation(values, places, right, total, transposes, transposes, True, clear_accum=True)
            T.copy(total, out)

    return main


@pytest.mark.parametrize(
    ("dtype", "meta", "transposes", "operation"),
    [
        ("float16", "int16", False, T.gemm_sp),
        ("int8", "int32", True, T.gemm_sp),
        ("float32", "uint8", False, T.wgmma_gemm_sp),
    ],
)
def test_it_equals_the_dense_product(launch, dtype, meta, transposes, operation):
    random, (kept, group) = np.random.default_rng(0), GROUP_CONFIG[T.dtype(dtype)]
    chosen = np.sort(random.random((M, K // group, group)).argsort()[..., :kept])
    values, b = random.integers(-4, 5, chosen.shape), random.integers(-4, 5, (N, K))
    dense = np.zeros((M, K // group, group), np.int64)
    np.put_along_axis(dense, chosen, values, -1)
    codes = chosen @ [1, 4] if kept == 2 else np.where(chosen[..., 0], 0b1110, 0b0100)
    e = (codes.reshape(M, -1, 2) @ [1, 16]).astype(np.uint8).view(meta)
    a, e = ((x.T if transposes else x).copy() for x in (values.reshape(M, -1).astype(dtype), e))
    got = launch(product(dtype, meta, transposes, operation), a, e, b.astype(dtype), out_idx=3)
    assert_array_equal(got, dense.reshape(M, K) @ b.T)


def test_metadata_of_another_size_is_refused():
    with pytest.raises(tw.CompileError, match="must describe 64 rows of 64, with 16 to each"):
        tw.compile(product("float16", "int16", False, T.gemm_sp, words=2))
