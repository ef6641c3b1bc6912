"""Integers near the ends of their types, and floats that must keep their digits."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

LEAST, MOST = -(2**31), 2**31 - 1
each = pytest.mark.parametrize


def mixed(x):
    number = x * 1103515245 + 12345
    return number % 1000 + (number >> 20) + number // 7777777 + (number < 0) * 5000


def test_hashes_of_blocks_sizes_and_loop_indices_wrap(launch):
    n = T.dynamic("n")

    @T.prim_func
    def main(count: T.Tensor(1, "int32"), y: T.Tensor((n, 4), "int32")):
        with T.Kernel(n, threads=1) as bx:
            y[bx, 0], y[bx, 1] = mixed(bx), mixed(n + bx)
            y[bx, 2] = T.if_then_else(bx * 2**29 >= 0, 1, 0)
            for k in range(count[0]):
                if k == bx:
                    y[k, 3] = mixed(k)

    launch(main, np.int32([9]), y := np.zeros((9, 4), np.int32))
    k = np.arange(9, dtype=np.int32)
    np.testing.assert_array_equal(y.T, [mixed(k), mixed(k + 9), k * 2**29 >= 0, mixed(k)])


@each("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_ceildiv_and_align_up_at_the_ends_of_a_type(launch, dtype):
    least, most = T.dtype(dtype).limits
    divisors = [2, 7, most] + [-3] * (least < 0)
    pairs = list(itertools.product([least, least + 1, 0, 1, most - 1, most], divisors))

    @T.prim_func
    def main(x: T.Tensor((len(pairs), 2), dtype), y: T.Tensor((len(pairs), 4), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(len(pairs)):
                y[i, 0], y[i, 1] = T.ceildiv(x[i, 0], x[i, 1]), T.ceildiv(x[i, 0], 64)
                y[i, 2], y[i, 3] = T.ceildiv(x[i, 0], 7), T.align_up(x[i, 0], x[i, 1] // x[i, 1])

    launch(main, np.array(pairs, dtype), y := np.zeros((len(pairs), 4), dtype))
    assert y.tolist() == [[-(-a // by) for by in (b, 64, 7, 1)] for a, b in pairs]


RANGES = [
    (MOST - 7, MOST, 3),
    (LEAST, MOST, 2**30 + 1),
    (LEAST + 2, LEAST, -1),
    (MOST, LEAST, -(2**30)),
    (MOST, LEAST, LEAST),
    (LEAST, LEAST + 3, 1),
    (-5, MOST, MOST),
    (MOST, LEAST, 1),
]


@each("start, stop, step", RANGES)
def test_loops_at_the_ends_of_int32(launch, start, stop, step):
    @T.prim_func
    def main(x: T.Tensor(3, "int32"), y: T.Tensor((12, 5), "int32")):
        with T.Kernel(1, threads=1):
            low, high = T.alloc_var("int32", start), T.alloc_var("int32", stop)
            ways = (start, stop, step), (low, high, step), (x[0], x[1], step), (x[0], x[1], x[2])
            for row, (bounds, kind) in enumerate(itertools.product(ways, "frb")):
                place, loop = 0, T.serial(*bounds)
                for k in reversed(loop) if kind == "r" else loop:
                    if kind == "b" and place == 2:
                        break
                    y[row, place] = k
                    place += 1  # noqa: SIM113

    launch(main, np.int32([start, stop, step]), y := np.full((12, 5), 9, np.int32))
    taken = list(range(start, stop, step))
    assert y.tolist() == [(part + [9] * 5)[:5] for part in (taken, taken[::-1], taken[:2])] * 4


def test_a_loop_whose_steps_stay_in_int32_though_its_span_does_not(launch):
    @T.prim_func
    def main(stop: T.int32, seed: T.int32, out: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            total = 0
            for _ in T.serial(-MOST, stop, MOST):
                total = (total * 3 + seed) % 1021
            out[0] = total

    assert launch(main, 2**30, 3, out_idx=-1).tolist() == [12]


def test_loops_at_the_ends_of_int64(launch):
    @T.prim_func
    def main(x: T.Tensor(3, "int64"), y: T.Tensor(2, "int64")):
        with T.Kernel(1, threads=1):
            for _ in range(x[0], x[1], 2**62):
                y[0] += 1
            for _ in range(x[1], x[0], x[2]):
                y[1] += 1

    launch(main, np.int64([-(2**63), 2**63 - 1, -(2**62)]), y := np.zeros(2, np.int64))
    assert y.tolist() == [4, 4]


@each("target", ["sm_80", "sm_90a"])
@each("step", [1, 5])
def test_products_in_a_loop_that_ends_at_the_top(launch, target, step):
    @T.prim_func
    def main(x: T.Tensor((192, 64), "float16"), y: T.Tensor((64, 64), "float32"), first: T.int32):
        with T.Kernel(1):
            tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in (
                T.Pipelined(first, MOST, num_stages=3) if step == 1 else range(first, MOST, step)
            ):
                T.copy(x[(k - first) * 64, 0], tile)
                T.gemm(tile, tile, acc)
            T.copy(acc, y)

    x, y = np.ones((192, 64), np.float16), np.zeros((64, 64), np.float32)
    launch(main, x, y, MOST - 2, target=target)
    assert (y == 64 * len(range(MOST - 2, MOST, step))).all()


def test_mask_of_loaded_positions_wraps(launch):
    @T.prim_func
    def main(ends: T.Tensor(2, "int32"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            scores, total = (T.alloc_fragment((64, 64), "float32") for _ in "st")
            first, last = ends[0], ends[1]
            T.fill(tile, 1)
            T.clear(total)
            for k in range(4):
                T.gemm(tile, tile, scores, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += T.if_then_else(first + k * 64 + j <= last + i, scores[i, j], 0)
            T.copy(total, y)

    kernel = tw.compile(main)
    assert "cannot affect skip it" in str(kernel.explain())
    k, i, j = np.indices((4, 64, 64), np.int32)
    for first, last in [(0, 130), (MOST - 200, MOST - 20), (MOST - 100, 0), (LEAST, MOST - 70)]:
        launch(kernel, np.int32([first, last]), y := np.zeros((64, 64), np.float32))
        np.testing.assert_array_equal(y, 64 * (first + k * 64 + j <= last + i).sum(0))


def test_tma_store_whose_last_boxes_start_beyond_int32(launch):
    @T.prim_func
    def main(y: T.Tensor((64, 64), "float32"), row: T.int32):
        with T.Kernel(1):
            tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.fill(tile, 1)
            T.gemm(tile, tile, acc, clear_accum=True)
            T.copy(acc, y[T.max(row, 0), 0])

    kernel, y = tw.compile(main, target="sm_90a"), np.zeros((64, 64), np.float32)
    assert "cp.async.bulk.tensor" in kernel.get_kernel_source()
    for row in (MOST - 20, 60):
        launch(kernel, y, row)
    assert y[:, 0].tolist() == [0] * 60 + [64] * 4


def test_offset_whose_parts_do_not_fit_32_bits(launch):
    @T.prim_func
    def main(at: T.Tensor(1, "int32"), y: T.Tensor(8, "int32")):
        with T.Kernel(1, threads=1):
            y[(at[0] >> 1) + 2**29] = 1

    launch(main, np.int32([6 - 2**30]), y := np.zeros(8, np.int32))
    assert y.nonzero()[0].tolist() == [3]


def test_persistent_domain_of_more_points_than_int32_counts(launch):
    @T.prim_func
    def main(y: T.Tensor((4, 2), "int32"), side: T.int32):
        with T.Kernel(1, threads=1):
            for row, column in T.Persistent([side, side], 2**30, 9):
                y[column // 2**14, 0], y[column // 2**14, 1] = row, column

    launch(main, y := np.zeros((4, 2), np.int32), 2**16)
    assert y.tolist() == [[1, 1 + 2**14 * k] for k in range(4)]


def test_name_assigned_in_a_padded_persistent_loop_outlives_it(launch):
    @T.prim_func
    def main(y: T.Tensor((2, 2), "int32")):
        with T.Kernel(2, threads=1) as worker:
            last, count = -1, 0
            for row, column in T.Persistent([2, 3], 2, worker, group_size=2):
                last = row * 3 + column
                count += 1
            y[worker, 0], y[worker, 1] = last, count

    launch(main, y := np.zeros((2, 2), np.int32))
    assert y.tolist() == [[5, 4], [4, 2]]


def test_size_from_many_rounds_of_min_and_max_is_refused():
    with pytest.raises(tw.CompileError, match="more than 256 operations"):
        size = T.dynamic("n")
        for _ in range(30):
            size = T.max(T.min(size, 7), T.min(size, 9))


@each("dtype", ["int8", "uint8", "int16"])
def test_shifts_and_masks_keep_a_narrow_type(launch, dtype):
    bits = T.dtype(dtype).bits

    def narrow(x):
        return (x << bits - 4) >> bits - 4, ((x & 15) << bits - 4) >> 2, ~(x | 3), (x ^ 8) << 5

    def wide(x):
        return x << bits, x | 2**20, (x & 15) - (x >> 4)

    @T.prim_func
    def main(x: T.Tensor(256, dtype), y: T.Tensor((7, 256), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(256):
                for row, value in enumerate(narrow(x[i]) + wide(x[i])):
                    y[row, i] = value

    launch(main, x := np.arange(256).astype(dtype), y := np.zeros((7, 256), np.int32))
    np.testing.assert_array_equal(y, narrow(x) + wide(np.int32(x)))


def test_python_floats_keep_their_digits_beside_64_bits(launch):
    def python(x, n, wide, maths):
        chosen = 0.1 if x > 0 else 1e300
        merged = 2
        if n > 5:
            merged = 0.3
        decay = 0.7
        for _ in range(n):
            decay = decay * 0.9 + 0.1
        return (
            x * chosen,
            x * -(chosen / 3),
            x * merged,
            x * decay,
            x * maths.sqrt(2.0),
            x * (n * 0.1),
            x * (n / 3),
            min(x, max(chosen, 0.01)),
            abs(chosen) ** 2 % 0.003,
            float(n + 2**24),
            float(wide),
            wide * 0.5,
            maths.sqrt(wide),
            round(x * 1e12 + 0.75),
            int(x * -1e15),
            int(1e15 if x > 0 else 0.5),
        )

    inlined = T.macro(python)

    @T.prim_func
    def main(y: T.Tensor(16, "float64"), x: T.float64, n: T.int32, wide: T.int64):
        with T.Kernel(1, threads=1):
            for place, value in enumerate(inlined(x, n, wide, T)):
                y[place] = value

    launch(main, y := np.zeros(16), 1.0, 7, 10**12 + 1)
    np.testing.assert_allclose(y, python(1.0, 7, 10**12 + 1, math), rtol=1e-15)


def test_python_floats_cost_no_float64_beside_float32(launch):
    @T.prim_func
    def main(x: T.Tensor(1, "float32"), y: T.Tensor(2, "int64"), n: T.int32):
        with T.Kernel(1, threads=1):
            scale = 0.1 if n > 0 else T.sqrt(2.0)
            while scale > 0.02:
                scale *= 0.5
            y[0], y[1] = T.reinterpret(scale * x[0], "int32"), int(x[0])

    kernel, x = tw.compile(main), np.float32([2**40])
    launch(kernel, x, y := np.zeros(2, np.int64), 1)
    assert y.tolist() == [(np.float32(0.1) / 8 * x).view(np.int32)[0], 2**40]
    assert "f64" not in kernel.get_kernel_source()


def rounded(exact, values, mode):
    """`values` are all those of a type, in order."""
    place = np.searchsorted(values, float(exact))
    near = [Fraction(v) for v in values[max(place - 2, 0) : place + 2]]
    down, up = max(v for v in near if v <= exact), min(v for v in near if v >= exact)
    if mode == "rn" and exact - down != up - exact:
        return down if exact - down < up - exact else up
    even = down if down == up or down / (up - down) % 2 == 0 else up
    return {"rd": down, "ru": up, "rz": down if exact > 0 else up, "rn": even}[mode]


@each("dtype", [np.float16, ml_dtypes.bfloat16])
def test_directed_rounding_of_narrow_floats(launch, dtype):
    modes = "rn", "rz", "ru", "rd"

    @T.prim_func
    def main(x: T.Tensor((64, 3), dtype), y: T.Tensor((64, 4, 4), dtype)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                a, b, c = x[i, 0], x[i, 1], x[i, 2]
                for m, mode in enumerate(modes):
                    y[i, m, 0], y[i, m, 1] = T.ieee_sub(a, c, mode), T.ieee_mul(a, c, mode)
                    y[i, m, 2], y[i, m, 3] = T.ieee_fdiv(a, b, mode), T.ieee_fmaf(a, b, c, mode)

    rng = np.random.default_rng(0)
    x = (rng.normal(size=(64, 3)) * 10.0 ** rng.integers([-3, 0, -7], [1, 1, 1], (64, 3))).astype(
        dtype
    )
    x[0] = 1.5, 1 + float(ml_dtypes.finfo(dtype).eps) * 3, 2**-24  # Just past a tie.
    launch(main, x, y := np.zeros((64, 4, 4), dtype))
    with np.errstate(invalid="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    for (a, b, c), got in zip(
        np.vectorize(Fraction)(x.astype(float)), y.astype(float), strict=True
    ):
        exact = a - c, a * c, a / b, a * b + c
        assert got.tolist() == [[rounded(e, values, mode) for e in exact] for mode in modes]


def test_directed_rounding_stops_short_of_infinity(launch):
    @T.prim_func
    def main(x: T.Tensor(4, "float16")):
        with T.Kernel(1, threads=1):
            big = x[0]
            for place, mode in enumerate(("rn", "rz", "ru", "rd")):
                x[place] = T.ieee_mul(big, -2.0, mode)

    launch(main, x := np.full(4, 60000, np.float16))
    assert x.tolist() == [-np.inf, -65504, -65504, -np.inf]


def test_directed_rounding_of_fp8_is_refused():
    with pytest.raises(tw.CompileError, match="no operation rounds to float8_e5m2"):
        T.ieee_add(T.float8_e5m2(1), T.float8_e5m2(2), "ru")


def test_persistent_domain_of_one_run_time_size(launch):
    n = T.dynamic("n")

    @T.prim_func
    def main(y: T.Tensor(n, "int32")):
        with T.Kernel(3, threads=1) as worker:
            for point in T.Persistent([n], 3, worker):
                y[point] += worker + 1

    launch(main, y := np.zeros(7, np.int32))
    assert y.tolist() == [1, 2, 3, 1, 2, 3, 1]


@each("dtype, step", [("int32", 2**19), ("int64", 2**51)])
@each("way", ["variables", "unrolled", "fragment", "zero"])
def test_far_bounds_that_become_constants(launch, dtype, step, way):
    far = 2049 * step

    @T.prim_func
    def main(y: T.Tensor(2, dtype)):
        with T.Kernel(1, threads=1):
            low, held = T.alloc_var(dtype, -far), T.alloc_fragment(1, dtype)
            held[0], count, last = -far, 0, T.cast(0, dtype)
            for j in T.unroll(1, 2):
                T.sync_threads()
                ways = {"variables": low, "unrolled": j * -far, "fragment": held[0]}
                first = ways.get(way, y[0] * (j - 1) - far)
                for k in range(first, far, step):
                    count, last = count + 1, k
            y[0], y[1] = count, last

    launch(main, y := np.zeros(2, dtype))
    assert y.tolist() == [4098, far - step]


@each(
    "start, stop, step",
    [(0, 2**64 - 1, 2**62), (2**63 - 1, 2**63 + 2, 1), (2**63 + 1, 2**63 - 2, -1), (2**63, 5, 1)],
)
def test_loops_over_uint64(launch, start, stop, step):
    @T.prim_func
    def main(x: T.Tensor(2, "uint64"), y: T.Tensor((6, 5), "uint64")):
        with T.Kernel(1, threads=1):
            for row, (bounds, kind) in enumerate(itertools.product([(start, stop), x], "frb")):
                place, loop = 0, T.serial(bounds[0], bounds[1], step)
                for k in reversed(loop) if kind == "r" else loop:
                    if kind == "b" and place == 2:
                        break
                    y[row, place] = k // 2
                    place += 1  # noqa: SIM113

    launch(main, np.uint64([start, stop]), y := np.full((6, 5), 9, np.uint64))
    taken = [k // 2 for k in range(start, stop, step)]
    assert y.tolist() == [(part + [9] * 5)[:5] for part in (taken, taken[::-1], taken[:2])] * 2


def test_int_and_round_of_pythons_floats(launch):
    def numbers(i):
        return int(float(i)), round(float(i)), int(i / 3), int(i * 0.7)

    staged = T.macro(numbers)

    @T.prim_func
    def main(y: T.Tensor(4, "int32"), i: T.int32):
        with T.Kernel(1, threads=1):
            y[0], y[1], y[2], y[3] = staged(i)

    for i in (2**24 + 1, MOST, -90):
        launch(main, y := np.zeros(4, np.int32), i)
        assert tuple(y) == numbers(i)


@each("dtype", ["float32", "float16"])
def test_directed_rounding_sees_all_digits_of_an_operand(launch, dtype):
    @T.prim_func
    def main(x: T.Tensor(5, dtype), i: T.int32):
        with T.Kernel(1, threads=1):
            one = x[0]
            x[0], x[1] = T.ieee_add(one, 1e-50, "ru"), T.ieee_add(one, 1e-50, "rd")
            x[2], x[3] = T.ieee_mul(one, 1 - 1e-12, "rz"), T.ieee_mul(one, i * -1e-50, "rd")
            x[4] = T.ieee_fdiv(one, 1 - 1e-12, "ru")

    launch(main, x := np.ones(5, dtype), 3)
    up, down, least = np.nextafter(np.array([1, 1, 0], dtype), np.array([2, 0, -1], dtype))
    assert x.tolist() == [up, 1, down, least, up]


def test_floats_round_to_32_bit_integers_in_each_mode_and_saturate(launch):
    x = np.float32([0.5, 1.5, -2.5, -0.7, 2**31, -(2**31) - 256, 2**32, np.inf, -np.inf, np.nan])
    modes = {T.round: np.rint, T.floor: np.floor, T.ceil: np.ceil, T.trunc: np.trunc}

    @T.prim_func
    def main(x: T.Tensor(10, "float32"), y: T.Tensor((4, 2, 10), "int64")):
        with T.Kernel(1):
            for i in T.Parallel(10):
                for n, mode in enumerate(modes):
                    y[n, 0, i], y[n, 1, i] = T.int32(mode(x[i])), T.uint32(mode(x[i]))

    launch(main, x, y := np.zeros((4, 2, 10), np.int64))
    for got, mode in zip(y, modes.values(), strict=True):
        whole = np.nan_to_num(mode(x.astype(np.float64)))
        np.testing.assert_array_equal(got, [whole.clip(LEAST, MOST), whole.clip(0, 2**32 - 1)])
