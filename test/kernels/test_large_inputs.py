"""What is too large is refused at its line, and the rest takes work in proportion."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T
from tilewright_passes.analysis.hazards import Hazards


def built(body, shape=(1 << 20,), dtype="float32", threads=128):
    """A function of two tensors and a number."""
    with T.Builder("large") as builder:
        x, y = (builder.tensor(name, shape, dtype) for name in "xy")
        n = builder.scalar("n", "int32")
        with T.Kernel(1, threads=threads):
            body(x, y, n)
    return builder.finish()


def lines(body, **options):
    return tw.compile(built(body, **options)).get_kernel_source().count("\n")


def huge_fragment(x, y, n):
    held = T.alloc_fragment(1 << 18, "float32")
    T.copy(x[0], held)
    T.copy(held, y[0])


def replicated_fragment(x, y, n):
    held = T.alloc_fragment(4096, "float32")
    T.annotate_layout({held: tw.layout.make_fully_replicated_layout_fragment(held, 128)})
    T.copy(x[0], held)
    T.copy(held, y[0])


def huge_local(x, y, n):
    own = T.alloc_local(200_000, "float32")
    T.clear(own)
    y[0] = own[n]


def many_large_tiles(x, y, n):
    held = T.alloc_fragment(1 << 17, "float32")
    for _ in range(128):
        T.copy(x[0], held)
        T.copy(held, y[0])


@pytest.mark.parametrize(
    ("body", "message", "line"),
    [
        (huge_fragment, "would hold 2048 elements of a tile of 262144", "T.copy"),
        (replicated_fragment, "would hold 4096 elements", "T.copy"),
        (huge_local, "needs 800000 bytes of local memory", "T.alloc_local"),
        (many_large_tiles, r"about \d+ instructions for each thread", "T.copy"),
    ],
)
def test_what_is_too_large_is_refused_at_its_line(body, message, line):
    with pytest.raises(tw.CompileError, match=f"(?s){message}.*{line}"):
        tw.compile(built(body), pass_configs={"tw.disable_more_threads": True}).get_kernel_source()


def nested_unrolls(x, y, n):
    with T.unroll(1000) as i, T.unroll(1000) as j:
        y[i] += x[j]


def long_vector(x, y, n):
    with T.vectorized(10**6) as i:
        y[i] = x[i]


def unrolled_tiles(x, y, n):
    with T.unroll(8192) as k, T.Parallel(128) as i:
        y[k * 128 + i] += x[i]


def unrolled_in_parallel(x, y, n):
    with T.Parallel(128 * 64) as i, T.unroll(500) as k:
        y[i] += x[i + k]


def large_local(x, y, n):
    own = T.alloc_local(50_000, "float32")
    T.fill(own, 1)
    T.copy(x[n], own[0:40_000])
    T.cumsum(own)
    y[0] = own[n]


def deep_extent(x, y, n):
    for _ in range(40):
        n = T.max(T.min(n, 7), T.min(n, 9))
    with T.Parallel(n) as i:
        y[i] = 1


def long_body(x, y, n):
    with T.Parallel(128 * 128) as i:
        value = x[i]
        for _ in range(500):
            value = value * value + 1
        y[i] = value


@pytest.mark.parametrize(
    "body",
    [
        nested_unrolls,
        long_vector,
        unrolled_tiles,
        unrolled_in_parallel,
        large_local,
        deep_extent,
        long_body,
    ],
)
def test_long_loops_give_short_code(body):
    assert lines(body) < 10_000


def test_a_loop_that_indexes_registers_is_unrolled_around_one_that_stays():
    def body(x, y, n):
        sums = T.alloc_local(64, "float32")
        T.clear(sums)
        with T.unroll(64) as i, T.unroll(10_000) as k:
            sums[i] += x[i * 10_000 + k]
        T.copy(sums, y[0])

    assert tw.compile(built(body)).resources.local_bytes == 0


def test_a_loop_that_stays_gives_the_same_values(launch):
    def body(x, y, n):
        with T.unroll(40) as i, T.vectorized(40) as j:
            y[i, j] = x[j, i] + n

    x, y = np.arange(1600, dtype=np.int32).reshape(40, 40), np.zeros((40, 40), np.int32)
    launch(built(body, (40, 40), "int32", 1), x, y, 5)
    assert_array_equal(y, x.T + 5)


@pytest.mark.parametrize("clear", [True, False])
@pytest.mark.parametrize(
    ("shape", "axis"), [((40_003,), 0), ((3, 20_001), 1), ((301, 150), 0), ((5, 1, 70, 99), 2)]
)
def test_a_reduction_of_more_than_the_registers_hold(launch, shape, axis, clear):
    x = np.random.default_rng(0).integers(-9, 9, shape, np.int32)
    want = abs(x).sum(axis, keepdims=True) + (0 if clear else 7)

    @T.prim_func
    def main(x: T.Tensor(shape, "int32"), y: T.Tensor(want.shape, "int32")):
        with T.Kernel(1, threads=32):
            T.reduce(x, y, "abssum", axis, clear)

    launch(main, x, y := np.full(want.shape, 7, np.int32))
    assert_array_equal(y, want)


def test_fills_and_conversions_of_more_than_the_registers_hold(launch):
    def body(x, y, n):
        tile = T.alloc_shared(40_000, "int8")
        T.fill(tile, n)
        T.atomic_add(y, tile)
        T.copy(x, tile)
        T.atomic_add(y, tile)

    x, y = np.arange(40_000, dtype=np.int32) % 100, np.zeros(40_000, np.int32)
    launch(built(body, (40_000,), "int32", 32), x, y, 3)
    assert_array_equal(y, x + 3)


def rows(count):
    def body(x, y, n):
        for row in range(count):
            y[row * 32 + T.get_thread_binding()] = row
        x[T.get_thread_binding()] = y[31 - T.get_thread_binding()] + 1

    return built(body, (count * 32,), "int32", 32)


def test_each_access_is_compared_with_a_bounded_number_of_others(monkeypatch, tmp_path):
    compared, needs_barrier = [], Hazards.needs_barrier
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        Hazards, "needs_barrier", lambda *a: compared.append(1) or needs_barrier(*a)
    )
    tw.compile(rows(400))
    assert 0 < len(compared) < 400 * 100


def test_an_access_that_was_summarised_still_gets_its_barrier(launch):
    launch(rows(129), x := np.zeros(129 * 32, np.int32), np.full(129 * 32, 9, np.int32), 0)
    assert (x[:32] == 1).all()
