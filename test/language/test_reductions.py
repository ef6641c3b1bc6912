"""Reductions, reducers, scans and products."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright.language as T

REDUCTIONS = {
    "sum": np.add.reduce,
    "max": np.maximum.reduce,
    "min": np.minimum.reduce,
    "abssum": lambda x, axis: abs(x).sum(axis),
    "absmax": lambda x, axis: abs(x).max(axis),
    "bitand": np.bitwise_and.reduce,
    "bitor": np.bitwise_or.reduce,
    "bitxor": np.bitwise_xor.reduce,
}


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment, T.alloc_local])
def test_every_reduction_on_every_axis(launch, ints, allocate, axis):
    shape = (3, 2, 5) if allocate is T.alloc_local else (3, 10, 37)
    rest = tuple(np.delete(shape, axis))

    @T.prim_func
    def main(x: T.Tensor(shape, "int32"), out: T.Tensor((len(REDUCTIONS), *rest), "int32")):
        with T.Kernel(1, threads=1 if allocate is T.alloc_local else 96):
            tile, result = allocate(shape, "int32"), allocate(rest, "int32")
            T.copy(x, tile)
            for number, name in enumerate(REDUCTIONS):
                getattr(T, f"reduce_{name}")(tile, result, dim=axis)
                T.copy(result, out[number])

    x = ints(shape, np.int32) * 5 - 4
    assert_array_equal(launch(main, x, out_idx=1), [rule(x, axis) for rule in REDUCTIONS.values()])


def test_the_old_value_joins_once(launch):
    @T.prim_func
    def main(out: T.Tensor(1, "float32")):
        with T.Kernel(1, threads=128):
            ones, total = T.alloc_fragment(128, "float32"), T.alloc_fragment(1, "float32")
            total[0] = 1000
            for k in T.Parallel(128):
                ones[k] = 1
            T.reduce_sum(ones, total, clear=False)
            if T.get_thread_binding() == 0:
                out[0] = total[0]

    assert launch(main, out_idx=0)[0] == 1128


def test_half_precision_sums_round_once(launch):
    @T.prim_func
    def main(x: T.Tensor((1, 4096), "bfloat16"), out: T.Tensor((1, 1), "bfloat16")):
        with T.Kernel(1, threads=32):
            T.reduce_sum(x, out, dim=1)

    x = np.ones((1, 4096), T.bfloat16.numpy)
    x[0, 0] = 1024
    assert launch(main, x, out_idx=1)[0, 0] == 5120


def test_nan_loses_unless_asked_to_propagate(launch):
    @T.prim_func
    def main(x: T.Tensor((2, 40), "float32"), out: T.Tensor((2, 2), "float32")):
        with T.Kernel(1):
            T.reduce_max(x, out[0, :])
            T.reduce_max(x, out[1, :], nan_propagate=True)

    x = -np.arange(80, dtype=np.float32).reshape(2, 40) - 1
    x[1, 7] = np.nan
    assert_array_equal(launch(main, x, out_idx=1), [[-1, -41], [-1, np.nan]])


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("axis", [0, 1])
def test_first_position_of_the_extremes(launch, ints, dtype, axis):
    shape = (21, 100)
    size = shape[1 - axis]

    @T.prim_func
    def main(
        x: T.Tensor(shape, dtype), at: T.Tensor((2, size), "int32"), best: T.Tensor(size, dtype)
    ):
        with T.Kernel(1):
            T.reduce_argmax(x, at[0, :], dim=axis, values=best)
            T.reduce_argmin(x, at[1, :], dim=axis)

    x = ints(shape, dtype)
    if dtype == "float32":
        x[0, 0], x[5, 1:] = np.nan, -np.inf
    at, best = launch(main, x, out_idx=[1, 2])
    assert_array_equal(at, [np.nanargmax(x, axis), np.nanargmin(x, axis)])
    assert_array_equal(best, np.nanmax(x, axis))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("allocate", "shape", "axis"),
    [(T.alloc_shared, (5, 37), 1), (T.alloc_fragment, (19, 8), 0), (T.alloc_local, (2, 5), -1)],
)
def test_scans(launch, ints, allocate, shape, axis, reverse):
    @T.prim_func
    def main(x: T.Tensor(shape, "float32"), out: T.Tensor((2, *shape), "float32")):
        with T.Kernel(1, threads=1 if allocate is T.alloc_local else 64):
            tile = allocate(shape, "float32")
            T.copy(x, tile)
            T.cummax(tile, out[1], dim=axis, reverse=reverse)
            T.cumsum(tile, dim=axis, reverse=reverse)
            T.copy(tile, out[0])

    x, flip = ints(shape), lambda array: np.flip(array, axis) if reverse else array
    want = [flip(rule.accumulate(flip(x), axis)) for rule in (np.add, np.maximum)]
    assert_array_equal(launch(main, x, out_idx=1), want)


def test_a_scan_keeps_its_barriers_when_the_author_places_the_others(launch, ints):
    @T.prim_func
    def main(x: T.Tensor(256, "int32"), out: T.Tensor(256, "int32")):
        with T.Kernel(1):
            T.cumsum(x, out)

    x, configs = ints(256, np.int32), {"tl.disable_thread_storage_sync": True}
    assert_array_equal(launch(main, x, out_idx=1, pass_configs=configs), x.cumsum())


def test_reducers_take_each_contribution_once(launch, ints):
    @T.prim_func
    def main(x: T.Tensor((8, 96), "float32"), out: T.Tensor((3, 8), "float32")):
        with T.Kernel(1):
            sums = T.alloc_reducer(8, "float32")
            peaks = T.alloc_reducer(8, "float32", op="max")
            buckets = T.alloc_reducer(8, "float32", replication="all")
            T.reducer_init(sums, 100)
            T.reducer_init(peaks)
            T.clear(buckets)
            for k in T.serial(3):
                for i, j in T.Parallel(8, 32):
                    T.reducer_update(sums[i], x[i, k * 32 + j])
                    peaks[i] = T.max(peaks[i], x[i, k * 32 + j] - 9)
                    buckets[j % 8] += x[i, k * 32 + j]
            for row, reducer in enumerate((sums, peaks, buckets)):
                T.finalize_reducer(reducer, out[row, :])

    x = ints((8, 96))
    want = [x.sum(1) + 100, x.max(1) - 9, x.reshape(-1, 8).sum(0)]
    assert_array_equal(launch(main, x, out_idx=1), want)


@pytest.mark.parametrize("first", [0, 1])
def test_a_reducer_starts_in_either_branch_and_is_finalised_repeatedly(launch, ints, first):
    @T.prim_func
    def main(x: T.Tensor((3, 64), "int32"), out: T.Tensor(3, "int32"), flag: T.int32):
        with T.Kernel(1):
            total = T.alloc_reducer(1, "int32")
            if flag:
                T.reducer_init(total, 1000)
            else:
                T.reducer_init(total)
            for k in T.serial(3):
                for j in T.Parallel(64):
                    T.reducer_update(total[0], x[k, j])
                T.finalize_reducer(total, out[k])

    x = ints((3, 64), np.int32) + 1
    assert_array_equal(launch(main, x, first, out_idx=1), x.sum(1).cumsum() + 1000 * first)


def test_any_and_all_of_a_buffer(launch):
    @T.prim_func
    def main(x: T.Tensor((3, 4), "bool"), out: T.Tensor((3, 2), "bool")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(3):
                out[i, 0], out[i, 1] = T.any_of(x[i, :]), T.all_of(x[i, :])

    x = np.array([[0, 0, 0, 0], [0, 0, 1, 0], [1, 1, 1, 1]], bool)
    assert launch(main, x, out_idx=1).tolist() == [[0, 0], [1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("float16", "float16", "float16"),
        ("float8_e4m3fn", "float8_e5m2", "float32"),
        ("uint8", "int8", "int32"),
        ("tfloat32", "tfloat32", "float32"),
        ("float32", "float32", "float32"),
    ],
)
def test_product_types_with_a_run_time_clear(launch, ints, left, right, result):
    @T.prim_func
    def main(
        a: T.Tensor((64, 96), left), b: T.Tensor((32, 96), right), c: T.Tensor((64, 32), result)
    ):
        with T.Kernel(1):
            x, y = T.alloc_shared((64, 32), left), T.alloc_shared((1, 32, 32), right)
            total = T.alloc_fragment((64, 32), result)
            T.fill(total, 7)
            for k in T.serial(3):
                T.copy(a[0, k * 32], x)
                T.copy(b[0, k * 32], y)
                T.gemm(x, y, total, transpose_B=True, clear_accum=k == 1)
            T.copy(total, c)

    a, b = ints((64, 96), T.dtype(left).numpy), ints((32, 96), T.dtype(right).numpy)
    want = a[:, 32:].astype(float) @ b[:, 32:].astype(float).T
    assert_array_equal(launch(main, a, b, out_idx=2), want)


def test_product_straight_from_and_to_global_memory(launch, ints):
    @T.prim_func
    def main(a: T.Tensor((16, 32), "float16"), c: T.Tensor((32, 32), "float32")):
        with T.Kernel(1):
            T.gemm(a, a, c, transpose_A=True)

    launch(main, a := ints((16, 32), np.float16), c := np.ones((32, 32), np.float32))
    assert_array_equal(c, a.T @ a + 1)
