"""However a pipelined loop phrases a load, it runs ahead and gives the serial result."""

import dataclasses

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright.runtime.launches import Launch
from tilewright_passes.launch import KernelInfo

SIDE, TRIPS, LIVE = 64, 5, 300
ROWS = SIDE * TRIPS
HALF = "float16"
_RANDOM = np.random.default_rng(0)
X = _RANDOM.integers(-3, 4, (ROWS, SIDE)).astype(HALF)
W = _RANDOM.integers(-3, 4, (SIDE, SIDE)).astype(HALF)
ORDER = _RANDOM.permutation(ROWS).astype("int32")
PAGES = _RANDOM.permutation(ROWS // 16).astype("int32")
PAGED = X.reshape(-1, 16, SIDE)[PAGES].reshape(X.shape)
MASKED = np.where(np.arange(ROWS)[:, None] < LIVE, X[ORDER], 0)


def halves(x, order, pages, live, a, k):
    for half in T.unroll(2):
        T.copy(x[k * SIDE + half * 32, 0], a[half * 32 : half * 32 + 32, :])


def serial_pages(x, order, pages, live, a, k):
    for page in range(4):
        T.copy(x[pages[k * 4 + page] * 16, 0], a[page * 16 : page * 16 + 16, :])


def pages_or_zeros(x, order, pages, live, a, k):
    for page in range(4):
        if pages[k * 4 + page] % 3 > 0:
            T.copy(x[pages[k * 4 + page] * 16, 0], a[page * 16 : page * 16 + 16, :])
        else:
            T.clear(a[page * 16 : page * 16 + 16, :])


def window(x, order, pages, live, a, k):
    for j, i in T.Parallel(SIDE, SIDE):
        a[i, j] = x[k * SIDE + i, j]


def gather(x, order, pages, live, a, k):
    for i, j in T.Parallel(SIDE, SIDE):
        a[i, j] = x[order[k * SIDE + i], j]


def same_rows(x, order, pages, live, a, k):
    for i, j in T.Parallel(SIDE, SIDE):
        a[i, j] = x[order[i] + k - 2, j]


def masked(x, order, pages, live, a, k):
    for i, j in T.Parallel(SIDE, SIDE):
        a[i, j] = T.if_then_else(k * SIDE + i < live, x[order[k * SIDE + i], j], 0)


def branches(x, order, pages, live, a, k):
    for i, j in T.Parallel(SIDE, SIDE):
        if k * SIDE + i < live:
            a[i, j] = x[order[k * SIDE + i], j]
        else:
            a[i, j] = 0


def cleared_first(x, order, pages, live, a, k):
    T.clear(a)
    for i, j in T.Parallel(SIDE, SIDE):
        if k * SIDE + i < live:
            a[i, j] = x[order[k * SIDE + i], j]


def parallel_rows(x, order, pages, live, a, k):
    for i in T.Parallel(SIDE):
        T.copy(x[order[k * SIDE + i], :], a[i, :])


def by_thread(x, order, pages, live, a, k):
    row, column = divmod(T.get_thread_binding(), 8)
    for i in range(SIDE // 16):
        for j in T.vectorized(8):
            a[i * 16 + row, column * 8 + j] = x[order[k * SIDE + i * 16 + row], column * 8 + j]


def serial_rows(x, order, pages, live, a, k):
    for i in range(SIDE):
        T.copy(x[order[k * SIDE + i], :], a[i, :])


def indices_in_shared_memory(x, order, pages, live, a, k):
    rows = T.alloc_shared((SIDE,), "int32")
    T.copy(order[k * SIDE], rows)
    for i, j in T.Parallel(SIDE, SIDE):
        a[i, j] = x[rows[i], j]


def indices_in_a_fragment(x, order, pages, live, a, k):
    rows = T.alloc_fragment((SIDE,), "int32")
    for i in T.Parallel(SIDE):
        rows[i] = order[k * SIDE + i] * 2
    for i, j in T.Parallel(SIDE, SIDE):
        a[i, j] = x[rows[i] // 2, j]


def whole(x, order, pages, live, a, k):
    T.copy(x[k * SIDE, 0], a)


def then_changed(x, order, pages, live, a, k):
    for i, j in T.Parallel(SIDE, SIDE):
        a[i, j] = x[order[k * SIDE + i], j]
    if (k + 1) * SIDE > live:
        for i, j in T.Parallel(SIDE, SIDE):
            if k * SIDE + i >= live:
                a[i, j] = 0


def one_row(x, order, pages, live, a, k):
    row = T.alloc_shared((1, SIDE), HALF)
    T.copy(x[k, 0], row)
    for i, j in T.Parallel(SIDE, SIDE):
        a[i, j] = row[0, j]


def _shifted():
    rows = ORDER[:SIDE] + np.arange(TRIPS)[:, None] - 2
    inside = (rows >= 0) & (rows < ROWS)
    return (X[rows % ROWS] * inside[..., None]).reshape(X.shape)


TMA, THREADS = "cp.async.bulk", "cp.async.cg"
LOADS = {
    halves: (X, TMA),
    serial_pages: (PAGED, TMA),
    pages_or_zeros: (PAGED * np.repeat(PAGES % 3 > 0, 16)[:, None], TMA),
    window: (X, TMA),
    gather: (X[ORDER], THREADS),
    same_rows: (_shifted(), THREADS),
    masked: (MASKED, THREADS),
    branches: (MASKED, THREADS),
    cleared_first: (MASKED, THREADS),
    parallel_rows: (X[ORDER], THREADS),
    by_thread: (X[ORDER], THREADS),
    serial_rows: (X[ORDER], THREADS),
    indices_in_shared_memory: (X[ORDER], THREADS),
    indices_in_a_fragment: (X[ORDER], THREADS),
    then_changed: (MASKED, THREADS),
    one_row: (np.repeat(X[:TRIPS], SIDE, 0), TMA),
}


def product(step, dtype=HALF):
    """The sum, over the trips, of what `step` adds to an accumulator."""

    @T.prim_func
    def main(
        x: T.Tensor((ROWS, SIDE), dtype),
        w: T.Tensor((SIDE, SIDE), HALF),
        order: T.Tensor((ROWS,), "int32"),
        pages: T.Tensor((ROWS // 16,), "int32"),
        live: T.int32,
        y: T.Tensor((SIDE, SIDE), "float32"),
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((SIDE, SIDE), HALF), T.alloc_shared((SIDE, SIDE), HALF)
            acc = T.alloc_fragment((SIDE, SIDE), "float32")
            for i, j in T.Parallel(SIDE, SIDE):
                b[i, j] = w[j, i]
            T.clear(acc)
            step(x, order, pages, live, a, b, acc)
            T.copy(acc, y)

    return main


def loop_of(load):
    @T.macro
    def loop(x, order, pages, live, a, b, acc):
        for k in T.Pipelined(TRIPS, num_stages=3):
            T.macro(load)(x, order, pages, live, a, k)
            T.gemm(a, b, acc, transpose_B=True)

    return loop


def check(launch, loop, rows, target="sm_90a", x=X, fetches=True):
    kernel = tw.compile(product(loop, str(x.dtype)), out_idx=[-1], target=target)
    expected = rows.reshape(-1, SIDE, SIDE).astype("float32").sum(0) @ W
    np.testing.assert_array_equal(launch(kernel, x, W, ORDER, PAGES, LIVE), expected)
    said = str(kernel.explain())
    assert ("is fetched ahead" in said, "stays in order" in said) == (fetches, not fetches), said
    return kernel


@pytest.mark.parametrize("load", LOADS, ids=lambda load: load.__name__)
@pytest.mark.slow(after=6)
def test_a_load_runs_ahead(launch, load):
    rows, instruction = LOADS[load]
    ptx = check(launch, loop_of(load), rows).get_kernel_source()
    assert instruction in ptx
    assert "cp.async.wait" not in ptx


@pytest.mark.parametrize("target", ["sm_80", "sm_100a"])
@pytest.mark.parametrize("load", [serial_pages, masked], ids=lambda load: load.__name__)
def test_other_targets(launch, load, target):
    check(launch, loop_of(load), LOADS[load][0], target)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("load", [whole, gather], ids=lambda load: load.__name__)
def test_a_converting_load(launch, load, dtype):
    rows = X if load is whole else X[ORDER]
    kernel = check(launch, loop_of(load), rows, x=X.astype(dtype))
    is_staged = "goes through shared memory" in str(kernel.explain())
    assert is_staged == (dtype == "int8" or load is whole)


def test_a_load_into_a_fragment(launch):
    @T.macro
    def loop(x, order, pages, live, a, b, acc):
        held = T.alloc_fragment((SIDE, SIDE), HALF)
        for k in T.Pipelined(TRIPS, num_stages=3):
            T.copy(x[k * SIDE, 0], held)
            for i, j in T.Parallel(SIDE, SIDE):
                held[i, j] += x[order[k * SIDE + i], j]
            T.gemm(held, b, acc, transpose_B=True)

    assert "ld.global.nc.b32 {" not in check(launch, loop, X + X[ORDER]).get_kernel_source()


def test_a_load_and_its_use_under_one_condition(launch):
    @T.macro
    def loop(x, order, pages, live, a, b, acc):
        wanted = T.alloc_local((TRIPS,), "int32")
        for k in range(TRIPS):
            wanted[k] = order[k] % 2
        for k in T.Pipelined(TRIPS, num_stages=2):
            runs = wanted[k] != 0
            if runs:
                T.copy(x[k * SIDE, 0], a)
            for i, j in T.Parallel(SIDE, SIDE):
                acc[i, j] *= T.min(live, 1)
            if runs:
                T.gemm(a, b, acc, transpose_B=True)

    check(launch, loop, X * np.repeat(ORDER[:TRIPS] % 2, SIDE)[:, None])


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_100a"])
@pytest.mark.parametrize("load", [whole, gather], ids=lambda load: load.__name__)
def test_peeled_iterations_use_the_ring_of_their_loop(launch, load, target):
    @T.macro
    def step(x, order, pages, live, a, b, acc, k):
        T.macro(load)(x, order, pages, live, a, k)
        T.gemm(a, b, acc, transpose_B=True)

    @T.macro
    def loop(*buffers):
        step(*buffers, 0)
        for k in T.Pipelined(1, TRIPS - 1, num_stages=3):
            step(*buffers, k)
        step(*buffers, TRIPS - 1)

    kernel = check(launch, loop, X if load is whole else X[ORDER], target)
    (info,) = kernel.variants[0].kernels.values()
    assert [each.layout.shape for each in info.buffers if each.name == "a"] == [(3, SIDE, SIDE)]


def test_a_load_in_order_between_loops_that_follow_a_peeled_iteration(launch):
    @T.macro
    def loop(x, order, pages, live, a, b, acc):
        T.copy(x[0, 0], a)
        T.gemm(a, b, acc, transpose_B=True)
        for first in (1, 3):
            for k in T.Pipelined(first, first + live // LIVE, num_stages=2):
                T.copy(x[k * SIDE, 0], a)
                T.gemm(a, b, acc, transpose_B=True)
            for k in T.serial(first + 1, first + 1 + live // LIVE):
                held = T.alloc_fragment((SIDE, SIDE), HALF)
                T.copy(x[k * SIDE, 0], held)
                T.copy(held, a)
                T.gemm(a, b, acc, transpose_B=True)

    check(launch, loop, X)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_100a"])
@pytest.mark.parametrize("form", ["read once", "read in the loop", "a barrier in the loop"])
def test_a_position_that_one_thread_tells_the_others(launch, form, target):
    @T.macro
    def loop(x, order, pages, live, a, b, acc):
        cell = T.alloc_shared((1,), "int32")
        if T.get_thread_binding() == 0:
            cell[0] = live - LIVE + SIDE
        first = cell[0]
        for k in T.Pipelined(TRIPS - 1, num_stages=4):
            start = cell[0] if form == "read in the loop" else first
            T.copy(x[start + k * SIDE, 0], a)
            if form == "a barrier in the loop":
                T.sync_threads()
            T.gemm(a, b, acc, transpose_B=True)

    assert "the threads start filling `a`" in str(check(launch, loop, X[SIDE:], target).explain())


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_producer_fetches_one_operand_and_the_threads_the_other(launch, is_guarded, target):
    @T.macro
    def loop(x, order, pages, live, a, b, acc):
        cell, right = T.alloc_shared((1,), "int32"), T.alloc_shared((SIDE, SIDE), HALF)
        if T.get_thread_binding() == 0:
            cell[0] = live - LIVE
        T.copy(x[0, 0], a)
        T.copy(x[0, 0], right)
        T.gemm(a, right, acc)
        for k in T.Pipelined(1, TRIPS, num_stages=3):
            if not is_guarded or order[k] >= 0:
                T.copy(x[cell[0] + k * SIDE, 0], a)
                T.copy(x[k * SIDE, 0], right)
                T.gemm(a, right, acc)

    kernel = tw.compile(product(loop, HALF), out_idx=[-1], target=target)
    tiles = X.reshape(TRIPS, SIDE, SIDE).astype("float32")
    np.testing.assert_array_equal(launch(kernel, X, W, ORDER, PAGES, LIVE), (tiles @ tiles).sum(0))
    said = str(kernel.explain())
    assert "only copy" in said and "no producer fills `a`" in said


def test_a_position_that_changes_in_the_loop_is_read_in_order(launch):
    @T.macro
    def loop(x, order, pages, live, a, b, acc):
        cell = T.alloc_shared((1,), "int32")
        for k in T.Pipelined(TRIPS, num_stages=3):
            if T.get_thread_binding() == 0:
                cell[0] = k * SIDE
            T.copy(x[cell[0], 0], a)
            T.gemm(a, b, acc, transpose_B=True)

    check(launch, loop, X, fetches=False)


def test_a_load_before_a_break(launch):
    @T.macro
    def loop(x, order, pages, live, a, b, acc):
        for k in T.Pipelined(10**6, num_stages=3):
            T.macro(gather)(x, order, pages, live, a, k)
            if (k + 1) * SIDE > live:
                break
            T.gemm(a, b, acc, transpose_B=True)

    check(launch, loop, X[ORDER][: LIVE // SIDE * SIDE])


def test_one_loop_that_fills_two_buffers(launch):
    @T.macro
    def loop(x, order, pages, live, a, b, acc):
        c, d, e = (T.alloc_shared((SIDE, SIDE), HALF) for _ in range(3))
        for k in T.Pipelined(TRIPS, num_stages=2):
            for i, j in T.Parallel(SIDE, SIDE):
                a[i, j] = x[order[k * SIDE + i], j]
                c[i, j] = x[k * SIDE + i, j]
            for page in range(4):
                T.copy(x[pages[k * 4 + page] * 16, 0], d[page * 16 : page * 16 + 16, :])
                T.copy(x[k * SIDE + page * 16, 0], e[page * 16 : page * 16 + 16, :])
            for each in (a, c, d, e):
                T.gemm(each, b, acc, transpose_B=True)

    check(launch, loop, X[ORDER] + PAGED + 2 * X)


def test_rows_that_every_iteration_skips_stay_as_they_were_cleared(launch):
    @T.macro
    def loop(x, order, pages, live, a, b, acc):
        T.fill(a, 2)
        for k in T.Pipelined(TRIPS, num_stages=3):
            for i, j in T.Parallel(SIDE, SIDE):
                if order[i] < live // 2:
                    a[i, j] = x[k * SIDE + i, j]
            T.gemm(a, b, acc, transpose_B=True)

    check(launch, loop, np.where(np.tile(ORDER[:SIDE] < LIVE // 2, TRIPS)[:, None], X, 2))


def test_rows_that_an_iteration_skips_keep_their_contents(launch):
    def partly(x, order, pages, live, a, k):
        for i, j in T.Parallel(SIDE, SIDE):
            if k * SIDE + i < live:
                a[i, j] = x[k * SIDE + i, j]

    rows = np.concatenate([X[:LIVE], X[LIVE - SIDE : -SIDE]])
    kernel = check(launch, loop_of(partly), rows, fetches=False)
    assert "may fill only part of `a`" in str(kernel.explain())


def test_copies_by_the_threads_take_no_eviction_policy(launch):
    """Before 13.4, `ptxas` may make an illegal instruction of a `cp.async` with one."""

    def streamed(x, order, pages, live, a, k):
        T.copy(x[k * SIDE + 1, 0], a, disable_tma=True, eviction_policy="evict_first")

    kernel = check(launch, loop_of(streamed), np.concatenate([X[1:], 0 * X[:1]]))
    assert "cp.async.cg.shared.global " in kernel.get_kernel_source()
    assert "cache_hint" not in kernel.get_kernel_source()


@pytest.mark.parametrize(
    ("blocks", "streaming_bytes", "sharers"),
    [(512, 65536, 2), (396, 65536, 3), (700, 65536, 3), (512, 32768, 3), (512, 0, 3)],
)
def test_streaming_blocks_come_in_even_waves(blocks, streaming_bytes, sharers):
    info = KernelInfo("k", 160, 72000, (), (), (), 1, 3, False, False)
    info = dataclasses.replace(info, streaming_bytes=streaming_bytes)
    assert Launch(info, (blocks, 1, 1), ()).blocks_per_sm(3, sm_count=132) == sharers


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_tma_takes_over_the_bytes_of_a_gather_that_nothing_reads(launch, target):
    @T.prim_func
    def main(
        x: T.Tensor((ROWS, SIDE), HALF),
        order: T.Tensor((ROWS,), "int32"),
        y: T.Tensor((SIDE, SIDE), HALF),
    ):
        with T.Kernel(1):
            unread, passing = (T.alloc_shared((SIDE, SIDE), HALF) for _ in range(2))
            for k in T.Pipelined(TRIPS, num_stages=3):
                for i, j in T.Parallel(SIDE, SIDE):
                    unread[i, j] = x[order[k * SIDE + i], j]
            for k in T.Pipelined(TRIPS, num_stages=2):
                T.copy(x[k * SIDE, 0], passing)
            T.copy(passing, y)

    options = {"tl.disable_warp_specialized": True}
    kernel = tw.compile(main, out_idx=[-1], target=target, pass_configs=options)
    np.testing.assert_array_equal(launch(kernel, X, ORDER), X[-SIDE:])


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_tma_and_threads_take_turns_to_fill_a_ring_that_nothing_reads(launch, target):
    @T.macro
    def loop(x, order, pages, live, a, b, acc):
        unread = T.alloc_shared((SIDE, SIDE), HALF)
        for k in T.Pipelined(TRIPS, num_stages=3):
            if k % 2 == 1:
                T.copy(x[k * SIDE, 0], unread)
            else:
                T.clear(unread)
            T.copy(x[k * SIDE, 0], a)
            T.gemm(a, b, acc, transpose_B=True)

    check(launch, loop, X, target)


def test_the_producer_fences_what_the_threads_have_read(launch):
    scheduled = check(launch, loop_of(one_row), LOADS[one_row][0]).mlir("scheduled")
    producer = scheduled[scheduled.index("tile.role 128 to") :]
    assert "tile.proxy_fence" in producer


def test_a_masked_gather_whose_value_steers_a_choice(launch):
    def load(x, order, pages, live, a, k):
        rows = T.alloc_shared((SIDE,), "int32")
        T.copy(order[k * SIDE], rows)
        for i, j in T.Parallel(SIDE, SIDE):
            value = T.if_then_else(rows[i] < live, x[rows[i], j], 0)
            a[i, j] = T.Select(value > 0, value, -1)

    rows = np.where((ORDER[:, None] < LIVE) & (X[ORDER] > 0), X[ORDER], -1)
    check(launch, loop_of(load), rows)
