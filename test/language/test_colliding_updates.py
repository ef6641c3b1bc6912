"""Several iterations of a parallel loop that update one element."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T

SPACES = ["fragment", "shared", "global"]
ROWS, COLUMNS, CELLS = 8, 64, 160

INDICES = {
    "neighbours": lambda i, j, n, at: i * 16 + j // 4,
    "columns": lambda i, j, n, at: j,
    "one element": lambda i, j, n, at: 5,
    "mixed digits": lambda i, j, n, at: j % 8 * 4 + i % 2 + j // 32 * 2,
    "run-time start": lambda i, j, n, at: (n * 8 + j) // 8,
    "run-time divisor": lambda i, j, n, at: j // n,
    "diagonals": lambda i, j, n, at: i + j,
    "data": lambda i, j, n, at: at[i, j],
}


def converted(remarks):
    return [remark.text for remark in remarks if remark.topic == "conversion"]


def updating(step, space, dtype="float32", start=1):
    """A kernel that calls `step(cells, x, at, n, i, j)` in each iteration."""

    @T.prim_func
    def main(
        x: T.Tensor((ROWS, COLUMNS), dtype),
        at: T.Tensor((ROWS, COLUMNS), "int32"),
        n: T.int32,
        out: T.Tensor(CELLS, dtype),
    ):
        with T.Kernel(1):
            cells = out if space == "global" else getattr(T, f"alloc_{space}")(CELLS, dtype)
            T.fill(cells, start)
            for i, j in T.Parallel(ROWS, COLUMNS):
                step(cells, x, at, n, i, j)
            if space != "global":
                T.copy(cells, out)

    return tw.compile(main, out_idx=-1)


def agrees_with_the_serial_loop(launch, step, space, dtype="float32", values=range(-3, 4)):
    random = np.random.default_rng(0)
    x = random.choice(values, (ROWS, COLUMNS)).astype(dtype)
    at, want = random.integers(0, 100, x.shape, np.int32), np.ones(CELLS, dtype)
    for i, j in np.ndindex(x.shape):
        step(want, x, at, 3, i, j)
    kernel = updating(T.macro(step), space, dtype)
    assert_array_equal(launch(kernel, x, at, 3), want)
    return converted(kernel.variants[0].remarks)


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_every_addition_takes_effect(launch, space, index):
    def step(cells, x, at, n, i, j):
        cells[index(i, j, n, at)] += x[i, j]

    agrees_with_the_serial_loop(launch, step, space)


def subtract(cells, x, at, n, i, j):
    cells[j // 2] = cells[j // 2] - x[i, j] + 1


def greatest(cells, x, at, n, i, j):
    cells[i] = max(x[i, j], cells[i])


def count_some(cells, x, at, n, i, j):
    if x[i, j] > 0 and j < 50:
        cells[n + j] += 1


def twice(cells, x, at, n, i, j):
    cells[j] += x[i, j]
    cells[j + 1] += 1


def in_an_inner_loop(cells, x, at, n, i, j):
    for k in range(n):
        cells[i] += 1
        cells[64 + j + k] -= 1


def greatest_by_a_branch(cells, x, at, n, i, j):
    if x[i, j] > cells[at[i, j]]:
        cells[at[i, j]] = x[i, j]


def names_its_element_twice(cells, x, at, n, i, j):
    cells[int(x[i, j] * 1.5) % 9] = cells[int(x[i, j] * 1.5) % 9] + 1
    cells[9 + (at[i, j] if i else 0)] = cells[9 + (0 if i == 0 else at[i, j])] + 1


def in_order(cells, x, at, n, i, j):
    cells[j] = x[i, j] - cells[j]


def with_its_position(cells, x, at, n, i, j):
    if x[i, j] > cells[i]:
        cells[i] = x[i, j]
        cells[8 + i] = j


def keeps_the_top_two(cells, x, at, n, i, j):
    if at[i, j] > cells[2 * i]:
        cells[2 * i + 1] = cells[2 * i]
        cells[2 * i] = at[i, j]
    elif at[i, j] > cells[2 * i + 1]:
        cells[2 * i + 1] = at[i, j]


def takes_a_ticket(cells, x, at, n, i, j):
    ticket = cells[at[i, j] % 4]
    cells[at[i, j] % 4] = ticket + 1
    if ticket == 50:
        cells[8 + at[i, j] % 4] = 7


def swaps_a_pair(cells, x, at, n, i, j):
    pair = at[i, j] % 50 * 2
    cells[pair], cells[pair + 1] = cells[pair + 1], cells[pair] + 1


@pytest.mark.parametrize(("space", "dtype"), [("fragment", "float32"), ("global", "int32")])
@pytest.mark.parametrize(
    "step",
    [
        *(subtract, greatest, count_some, twice, in_an_inner_loop, greatest_by_a_branch),
        *(names_its_element_twice, in_order, with_its_position, takes_a_ticket, swaps_a_pair),
        keeps_the_top_two,
    ],
)
@pytest.mark.slow(after=8)
def test_other_updates(launch, step, space, dtype):
    agrees_with_the_serial_loop(launch, step, space, dtype)


@pytest.mark.parametrize("dtype", ["int8", "float16", "int64", "float64"])
@pytest.mark.parametrize("index", ["neighbours", "data"])
def test_products_and_sums_of_other_types(launch, dtype, index):
    def step(cells, x, at, n, i, j):
        if dtype[0] == "f" and index == "neighbours":
            cells[INDICES[index](i, j, n, at)] += x[i, j] * 0.5
        else:
            cells[INDICES[index](i, j, n, at)] *= x[i, j]

    agrees_with_the_serial_loop(launch, step, "shared", dtype, values=[-1, 1])


def test_a_flag_gathers_all_iterations(launch):
    @T.prim_func
    def main(x: T.Tensor((4, 100), "int32"), out: T.Tensor(4, "bool")):
        with T.Kernel(1):
            seen = T.alloc_fragment(4, "bool")
            T.clear(seen)
            for i, j in T.Parallel(4, 100):
                seen[i] |= x[i, j] == 7
            T.copy(seen, out)

    x = np.zeros((4, 100), np.int32)
    x[1, 99] = x[3, 0] = 7
    assert launch(main, x, out_idx=1).tolist() == [False, True, False, True]


def test_only_the_columns_that_some_iteration_updates_change(launch, ints):
    @T.prim_func
    def main(x: T.Tensor((64, 64), "float32"), out: T.Tensor(64, "float32")):
        with T.Kernel(1, threads=256):
            for i, j in T.Parallel(64, 64):
                if x[i, j] > 0:
                    out[j] -= x[i, j]

    x, out = ints((64, 64)) * (np.arange(64, dtype=np.float32) % 2), np.ones(64, np.float32)
    launch(main, x, out)
    assert_array_equal(out, 1 - x.clip(0).sum(0))


def test_a_loop_of_run_time_length_leaves_other_blocks_their_elements(launch, ints):
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((2, n), "float32"), out: T.Tensor(n // 2, "float32")):
        with T.Kernel(2) as block:
            for i in T.Parallel(n):
                out[block * (n // 4) + i // 4] += x[block, i]

    x, out = ints((2, 1100)), np.ones(550, np.float32)
    launch(main, x, out)
    assert_array_equal(out, x.reshape(-1, 4).sum(1) + 1)


def test_one_owner_combines_in_its_registers(launch, ints):
    @T.prim_func
    def main(a: T.Tensor((64, 32), "float16"), out: T.Tensor((128, 2), "float32")):
        with T.Kernel(1):
            tile, acc = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            own = T.alloc_fragment((128, 2), "float32")
            T.copy(a, tile)
            T.gemm(
                tile, tile, acc, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow
            )
            T.fill(own, -1000)
            for r, c in T.Parallel(64, 64):
                lane = r % 8 * 4 + c // 2 % 4
                own[r // 16 * 32 + lane, c % 2] = T.max(own[r // 16 * 32 + lane, c % 2], acc[r, c])
            T.copy(own, out)

    kernel, a = tw.compile(main, out_idx=1), ints((64, 32), np.float16)
    want = (a.astype(float) @ a.T).reshape(4, 2, 8, 8, 4, 2).max((1, 3))
    assert_array_equal(launch(kernel, a), want.reshape(128, 2))
    assert converted(kernel.variants[0].remarks) == []
    assert "shfl.sync.bfly" not in kernel.get_kernel_source()


def by_quotient_and_remainder(y, flat, n, m):
    for i in T.Parallel(256):
        k = n * 100 + i
        y[k // (n * m), k // m % n, k % m] *= 2


def by_a_flat_index(y, flat, n, m):
    for i, j in T.Parallel(n, m):
        flat[i * m + j] *= 2


def in_one_column(y, flat, n, m):
    for i, j in T.Parallel(16, 16):
        if j == n:
            flat[i] *= 2


def by_halves(y, flat, n, m):
    for i in T.Parallel(n):
        flat[i] += flat[i + n]


def by_butterflies(y, flat, n, m):
    for i in T.Parallel(64):
        low = i // n * 2 * n + i % n
        flat[low], flat[low + n] = flat[low] + flat[low + n], flat[low] - flat[low + n]


def in_runs(y, flat, n, m):
    for i in T.Parallel(64):
        for k in T.serial(4):
            flat[n + i * 4 + k] *= 2
        for k in T.serial(m):
            y[0, 0, k * 64 + i] *= 2


@pytest.mark.parametrize(
    "loop",
    [by_quotient_and_remainder, by_a_flat_index, in_one_column, by_halves, by_butterflies, in_runs],
)
def test_updates_that_are_apart_stay_as_written(loop):
    size, loop = T.dynamic("size"), T.macro(loop)

    @T.prim_func
    def main(y: T.Tensor((size, size, size)), flat: T.Tensor(size), n: T.int32, m: T.int32):
        with T.Kernel(1):
            loop(y, flat, n, m)

    kernel = tw.compile(main)
    assert converted(kernel.variants[0].remarks) == []
    assert "tile.reduce" not in kernel.mlir("values")


@pytest.mark.parametrize("space", SPACES)
def test_reading_what_another_iteration_writes_is_refused(space):
    def step(cells, x, at, n, i, j):
        if i == 0:
            cells[j] = cells[j + 1]

    with pytest.raises(tw.CompileError, match="another iteration of the parallel loop writes"):
        updating(T.macro(step), space)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_reducer_can_be_rescaled_and_read_on_the_way(launch, ints, dtype):
    @T.prim_func
    def main(x: T.Tensor((3, 4, 64), dtype), out: T.Tensor((4, 4), dtype)):
        with T.Kernel(1):
            total = T.alloc_reducer(4, dtype)
            T.reducer_init(total, 2)
            for k in T.serial(3):
                for i in T.Parallel(4):
                    total[i] *= 0.5
                for i, j in T.Parallel(4, 64):
                    total[i] += x[k, i, j]
                T.copy(total, out[k, :])
            T.finalize_reducer(total, out[3, :])

    x, want = ints((3, 4, 64), dtype), [2]
    for part in x:
        want.append(want[-1] / 2 + part.sum(1))
    assert_array_equal(launch(main, x, out_idx=1), [*want[1:], want[-1]])


def test_a_reducer_communicates_once_and_sums_narrow_floats_in_float32(launch):
    @T.prim_func
    def main(trips: T.int32, out: T.Tensor(4, "float16")):
        with T.Kernel(1):
            total = T.alloc_reducer(4, "float16")
            T.reducer_init(total, 2048)
            for _ in T.serial(trips):
                for i, j in T.Parallel(4, 32):
                    T.reducer_update(total[i], j == 0)
            T.finalize_reducer(total, out)

    kernel = tw.compile(main, out_idx=1)
    assert launch(kernel, 8).tolist() == [2056] * 4
    loop, rest = kernel.mlir("values").split("scf.yield")
    assert "tile.reduce" in rest and "tile.reduce" not in loop


def test_a_store_to_a_reducer_that_does_not_read_it_is_refused():
    with pytest.raises(tw.CompileError, match="could add to the reducer `total`, or overwrite it"):

        @T.prim_func
        def main(x: T.Tensor(4)):
            with T.Kernel(1):
                total = T.alloc_reducer(4, "float32")
                T.reducer_init(total)
                for i in T.Parallel(4):
                    total[i] = x[i]


def test_irregular_updates_are_first_reduced_along_the_other_dimensions(launch):
    @T.prim_func
    def main(x: T.Tensor((64, 24), "int32"), out: T.Tensor((3,), "int32")):
        with T.Kernel(1, threads=128):
            totals = T.alloc_reducer(3, "int32")
            T.reducer_init(totals)
            for half in T.serial(2):
                for i, j in T.Parallel(32, 24):
                    T.reducer_update(totals[T.min(2, j // 4)], x[half * 32 + i, j])
            T.finalize_reducer(totals)
            T.copy(totals, out)

    kernel, x = tw.compile(main, out_idx=1), np.arange(64 * 24, dtype=np.int32).reshape(64, 24)
    np.testing.assert_array_equal(launch(kernel, x), np.add.reduceat(x.sum(0), [0, 4, 8]))
    assert "tile.reduce" in kernel.mlir("values")
