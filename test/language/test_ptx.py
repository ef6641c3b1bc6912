"""`T.ptx`: instructions compute, descriptors have the documented bits, and misuse is refused."""

import re
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

REFERENCE = (Path(__file__).parents[2] / "docs" / "ptx.md").read_text(encoding="utf-8")


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float16)


def test_inline_ptx_with_several_results_from_the_builder(launch):
    with T.Builder() as builder:
        out = builder.tensor("out", (32, 3), "int32")
        with T.Kernel(1, threads=32):
            lane = T.ptx.asm("mov.u32 $0, %laneid;", results="int32")
            text = (
                "{ .reg .b32 $$t; add.s32 $$t, $2, $3; mul.lo.s32 $0, $$t, $$t; neg.s32 $1, $$t; }"
            )
            out[lane, 0], out[lane, 1] = T.ptx.asm(text, lane, 5, results=["int32"] * 2)
            T.ptx.asm("st.global.u32 [$0], $1;", T.ptx.address(out[lane, 2]), lane)
    lanes = np.arange(32)
    result = launch(builder.finish(), out_idx=[0])
    np.testing.assert_array_equal(result.T, [(lanes + 5) ** 2, -lanes - 5, lanes])


@pytest.mark.parametrize("a_in_registers", [False, True])
def test_tma_and_wgmma_by_hand(launch, a_in_registers):
    @T.prim_func
    def main(
        a: T.Tensor((64, 64), "float16"),
        b: T.Tensor((16, 64), "float16"),
        c: T.Tensor((64, 16), "float32"),
    ):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((16, 64), "float16")
            T.annotate_layout({x: tw.layout.make_swizzled_layout(x) for x in (left, right)})
            result, loaded = T.alloc_shared((64, 16), "float32"), T.alloc_shared((1,), "uint64")
            sums, words = T.alloc_local((8,), "float32"), T.alloc_local((4,), "uint32")
            thread = T.get_thread_binding()
            row, column = thread // 32 * 16 + thread % 32 // 4, thread % 4 * 2
            if thread == 0:
                T.ptx.mbarrier_init(loaded, 1)
                T.ptx.mbarrier_arrive(loaded, expect_bytes=80 * 128)
                T.ptx.tma_load(left, T.ptx.tensor_map(a, (64, 64), 128), (0, 0), loaded)
                T.ptx.tma_load(right, T.ptx.tensor_map(b, (16, 64), 128), (0, 0), loaded)
            T.sync_threads()
            T.ptx.mbarrier_wait(loaded, 0)
            T.clear(sums)
            for k in T.serial(4):
                first, second = (
                    T.ptx.wgmma_descriptor(x[0, 16 * k], 16, 1024, 128) for x in (left, right)
                )
                if a_in_registers:
                    for n in T.unroll(4):
                        pair = T.ptx.address(left[row + n % 2 * 8, 16 * k + n // 2 * 8 + column])
                        words[n] = T.ptx.asm("ld.shared.b32 $0, [$1];", pair, results="uint32")
                T.ptx.wgmma_fence(sums, *[words] * a_in_registers)
                T.ptx.wgmma_mma(sums, words if a_in_registers else first, second, "f16")
                T.ptx.wgmma_commit()
                T.ptx.wgmma_wait(0, sums)
            for n in T.unroll(8):
                result[row + n // 2 % 2 * 8, n // 4 * 8 + column + n % 2] = sums[n]
            T.ptx.fence_proxy_async()
            T.sync_threads()
            if thread < 32 and T.ptx.elect_sync():
                T.ptx.tma_store(T.ptx.tensor_map(c, (64, 16)), (0, 0), result)
                T.ptx.bulk_commit()
                T.ptx.bulk_wait()

    a, b = integers(64, 64), integers(16, 64)
    np.testing.assert_array_equal(launch(main, a, b, out_idx=[2], target="sm_90a"), a @ b.T)


def test_multicast_bulk_copies_and_remote_arrivals(launch):
    @T.prim_func
    def main(x: T.Tensor((2, 64), "float16"), y: T.Tensor((2, 128), "float16")):
        with T.ClusterKernel(2, cluster_dims=2, threads=1) as block:
            rows, barriers = T.alloc_shared((2, 64), "float16"), T.alloc_shared((2,), "uint64")
            T.ptx.mbarrier_init(barriers[0], 1)
            T.ptx.mbarrier_init(barriers[1], 1)
            T.ptx.mbarrier_expect_tx(barriers[0], 256)
            T.ptx.fence_mbarrier_init()
            T.ptx.cluster_arrive()
            T.ptx.cluster_wait()
            if block == 0:
                T.ptx.tma_load(rows[0], T.ptx.tensor_map(x, (1, 64)), (1, 0), barriers, multicast=3)
            T.ptx.bulk_load(rows[1], x[block], 128, barriers)
            T.ptx.mbarrier_arrive(barriers[0])
            T.ptx.mbarrier_wait(barriers[0], 0)
            T.ptx.bulk_store(y[block], rows, 256)
            T.ptx.bulk_commit()
            T.ptx.bulk_wait(read=True)
            T.ptx.mbarrier_arrive(barriers[1], rank=1 - block)
            T.ptx.mbarrier_wait(barriers[1], 0, scope="cluster")
            T.ptx.mbarrier_inval(barriers[0])
            T.cluster_sync()

    x = integers(2, 64)
    y = launch(main, x, out_idx=[1], target="sm_90a")
    np.testing.assert_array_equal(y.reshape(2, 2, 64), [[x[1], x[0]], [x[1], x[1]]])


def test_scaled_product_on_buffers_that_the_compiler_allocates(launch):
    @T.prim_func
    def main(out: T.Tensor((128, 16), "float32")):
        with T.Kernel(1, threads=128):
            numbers = T.alloc_shared((2, 128, 16), "float8_e4m3fn")
            words, done = T.alloc_shared((128,), "uint32"), T.alloc_barrier(1)
            sums, scales = T.alloc_tmem((128, 16), "float32"), T.alloc_tmem((128, 4), "uint32")
            T.fill(numbers, 3)
            T.fill(words, 0x80808080)
            T.ptx.fence_proxy_async()
            T.sync_threads()
            if T.get_thread_binding() == 0:
                T.ptx.tcgen05_fence_after()
                T.ptx.tcgen05_cp(scales, T.ptx.tcgen05_descriptor(words, 0, 128), "32x128b.warpx4")
                matrix = T.ptx.tcgen05_descriptor(numbers, 2048, 128)
                shape = T.ptx.instruction_descriptor(128, 16, "e4m3", scale_type="ue8m0")
                T.ptx.tcgen05_mma(
                    sums, matrix, matrix, shape, accumulate=False, scales=[scales] * 2
                )
                T.ptx.tcgen05_commit(done)
            T.ptx.mbarrier_wait(done, 0)
            T.copy(sums, out)

    np.testing.assert_array_equal(launch(main, out_idx=[0], target="sm_100a"), 32 * 6 * 6)


@pytest.mark.parametrize("shape", ["32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"])
@pytest.mark.parametrize("packed", [False, True])
def test_every_shape_loads_what_it_stored(launch, shape, packed):
    split = 8 if shape == "16x32bx2" else None

    @T.prim_func
    def main(x: T.Tensor((128, 4), "uint32"), y: T.Tensor((128, 4), "uint32")):
        with T.Kernel(1, threads=128):
            cells, row = T.alloc_tmem((128, 32), "uint32"), T.alloc_local((2, 4), "uint32")
            own, thread = cells[T.get_warp_idx() * 32, 0], T.get_thread_binding()
            T.copy(x[thread], row[0])
            T.ptx.tcgen05_fence_after()
            T.ptx.tcgen05_st(own, row[0], shape, unpack=packed, split=split)
            T.ptx.tcgen05_wait_st()
            T.ptx.tcgen05_ld(row[1], own, shape, pack=packed, split=split)
            T.ptx.tcgen05_wait_ld(row[1])
            T.copy(row[1], y[thread])

    x = np.random.default_rng(0).integers(0, 2**32, (128, 4), np.uint32)
    np.testing.assert_array_equal(launch(main, x, out_idx=[1], target="sm_100a"), x)


def test_descriptors_equal_those_of_cutlass():
    describe = T.ptx.instruction_descriptor
    assert describe(128, 256, "f16").descriptor == 0x08400010
    assert describe(256, 128, "bf16", b_major="mn").descriptor == 0x10210490
    assert describe(128, 128, "e4m3", scale_type="ue8m0").descriptor == 0x08A00000
    assert describe(128, 128, "e2m1", scale_type="ue4m3").kind == "mxf4nvf4"
    assert int(T.ptx.tcgen05_descriptor(0x400, 16, 1024, 128)) == 0x4000404000010040
    assert int(T.ptx.tcgen05_descriptor(0x400, 8192, 1024, 128)) == 0x4000404002000040
    assert int(T.ptx.wgmma_descriptor(0x400, 16, 1024, 128)) == 0x4000004000010040


def row(count, dtype="float32"):
    return T.alloc_local((count,), dtype)


def in_parallel(x):
    with T.Parallel(4):
        T.ptx.fence_proxy_async()


MISUSES = {
    "`$2` is none of the 1 results and 1 operands": lambda x: T.ptx.asm("$2", 1, results="int32"),
    "`$` is none of": lambda x: T.ptx.asm("bra $L;"),
    "ASCII text": lambda x: T.ptx.asm("trap;\0"),
    "no registers of int8": lambda x: T.ptx.asm("mov.b16 $0, 0;", results="int8"),
    "belongs to a thread": in_parallel,
    "which have no address": lambda x: T.ptx.address(row(1)),
    "in shared memory, not in global memory": lambda x: T.ptx.mbarrier_init(x, 1),
    "must be an integer": lambda x: T.ptx.mbarrier_init(0, 1.5),
    "the scope is one of 'cta', 'cluster'": lambda x: T.ptx.mbarrier_wait(0, 0, "cta; trap"),
    "describes a whole tensor": lambda x: T.ptx.tensor_map(x[:4], (4, 8)),
    "a side of at most 256": lambda x: T.ptx.tensor_map(x, (300, 8)),
    "but these have 128": lambda x: T.ptx.tensor_map(x, (4, 64), 64),
    "a tuple of 2 indices": lambda x: T.ptx.tma_store(T.ptx.tensor_map(x, (4, 8)), 0, 0),
    "needs a map from": lambda x: T.ptx.tma_store(x, (0, 0), 0),
    "a stride of 24 bytes": lambda x: T.ptx.tma_store(T.ptx.tensor_map(x, (4, 8)), (0, 0), 0),
    "multiples of 16 bytes below": lambda x: T.ptx.wgmma_descriptor(0, 8, 128),
    "the type of B is one of": lambda x: T.ptx.instruction_descriptor(64, 8, "f16", "s8"),
    "N is a multiple of 8 up to 256": lambda x: T.ptx.instruction_descriptor(64, 12, "f16"),
    "a row of 32-bit numbers": lambda x: T.ptx.tcgen05_ld(row(2, "float16"), 0),
    "a power of two from 4 to 128": lambda x: T.ptx.tcgen05_ld(row(2), 0, "16x256b"),
    "`split` is for the shape": lambda x: T.ptx.tcgen05_st(0, row(2), "16x32bx2"),
    "the number of columns is one of": lambda x: T.ptx.tcgen05_alloc(0, 48),
    "block-scaled kinds alone": lambda x: T.ptx.tcgen05_mma(0, 0, 0, 0, kind="mxf4"),
    "numbers of type s32": lambda x: T.ptx.wgmma_mma(row(4), 0, 0, "s8"),
    "A in registers is 4 words": lambda x: T.ptx.wgmma_mma(row(4), row(2), 0, "f16"),
    "the order of B is one of 'k'": lambda x: T.ptx.wgmma_mma(row(4), 0, 0, "tf32", b_major="mn"),
    "needs sm_100a, but the target is sm_90a": lambda x: T.ptx.tcgen05_wait_st(),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_refused_at_its_line(message):
    with pytest.raises(tw.CompileError) as error:
        with T.Builder() as builder:
            x = builder.tensor("x", (8, 12), ml_dtypes.bfloat16)
            with T.Kernel(1):
                MISUSES[message](x)
        tw.compile(builder.finish(), target="sm_90a").get_kernel_source()
    assert message in str(error.value)
    assert "test_ptx.py" in str(error.value)


def test_the_reference_has_every_function():
    assert set(T.ptx.__all__) <= set(re.findall(r"`(\w+)\(", REFERENCE))


def test_the_example_in_the_reference_runs(tmp_path):
    (path := tmp_path / "example.py").write_text(
        re.findall(r"(?s)```python\n(.*?)```", REFERENCE)[0]
    )
    kernel = tw.compile(runpy.run_path(str(path))["reverse"])
    assert not tw.check(kernel, *np.zeros((2, 64), np.float32)).findings
