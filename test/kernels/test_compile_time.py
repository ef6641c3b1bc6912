"""Compile time grows no faster than the kernel."""

import os

import pytest

import tilewright as tw
import tilewright.language as T


@T.macro
def moves(x, out, tile, sums, rows):
    T.copy(x, tile)
    T.copy(tile, sums)
    for i, j in T.Parallel(64, 16):
        sums[i, j] += tile[63 - i, j]
    T.reduce_sum(sums, rows, dim=1)
    T.atomic_add(out[:, 0], rows)


@T.macro
def products(x, out, tile, sums, rows):
    T.copy(x, tile)
    T.gemm(tile, tile[0:16, :], sums)
    T.reduce_max(sums, rows, dim=1)
    for i, j in T.Parallel(64, 16):
        sums[i, j] -= rows[i]
    T.copy(sums, out)


def seconds_to_compile(five_statements, count):
    """Processor time from source to binary, with `ptxas`."""
    rounds, start = count // 5, os.times()

    @T.prim_func
    def main(x: T.Tensor((rounds, 64, 16), "float16"), out: T.Tensor((rounds, 64, 16), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 16), "float16")
            sums = T.alloc_fragment((64, 16), "float32")
            rows = T.alloc_fragment((64,), "float32")
            T.clear(sums)
            for step in list(range(rounds)):
                five_statements(x[step, :, :], out[step, :, :], tile, sums, rows)

    assert tw.compile(main).resources.registers
    return sum(os.times()[:4]) - sum(start[:4])


@pytest.mark.parametrize("statements", [moves, products])
def test_a_hundred_statements_take_at_most_twelve_times_as_long_as_ten(
    statements, tmp_path, monkeypatch
):
    def timings(count, tries):
        for attempt in range(tries):
            monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / f"{count}-{attempt}"))
            yield seconds_to_compile(statements, count)

    # Means of equal work, since the clock ticks too slowly for one small kernel.
    ten = sum(list(timings(10, 11))[1:]) / 10
    hundred = min(timings(100, 2))
    assert hundred <= 12 * ten
