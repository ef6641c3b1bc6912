"""Exchanges, barriers and warp operations under control on which threads disagree."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T

THREADS = np.arange(128)


def per_thread(body, threads=128):
    """A kernel that runs `body(t, n, x, out)` in each thread."""
    body = T.macro(body)

    @T.prim_func
    def main(n: T.int32, x: T.Tensor(512, "int32"), out: T.Tensor(512, "int32")):
        with T.Kernel(1, threads=threads):
            body(T.get_thread_binding(), n, x, out)

    return tw.compile(main)


def result(launch, body, n, threads=128):
    launch(
        per_thread(body, threads),
        n,
        np.arange(512, dtype=np.int32),
        out := np.full(512, -1, np.int32),
    )
    return out


def padded(values):
    return [*values, *[-1] * (512 - len(values))]


def under_a_bound(t, n, x, out):
    cells = T.alloc_shared(128, "int32")
    if t < n:
        cells[t] = x[t]
        out[t] = cells[n - 1 - t]


def after_a_return(t, n, x, out):
    cells = T.alloc_shared(128, "int32")
    if x[t] >= n:
        return
    cells[t] = x[t]
    out[t] = cells[n - 1 - t]


def through_a_tensor(t, n, x, out):
    if t < n:
        out[n - 1 - t] = x[t]
        out[t] = out[t] * 1 + (out[t] != n - 1 - t)


def before_a_signal(t, n, x, out):
    cells = T.alloc_shared(128, "int32")
    if t < n:
        cells[t] = x[t]
        T.atomic_store(out[t], cells[n - 1 - t])


def with_too_few_warp_barriers(t, n, x, out):
    cells = T.alloc_shared(128, "int32")
    if t < n:
        cells[t] = n - 1 - x[t]
        T.sync_warp()
        cells[t] = cells[t ^ 1]
        out[t] = cells[t ^ 1]


def through_a_fragment(t, n, x, out):
    cells = T.alloc_fragment(128, "int32")
    T.clear(cells)
    if t < n:
        cells[t] = x[t]
        out[t] = cells[n - 1 - t]


def on_both_sides(t, n, x, out):
    cells = T.alloc_shared(128, "int32")
    if t >= n:
        cells[t] = t
        value = cells[127 - t + n] // (t - n + 1) * 0 - 1
    else:
        cells[t] = t
        value = cells[n - 1 - t]
    out[t] = value


@pytest.mark.parametrize(
    "body",
    [
        under_a_bound,
        after_a_return,
        through_a_tensor,
        through_a_fragment,
        on_both_sides,
        before_a_signal,
        with_too_few_warp_barriers,
    ],
)
def test_an_exchange_under_a_divergent_branch(launch, body):
    assert result(launch, body, 100).tolist() == padded(range(99, -1, -1))


def in_a_strided_loop(t, n, x, out):
    cells = T.alloc_shared(128, "int32")
    for i in T.serial(t, n, 128):
        cells[t] = x[i]
        out[i] = cells[t ^ 33]


def in_a_while_loop(t, n, x, out):
    cells, i = T.alloc_shared(128, "int32"), t
    while i < n:
        cells[t] = x[i]
        out[i] = cells[t ^ 33]
        i += 128
    out[384 + t] = -1 - (i < n) - (i >= n + 128)


def before_a_break(t, n, x, out):
    cells = T.alloc_shared(128, "int32")
    for k in T.serial(4):
        if k * 128 + t >= n:
            break
        cells[t] = x[k * 128 + t]
        out[k * 128 + t] = cells[t ^ 33]


@pytest.mark.parametrize("body", [in_a_strided_loop, in_a_while_loop, before_a_break])
@pytest.mark.parametrize("n", [0, 320])
def test_an_exchange_in_a_loop_that_threads_leave_in_turn(launch, body, n):
    assert result(launch, body, n).tolist() == padded(np.arange(n) ^ 33)


def test_an_accumulator_that_goes_round_under_a_mask(launch):
    def body(t, n, x, out):
        if x[t] % 2 == 0:
            for k in T.serial(n):
                out[(t + 38 * k) % 128] += k

    assert_array_equal(result(launch, body, 4)[:128], np.where(THREADS % 2, -1, 5))


def test_an_exchange_after_sums_of_all_threads(launch):
    def body(t, n, x, out):
        if t < n:
            T.atomic_add(out[0], 1)
            out[t + 1] = out[0]

    assert result(launch, body, 70).tolist() == padded([69] * 71)


def own_elements(t, n, x, out):
    for i in T.serial(t, n, 128):
        out[i] += x[i]


def own_rows(t, n, x, out):
    if t < n:
        for k in T.serial(4):
            out[t * 4 + k] = out[t * 4 + 3 - k] + x[k]


def scatter(t, n, x, out):
    for i in T.serial(t, n, 128):
        out[x[i]] = i


def ordered_by_the_author(t, n, x, out):
    if t // 32 < n:
        for k in T.serial(n):
            out[t] = x[t] + k
            T.sync_warp()
            out[128 + t] += out[t ^ 1]
            T.sync_warp()


@pytest.mark.parametrize("body", [own_elements, own_rows, scatter, ordered_by_the_author])
def test_threads_that_exchange_nothing_get_no_barrier(body):
    assert "tile.sync" not in per_thread(body).mlir("scheduled")


@pytest.mark.parametrize(
    "bounds",
    [
        lambda t, n, x: (t, 256, 128),
        lambda t, n, x: (t, n * 128, 128),
        lambda t, n, x: (x[t], x[t] + 256, 128),
        lambda t, n, x: (t + 128, -1, -128),
    ],
)
def test_a_barrier_in_a_loop_with_equal_trips(launch, bounds):
    def body(t, n, x, out):
        cells = T.alloc_shared(128, "int32")
        for i in T.serial(*bounds(t, n, x)):
            cells[t] = x[i]
            T.sync_threads()
            out[i] = cells[127 - t]

    assert result(launch, body, 2).tolist() == padded(np.arange(256) ^ 127)


@pytest.mark.parametrize("stop", [200, "n"])
def test_a_barrier_in_a_loop_with_unequal_trips_is_refused(stop):
    def body(t, n, x, out):
        for _ in T.serial(t, n if stop == "n" else stop, 128):
            T.sync_threads()

    with pytest.raises(tw.CompileError, match="only some may reach it"):
        per_thread(body)


AGREEMENTS = [
    lambda v: T.all_sync(v < 50),
    lambda v: T.ballot_sync(v > 3) != 0,
    lambda v: T.shfl_sync(v, 9) == 9,
    lambda v: T.warp_reduce_sum(T.float16(v)) > 9,
]


@pytest.mark.parametrize("agreed", AGREEMENTS)
def test_one_warp_agrees_on_a_vote_and_two_do_not(launch, agreed):
    def body(t, n, x, out):
        if agreed(x[t]):
            T.sync_threads()
            T.fill(out[0:40], 1)

    assert result(launch, body, 0, threads=32).tolist() == padded([1] * 40)
    with pytest.raises(tw.CompileError, match="only some may reach it"):
        per_thread(body, threads=64)


def sums_in_warps(values, present):
    sums = np.where(present, values, 0).reshape(-1, 32).sum(1).repeat(32)
    return np.where(present, sums, -1)


@pytest.mark.parametrize("dtype", ["int16", "float32", "int64", "float64"])
@pytest.mark.parametrize("threads", [16, 100])
def test_a_warp_sum_in_a_short_warp(launch, threads, dtype):
    def body(t, n, x, out):
        out[t] = T.warp_reduce_sum(T.cast(x[t], dtype))

    assert_array_equal(
        result(launch, body, 0, threads)[:128], sums_in_warps(THREADS, threads > THREADS)
    )


@pytest.mark.parametrize(
    "takes_part", [lambda t, n: (t >= 40) & (t < 50), lambda t, n: t < n, lambda t, n: t % 3 == 1]
)
def test_warp_operations_cover_the_lanes_that_take_a_branch(launch, takes_part):
    def body(t, n, x, out):
        if takes_part(t, n):
            out[t] = T.warp_reduce_sum(x[t])
            out[256 + t] = T.all_sync(takes_part(x[t], n)) * T.popcount(T.ballot_sync(True))
        else:
            out[128 + t] = T.warp_reduce_sum(x[t])

    out, present = result(launch, body, 70).reshape(4, 128), takes_part(THREADS, 70)
    assert_array_equal(out[0], sums_in_warps(THREADS, present))
    assert_array_equal(out[1], sums_in_warps(THREADS, ~present))
    assert_array_equal(out[2], sums_in_warps(1, present))


def sum_in_a_for(t, n, x, out):
    for i in T.serial(t, n, 128):
        out[i] = T.warp_reduce_sum(x[i])


def sum_in_a_while(t, n, x, out):
    while t < n:
        out[t] = T.warp_reduce_sum(x[t])
        t += 128


@pytest.mark.parametrize("body", [sum_in_a_for, sum_in_a_while])
def test_a_warp_sum_covers_the_lanes_that_stay_in_a_loop(launch, body):
    assert_array_equal(
        result(launch, body, 300), sums_in_warps(np.arange(512), np.arange(512) < 300)
    )


def test_a_whole_warp_reduces_by_five_shuffles():
    def body(t, n, x, out):
        if t // 32 < n:
            out[t] = T.warp_reduce_max(x[t])

    ptx = per_thread(body).get_kernel_source()
    assert (ptx.count("shfl.sync"), ptx.count("vote.sync")) == (5, 0)


def test_a_ballot_has_64_bits(launch):
    def body(t, n, x, out):
        votes = T.ballot_sync(t < n)
        out[t], out[32 + t] = 63 - T.clz(votes), votes << 32 >> 32

    assert result(launch, body, 6, threads=32).tolist() == padded([5] * 32 + [63] * 32)


def local(x):
    own = T.alloc_local(4, "int32")
    T.copy(x[0:4], own)
    return own


def fill_a_local(t, n, x, out):
    own = local(x)
    for j in T.Parallel(4):
        own[j] += 1
    out[t] = own[t % 4]


def fill_a_local_from_a_fragment(t, n, x, out):
    own, tile = local(x), T.alloc_fragment(4, "int32")
    T.fill(tile, n)
    for j in T.Parallel(4):
        own[j] = tile[j]
    out[t] = own[t % 4]


def read_a_local(t, n, x, out):
    own = local(x[t : t + 4])
    for j in T.Parallel(4):
        out[j] = own[j]


def loop_over_own_row(t, n, x, out):
    for j in T.Parallel(4):
        out[t * 4 + j] = 1


def loop_of_own_length(t, n, x, out):
    for j in T.Parallel(T.min(t, 8)):
        out[j] = 1


def transpose_own_tiles(t, n, x, out):
    T.transpose(T.reshape(x, (128, 2, 2))[t], T.reshape(out, (128, 2, 2))[t])


def add_to_a_reducer(t, n, x, out):
    total = T.alloc_reducer(4, "int32")
    T.reducer_init(total)
    if x[t] > n:
        T.reducer_update(total[0], 1)
    T.finalize_reducer(total, out[0:4])


def count_in_a_reducer(t, n, x, out):
    total = T.alloc_reducer(4, "int32")
    T.reducer_init(total)
    total[0] += 1
    T.finalize_reducer(total, out[0:4])


def add_to_one_element(t, n, x, out):
    out[t // 4] += x[t]


def store_to_one_element(t, n, x, out):
    tile = T.alloc_fragment(4, "int32")
    T.clear(tile)
    tile[0] = x[t]
    T.copy(tile, out[0:4])


def share_of(x):
    tile, share = T.alloc_fragment(512, "int32"), T.alloc_var("int32")
    T.copy(x, tile)
    with T.Parallel(512) as i:
        share.write(share.read() + tile[i])
    return share


def store_a_share(t, n, x, out):
    out[t] = share_of(x) * 2


def spread_a_share(t, n, x, out):
    share = share_of(x)
    for i in T.Parallel(512):
        out[i] = share


def spread_a_flag(t, n, x, out):
    flag = T.alloc_var("int32")
    for i in T.Parallel(128):
        out[i] = 0
        if x[i] == n:
            flag = 1
    for i in T.Parallel(128):
        out[i] = flag


def window_from_an_own_fragment(t, n, x, out):
    own = T.alloc_fragment(1, "int32")
    own[0] = t * 4
    T.copy(x[own[0] : own[0] + 4], out[0:4])


def update_a_fragment_under_a_mask(t, n, x, out):
    tile = T.alloc_fragment(4, "int32")
    T.clear(tile)
    if x[t] > n:
        tile[0] += x[t]
    T.copy(tile, out[0:4])


def run_a_pinned_loop_in_order(t, n, x, out):
    for i in T.Parallel(128, loop_layout=T.Fragment((128,), lambda i: (i, 0))):
        out[i // 4] = t - out[i // 4]


SHARED_OUT = "share out this work, but it uses a value that differs"
REFUSED = [
    (fill_a_local, "runs only some iterations"),
    (fill_a_local_from_a_fragment, "runs only some iterations"),
    (store_a_share, "takes one thread's share for the whole"),
    (spread_a_flag, "takes one thread's share for the whole"),
    (spread_a_share, "takes one thread's share for the whole"),
    (window_from_an_own_fragment, "the position of its slice can differ"),
    (update_a_fragment_under_a_mask, "only one would take effect"),
    (run_a_pinned_loop_in_order, SHARED_OUT),
    (read_a_local, SHARED_OUT),
    (loop_over_own_row, SHARED_OUT),
    (loop_of_own_length, SHARED_OUT),
    (transpose_own_tiles, SHARED_OUT),
    (lambda t, n, x, out: T.atomic_max(out[0:4], x[t]), SHARED_OUT),
    (lambda t, n, x, out: T.atomic_max(out[0:4], x[t : t + 4]), SHARED_OUT),
    (lambda t, n, x, out: T.copy(x[t : t + n], out[t : t + n]), SHARED_OUT),
    (lambda t, n, x, out: T.fill(out[t * n : t * n + n], 1), SHARED_OUT),
    (lambda t, n, x, out: T.fill(out, t), "a value that it takes can differ"),
    (add_to_a_reducer, "only one would take effect"),
    (count_in_a_reducer, "only one would take effect"),
    (add_to_one_element, "only one would take effect"),
    (store_to_one_element, "only one would take effect"),
]


@pytest.mark.parametrize(("step", "message"), REFUSED)
def test_work_of_the_range_that_differs_by_thread_is_refused(step, message):
    step = step if step.__name__ == "<lambda>" else T.macro(step)

    def body(t, n, x, out):
        step(t, n, x, out)

    with pytest.raises(tw.CompileError, match=message):
        per_thread(body)


def test_an_iteration_keeps_an_array_for_the_next_loop(launch):
    def body(t, n, x, out):
        kept = T.alloc_local(4, "int32")
        for i in T.Parallel(128):
            out[i] = 0
            T.copy(x[i * 4 : i * 4 + 4], kept)
        for i in T.Parallel(128):
            T.copy(kept, out[i * 4 : i * 4 + 4])

    assert result(launch, body, 0).tolist() == list(range(512))


def test_threads_combine_their_shares_of_a_parallel_loop(launch):
    def body(t, n, x, out):
        share = share_of(x)
        share = T.warp_reduce_sum(share)
        if t % 32 == 0:
            T.atomic_add(out[0], share)

    assert result(launch, body, 0)[0] == sum(range(512)) - 1


def test_a_thread_that_spins_does_not_hold_up_the_one_that_it_waits_for(launch):
    def body(t, n, x, out):
        if t % 32 == 0:
            while T.atomic_add(out[1], 0, memory_order="acquire") != t // 32 - 1:
                pass
            out[0] = out[0] * 10 - t // 32
            T.atomic_add(out[1], 1, memory_order="release")

    assert result(launch, body, 0)[:2].tolist() == [-10123, 3]


def test_a_role_shares_out_work_on_a_value_that_its_threads_agree_on(launch):
    def body(t, n, x, out):
        with T.ws(1):
            for i in T.Parallel(100):
                out[i] = t // 128

    assert result(launch, body, 0, threads=256).tolist() == padded([1] * 100)
