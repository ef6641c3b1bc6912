"""Thread-level code, hand-written schedules, and explicit TMA."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T
from tilewright.layout import make_linear_layout


def test_blocks_and_threads_in_three_dimensions(launch):
    @T.prim_func
    def main(out: T.Tensor((2, 3, 2, 4, 8), "int32")):
        with T.Kernel(3, 2, threads=(8, 4, 2)) as (bx, by):
            x, y, z = T.get_thread_bindings()
            block = by * T.get_block_extent(0) + bx
            out[by, bx, z, y, x] = (block * 2 + T.get_warp_idx()) * 32 + T.get_lane_idx()

    assert_array_equal(launch(main, out_idx=0).ravel(), np.arange(384))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64", "float64"])
def test_shuffles(launch, dtype):
    @T.prim_func
    def main(x: T.Tensor(64, dtype), out: T.Tensor((5, 64), dtype)):
        with T.Kernel(1, threads=64):
            me = T.get_thread_binding()
            out[0, me] = T.shfl_xor(x[me], 5)
            out[1, me] = T.shfl_down(x[me], 3, width=8)
            out[2, me] = T.shfl_up(x[me], 1)
            out[3, me] = T.shfl_sync(x[me], 2, width=16)
            out[4, me] = T.warp_reduce_max(x[me])

    x, at = (np.arange(64) - 40).astype(dtype), np.arange(64)
    sources = [at ^ 5, at + 3 * (at % 8 < 5), at - (at % 32 > 0), at // 16 * 16 + 2, at | 31]
    assert_array_equal(launch(main, x, out_idx=1), x[sources])


def test_votes(launch):
    @T.prim_func
    def main(out: T.Tensor((3, 64), "uint32")):
        with T.Kernel(1, threads=64):
            me = T.get_thread_binding()
            out[0, me] = T.ballot_sync(me % 2 == 1)
            out[1, me] = T.any_sync(me == 40)
            T.sync_warp()
            out[2, me] = T.all_sync(me < 40)

    assert launch(main, out_idx=0)[:, ::32].tolist() == [[0xAAAAAAAA] * 2, [0, 1], [1, 0]]


def test_local_buffers_and_vectorized_loops(launch, ints):
    @T.prim_func
    def main(x: T.Tensor((32, 16), "int8"), out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            me = T.get_thread_binding()
            row, total = T.alloc_local(16, "int8"), T.alloc_local(1, "int32")
            for k in T.vectorized(16):
                row[k] = x[me, k]
            T.clear(total)
            for k in T.unroll(0, 16, 4):
                T.dp4a(row[k], row[k], total[0])
            out[me] = total[0]

    kernel, x = tw.compile(main, out_idx=1), ints((32, 16), np.int8)
    assert_array_equal(launch(kernel, x), (x.astype(int) ** 2).sum(1))
    assert kernel.resources.local_bytes == 0
    assert re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", kernel.get_kernel_source())


def accumulate(x, k):
    x[0] += x[k + 1]


def carry_forward(x, k):
    x[k + 1] = x[k] + 1


def collide(x, k):
    x[k - k // 2] += 1


def scatter(x, k):
    x[k + x[15 - k] % 2] += 2


def spread(x, k):
    x[14 - 2 * k] += k


@pytest.mark.parametrize("step", [accumulate, carry_forward, collide, scatter, spread])
def test_a_vectorized_loop_means_the_serial_loop(launch, step):
    @T.prim_func
    def main(x: T.Tensor(16, "int32")):
        with T.Kernel(1, threads=1):
            for k in T.vectorized(8):
                step(x, k)

    got, want = np.arange(16, dtype=np.int32) ** 2, np.arange(16) ** 2
    launch(main, got)
    for k in range(8):
        step(want, k)
    assert_array_equal(got, want)
    assert ("tile.vectorized" in main.script()) == (step is spread)


def test_named_barrier_orders_two_warpgroups(launch):
    @T.prim_func
    def main(out: T.Tensor(128, "int32")):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared(128, "int32")
            base = 1
            with T.ws(1):
                base = 5
                for i in T.Parallel(128):
                    tile[i] = i + base
                T.named_barrier_arrive(7, 256)
            with T.ws(0):
                T.sync_threads(7, 256)
                for i in T.Parallel(128):
                    out[i] = tile[127 - i] * base

    assert launch(main, out_idx=0).tolist() == list(range(132, 4, -1))


def test_producer_and_consumer_by_hand(launch, ints):
    @T.prim_func
    def main(
        a: T.Tensor((64, 320), "float16"),
        b: T.Tensor((320, 64), "float16"),
        c: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=256):
            x, y = T.alloc_shared((2, 64, 64), "float16"), T.alloc_shared((2, 64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_barrier([128, 128]), T.alloc_barrier([128, 128])
            with T.ws(1):
                T.dec_max_nreg(40)
                for k in T.serial(5):
                    T.barrier_wait(empty[k % 2], k // 2 + 1)
                    T.tma_copy(a[0, k * 64], x[k % 2], barrier=full[k % 2])
                    T.tma_copy(b[k * 64, 0], y[k % 2], barrier=full[k % 2])
                    T.barrier_arrive(full[k % 2])
            with T.ws(0):
                T.inc_max_nreg(216)
                for k in T.serial(5):
                    T.barrier_wait(full[k % 2], k // 2)
                    T.wgmma_gemm(x[k % 2], y[k % 2], total, clear_accum=k == 0)
                    T.wait_wgmma(0)
                    T.barrier_arrive(empty[k % 2])
                T.copy(total, c)

    a, b = ints((64, 320), np.float16), ints((320, 64), np.float16)
    assert_array_equal(launch(main, a, b, out_idx=2), a.astype(float) @ b)


def test_async_copy(launch, ints):
    @T.prim_func
    def main(x: T.Tensor((2, 16, 32), "float32"), out: T.Tensor((16, 32), "float32")):
        with T.Kernel(1):
            first, second = T.alloc_shared((16, 32), "float32"), T.alloc_shared((16, 32), "float32")
            T.async_copy(x[0], first)
            T.async_copy(x[1], second)
            T.ptx_wait_group(0)
            T.sync_threads()
            for i, j in T.Parallel(16, 32):
                out[i, j] = first[i, j] - second[15 - i, j]

    x = ints((2, 16, 32))
    assert_array_equal(launch(main, x, out_idx=1), x[0] - x[1, ::-1])


@pytest.mark.parametrize("by_barrier", [False, True])
def test_threads_gather_rows_for_a_product(launch, ints, by_barrier):
    @T.prim_func
    def main(
        x: T.Tensor((100, 56), "float16"),
        rows: T.Tensor(64, "int32"),
        out: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=256):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            ready, me = T.alloc_barrier(128), T.get_thread_binding()
            if me >= 128:
                for k in T.serial(4):
                    row, column = k * 16 + me % 128 // 8, me % 8 * 8
                    source = T.access_ptr(x[rows[row], column], "r", 8)
                    T.ptx_cp_async(tile[row, column], source, 8, row != 5)
                if by_barrier:
                    T.cp_async_barrier_noinc(ready)
                else:
                    T.ptx_commit_group()
                    T.ptx_wait_group(0)
                    T.barrier_arrive(ready)
            else:
                T.barrier_wait(ready, 0)
                T.fence_proxy_async()
                T.gemm(tile, tile, total, transpose_B=True, clear_accum=True)
                T.copy(total, out)

    x, rows = ints((100, 56), np.float16), np.arange(64, dtype=np.int32) * 2 - 4
    is_kept = (rows >= 0) & (rows < 100) & (np.arange(64) != 5)
    gathered = x[rows % 100].astype(float) * is_kept[:, None]
    assert_array_equal(launch(main, x, rows, out_idx=2), gathered @ gathered.T)
    assert "swizzle = 128" in main.script()


def test_dependent_launch(launch):
    @T.prim_func
    def main(x: T.Tensor(32, "int32")):
        for step in (1, 2):
            with T.Kernel(1, threads=32):
                T.pdl_sync()
                for i in T.Parallel(32):
                    x[i] = x[i] * 10 + step
                T.pdl_trigger()

    launch(main, x := np.zeros(32, np.int32))
    assert (x == 12).all()


def round_trip(arrivals, columns=256, box=128):
    @T.prim_func
    def main(x: T.Tensor((16, columns), "float16"), y: T.Tensor((16, columns), "float16")):
        with T.Kernel(4, T.ceildiv(columns, box), threads=32) as (row, column):
            tile, ready = T.alloc_shared((4, box), "float16"), T.alloc_barrier(arrivals)
            T.tma_copy(x[row * 4, column * box], tile, barrier=ready)
            T.barrier_arrive(ready)
            T.mbarrier_wait_parity(ready, 0)
            T.copy(tile, y[row * 4, column * box])

    return tw.compile(main, target="sm_90a")


def test_tma_round_trip_with_an_arrival_for_each_thread(launch, ints):
    kernel = round_trip(32)
    launch(kernel, x := ints((16, 256), np.float16), y := np.zeros((16, 256), np.float16))
    assert_array_equal(y, x)
    assert ".param .align 128 .b8" in kernel.get_kernel_source()


def test_too_few_expected_arrivals_break_the_protocol(ints):
    report = tw.check(round_trip(1), *ints((2, 16, 256), np.float16))
    assert not report.ok
    assert "protocol" in {finding.kind for finding in report.findings}


def test_explicit_tma_lists_each_broken_rule():
    with pytest.raises(tw.CompileError) as error:
        round_trip(32, columns=1733, box=12)
    for fact in ("T.tma_copy(", "stride of 3466 bytes", "start along a row", "4x12 part of `tile`"):
        assert fact in str(error.value)


def test_tensor_map_lists_each_broken_rule():
    with pytest.raises(tw.Error) as error:
        tw.TensorMap(np.zeros((4, 1733), np.float32), (1, 300))
    for fact in ("6932", "300", "256"):
        assert fact in str(error.value)


@pytest.mark.parametrize("is_linear", [False, True])
@pytest.mark.parametrize(("size", "route"), [(1024, "bulk"), (1000, "tensor"), (1001, "threads")])
def test_a_row_is_stored_by_the_simplest_exact_route(launch, size, route, is_linear):
    @T.prim_func
    def main(out: T.Tensor(size, "float32")):
        with T.Kernel(T.ceildiv(size, 256)) as block:
            tile = T.alloc_shared(256, "float32")
            if is_linear:
                T.annotate_layout({tile: make_linear_layout(tile)})
            for i in T.Parallel(256):
                tile[i] = block * 256 + i
            T.copy(tile, out[block * 256])

    kernel = tw.compile(main, target="sm_90a")
    launch(kernel, (backing := np.full(1100, -1, np.float32))[:size])
    assert backing.tolist() == [*range(size), *[-1] * (1100 - size)]
    ptx = kernel.get_kernel_source()
    assert ("cp.async.bulk.tensor" in ptx) == (route == "tensor")
    assert ("cp.async.bulk.global" in ptx) == (route == "bulk")


def test_tma_can_be_turned_off_for_a_copy_and_for_a_kernel():
    def loads(disable_tma=False, **configs):
        @T.prim_func
        def main(x: T.Tensor((256, 64), "float16"), out: T.Tensor((64, 64), "float32")):
            with T.Kernel(1):
                tile = T.alloc_shared((64, 64), "float16")
                total = T.alloc_fragment((64, 64), "float32")
                T.clear(total)
                for k in T.Pipelined(4, num_stages=2):
                    T.copy(x[k * 64, 0], tile, disable_tma=disable_tma)
                    T.gemm(tile, tile, total)
                T.copy(total, out)

        ptx = tw.compile(main, target="sm_90a", pass_configs=configs).get_kernel_source()
        return "cp.async.bulk.tensor.2d.shared" in ptx

    assert loads()
    assert not loads(disable_tma=True)
    assert not loads(**{tw.PassConfigKey.TL_DISABLE_TMA_LOWER.value: True})


def test_print_and_assert(capfd, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")

    @T.prim_func
    def main(x: T.Tensor(2, "float32"), limit: T.int64):
        with T.Kernel(1, threads=32):
            T.print(x, msg="100%s")
            if T.get_thread_binding() == 3:
                T.print(limit)
            assert x[0] < limit, "over the limit"

    kernel, x = tw.compile(main), np.array([1.5, -2], np.float32)
    kernel(x, 2**40)
    printed = set(capfd.readouterr().out.splitlines())
    assert printed == {"100%s: x[0] = 1.5", "100%s: x[1] = -2", str(2**40)}
    with pytest.raises(tw.LaunchError, match="over the limit"):
        kernel(x, 0)


def test_the_numbers_of_warps_and_blocks(launch):
    @T.prim_func
    def main(out: T.Tensor((2, 256, 5), "int32")):
        with T.Kernel(1, 2, threads=256):
            me, (_, block) = T.thread_binding(256), T.get_block_bindings()
            out[block, me, 0] = T.get_warp_group_idx()
            out[block, me, 1] = T.shuffle_elect(128)
            out[block, me, 2] = T.shuffle_elect(0)
            out[block, me, 3] = T.align_up(me, 24)
            out[block, me, 4] = block

    want = [
        [[me // 128, me % 128 == 0, me == 0, -(-me // 24) * 24, block] for me in range(256)]
        for block in range(2)
    ]
    assert_array_equal(launch(main, out_idx=0), want)


def test_the_rarer_atomics(launch):
    @T.prim_func
    def main(bits: T.Tensor(5, "int32"), sums: T.Tensor(4, "float16")):
        with T.Kernel(1, threads=8):
            me = T.get_thread_binding()
            T.atomic_and(bits[0], ~(1 << me))
            T.atomic_or(bits[1], 1 << me)
            T.atomic_xor(bits[2], 3 << me)
            T.atomic_addx2(sums[0], sums[2])
            if me == 0:
                before = T.atomic_exchange(bits[3], 9)
                bits[4] = before * 10 + T.atomic_load(bits[3])

    bits, sums = np.array([0xFFF, 0x100, 0, 4, 0], np.int32), np.array([1, 1, 2, 3], np.float16)
    launch(main, bits, sums)
    assert (bits.tolist(), sums.tolist()) == ([0xF00, 0x1FF, 0x101, 9, 49], [17, 25, 2, 3])


def test_a_hand_written_tma_store(launch):
    @T.prim_func
    def main(out: T.Tensor((4, 64), "float32")):
        T.annotate_pass_configs({tw.PassConfigKey.TL_ENABLE_FAST_MATH: True})
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2, 64), "float32")
            for k in T.serial(2):
                T.fill(tile, k + 1)
                T.tma_copy(tile, out[k * 2, 0])
                T.tma_store_arrive()
                T.tma_store_wait(0)

    kernel = tw.compile(main, out_idx=0, target="sm_90a")
    assert "tile.fast_math" in kernel.mlir("source")
    assert_array_equal(launch(kernel), np.repeat([1, 1, 2, 2], 64).reshape(4, 64))


def test_a_numpy_integer_indexes_barriers_as_a_plain_one_does(launch):
    last = np.int64(-1)

    @T.prim_func
    def main(out: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=32):
            barriers = T.alloc_barrier([32, 32])
            T.mbarrier_arrive(barriers[last])
            T.mbarrier_wait_parity(barriers[1], 0)
            out[0] = 1

    assert launch(main, out_idx=0).tolist() == [1]
