"""Kernels that are written with TileLang's single wgmma and TMA instructions."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T

RANDOM = np.random.default_rng(0)
FLOAT16, FLOAT32, SWIZZLE_128 = 6, 7, 3


def small(*shape, dtype="float16"):
    return RANDOM.integers(-3, 4, shape).astype(dtype)


def on_hopper(launch, main, *args):
    return launch(main, *args, out_idx=[-1], target="sm_90a")


def head_map(x, rows):
    """Of `x[row, head, 64]`, with the heads outermost, and then one more dimension."""
    sizes, strides = (64, x.shape[0], 2, 1), (2, 256, 128, 0)
    box = 64, rows, 1, 1
    return T.create_tma_descriptor(
        FLOAT16, 4, x.data, *sizes, *strides, *box, 1, 1, 1, 1, 0, SWIZZLE_128, 2, 0
    )


@pytest.mark.parametrize("a_in_registers", [False, True])
def test_a_product_by_descriptors(launch, a_in_registers):
    n = T.dynamic("n")

    @T.prim_func
    def main(
        a: T.Tensor((n, 2, 64), "float16"),
        b: T.Tensor((16, 2, 64), "float16"),
        c: T.Tensor((64, 16), "float32"),
    ):
        with T.Kernel(1, threads=128):
            pool, ready = T.alloc_shared(80 * 64, "float16"), T.alloc_barrier(1)
            odd, me = T.alloc_shared(8200, "float16"), T.get_thread_binding()
            sums, left = T.alloc_local((2, 8), "float32"), T.alloc_local(32, "float16")
            row, column = me // 32 * 16 + me % 32 // 4, me % 4 * 2
            odd[me] = 0
            if me == 0:
                T.mbarrier_expect_tx(ready[0], 80 * 128)
                T.tma_load(head_map(a, 64), ready[0], pool.access_ptr("w"), 0, 0, 1, 0, 0)
                T.tma_load(head_map(b, 16), ready[0], T.access_ptr(pool[4096]), 0, 0, 0, 0, 1)
                T.mbarrier_arrive(ready[0])
            for k, i in T.grid(4, 8):
                left[k * 8 + i] = a[row + i // 2 % 2 * 8, 1, k * 16 + i // 4 * 8 + column + i % 2]
            T.mbarrier_wait_parity(ready[0], 0)
            with T.sblock("product"):
                T.reads()
                T.writes()
                T.sblock_attr({"lexical_alloc_scope": 1})
                first, second = T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
                for descriptor in (first, second):
                    T.initialize_wgmma_descriptor(descriptor, T.access_ptr(pool[0]), 1, 1, 64)
                T.increase_descriptor_offset(second, 8192)
                T.clear(sums)
                T.warpgroup_fence_operand(left, num_regs=16)
                T.warpgroup_fence_operand(sums)
                T.warpgroup_arrive()
                for k in T.unroll(4):
                    rest = second.data, 2 * k, sums.data, 8, k > 0, False, True
                    types = "fp16", "fp16", "fp32"
                    if a_in_registers:
                        T.ptx_wgmma_rs("float32", "m64n16k16", True, *types, left, 8 * k, *rest)
                    else:
                        T.ptx_wgmma_ss("float32", "m64n16k16", 1, 1, *types, first, 2 * k, *rest)
                T.warpgroup_commit_batch()
                T.warpgroup_wait(0)
                T.warpgroup_fence_operand(sums, 8, 8)
            for i in T.unroll(8):
                c[row + i // 2 % 2 * 8, i // 4 * 8 + column + i % 2] = sums[1, i] + odd[me]

    a, b = small(50, 2, 64), small(16, 2, 64)
    expected = np.zeros((64, 16))
    expected[:50] = -a[:, 1] @ b[:, 0].T
    assert_array_equal(on_hopper(launch, main, a, b), expected)


@pytest.mark.parametrize("adds", [0, 1])
def test_matrices_leave_by_a_descriptor(launch, adds):
    @T.prim_func
    def main(x: T.Tensor((8, 8), "float16"), out: T.Tensor((8, 8), "float16")):
        with T.Kernel(1, threads=32):
            tile, me = T.alloc_shared((8, 8), "float16"), T.get_thread_binding()
            word = T.pack_b16(x[me // 4, me % 4 * 2], x[me // 4, me % 4 * 2 + 1])
            T.ptx_stmatrix(True, 1, T.access_ptr(tile[me % 8, 0]), word, "m8n8")
            T.fence_proxy_async()
            T.sync_threads()
            if me == 5:
                to = T.create_tma_descriptor(FLOAT16, 2, out, 8, 8, 1, 16, 8, 8, 1, 1, 0, 0, 0, 0)
                T.tma_store(to, T.access_ptr(tile[0, 0]), 0, 0, adds, 0)
                T.tma_store_arrive()
                T.tma_store_wait(0)

    x, old = small(8, 8), small(8, 8)
    out = old.copy()
    launch(main, x, out, target="sm_90a")
    assert_array_equal(out, x.T + adds * old)


def test_four_rows_are_gathered_and_scattered(launch):
    @T.prim_func
    def main(
        x: T.Tensor((9, 128), "float16"),
        ids: T.Tensor((4,), "int32"),
        out: T.Tensor((4, 64), "float16"),
    ):
        with T.Kernel(1, threads=32):
            rows, ready = T.alloc_shared((4, 64), "float16"), T.alloc_barrier(1)
            if T.shuffle_elect(32):
                T.mbarrier_expect_tx(ready[0], T.tma_gather4_bytes(64, "float16"))
                T.tma_gather4(x, rows, 64, [ids[n] for n in range(4)], barrier=ready[0])
                T.mbarrier_arrive(ready[0])
                T.mbarrier_wait_parity(ready[0], 0)
                T.tma_scatter4(rows, out, 0, [3, 2, 1, 0])
                T.tma_store_arrive()
                T.tma_store_wait(0)

    x, ids = small(9, 128), np.int32([7, 0, 9, 2])
    expected = np.concatenate([x, np.zeros_like(x)])[ids[::-1], 64:]
    assert_array_equal(on_hopper(launch, main, x, ids), expected)


@pytest.mark.parametrize("signals", [False, True])
def test_a_copy_to_another_block(launch, signals):
    @T.prim_func
    def main(x: T.Tensor((2, 6, 20), "float16"), out: T.Tensor((2, 6, 16), "float32")):
        with T.ClusterKernel(2, threads=64, cluster_dims=(2, 1, 1)) as block:
            own, got = T.alloc_shared((6, 20), "float16"), T.alloc_shared((6, 16), "float32")
            arrived = T.alloc_cluster_barrier([1])
            T.copy(x[block, :, :], own)
            T.cluster_sync()
            barrier = arrived[0] if signals else None
            T.copy_cluster(own[:, 4:], got, dst_block=1 - block, remote_barrier=barrier)
            if signals:
                T.mbarrier_wait_parity(arrived[0], 0)
            else:
                T.cluster_sync()
            T.copy(got, out[block, :, :])

    x = small(2, 6, 20)
    assert_array_equal(on_hopper(launch, main, x), x[::-1, :, 4:])


def test_the_blocks_of_a_mask_get_what_the_first_loads(launch):
    @T.prim_func
    def main(x: T.Tensor((4, 8, 64), "float16"), out: T.Tensor((4, 8, 64), "float16")):
        with T.ClusterKernel(4, threads=64, cluster_dims=(4, 1, 1)) as block:
            tile = T.alloc_shared((8, 64), "float16")
            T.copy_cluster(x[block, :, :], tile, cluster_mask=0b1010)
            T.copy(tile, out[block, :, :])

    x = small(4, 8, 64)
    assert_array_equal(on_hopper(launch, main, x), x[[0, 1, 2, 1]])


def descriptor(x, dtype=FLOAT32, size=8, stride=32, fill=0):
    return T.create_tma_descriptor(dtype, 2, x, size, 8, 4, stride, 8, 8, 1, 1, 0, 0, 0, fill)


def product(shape="m64n8k16", sums="fp32", kind="fp16", sign=1):
    d, c = T.alloc_wgmma_desc(), T.alloc_local(4, "float32")
    T.ptx_wgmma_ss("float32", shape, 1, 1, kind, kind, sums, d, 0, d, 0, c, 0, 1, sign, 1)


def rows(columns):
    return T.alloc_shared((4, columns), "float32")


MISUSES = {
    "has 2 bytes": lambda x: descriptor(x, FLOAT16),
    "no dimension of `x` has size 8 and a stride of 64 bytes": lambda x: descriptor(x, stride=64),
    "no dimension of `x` has size 4": lambda x: descriptor(x, size=4),
    "fill with NaN": lambda x: descriptor(x, fill=1),
    "takes 15 arguments": lambda x: T.create_tma_descriptor(FLOAT32, 2, x, 8, 8),
    "needs a descriptor": lambda x: T.tma_load(x, T.alloc_barrier(1)[0], rows(8), 0, 0),
    "is m64n8k16 into f32, not m64n8k32": lambda x: product("m64n8k32"),
    "not m64n8k16 into f16": lambda x: product(sums="fp16"),
    "cannot negate": lambda x: product("m64n8k32", "int32", "int8", 0),
    "multiple of 128 bytes": lambda x: T.tma_scatter4(rows(8), x, 0, range(4)),
    "4 row numbers": lambda x: T.tma_scatter4(rows(32), x, 0, range(3)),
    "2 matrices take 2 words": lambda x: T.ptx_stmatrix(False, 2, rows(8), 1),
    "'dst_block' would be ignored": lambda x: T.copy(x, x, annotations={"dst_block": 1}),
    "from shared to shared": lambda x: T.copy_cluster(x[:4, :], rows(8), dst_block=1),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_refused(message):
    with pytest.raises(tw.CompileError, match=message), T.Builder() as builder:
        x = builder.tensor("x", (8, 8), "float32")
        with T.Kernel(1, threads=128):
            MISUSES[message](x)


def test_each_warp_may_lead_its_own_copy(launch):
    @T.prim_func
    def main(x: T.Tensor((3, 8, 32), "float32"), out: T.Tensor((3, 8, 32), "float32")):
        with T.Kernel(1, threads=96):
            tiles, ready = T.alloc_shared((3, 8, 32), "float32"), T.alloc_barrier([32] * 3)
            warp = T.get_warp_idx()
            own = tiles[warp, :, :]
            T.tma_copy(x[warp, :, :], own, barrier=ready[warp], leader_scope_threads=32)
            T.mbarrier_arrive(ready[warp])
            T.mbarrier_wait_parity(ready[warp], 0)
            T.tma_copy(own, out[2 - warp, :, :], leader_scope_threads=32)
            T.tma_store_wait(0)

    x = small(3, 8, 32, dtype="float32")
    assert_array_equal(on_hopper(launch, main, x), x[::-1])


@pytest.mark.parametrize("both_wait", [False, True])
def test_with_barriers_off_roles_meet_at_a_plain_barrier(launch, both_wait):
    @T.prim_func
    def main(x: T.Tensor((64,), "float32"), out: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=128):
            row, me = T.alloc_shared(64, "float32"), T.get_thread_binding()
            if me < 64:
                row[me] = x[me]
                T.sync_threads()
                if not both_wait:
                    out[me] = row[63 - me]
            elif both_wait:
                T.sync_threads()
                out[me - 64] = row[127 - me]

    options = {"tl.disable_thread_storage_sync": True}
    x = small(64, dtype="float32")
    assert_array_equal(launch(tw.compile(main, out_idx=-1, pass_configs=options), x), x[::-1])


def test_any_range_of_threads_can_signal_another_block(launch):
    @T.prim_func
    def main(x: T.Tensor((2, 64), "float32"), out: T.Tensor((2, 64), "float32")):
        with T.ClusterKernel(2, threads=128, cluster_dims=(2, 1, 1)) as block:
            own, got = T.alloc_shared(64, "float32"), T.alloc_shared(64, "float32")
            arrived = T.alloc_cluster_barrier([1])
            T.copy(x[block, :], own)
            T.cluster_sync()
            if T.get_thread_binding() >= 64:
                T.copy_cluster(own, got, dst_block=1 - block, remote_barrier=arrived[0])
            T.mbarrier_wait_parity(arrived[0], 0)
            T.copy(got, out[block, :])

    x = small(2, 64, dtype="float32")
    assert_array_equal(on_hopper(launch, main, x), x[::-1])
