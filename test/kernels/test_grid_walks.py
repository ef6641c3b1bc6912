"""Every policy of the walk over the grid gives the same results, and the right one is chosen."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright_passes.transform.grid.counts import Count
from tilewright_passes.transform.grid.stream_k import MAX_PARTS, Pace, Tail

SIDE, DEPTH = 64, 32
STREAM_K = {"tw.grid_policy": "stream_k"}
DYNAMIC = {"tw.grid_policy": "dynamic"}


def product(m, n, k, extra=None, stages=3, **options):
    """`a @ b.T`, and by `extra` something more that uses `c` or `d`."""

    @T.prim_func
    def main(
        a: T.Tensor((m, k), "float16"),
        b: T.Tensor((n, k), "float16"),
        d: T.Tensor((m, n), "float32"),
        c: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(T.ceildiv(m, SIDE), T.ceildiv(n, SIDE), threads=128) as (x, y):
            left, right = (T.alloc_shared((SIDE, DEPTH), "float16") for _ in range(2))
            acc, term = (T.alloc_fragment((SIDE, SIDE), "float32") for _ in range(2))
            T.use_swizzle(2, enable=extra == "panels")
            if extra == "in place":
                T.copy(c[x * SIDE, y * SIDE], acc)
            else:
                T.clear(acc)
            if extra == "a mark first":
                T.atomic_add(d[x, y], 1)
            for step in T.Pipelined(T.ceildiv(k, DEPTH), num_stages=stages):
                T.copy(a[x * SIDE, step * DEPTH], left)
                T.copy(b[y * SIDE, step * DEPTH], right)
                if extra in ("scaled terms", "a decay"):
                    T.gemm(left, right, term, transpose_B=True, clear_accum=True)
                    for i, j in T.Parallel(SIDE, SIDE):
                        if extra == "a decay":
                            acc[i, j] = acc[i, j] * 0.5 + term[i, j]
                        else:
                            acc[i, j] += term[i, j] * 2
                elif extra in ("a decoded tile", "half a decoded tile"):
                    decoded = T.alloc_shared((SIDE, DEPTH), "float16")
                    for i, j in T.Parallel(SIDE // 2 if "half" in extra else SIDE, DEPTH):
                        decoded[i, j] = right[i, j] * 2
                    T.gemm(left, decoded, acc, transpose_B=True)
                elif extra != "even trips only" or step % 2 == 0:
                    T.gemm(left, right, acc, transpose_B=True)
            if extra == "a loaded tile after":
                added = T.alloc_shared((SIDE, SIDE), "float32")
                T.copy(d[x * SIDE, y * SIDE], added)
                for i, j in T.Parallel(SIDE, SIDE):
                    acc[i, j] += added[i, j]
            T.copy(acc, c[x * SIDE, y * SIDE])

    return tw.compile(main, **options)


def operands(m, n, k):
    """Small integers, whose sums are exact in any order."""
    rng = np.random.default_rng(m + n + k)
    a, b = (rng.integers(-2, 3, (rows, k)).astype(np.float16) for rows in (m, n))
    return a, b, *rng.integers(-9, 9, (2, m, n)).astype(np.float32)


def check_product(launch, kernel, m, n, k, extra=None):
    a, b, d, c = operands(m, n, k)
    kept = np.arange(k) // DEPTH % 2 == 0 if extra == "even trips only" else 1
    expected = (a * kept).astype(np.float32) @ b.astype(np.float32).T
    expected *= 2 if extra in ("scaled terms", "a decoded tile") else 1
    expected += {"in place": c, "a loaded tile after": d}.get(extra, 0)
    launch(kernel, a, b, d, c)
    np.testing.assert_array_equal(c, expected)


def shares_trips(kernel):
    return "stream-K sums" in kernel.mlir("scheduled")


@pytest.fixture
def sms(monkeypatch):
    return lambda count: monkeypatch.setenv("TILEWRIGHT_SIM_SMS", str(count))


@pytest.mark.parametrize("workers", [1, 2, 7, 66])
@pytest.mark.parametrize("waves", [0, 2])
def test_the_pieces_of_all_workers_cover_each_trip_once_and_fit_their_room(workers, waves):
    for left in {1, 2, 3, workers // 3, workers // 2, workers * 3 // 4}:
        for trips, cost in [(0, 1), (4, 1), (5, 1), (18, 1), (64, 4), (200, 3), (5000, 2)]:
            units = waves * workers + left
            tail = Tail.plan(Count(units), workers, Count(trips), Pace(cost))
            tours = [tail.tour(Count(n)) for n in range(min(workers, units * tail.parts.known))]
            pieces = [tour.piece(Count(turn)) for tour in tours for turn in range(tour.turns.known)]
            ends = {}
            for piece in sorted(pieces, key=lambda piece: piece.part.known):
                assert ends.get(piece.unit.known, 0) == piece.first.known
                assert piece.first.known < piece.last.known or trips == 0
                ends[piece.unit.known] = piece.last.known
            assert ends == dict.fromkeys(range(units), trips)
            assert tail.parts.known <= MAX_PARTS
            assert (tail.parts * tail.tiles).known <= workers + tail.tiles.known


@pytest.mark.parametrize(
    "target, count, m, n, k",
    [
        ("sm_90a", 3, 320, 64, 384),  # After a full wave, one block takes the ends of two tiles.
        ("sm_90a", 4, 128, 192, 160),  # Pairs.
        ("sm_80", 3, 64, 250, 250),
    ],
)
def test_blocks_share_the_trips_of_a_partial_wave(launch, sms, target, count, m, n, k):
    sms(count)
    kernel = product(m, n, k, target=target, pass_configs=STREAM_K)
    assert shares_trips(kernel)
    check_product(launch, kernel, m, n, k)


def test_sums_have_the_same_bits_whichever_block_comes_last(sms):
    sms(3)
    kernel = product(64, 64, 320, pass_configs=STREAM_K)
    a, b = np.random.default_rng(0).standard_normal((2, 64, 320)).astype(np.float16)
    results = np.zeros((3, 64, 64), np.float32)
    for order, c in zip([(0, 1, 2), (2, 1, 0), (2, 0, 1)], results, strict=True):
        with tw.sim.recording(blocks=order) as reports:
            kernel(a, b, c.copy(), c)
        assert not tw.sim.Report.merge(reports).findings
    np.testing.assert_allclose(results[0], np.float32(a) @ np.float32(b).T, atol=1e-3)
    assert (results == results[0]).all()


def test_the_tail_is_cut_for_the_sizes_of_each_launch(launch, sms):
    sms(3)
    kernel = product(*T.dynamic("m, n, k"), pass_configs=STREAM_K)
    for sizes in [(60, 64, 256), (128, 64, 520), (128, 128, 128), (64, 64, 8)]:
        check_product(launch, kernel, *sizes)


def test_the_spare_partner_of_an_odd_grid_shares_trips_and_stores_nothing(launch, sms):
    sms(4)
    kernel = product(T.dynamic("m"), 64, 256, "panels", pass_configs=STREAM_K)
    assert shares_trips(kernel) and "pairs of blocks" in str(kernel.explain())
    check_product(launch, kernel, 64, 64, 256)


@pytest.mark.parametrize(
    "extra",
    ["in place", "scaled terms", "even trips only", "a decoded tile", "a loaded tile after"],
)
def test_any_loop_of_sums_can_be_shared(launch, sms, extra):
    sms(3)
    kernel = product(64, 64, 256, extra, pass_configs=STREAM_K)
    assert shares_trips(kernel)
    check_product(launch, kernel, 64, 64, 256, extra)


@pytest.mark.parametrize(
    "extra, options, reason",
    [
        ("a decay", {}, "is more than a sum"),
        ("half a decoded tile", {}, "may carry values"),
        ("a mark first", {}, "each of them would repeat"),
        (None, {"pass_configs": {"tw.disable_stream_k": True}}, "that is turned off"),
        (None, {"target": "sm_100a"}, "tensor memory"),
    ],
)
def test_a_tail_that_cannot_be_shared_says_why(extra, options, reason):
    kernel = product(64, 64, 8192, extra, **options)
    assert not shares_trips(kernel) and reason in str(kernel.explain())


def test_a_short_loop_or_a_full_wave_is_not_shared(sms):
    sms(4)
    assert not shares_trips(product(64, 64, 128))
    assert not shares_trips(product(128, 128, 8192))


def ragged(rows, heads, **options):
    """Block (x, h) adds up the products of `min(lengths[h], x + 1)` tiles, or is skipped."""

    @T.prim_func
    def main(
        a: T.Tensor((SIDE, 8 * DEPTH), "float16"),
        lengths: T.Tensor((heads,), "int32"),
        c: T.Tensor((heads, rows * SIDE, SIDE), "float32"),
    ):
        with T.Kernel(rows, heads, threads=128) as (x, h):
            left = T.alloc_shared((SIDE, DEPTH), "float16")
            acc = T.alloc_fragment((SIDE, SIDE), "float32")
            if lengths[h] >= 0:
                T.clear(acc)
                for step in T.Pipelined(T.min(lengths[h], x + 1), num_stages=2):
                    T.copy(a[0, step * DEPTH], left)
                    T.gemm(left, left, acc, transpose_B=True)
                T.copy(acc, c[h, x * SIDE, 0])

    return tw.compile(main, **options)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_100a"])
def test_uneven_work_is_drawn_from_a_counter(launch, sms, target):
    sms(2)
    kernel = ragged(3, T.dynamic("heads"), target=target, pass_configs=DYNAMIC)
    assert "draws its next tile" in str(kernel.explain())
    a = operands(SIDE, 1, 8 * DEPTH)[0]
    for lengths in ([2, -1, 0, 8], [-1]):
        c = np.full((len(lengths), 3, SIDE, SIDE), 7, np.float32)
        expected = c.copy()
        for h, x in np.ndindex(c.shape[:2]):
            if lengths[h] >= 0:
                part = a[:, : min(lengths[h], x + 1) * DEPTH].astype(np.float32)
                expected[h, x] = part @ part.T
        launch(kernel, a, np.int32(lengths), c.reshape(len(lengths), -1, SIDE))
        np.testing.assert_array_equal(c, expected)


def own_loop(form, m, n, k, **options):
    """Four workers take the six tiles of a product."""

    @T.macro
    def one(a, b, c, x, y):
        left, right = (T.alloc_shared((SIDE, DEPTH), "float16") for _ in range(2))
        acc = T.alloc_fragment((SIDE, SIDE), "float32")
        T.clear(acc)
        for step in T.Pipelined(k // DEPTH, num_stages=3):
            T.copy(a[x * SIDE, step * DEPTH], left)
            T.copy(b[y * SIDE, step * DEPTH], right)
            T.gemm(left, right, acc, transpose_B=True)
        T.copy(acc, c[x * SIDE, y * SIDE])

    @T.prim_func
    def main(
        a: T.Tensor((m, k), "float16"),
        b: T.Tensor((n, k), "float16"),
        d: T.Tensor((m, n), "float32"),
        c: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(4, threads=128) as worker:
            if form == "T.Persistent":
                for x, y in T.Persistent([3, 2], 4, worker):
                    one(a, b, c, x, y)
            elif form == "strided":
                for number in range(worker, 6, 4):
                    one(a, b, c, number // 2, number % 2)
            elif form == "while":
                number = T.alloc_var("int32", worker)
                while number < 6:
                    one(a, b, c, number // 2, number % 2)
                    number += 4
            else:
                for wave in T.serial(2):
                    number = wave * 4 + worker
                    if number < 6:
                        one(a, b, c, number // 2, number % 2)

    return tw.compile(main, **options)


@pytest.mark.parametrize("form", ["T.Persistent", "strided", "while", "waves"])
def test_an_authors_own_loop_over_tiles_keeps_its_workers_and_gets_pairs(launch, sms, form):
    sms(4)
    kernel = own_loop(form, 192, 128, 128)
    remarks = str(kernel.explain())
    assert "each load half of `left`" in remarks and "longest" not in remarks
    check_product(launch, kernel, 192, 128, 128)


@pytest.mark.parametrize("form", ["T.Persistent", "strided"])
def test_more_workers_than_sms_are_folded_and_not_paired(launch, sms, form):
    sms(2)
    kernel = own_loop(form, 192, 128, 128, pass_configs=STREAM_K)
    remarks = str(kernel.explain())
    assert "longest" in remarks and "each load half" not in remarks
    check_product(launch, kernel, 192, 128, 128)


@pytest.mark.parametrize(
    "form, policy",
    [("if", "longest"), ("else", "longest"), ("break", "longest"), ("skip", "counter")],
)
def test_a_triangle_is_found_however_it_is_written(sms, form, policy):
    sms(2)

    @T.prim_func
    def main(a: T.Tensor((8, 1024), "float32"), c: T.Tensor((8, 1024), "float32")):
        with T.Kernel(8, threads=128) as x:
            T.annotate_min_blocks_per_sm(1)
            row, total = T.alloc_shared((1024,), "float32"), T.alloc_fragment((1024,), "float32")
            T.clear(total)
            if form != "skip" or x > 2:
                for step in T.Pipelined(8, num_stages=2):
                    if form == "break" and step > x:
                        break
                    if form == "else" and step > x:
                        T.clear(total)
                    elif form != "if" or step <= x:
                        T.copy(a[step, :], row)
                        for i in T.Parallel(1024):
                            total[i] += row[i]
            T.copy(total, c[x, :])

    kernel = tw.compile(main)
    remarks = str(kernel.explain())
    assert ("then the shortest" if policy == "longest" else "from a counter") in remarks
