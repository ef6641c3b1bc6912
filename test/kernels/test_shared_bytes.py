"""Rings and buffers that take turns in shared memory, and the barriers that this takes."""

import re

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

HALF = "float16"
TARGETS = ["sm_80", "sm_90a", "sm_100a"]


def integers(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float16)


def remarks(kernel):
    return "\n".join(remark.text for remark in kernel.variants[0].remarks)


@T.macro
def product(a, b, acc, row, column, depth, stages):
    left = T.alloc_shared((acc.shape[0], depth), HALF)
    right = T.alloc_shared((acc.shape[1], depth), HALF)
    T.clear(acc)
    for k in T.Pipelined(a.shape[1] // depth, num_stages=stages):
        T.copy(a[row, k * depth], left)
        T.copy(b[column, k * depth], right)
        T.gemm(left, right, acc, transpose_B=True)


def two_products(loops, rows=1, columns=1):
    """Each loop is a depth of its tiles and a number of stages, and computes 128 rows."""
    m, n, k = 256 * rows, 128 * columns, 256

    @T.prim_func
    def main(a: T.Tensor((m, k), HALF), b: T.Tensor((n, k), HALF), c: T.Tensor((m, n), HALF)):
        with T.Kernel(rows, columns) as (x, y):
            for number, (depth, stages) in enumerate(loops):
                acc = T.alloc_fragment((128, 128), "float32")
                product(a, b, acc, 256 * x + 128 * number, 128 * y, depth, stages)
                T.copy(acc, c[256 * x + 128 * number, 128 * y])

    return main, integers(m, k), integers(n, k)


@pytest.mark.parametrize("target", TARGETS)
def test_loops_in_turn_go_on_in_one_ring(launch, target):
    main, a, b = two_products([(64, 4), (64, 4)])
    kernel = tw.compile(main, -1, target)
    assert (launch(kernel, a, b) == np.float32(a) @ b.T).all()
    assert remarks(kernel).count("goes on in the ring of the earlier loop") == 2
    assert not re.search("the loop gets|the producer waits", remarks(kernel))


@pytest.mark.parametrize("target", TARGETS)
def test_a_ring_of_other_slots_waits_for_the_earlier_one_to_drain(launch, target):
    main, a, b = two_products([(64, 4), (32, 8)])
    kernel = tw.compile(main, -1, target)
    assert (launch(kernel, a, b) == np.float32(a) @ b.T).all()
    assert "the producer waits here" in remarks(kernel)
    assert "the loop gets" not in remarks(kernel)


@pytest.mark.parametrize("target, second", [("sm_90a", (32, 8)), ("sm_100a", (64, 4))], ids=str)
def test_rings_take_turns_in_blocks_that_persist_and_share_tiles(
    launch, monkeypatch, target, second
):
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "2")
    main, a, b = two_products([(64, 4), second], rows=2, columns=2)
    kernel = tw.compile(main, -1, target)
    assert (launch(kernel, a, b) == np.float32(a) @ b.T).all()
    assert "blocks persist" in remarks(kernel) and "each load half" in remarks(kernel)
    assert "the loop gets" not in remarks(kernel)


@pytest.mark.parametrize("target", TARGETS[1:])
def test_no_partner_fills_a_ring_while_a_block_needs_its_bytes(launch, monkeypatch, target):
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "2")

    @T.prim_func
    def main(
        a: T.Tensor((256, 128), HALF),
        b: T.Tensor((256, 128), HALF),
        c: T.Tensor((256, 256), "float32"),
        turned: T.Tensor((2, 2, 128), "float32"),
    ):
        with T.Kernel(2, 2) as (x, y):
            table, acc = (
                T.alloc_shared((128, 128), "float32"),
                T.alloc_fragment((128, 128), "float32"),
            )
            for i in T.Parallel(128):
                table[i, i] = i + x
            for i in T.Parallel(128):
                turned[x, y, i] = table[127 - i, 127 - i]
            product(a, b, acc, 128 * x, 128 * y, 64, 6)
            T.copy(acc, c[128 * x, 128 * y])

    kernel, a, b = (
        tw.compile(main, [2, 3], target),
        integers(256, 128),
        integers(256, 128)[::-1].copy(),
    )
    c, turned = launch(kernel, a, b)
    assert (c == np.float32(a) @ b.T).all()
    assert (turned == np.arange(128)[::-1] + np.arange(2)[:, None, None]).all()
    assert "each load half" in remarks(kernel) and "the producer waits here" in remarks(kernel)


@pytest.mark.parametrize("target", TARGETS)
def test_a_ring_and_an_epilogue_take_turns_in_a_loop(launch, target):
    @T.prim_func
    def main(
        a: T.Tensor((256, 256), HALF),
        b: T.Tensor((128, 256), HALF),
        c: T.Tensor((128, 256), "float32"),
    ):
        with T.Kernel(1):
            for half in T.serial(2):
                acc = T.alloc_fragment((128, 128), "float32")
                product(a, b, acc, 128 * half, 0, 64, 4 if target == "sm_80" else 6)
                sums = T.alloc_shared((128, 128), "float32")
                T.copy(acc, sums)
                for i, j in T.Parallel(128, 128):
                    c[i, 128 * half + j] = sums[j, i]

    kernel, a, b = tw.compile(main, -1, target), integers(256, 256), integers(128, 256)
    assert (launch(kernel, a, b) == np.float32(b) @ a.T).all()
    assert "the loop gets" not in remarks(kernel)


def issued_by_hand(waits_for_all):
    """The rings and the output do not fit side by side."""

    @T.prim_func
    def main(
        a: T.Tensor((128, 384), HALF), b: T.Tensor((384, 256), HALF), c: T.Tensor((128, 256), HALF)
    ):
        with T.Kernel(1):
            left, right = T.alloc_shared((4, 128, 64), HALF), T.alloc_shared((4, 64, 256), HALF)
            acc, result = T.alloc_tmem((128, 256), "float32"), T.alloc_shared((128, 256), HALF)
            landed, freed = T.alloc_barrier([32] * 4), T.alloc_barrier([1] * 4)
            finished = T.alloc_barrier(1)
            if T.get_warp_idx() == 2:
                for step in T.serial(6):
                    slot = step % 4
                    T.mbarrier_wait_parity(freed[slot], step // 4 + 1)
                    T.tma_copy(a[0, step * 64], left[slot], barrier=landed[slot])
                    T.tma_copy(b[step * 64, 0], right[slot], barrier=landed[slot])
                    T.mbarrier_arrive(landed[slot])
            if T.get_warp_idx() == 3:
                if not waits_for_all:
                    T.tcgen05_mma_arrive(finished)
                for step in T.serial(6):
                    slot = step % 4
                    T.mbarrier_wait_parity(landed[slot], step // 4)
                    T.tcgen05_gemm(
                        left[slot], right[slot], acc, clear_accum=step == 0, mbar=freed[slot]
                    )
                if waits_for_all:
                    T.tcgen05_mma_arrive(finished)
            T.mbarrier_wait_parity(finished, 0)
            T.copy(acc, result)
            T.copy(result, c)

    return main


def test_an_epilogue_reuses_a_ring_once_the_author_has_awaited_its_mmas(launch):
    a, b = integers(128, 384), integers(384, 256)
    kernel = tw.compile(issued_by_hand(True), -1, "sm_100a")
    assert (launch(kernel, a, b) == np.float32(a) @ b).all()
    with pytest.raises(tw.CompileError, match="bytes of shared memory"):
        tw.compile(issued_by_hand(False), target="sm_100a")


def relay(told):
    """One warpgroup loads and one reads. The third takes over the bytes, if it is told when."""
    size = 32 * 1024

    @T.prim_func
    def main(x: T.Tensor((size,), "int32"), out: T.Tensor((2, 128), "int32")):
        with T.Kernel(1, threads=384):
            first, second = (T.alloc_shared((size,), "int32") for _ in range(2))
            landed, read = T.alloc_barrier(128), T.alloc_barrier(128)
            with T.ws(0):
                T.tma_copy(x, first, barrier=landed)
                T.mbarrier_arrive(landed)
            with T.ws(1):
                T.mbarrier_wait_parity(landed, 0)
                if not told:
                    T.mbarrier_arrive(read)
                for i in T.Parallel(128):
                    out[0, i] = first[127 - i]
                if told:
                    T.mbarrier_arrive(read)
            with T.ws(2):
                T.mbarrier_wait_parity(read, 0)
                for i in T.Parallel(128):
                    second[i] = i
                for i in T.Parallel(128):
                    out[1, i] = second[127 - i]

    return main, np.arange(size, dtype=np.int32)


def test_a_role_reuses_bytes_only_after_an_arrival_that_follows_their_last_use(launch):
    main, x = relay(True)
    assert (launch(tw.compile(main, -1, "sm_90a"), x) == x[127::-1]).all()
    with pytest.raises(tw.CompileError, match="bytes of shared memory"):
        tw.compile(relay(False)[0], target="sm_90a")


@pytest.mark.parametrize("order", ["rows", "reversed"])
def test_warpgroups_meet_alone_if_each_multiplies_the_rows_that_it_wrote(launch, order):
    @T.prim_func
    def main(
        a: T.Tensor((128, 64), HALF),
        b: T.Tensor((256, 64), HALF),
        c: T.Tensor((128, 64), "float32"),
    ):
        with T.Kernel(1, threads=256):
            left, weights = (T.alloc_shared((128, 64), HALF) for _ in range(2))
            right = T.alloc_shared((64, 64), HALF)
            scores, acc = (T.alloc_fragment((128, 64), "float32") for _ in range(2))
            T.copy(a, left)
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(b[64 * k, 0], right)
                T.gemm(left, right, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(128, 64):
                    weights[i if order == "rows" else 127 - i, (j + 2) % 64] = scores[i, j]
                T.gemm(weights, right, acc)
            T.copy(acc, c)

    kernel, a, b = tw.compile(main, -1, "sm_90a"), integers(128, 64), integers(256, 64)
    expected = sum(np.roll(np.float32(a) @ part.T, 2, 1) @ part for part in np.split(b, 4))
    assert (launch(kernel, a, b) == (expected if order == "rows" else expected[::-1])).all()
    assert ("a barrier within each warpgroup" in remarks(kernel)) == (order == "rows")


def test_an_mma_ends_before_the_next_operand_takes_its_bytes(launch):
    @T.prim_func
    def main(
        a: T.Tensor((64, 256), HALF),
        b: T.Tensor((512, 256), HALF),
        c: T.Tensor((64, 256), "float32"),
    ):
        with T.Kernel(1):
            left, acc = T.alloc_shared((64, 256), HALF), T.alloc_fragment((64, 256), "float32")
            T.copy(a, left)
            T.clear(acc)
            for row in (0, 256):
                right = T.alloc_shared((256, 256), HALF)
                T.copy(b[row, 0], right)
                T.gemm(left, right, acc)
            T.copy(acc, c)

    kernel, a, b = tw.compile(main, -1, "sm_90a"), integers(64, 256), integers(512, 256)
    assert (launch(kernel, a, b) == np.float32(a) @ (b[:256] + b[256:])).all()
    assert "the threads wait for this MMA at once" in remarks(kernel)


@pytest.mark.parametrize("stages", [0, 2])
def test_buffers_that_a_loop_replaces_take_turns_though_allocated_before_it(launch, stages):
    """Any two of the three fit, and the first carries its contents from round to round."""
    rows, width = 64, 384

    @T.prim_func
    def main(x: T.Tensor((3, width), "int32"), out: T.Tensor((rows, width), "int32")):
        with T.Kernel(1, threads=512):
            total, first, second = (T.alloc_shared((rows, width), "int32") for _ in range(3))
            row = T.alloc_shared((width,), "int32")
            T.clear(total)
            for step in T.Pipelined(3, num_stages=stages):
                T.copy(x[step, :], row)
                for i, j in T.Parallel(rows, width):
                    first[i, j] = row[j] + i
                for i, j in T.Parallel(rows, width):
                    total[i, j] += first[rows - 1 - i, j]
                T.fill(T.view(second, (rows * width,)), step)
                for i, j in T.Parallel(rows, width):
                    total[i, j] += second[i, width - 1 - j]
            T.copy(total, out)

    x = np.arange(3 * width, dtype=np.int32).reshape(3, width)
    expected = x.sum(0) + 3 * np.arange(rows)[::-1, None] + 3
    assert (launch(main, x, out_idx=1, target="sm_90a") == expected).all()
