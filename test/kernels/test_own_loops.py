"""Kernels in which each thread runs loops over its own elements."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T

X = np.arange(8 * 256, dtype=np.float32).reshape(8, 256)
WHOLE = T.Tensor((8, 256), "float32")


def run(launch, main, *args, **options):
    kernel = tw.compile(main, out_idx=-1, **options)
    return launch(kernel, *args), kernel.get_kernel_source()


def test_threads_that_keep_to_their_elements_never_meet(launch):
    @T.prim_func
    def main(x: WHOLE, out: WHOLE):
        with T.Kernel(1, threads=128):
            me, kept = T.get_thread_binding(), T.alloc_shared((8, 256), "float32")
            for i in T.serial(4):
                for j in T.vectorized(4):
                    kept[me // 64 * 4 + i, me % 64 * 4 + j] = x[me // 64 * 4 + i, me % 64 * 4 + j]
            for i in T.serial(4):
                for j in T.vectorized(4):
                    at = me // 64 * 4 + i, me % 64 * 4 + j
                    out[at] = kept[at] * 2

    got, ptx = run(launch, main, X)
    assert_array_equal(got, X * 2)
    assert "bar." not in ptx and "st.global.v4" in ptx


def test_a_row_that_data_picks_is_still_stored_at_once(launch):
    @T.prim_func
    def main(x: WHOLE, rows: T.Tensor((8,), "int32"), out: WHOLE):
        with T.Kernel(1, threads=512):
            me = T.get_thread_binding()
            row = rows[me // 64]
            for j in T.vectorized(4):
                out[row, me % 64 * 4 + j] = x[me // 64, me % 64 * 4 + j]

    got, ptx = run(launch, main, X, np.arange(8, dtype=np.int32)[::-1].copy())
    assert_array_equal(got, X[::-1])
    assert "bar." not in ptx


def test_windows_that_overlap_are_written_in_order(launch):
    @T.prim_func
    def main(out: T.Tensor((2 * 63 + 4,), "int32")):
        with T.Kernel(1, threads=64):
            for j in T.serial(4):
                out[2 * T.get_thread_binding() + j] = j

    assert_array_equal(run(launch, main)[0], [0, 1] + [2, 3] * 64)


@pytest.mark.parametrize("limit", [0, 40, 64])
def test_guarded_loads_are_predicated_and_read_only(launch, limit):
    @T.prim_func
    def main(x: WHOLE, limit: T.int32, out: WHOLE):
        with T.Kernel(1, threads=64):
            me, own = T.get_thread_binding(), T.alloc_local((8, 4), "float32")
            for i in T.unroll(8):
                if me < limit:
                    for j in T.vectorized(4):
                        own[i, j] = x[i, me * 4 + j]
                else:
                    for j in T.vectorized(4):
                        own[i, j] = -1
            for i in T.unroll(8):
                if limit >= 0:
                    for j in T.vectorized(4):
                        out[i, me * 4 + j] = own[i, j]

    got, ptx = run(launch, main, X, limit)
    assert_array_equal(got, np.where(np.arange(256) < 4 * limit, X, -1))
    assert len(re.findall(r"@%p\d+ ld.global.nc.v4", ptx)) == 8
    assert ptx.count("st.global.v4") == 8, "a leftover loop variable keeps the stores apart"


def test_a_short_loop_starts_all_its_loads(launch):
    @T.prim_func
    def main(x: WHOLE, out: WHOLE):
        with T.Kernel(1, threads=128):
            for i in T.serial(8):
                for j in T.Parallel(256):
                    out[i, j] = x[i, j] * x[7 - i, j]

    got, ptx = run(launch, main, X)
    assert_array_equal(got, X * X[::-1])
    assert ptx.count("ld.global.nc") == ptx.count("ld.global") >= 8
    assert ".minnctapersm 1" in ptx


def test_a_formula_rounds_alike_however_its_loop_is_unrolled(launch):
    def kernel(loop):
        @T.prim_func
        def main(x: WHOLE, out: T.Tensor((256,), "float32")):
            with T.Kernel(1, threads=128):
                for j in T.Parallel(256):
                    total = x[0, j] * x[1, j]
                    for i in loop(1, 3):
                        total += x[2 * i, j] * x[2 * i + 1, j]
                    out[j] = total

        return main

    x = np.random.default_rng(0).standard_normal((8, 256), "float32")
    wide, expected = x.astype("float64"), x[0] * x[1]
    for i in (1, 2):
        expected = (expected + wide[2 * i] * wide[2 * i + 1]).astype("float32")
    for loop in (T.serial, T.unroll):
        assert_array_equal(run(launch, kernel(loop), x)[0], expected)


def test_a_copy_can_name_fewer_threads_than_the_block_has(launch):
    @T.prim_func
    def main(x: T.Tensor((384,), "float32"), out: T.Tensor((384,), "float32")):
        with T.Kernel(1, threads=128):
            row = T.alloc_shared(384, "float32")
            layout = T.Fragment((384,), forward_fn=lambda j: (j // 4, j % 4))
            T.async_copy(x, row, loop_layout=layout)
            T.ptx_wait_group(0)
            T.copy(row, out)

    assert_array_equal(run(launch, main, X.ravel()[:384])[0], X.ravel()[:384])


def test_a_type_reads_the_buffer_for_tvm_access_ptr(launch):
    @T.prim_func
    def main(x: WHOLE, out: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=64):
            row, at = T.alloc_shared(256, "float32"), T.get_thread_binding() * 4
            kind = T.type_annotation("float32")
            source = T.tvm_access_ptr(kind, x.data, 256 + at, 4, 1)
            T.ptx_cp_async(T.tvm_access_ptr(kind, row.data, at, 4, 2), source, 4)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.sync_threads()
            T.copy(row, out)

    assert_array_equal(run(launch, main, X)[0], X[1])


def test_one_guard_can_serve_all_trips_of_a_vectorized_loop(launch):
    @T.prim_func
    def main(x: WHOLE, out: WHOLE):
        with T.Kernel(8, threads=64) as row:
            me, own = T.get_thread_binding(), T.alloc_local(4, "float32")
            for j in T.vectorized(4):
                own[j] = T.if_then_else(me < 40, x[row, me * 4 + j], -1)
            for j in T.vectorized(4):
                out[row, me * 4 + j] = own[j]

    assert_array_equal(run(launch, main, X)[0], np.where(np.arange(256) < 160, X, -1))


@pytest.mark.parametrize("rows", [1, 5])
def test_each_iteration_of_a_parallel_loop_can_start_a_copy(launch, rows):
    @T.prim_func
    def main(x: WHOLE, out: T.Tensor((rows, 256), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((rows, 256), "float32")
            for i, j in T.Parallel(rows, 64):
                T.ptx_cp_async(
                    T.access_ptr(tile[i, 4 * j]), T.access_ptr(x[7 - i, 4 * j]), 4, j < 60
                )
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.sync_threads()
            T.copy(tile, out)

    assert_array_equal(run(launch, main, X)[0], X[::-1][:rows] * (np.arange(256) < 240))


def masked_loads(kernel, *args):
    return len(re.findall(r"@\S+ ld\.global", kernel.variant_for(*args).ptx))


@pytest.mark.parametrize(("step", "masks"), [(0, 1), (1, 2)])
def test_only_a_row_that_the_grid_counts_needs_no_mask(launch, step, masks):
    rows, others = T.dynamic("rows"), T.dynamic("others")

    @T.prim_func
    def main(
        x: T.Tensor((rows,), "int32"),
        y: T.Tensor((others,), "int32"),
        out: T.Tensor((rows,), "int32"),
    ):
        with T.Kernel(1, rows, threads=32) as (_, row):
            out[row] = x[row + step] + y[row]

    kernel, x, y = tw.compile(main, -1), np.int32([1, 2, 3]), np.int32([10, 20])
    assert launch(kernel, x, y).tolist() == [[11, 22, 3], [12, 23, 0]][step]
    assert masked_loads(kernel, x, y) == masks


@pytest.mark.parametrize("pick", ["least", "least, reversed", "greatest"])
def test_a_while_loop_up_to_a_clamped_length_loads_unmasked_and_together(launch, pick):
    width = T.dynamic("width")

    @T.prim_func
    def main(x: T.Tensor((width,), "int32"), asked: T.int32, out: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            length = {
                "least": T.if_then_else(asked < width, asked, width),
                "least, reversed": T.if_then_else(asked >= width, width, asked),
                "greatest": T.if_then_else(asked < width, width, asked),
            }[pick]
            position, total = T.get_thread_binding(), 0
            while position < length:
                total += x[position]
                position += 32
            out[T.get_thread_binding()] = total

    kernel, x = tw.compile(main, -1), np.arange(200, dtype=np.int32)
    for asked in (-5, 40, 150, 300):
        used = x if pick == "greatest" else x[: max(asked, 0)]
        assert launch(kernel, x, asked).tolist() == [used[lane::32].sum() for lane in range(32)]
    if pick != "greatest":
        assert masked_loads(kernel, x, 0) == 0
        assert kernel.variant_for(x, 0).ptx.count("ld.global") >= 4


@pytest.mark.parametrize(("trips", "stages", "copies"), [(48, 0, 48), (256, 0, 16), (48, 2, 4)])
def test_a_loop_that_waits_for_loads_is_unrolled_in_full_only_if_short(trips, stages, copies):
    @T.prim_func
    def main(x: T.Tensor((trips, 32), "float32"), out: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            lane, total = T.get_thread_binding(), 0.0
            for row in T.Pipelined(trips, num_stages=stages):
                total += x[row, lane]
            out[lane] = total

    assert tw.compile(main).get_kernel_source().count("ld.global") == copies


def test_a_run_time_loop_with_a_shuffle_compiles_without_a_warning(launch, capfd):
    @T.prim_func
    def main(x: WHOLE, count: T.int32, out: T.Tensor(256, "float32")):
        with T.Kernel(1, threads=256):
            me, total = T.get_thread_binding(), 0.0
            for i in T.serial(count):
                total += T.shfl_xor(x[i, me], 1)
            out[me] = total

    got, _ = run(launch, main, X, 7)
    assert_array_equal(got, X[:7, np.arange(256) ^ 1].sum(0))
    assert "warning" not in capfd.readouterr().err
