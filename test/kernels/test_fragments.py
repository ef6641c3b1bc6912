"""What fragments cost: which uses stay in registers, and how large ones get through memory."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

X = np.random.default_rng(0).integers(-3, 4, (64, 64)).astype(np.float16)
SQUARE = X.astype(np.float32) @ X.astype(np.float32)


def with_square(statements, shape):
    """A kernel that leaves `X @ X` in an accumulator's layout, and then runs `statements`."""

    @T.prim_func
    def main(x: T.Tensor((64, 64), "float16"), out: T.Tensor(shape, "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            sums = T.alloc_fragment((64, 64), "float32")
            T.copy(x, tile)
            T.gemm(tile, tile, sums, clear_accum=True)
            statements(sums, out)

    return tw.compile(main, out_idx=1)


def conversions(kernel):
    return [remark.text for remark in kernel.variants[0].remarks if remark.topic == "conversion"]


def test_a_window_leaves_registers_directly(launch):
    kernel = with_square(lambda sums, out: T.copy(sums[8:40, 16:64], out), (32, 48))
    np.testing.assert_array_equal(launch(kernel, X), SQUARE[8:40, 16:])
    assert conversions(kernel) == []


def test_a_run_time_offset_leaves_each_element_with_its_thread(launch):
    @T.macro
    def by_quarters(sums, out):
        for quarter in T.serial(4):
            for i, j in T.Parallel(64, 64):
                if i < 16:
                    out[3 - quarter, i, j] = sums[i + 16 * quarter, j]

    kernel = with_square(by_quarters, (4, 16, 64))
    np.testing.assert_array_equal(launch(kernel, X), SQUARE.reshape(4, 16, 64)[::-1])
    assert conversions(kernel) == []


def test_an_iteration_that_skips_the_fragment_keeps_its_other_effects(launch):
    @T.macro
    def shifted(sums, out):
        for i, j in T.Parallel(64, 64):
            out[i, j] = sums[i + 16, j] if i < 48 else 5

    wanted = np.pad(SQUARE[16:], ((0, 16), (0, 0)), constant_values=5)
    np.testing.assert_array_equal(launch(with_square(shifted, (64, 64)), X), wanted)


def test_a_reshaped_accumulator_is_updated_and_reduced_in_registers(launch):
    @T.macro
    def by_groups(sums, out):
        groups = T.reshape(sums, (64, 4, 16))
        totals = T.alloc_fragment((64, 4), "float32")
        for i, group, j in T.Parallel(64, 4, 16):
            groups[i, group, j] *= group
        T.reduce_sum(groups, totals, dim=2)
        T.copy(totals, out[:, 64:68])
        T.copy(sums, out[:, 0:64])

    kernel = with_square(by_groups, (64, 68))
    scaled = SQUARE.reshape(64, 4, 16) * np.arange(4)[:, None]
    wanted = np.hstack([scaled.reshape(64, 64), scaled.sum(2)])
    np.testing.assert_array_equal(launch(kernel, X), wanted)
    assert conversions(kernel) == []


def test_a_conversion_goes_in_pieces_when_shared_memory_is_nearly_full(launch):
    @T.prim_func
    def main(x: T.Tensor((128, 128), "float32"), out: T.Tensor((129, 128), "float32")):
        with T.Kernel(1, threads=512):
            ballast = T.alloc_shared((400, 128), "float32")
            rows = T.alloc_fragment((128, 128), "float32")
            T.copy(x[0, :], ballast[399, :])
            T.copy(x, rows)
            turned = T.alloc_fragment((128, 128), "float32")
            for i, j in T.Parallel(128, 128):
                turned[i, j] = rows[i, j] - 2 * rows[j, i]
            T.copy(turned, out[0:128, :])
            T.copy(ballast[399, :], out[128, :])

    kernel = tw.compile(main, out_idx=1, target="sm_90a")
    x = np.arange(128 * 128, dtype=np.float32).reshape(128, 128)
    np.testing.assert_array_equal(launch(kernel, x), np.vstack([x - 2 * x.T, x[0]]))
    assert conversions(kernel) == [
        "a 128x128 tile changes threads through shared memory, in 4 pieces"
    ]


@pytest.mark.parametrize("threads", [64, 96])
def test_a_layout_for_fewer_threads_changes_nothing_but_speed(launch, threads):
    @T.prim_func
    def main(x: T.Tensor((threads, 4), "int32"), out: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((threads, 4), "int32")
            T.annotate_layout({tile: T.Fragment(tile.shape, lambda i, j: (i, j))})
            T.copy(x, tile)
            T.reduce_sum(tile, out, dim=0)

    x = np.arange(threads * 4, dtype=np.int32).reshape(threads, 4)
    np.testing.assert_array_equal(launch(main, x, out_idx=1), x.sum(0))


def test_roles_that_each_write_part_of_a_fragment_write_the_same_one(launch):
    @T.prim_func
    def main(out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            values = T.alloc_fragment((64,), "int32")
            if T.get_thread_binding() < 32:
                for i in T.Parallel(32):
                    values[i] = i
            if T.get_thread_binding() >= 32:
                for i in T.Parallel(32):
                    values[32 + i] = 32 + i
                T.copy(values, out)

    np.testing.assert_array_equal(launch(main, out_idx=0), np.arange(64))


def test_a_fragment_serves_as_an_array_in_each_thread(launch):
    @T.prim_func
    def main(x: T.Tensor((3, 64), "int32"), out: T.Tensor((3, 64), "int32")):
        with T.Kernel(1, threads=64):
            own, thread = T.alloc_fragment((3,), "int32"), T.get_thread_binding()
            for row in T.serial(3):
                own[row] = x[row, thread]
            for row in T.serial(3):
                out[row, thread] = own[2 - row]

    x = np.arange(192, dtype=np.int32).reshape(3, 64)
    np.testing.assert_array_equal(launch(main, x, out_idx=1), x[::-1])


def test_some_threads_use_one_element_of_a_tile_that_an_annotation_spreads(launch):
    @T.prim_func
    def main(x: T.Tensor((32,), "int32"), out: T.Tensor((3, 32), "int32")):
        with T.Kernel(1, threads=32):
            small, spread = T.alloc_fragment((32,), "int32"), T.alloc_fragment((32,), "int32")
            T.annotate_layout({spread: T.Fragment((32,), lambda i: (i, 0))})
            T.copy(x, spread)
            T.copy(spread, small)
            small[9] = -1
            T.copy(small, out[0, :])
            T.fill(out[1:3, :], 0)
            if T.get_thread_binding() % 2:
                out[1, T.get_thread_binding()] = small[5]
            if T.get_thread_binding() == 3:
                out[2, 0] = small[6]

    x = np.arange(32, dtype=np.int32)
    wanted = [np.where(x == 9, -1, x), x % 2 * 5, np.where(x == 0, 6, 0)]
    np.testing.assert_array_equal(launch(main, x, out_idx=1), wanted)


def test_a_register_operand_outlives_the_iterations_that_use_it(launch):
    """`ptxas` 13.0 would reuse its registers for the second product's, which only a GPU shows."""

    @T.prim_func
    def main(x: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 32), "float32"), trips: T.int32):
        with T.Kernel(1, threads=128):
            queries, weights = (T.alloc_fragment((64, 32), "float16") for _ in range(2))
            scores, sums = (T.alloc_fragment((64, 32), "float32") for _ in range(2))
            keys = T.alloc_shared((32, 32), "float16")
            T.copy(x[:, 0:32], queries)
            T.clear(sums)
            for k in T.serial(trips):
                T.copy(x[k * 32, 32], keys)
                T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)
                T.copy(scores, weights)
                T.gemm(weights, keys, sums)
            T.copy(sums, out)

    queries, keys = X[:, :32].astype(np.float32), X[:, 32:].astype(np.float32)
    np.testing.assert_array_equal(launch(main, X, 2, out_idx=1), queries @ keys.T @ keys)


def test_pairs_are_rotated_in_pieces_when_shared_memory_is_nearly_full(launch):
    @T.prim_func
    def main(x: T.Tensor((64, 128), "int32"), out: T.Tensor((65, 128), "int32")):
        with T.Kernel(1, threads=256):
            ballast = T.alloc_shared((420, 128), "int32")
            rows = T.alloc_fragment((64, 128), "int32")
            T.copy(x[0, :], ballast[419, :])
            T.copy(x, rows)
            for i, j in T.Parallel(64, 64):
                low, high = rows[i, j], rows[i, 127 - j]
                if i % 3:
                    rows[i, j], rows[i, 127 - j] = low - high, low + high
            T.copy(rows, out[0:64, :])
            T.copy(ballast[419, :], out[64, :])

    kernel = tw.compile(main, out_idx=1, target="sm_90a")
    x = np.arange(64 * 128, dtype=np.int32).reshape(64, 128) ** 2
    low, high = x[:, :64], x[:, :63:-1]
    turned = np.where(np.arange(64)[:, None] % 3, np.hstack([low - high, (low + high)[:, ::-1]]), x)
    np.testing.assert_array_equal(launch(kernel, x), np.vstack([turned, x[0]]))
    assert "`rows` goes through shared memory, in 4 pieces" in conversions(kernel)


@pytest.mark.parametrize("first, last", [(0, 32), (32, 96)])
def test_a_role_and_its_block_compute_equal_tiles_of_indices(launch, first, last):
    @T.prim_func
    def main(x: T.Tensor((80, 8), "float32"), out: T.Tensor((4, 80), "int32")):
        with T.Kernel(1, threads=96):

            def summarize(row):
                where, sums = T.alloc_fragment((80,), "int32"), T.alloc_fragment((80,), "int32")
                grid = T.alloc_fragment((80, 8), "int32")
                T.reduce_argmin(values, where, dim=1)
                T.copy(where, out[row, :])
                for i, j in T.Parallel(80, 8):
                    grid[i, j] = i * j
                T.reduce_sum(grid, sums, dim=1)
                T.copy(sums, out[row + 1, :])

            values = T.alloc_shared((80, 8), "float32")
            T.copy(x, values)
            summarize(0)
            if first <= T.get_thread_binding() < last:
                summarize(2)

    x = np.random.default_rng(0).permutation(640).reshape(80, 8).astype(np.float32)
    np.testing.assert_array_equal(launch(main, x, out_idx=1), [x.argmin(1), 28 * np.arange(80)] * 2)
