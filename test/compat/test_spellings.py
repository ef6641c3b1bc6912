"""TileLang's and TVM's names for what the language does under other ones."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T


def test_types_and_constants_by_tvms_names(launch):
    @T.prim_func
    def main(out: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=32) as block:
            assert isinstance(block, T.PrimExpr)
            out[0] = T.IntImm("int32", T.DataType("bfloat16").bits)
            out[1] = T.FloatImm("float32", 0.5)
            out[2] = isinstance(T.get_thread_binding(), T.Var)
            out[3] = isinstance(4, T.Var)

    assert_array_equal(launch(main, out_idx=0), [16, 0.5, 1, 0])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_symmetric_clamp_keeps_signs_and_nan(launch, dtype):
    @T.prim_func
    def main(x: T.Tensor((8,), dtype), out: T.Tensor((2, 8), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                out[0, i] = T.clamp_symmetric(x[i], 2)
            for i in T.Parallel(4):
                out[1, T.ramp(2 * i, 1, 2)] = T.clamp_symmetric(x[T.ramp(2 * i, 1, 2)], 2)

    x = np.array([-np.inf, -3, -1, -0.0, 0, 1.5, 7, np.nan], dtype)
    for row in launch(main, x, out_idx=1):
        assert_array_equal(row, np.clip(x, -2, 2))
        assert_array_equal(np.signbit(row[:-1]), np.signbit(x[:-1]))


def test_fmul_rounds_before_a_sum(launch):
    @T.prim_func
    def main(x: T.Tensor((2,), "float32"), out: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=32):
            pair = T.fmul(x[T.Ramp(0, 1, 2)], T.broadcast(x[1], 2))
            out[0] = T.extract_lane(pair, 1) - x[0]

    root = np.float32(1 + 2**-12)
    assert launch(main, np.array([root * root, root]), out_idx=1)[0] == 0


def test_hints_change_nothing_even_past_the_end(launch):
    @T.prim_func
    def main(x: T.Tensor((32,), "int32"), out: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            T.prefetch_l1(x[lane + 1])
            T.prefetchu_l1(x[0])
            T.prefetch_l2(x[lane + 8], eviction_policy="evict_last")
            out[lane] = x[lane] if T.likely(lane < 31) else -1

    assert_array_equal(launch(main, np.arange(32, dtype=np.int32), out_idx=1), [*range(31), -1])


@pytest.mark.parametrize("how", ["shared", "warp", "mbarrier"])
def test_barriers_order_threads(launch, how):
    @T.prim_func
    def main(out: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            lane, table = T.get_thread_binding(), T.alloc_shared((32,), "int32")
            filled = T.alloc_barrier(32)
            table[lane] = lane
            if how == "mbarrier":
                T.ptx_arrive_barrier(filled[0])
                T.barrier_wait(filled[0], 0)
            else:
                T.tvm_storage_sync(how)
            out[lane] = table[31 - lane]

    by_hand = {"tl.disable_thread_storage_sync": True}
    assert_array_equal(launch(main, out_idx=0, pass_configs=by_hand), np.arange(32)[::-1])


@pytest.mark.parametrize("size", [1, 2])
def test_a_block_knows_its_cluster(launch, size):
    @T.prim_func
    def main(out: T.Tensor((4, 3, 2), "int32")):
        with T.Kernel(4, 3, threads=32, cluster_dims=size) as (x, y):
            assert T.get_cluster_dims() == [T.get_cluster_size(), 1, 1] == [size, 1, 1]
            assert T.get_cluster_extents() == [4 // size, 3, 1]
            out[x, y, 0], out[x, y, 1] = T.get_cluster_ids()

    expected = np.moveaxis(np.indices((4, 3)), 0, -1) // [size, 1]
    assert_array_equal(launch(main, out_idx=0, target="sm_90a"), expected)


def test_a_function_adds_its_flags_to_the_callers(launch):
    @T.prim_func
    def main(out: T.Tensor((1,), "int32")):
        T.annotate_compile_flags("-DTENS=40")
        with T.Kernel(1, threads=32, prelude="__device__ int total() { return TENS + ONES; }"):
            out[0] = T.call_extern("int32", "total")

    assert launch(tw.compile(main, 0, compile_flags=["-DONES=2"]))[0] == 42
