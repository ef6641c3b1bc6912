"""Kernels of the kinds that tile compilers are known to refuse or get wrong."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

STALE = 99


def ints(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def stale(shape, dtype=np.float32):
    return np.full(shape, STALE, dtype)


def same(got, wanted):
    np.testing.assert_array_equal(got.astype(np.float64), np.asarray(wanted, np.float64))


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize("dtype, value", [("int8", -128), ("int16", -2), ("uint8", 200)])
def test_a_fill_keeps_its_value_in_every_lane_of_a_wide_store(launch, dtype, value):
    @T.prim_func
    def main(out: T.Tensor((24, 80), dtype)):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((24, 80), dtype)
            T.fill(tile, value)
            T.copy(tile, out)

    launch(main, out := stale((24, 80), dtype))
    same(out, np.full((24, 80), value))


def test_a_copy_from_integers_rounds_once_to_nearest_even(launch):
    @T.prim_func
    def main(x: T.Tensor((4,), "int32"), out: T.Tensor((4,), "bfloat16")):
        with T.Kernel(1, threads=32):
            T.copy(x, out)

    # The last is a tie only after a first rounding to float32.
    x = np.array([514, 518, -518, 2**25 + 2**17 + 1], np.int32)
    launch(main, x, out := stale(4, ml_dtypes.bfloat16))
    same(out, [512, 520, -520, 2**25 + 2**18])


@pytest.mark.parametrize("rows, columns, threads", [(5, 77, 96), (130, 3, 128), (1, 1, 256)])
def test_padding_takes_no_part_in_a_reduction(launch, rows, columns, threads):
    @T.prim_func
    def main(x: T.Tensor((rows, columns), "int32"), out: T.Tensor((rows, columns), "int32")):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_fragment((rows, columns), "int32")
            most = T.alloc_fragment((rows,), "int32")
            total = T.alloc_fragment((columns,), "int32")
            T.copy(x, tile)
            T.reduce_max(tile, most, dim=1)
            T.reduce_sum(tile, total, dim=0)
            for i, j in T.Parallel(rows, columns):
                out[i, j] = 1000 * most[i] + total[j]

    x = ints((rows, columns), np.int32) - 9
    launch(main, x, out := stale(x.shape, np.int32))
    same(out, 1000 * x.max(1, keepdims=True) + x.sum(0))


def test_a_loop_takes_its_extent_from_its_header(launch):
    @T.prim_func
    def main(x: T.Tensor((16, 48), "float32"), out: T.Tensor((16, 48), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((16, 48), "float32")
            T.copy(x, tile)
            for i, j in T.Parallel(5, 17):
                tile[i, j] += 10
            for i, j in T.Parallel(16, 48):
                out[i, j] = -tile[i, j]

    launch(main, x := ints((16, 48), np.float32), out := stale((16, 48)))
    same(out, -x - np.pad(np.full((5, 17), 10), ((0, 11), (0, 31))))


def test_an_element_held_by_many_threads_is_added_once(launch):
    @T.prim_func
    def main(x: T.Tensor((4, 256), "float32"), out: T.Tensor((2, 4), "float32")):
        with T.Kernel(3, threads=256):
            tile = T.alloc_fragment((4, 256), "float32")
            sums = T.alloc_fragment((4,), "float32")
            T.copy(x, tile)
            T.reduce_sum(tile, sums, dim=1)
            T.atomic_add(out[0, :], sums)
            for i in T.Parallel(4):
                T.atomic_add(out[1, i], sums[i])

    launch(main, x := ints((4, 256), np.float32), out := np.zeros((2, 4), np.float32))
    same(out, [3 * x.sum(1)] * 2)


@pytest.mark.parametrize("policy", list(T.GemmWarpPolicy))
def test_a_product_feeds_another_whichever_way_the_warps_share_it(launch, policy):
    @T.prim_func
    def main(x: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((64, 64), "float16")
            sums = T.alloc_fragment((64, 64), "float32")
            square = T.alloc_fragment((64, 64), "float16")
            T.copy(x, tile)
            T.gemm(tile, tile, sums, clear_accum=True, policy=policy)
            T.copy(sums, square)
            T.gemm(square, tile, sums, transpose_A=True, policy=policy)
            T.copy(sums, out)

    launch(main, x := ints((64, 64), np.float16), out := stale((64, 64)))
    same(out, product(x, x) + product(product(x, x).T, x))


@pytest.mark.parametrize("m, n, k, threads", [(7, 5, 3, 32), (80, 24, 40, 160), (64, 72, 8, 100)])
def test_a_product_of_any_shape_on_any_threads(launch, m, n, k, threads):
    @T.prim_func
    def main(
        a: T.Tensor((k, m), "int8"), b: T.Tensor((k, n), "int8"), out: T.Tensor((m, n), "int32")
    ):
        with T.Kernel(1, threads=threads):
            left = T.alloc_fragment((k, m), "int8")
            right = T.alloc_shared((k, n), "int8")
            sums = T.alloc_fragment((m, n), "int32")
            T.copy(a, left)
            T.copy(b, right)
            T.fill(sums, 1)
            T.gemm(left, right, sums, transpose_A=True)
            T.copy(sums, out)

    a, b = ints((k, m), np.int8), ints((k, n), np.int8, 1)
    launch(main, a, b, out := stale((m, n), np.int32))
    same(out, product(a.T, b) + 1)


@pytest.mark.parametrize("columns, offset", [(72, 0), (70, 0), (72, 3)])
def test_ragged_tiles_read_the_fill_and_write_nothing_outside(launch, columns, offset):
    @T.prim_func
    def main(
        x: T.Tensor((20, columns - 8), "float16"),
        out: T.StridedTensor((21, columns), (96, 1), "float16"),
    ):
        with T.Kernel(2, 2, threads=128) as (bx, by):
            tile = T.alloc_shared((16, 64), "float16")
            T.annotate_safe_value({x: -7})
            T.copy(x[by * 16, bx * 64], tile)
            T.copy(tile, out[by * 16, bx * 64])

    x, backing = ints((20, columns - 8), np.float16), stale((32, 96), np.float16)
    wanted = backing.copy()
    wanted[:21, offset : offset + columns] = np.pad(x, ((0, 1), (0, 8)), constant_values=-7)
    launch(main, x, backing[:21, offset : offset + columns])
    same(backing, wanted)


def test_overlapping_windows_of_one_buffer_copy_as_if_through_a_third(launch):
    @T.prim_func
    def main(x: T.Tensor((1000,), "int16"), out: T.Tensor((1000,), "int16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((1000,), "int16")
            T.copy(x, tile)
            T.copy(tile[0:900], tile[5:905])
            T.copy(tile, out)

    launch(main, x := np.arange(1000, dtype=np.int16), out := stale(1000, np.int16))
    same(out, [*x[:5], *x[:900], *x[905:]])


def test_tickets_from_a_shared_counter_are_each_drawn_once(launch):
    @T.prim_func
    def main(out: T.Tensor((200,), "int32"), count: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=128):
            counter = T.alloc_shared((1,), "int32")
            T.clear(counter)
            for _ in T.Parallel(200):
                ticket = T.atomic_add(counter[0], 1, return_prev=True)
                out[ticket] = ticket * ticket
            T.copy(counter, count)

    launch(main, out := stale(200, np.int32), count := stale(1, np.int32))
    same(out, np.arange(200) ** 2)
    same(count, [200])


@pytest.mark.parametrize("target", ["auto", "sm_80"])
def test_nested_pipelines_of_every_length_from_any_start(launch, target):
    @T.prim_func
    def main(x: T.Tensor((6, 8, 32), "float32"), out: T.Tensor((6, 8, 32), "float32")):
        with T.Kernel(6, threads=64) as block:
            tile = T.alloc_shared((8, 32), "float32")
            sums = T.alloc_fragment((8, 32), "float32")
            T.clear(sums)
            for outer in T.Pipelined(block, num_stages=2):
                for inner in T.Pipelined(outer + 1, block, num_stages=3):
                    T.copy(x[inner, :, :], tile)
                    for i, j in T.Parallel(8, 32):
                        sums[i, j] += tile[7 - i, j]
            T.copy(sums, out[block, :, :])

    launch(main, x := ints((6, 8, 32), np.float32), out := stale(x.shape), target=target)
    weighted = x[:, ::-1] * np.arange(6)[:, None, None]
    same(out, [weighted[:block].sum(0) for block in range(6)])


def test_a_pipelined_loop_sees_what_its_last_iteration_stored(launch):
    @T.prim_func
    def main(x: T.Tensor((6, 128), "int32")):
        with T.Kernel(1, threads=128):
            row = T.alloc_shared((128,), "int32")
            for k in T.Pipelined(5, num_stages=3):
                T.copy(x[k, :], row)
                for i in T.Parallel(128):
                    x[k + 1, i] = row[(i + 40) % 128] + 1

    x = ints((6, 128), np.int32)
    wanted = [np.roll(x[0], -40 * k) + k for k in range(6)]
    launch(main, x)
    same(x, wanted)


def test_a_pipelined_buffer_holds_its_last_tile_after_the_loop(launch):
    @T.prim_func
    def main(x: T.Tensor((5, 64), "float32"), out: T.Tensor((5, 64), "float32")):
        with T.Kernel(5, threads=64) as block:
            row = T.alloc_shared((64,), "float32")
            T.fill(row, 8)
            for k in T.Pipelined(block, num_stages=3):
                T.copy(x[k, :], row)
            T.copy(row, out[block, :])

    launch(main, x := ints((5, 64), np.float32), out := stale(x.shape))
    same(out, [[8] * 64, *x[:4]])


def test_a_load_waits_for_an_unread_one_whose_bytes_it_takes_over(launch):
    @T.prim_func
    def main(x: T.Tensor((2, 128, 256), "float32"), out: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=128):
            unread = T.alloc_shared((128, 256), "float32")
            tile = T.alloc_shared((128, 256), "float32")
            T.copy(x[0, :, :], unread)
            T.copy(x[1, :, :], tile)
            T.copy(tile[127, :], out)

    launch(main, x := ints((2, 128, 256), np.float32), out := stale(256))
    same(out, x[1, 127])


def test_a_store_overwrites_part_of_an_accumulator_that_went_out_before(launch):
    @T.prim_func
    def main(x: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            sums = T.alloc_fragment((64, 64), "float32")
            T.copy(x, tile)
            T.gemm(tile, tile, sums, clear_accum=True)
            T.copy(sums, out)
            T.fill(out[10:30, :], 1)

    launch(main, x := ints((64, 64), np.float16), out := stale((64, 64)))
    wanted = product(x, x)
    wanted[10:30] = 1
    same(out, wanted)


def test_conditions_on_indices_mean_what_python_means(launch):
    def value(i, j):
        return (i - 9) // 4 + (j - 20) % -3 if -2 < i - j <= 5 else (j - i) % 7

    @T.prim_func
    def main(out: T.Tensor((16, 40), "int32")):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(16, 40):
                out[i, j] = T.macro(value)(i, j)

    launch(main, out := stale((16, 40), np.int32))
    same(out, [[value(i, j) for j in range(40)] for i in range(16)])


def test_a_hash_of_an_index_wraps(launch):
    @T.prim_func
    def main(out: T.Tensor((64,), "uint32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                out[i] = 1 if T.cast(T.cast(i, "uint32") * 1103515245, "int32") < 0 else 0

    launch(main, out := stale(64, np.uint32))
    same(out, (np.arange(64, dtype=np.uint32) * np.uint32(1103515245)).astype(np.int32) < 0)


def test_one_kernel_serves_every_size_and_alignment(launch):
    rows, columns = T.dynamic("rows"), T.dynamic("columns")

    @T.prim_func
    def main(x: T.Tensor((rows, columns), "float16"), out: T.Tensor((rows,), "float32")):
        with T.Kernel(T.ceildiv(rows, 16), threads=128) as block:
            tile = T.alloc_shared((16, 64), "float16")
            sums = T.alloc_fragment((16,), "float32")
            T.clear(sums)
            for k in T.Pipelined(T.ceildiv(columns, 64), num_stages=2):
                T.copy(x[block * 16, k * 64], tile)
                T.reduce_sum(tile, sums, dim=1, clear=False)
            T.copy(sums, out[block * 16])

    kernel = tw.compile(main)
    for m, n, offset in (32, 128, 0), (17, 131, 0), (3, 64, 1), (2, 0, 0):
        x = ints(m * n + offset, np.float16)[offset:].reshape(m, n)
        launch(kernel, x, out := stale(m))
        same(out, x.astype(np.float64).sum(1))


def test_a_tma_load_sees_what_threads_stored_to_global_memory(launch):
    @T.prim_func
    def main(scratch: T.Tensor((32, 64), "int32"), out: T.Tensor((64, 32), "int32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((32, 64), "int32")
            for i, j in T.Parallel(32, 64):
                scratch[i, j] = 64 * i + j
            T.copy(scratch, tile)
            T.transpose(tile, out)

    launch(main, stale((32, 64), np.int32), out := stale((64, 32), np.int32))
    same(out, np.arange(2048).reshape(32, 64).T)


def test_a_changed_helper_is_a_changed_kernel(launch):
    def apply(function):
        @T.prim_func
        def main(x: T.Tensor((32,), "int32")):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(32):
                    x[i] = function(x[i])

        return main

    x = np.arange(32, dtype=np.int32)
    for function in (lambda v: v + 3), (lambda v: v * 3), (lambda v: v + 3):
        launch(apply(function), x)
    same(x, (np.arange(32) + 3) * 3 + 3)
