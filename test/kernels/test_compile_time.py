"""The work of a compile grows no faster than the kernel."""

import pytest

import tilewright as tw
import tilewright.language as T
from tilewright_ir import _native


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


@T.macro
def exchanges(x, out, tile, sums, rows):
    for _ in (0, 1):
        T.copy(sums, tile)
        for i, j in T.Parallel(64, 16):
            sums[i, j] = tile[j + i // 16 * 16, i % 16] + 1
    T.copy(sums, out)


def kernel_of(five_statements, count):
    rounds = count // 5

    @T.prim_func
    def main(x: T.Tensor((rounds, 64, 16), "float16"), out: T.Tensor((rounds, 64, 16), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 16), "float16")
            sums = T.alloc_fragment((64, 16), "float32")
            rows = T.alloc_fragment((64,), "float32")
            T.clear(sums)
            for step in list(range(rounds)):
                five_statements(x[step, :, :], out[step, :, :], tile, sums, rows)

    return tw.compile(main)


@pytest.mark.parametrize("statements", [moves, products, exchanges])
@pytest.mark.slow(after=1)
def test_a_hundred_statements_take_at_most_twelve_times_the_work_of_ten(
    statements, count_calls, tmp_path, monkeypatch
):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    found, walk = [], _native.walk
    monkeypatch.setattr(_native, "walk", lambda *a: found.append(len(ops := walk(*a))) or ops)

    def work(count):
        """Python's calls, the ops that walks hand to it, and the lines that `ptxas` gets."""
        found.clear()
        ptx, calls = count_calls(lambda: kernel_of(statements, count).get_kernel_source())
        return calls, sum(found), ptx.count("\n")

    work(5)  # The first compile also imports the passes.
    for ten, hundred in zip(work(10), work(100), strict=True):
        assert hundred <= 12 * ten


@pytest.mark.parametrize("scope", ["shared", "fragment"])
def test_llvm_gets_the_wgmmas_of_a_product_in_one_piece(scope):
    @T.prim_func
    def main(x: T.Tensor((64, 64), "float16"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a = getattr(T, f"alloc_{scope}")((64, 64), "float16")
            b, sums = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(x, a)
            T.copy(x, b)
            T.gemm(a, b, sums, clear_accum=True)
            T.copy(sums, y)

    pieces = tw.compile(main, target="sm_90a").get_kernel_source().split("begin inline asm")
    assert [count for piece in pieces if (count := piece.count("wgmma.mma_async"))] == [4]
