"""What a block is given beyond what it asks for, and what it must not take."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
import tilewright.language as T

RANDOM = np.random.default_rng(0)


def small(*shape, dtype="float32"):
    return RANDOM.integers(-3, 4, shape).astype(dtype)


def compiled(main, options=None, **kwargs):
    kernel = tw.compile(main, out_idx=-1, pass_configs=options, **kwargs)
    return kernel, kernel.get_kernel_source(), str(kernel.explain())


@pytest.mark.parametrize("is_off", [False, True])
def test_a_block_that_would_spill_gets_more_threads(launch, is_off):
    @T.prim_func
    def main(x: T.Tensor((64, 128), "float32"), out: T.Tensor((64, 128), "float32")):
        with T.Kernel(1, threads=32):
            tile, sums = T.alloc_fragment((64, 128), "float32"), T.alloc_fragment(64, "float32")
            T.copy(x, tile)
            T.reduce_sum(tile, sums, dim=1)
            for i, j in T.Parallel(64, 128):
                out[i, j] = tile[i, j] - sums[i]

    kernel, ptx, _ = compiled(main, {"tw.disable_more_threads": is_off})
    assert (".maxntid 32," in ptx) == is_off
    assert_array_equal(kernel(x := small(64, 128)), x - x.sum(1, keepdims=True))


def product(dtype, stages, depth=1024):
    @T.prim_func
    def main(
        a: T.Tensor((64, depth), dtype),
        b: T.Tensor((depth, 64), dtype),
        out: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((64, 32), dtype), T.alloc_shared((32, 64), dtype)
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(depth // 32, num_stages=stages):
                T.copy(a[0, k * 32], left)
                T.copy(b[k * 32, 0], right)
                T.gemm(left, right, total)
            T.copy(total, out)

    return main


@pytest.mark.parametrize("is_off", [False, True])
def test_a_loop_that_would_wait_gets_more_stages(launch, is_off):
    kernel, _, why = compiled(product("float16", 2), {"tw.disable_more_stages": is_off})
    assert ("the loop gets 8 stages" in why) != is_off
    a, b = small(64, 1024, dtype="float16"), small(1024, 64, dtype="float16")
    assert_array_equal(launch(kernel, a, b), a.astype("float32") @ b.astype("float32"))


def test_fast_math_multiplies_float32_in_three_passes(launch):
    kernel, ptx, _ = compiled(product("float32", 2, 64), {"tl.enable_fast_math": True})
    a, b = RANDOM.standard_normal((2, 64, 64), "float32")
    assert ".tf32" in ptx
    assert_allclose(launch(kernel, a, b), a.astype("float64") @ b, atol=1e-4)
    assert ".tf32" not in compiled(product("float32", 2, 64))[1]


def test_three_passes_keep_infinities(launch):
    kernel, _, _ = compiled(product("float32", 2, 64), {"tl.enable_fast_math": True})
    a, b = RANDOM.uniform(0.1, 0.9, (2, 64, 64)).astype("float32")
    a[0, 0], a[1, 1], a[2, 2], a[3, 3] = np.inf, -np.inf, np.nan, np.finfo("float32").min
    a[4:] *= 1e5
    b[0, 0], b[1, 1], b[5, 5], b[6, 6] = 0.5, 0, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        expected = a.astype("float64") @ b
    assert_allclose(launch(kernel, a, b), expected, rtol=1e-3)


def test_named_barriers_have_low_and_constant_ids(launch):
    @T.prim_func
    def main(x: T.Tensor((128,), "float32"), out: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            row, me = T.alloc_shared((2, 128), "float32"), T.get_thread_binding()
            if me >= 64:
                row[0, me] = x[me]
                row[1, me] = row[0, 191 - me]
            T.sync_threads(1 + me // 64, 64)
            out[me] = T.if_then_else(me >= 64, row[1, me], x[me])

    kernel, ptx, _ = compiled(main)
    assert set(re.findall(r"bar\w*\.sync\s+(%?\w+)", ptx)) <= {"0", "1", "2", "3"}
    x = small(128)
    assert_array_equal(launch(kernel, x), np.concatenate([x[:64], x[:63:-1]]))


def test_few_rows_are_not_padded_for_a_swizzle(launch):
    @T.prim_func
    def main(x: T.Tensor((8192,), "float32"), out: T.Tensor((8192,), "float32")):
        with T.Kernel(1, threads=128):
            row, me = T.alloc_shared((1, 8192), "float32"), T.get_thread_binding()
            for n in T.serial(16):
                at = n * 512 + me * 4
                T.ptx_cp_async(T.access_ptr(row[0, at]), T.access_ptr(x[at]), 4)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.sync_threads()
            T.copy(row[0, :], out)

    assert_array_equal(launch(main, x := small(8192), out_idx=1), x)


@pytest.mark.parametrize(
    ("dtype", "width", "row", "boxes"),
    [("float16", 1024, 2504, 1), ("int8", 2048, 4992, 1), ("float32", 1024, 2500, 8)],
)
def test_long_rows_take_few_boxes(launch, dtype, width, row, boxes):
    @T.prim_func
    def main(x: T.Tensor((7, row), dtype), out: T.Tensor((7, row), dtype)):
        with T.Kernel(T.ceildiv(row, width), 2, threads=64) as (column, part):
            rows = T.alloc_shared((4, width), dtype)
            T.copy(x[part * 4, column * width], rows)
            T.copy(rows, out[part * 4, column * width])

    kernel, ptx, _ = compiled(main, target="sm_90a")
    assert ptx.count("cp.async.bulk.tensor.2d.shared") == boxes
    x = small(7, row, dtype=dtype)
    assert_array_equal(launch(kernel, x), x)
