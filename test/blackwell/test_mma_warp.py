"""What the MMA warp, the producer and the author's threads must wait for from each other."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

MMA_WARP = "a warp of its own issues the products"


@pytest.fixture(autouse=True)
def blackwell(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sm_100a")


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float16)


def test_threads_reuse_a_ring_before_they_need_the_sums(launch):
    """They have not waited for the accumulator by then, and some tiles go unread."""

    @T.prim_func
    def main(
        a: T.Tensor((128, 512), "float16"),
        b: T.Tensor((512, 256), "float16"),
        c: T.Tensor((128, 256), "float32"),
        used: T.int32,
    ):
        with T.Kernel(1, threads=256):
            left = T.alloc_shared((128, 64), "float16")
            right = T.alloc_shared((64, 256), "float16")
            turned = T.alloc_shared((256, 128), "float32")
            acc = T.alloc_fragment((128, 256), "float32")
            T.clear(acc)
            for k in T.Pipelined(8, num_stages=4):
                T.copy(a[0, k * 64], left)
                T.copy(b[k * 64, 0], right)
                if k < used:
                    T.gemm(left, right, acc)
            for j, i in T.Parallel(256, 128):
                turned[j, i] = j
            for i, j in T.Parallel(128, 256):
                c[i, j] = acc[i, j] + turned[j, i]

    a, b, kernel = integers(128, 512), integers(512, 256), tw.compile(main, out_idx=[2])
    for used in (0, 3):
        expected = np.float32(a[:, : 64 * used]) @ np.float32(b[: 64 * used])
        np.testing.assert_array_equal(launch(kernel, a, b, used), expected + np.arange(256))
    assert MMA_WARP in str(kernel.explain())


def test_one_accumulator_passes_back_and_forth_between_loops(launch):
    """The MMA warp starts alone, and after the threads' update it must wait for them."""

    @T.prim_func
    def main(
        a: T.Tensor((2, 128, 96), "float16"),
        b: T.Tensor((96, 65), "float16"),
        c: T.Tensor((2, 128, 64), "float32"),
        steps: T.int32,
    ):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 64), "float16")
            acc = T.alloc_fragment((128, 64), "float32")
            for n in T.serial(2):
                T.clear(acc)
                for _ in (0, 1):
                    for k in T.Pipelined(steps, num_stages=3):
                        T.copy(a[n, 0, k * 32], left)
                        T.copy(b[k * 32, 1], right)
                        T.gemm(left, right, acc)
                    for i, j in T.Parallel(128, 64):
                        acc[i, j] = 2 * acc[i, j] + 1
                T.copy(acc, c[n, 0, 0])

    a, b, kernel = integers(2, 128, 96), integers(96, 65), tw.compile(main, out_idx=[2])
    for steps in (0, 1, 3):
        product = np.float32(a[..., : 32 * steps]) @ np.float32(b[: 32 * steps, 1:])
        np.testing.assert_array_equal(launch(kernel, a, b, steps), 6 * product + 3)
    assert MMA_WARP in str(kernel.explain())


def test_a_branch_that_only_the_threads_can_follow_carries_the_accumulator(launch):
    """The MMA warp cannot know whether the sums are still blank, so their zeros are written."""

    @T.prim_func
    def main(
        a: T.Tensor((128, 96), "float16"),
        b: T.Tensor((96, 64), "float16"),
        bumps: T.Tensor((3,), "int32"),
        c: T.Tensor((128, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 64), "float16")
            held, acc = T.alloc_shared((3,), "int32"), T.alloc_fragment((128, 64), "float32")
            for k in T.Parallel(3):
                held[k] = bumps[k] - 1
            T.clear(acc)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(a[0, k * 32], left)
                T.copy(b[k * 32, 0], right)
                if held[2 - k] >= 0:
                    for i, j in T.Parallel(128, 64):
                        acc[i, j] += 1
                T.gemm(left, right, acc)
            T.copy(acc, c)

    a, b, kernel = integers(128, 96), integers(96, 64), tw.compile(main, out_idx=[3])
    for bumps in np.int32([[1, 0, 0], [0, 1, 1]]):
        expected = np.float32(a) @ np.float32(b) + bumps.sum()
        np.testing.assert_array_equal(launch(kernel, a, b, bumps), expected)
    assert MMA_WARP in str(kernel.explain())


def test_accumulators_take_turns_in_columns_that_slots_would_not_fit(launch):
    @T.prim_func
    def main(
        a: T.Tensor((128, 64), "float16"),
        b: T.Tensor((64, 256), "float16"),
        c: T.Tensor((3, 128, 256), "float32"),
    ):
        with T.Kernel(1, threads=256):
            for n, width in list(enumerate((256, 192, 128))):
                left = T.alloc_shared((128, 32), "float16")
                right = T.alloc_shared((32, width), "float16")
                acc = T.alloc_fragment((128, width), "float32")
                T.clear(acc)
                for k in T.Pipelined(2, num_stages=2):
                    T.copy(a[0, k * 32], left)
                    T.copy(b[k * 32, 0], right)
                    T.gemm(left, right, acc)
                T.copy(acc, c[n, 0, 0])

    a, b, kernel = integers(128, 64), integers(64, 256), tw.compile(main)
    launch(kernel, a, b, c := np.zeros((3, 128, 256), np.float32))
    for found, width in zip(c, (256, 192, 128), strict=True):
        np.testing.assert_array_equal(found[:, :width], np.float32(a) @ np.float32(b[:, :width]))
    said = str(kernel.explain())
    assert "running ahead would take 576 columns" in said
    assert "issue the products" in said


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_a_mask_that_only_the_threads_can_read_does_not_bound_a_loop(launch, target):
    @T.prim_func
    def main(
        a: T.Tensor((128, 32), "float16"),
        b: T.Tensor((256, 32), "float16"),
        length: T.int32,
        c: T.Tensor((128, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((128, 32), "float16"), T.alloc_shared((64, 32), "float16")
            part, acc = [T.alloc_fragment((128, 64), "float32") for _ in range(2)]
            held = T.alloc_shared((128,), "int32")
            for i in T.Parallel(128):
                held[i] = length + i
            seen = held[100]
            T.copy(a, left)
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(b[k * 64, 0], right)
                T.gemm(left, right, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(128, 64):
                    acc[i, j] += T.if_then_else(k * 64 + j < seen, part[i, j], 0)
            T.copy(acc, c)

    a, b = integers(128, 32), integers(256, 32)
    parts = np.float32(a) @ np.float32(b).T * (np.arange(256) < 150)
    found = launch(tw.compile(main, out_idx=[3], target=target), a, b, 50)
    np.testing.assert_array_equal(found, parts.reshape(128, 4, 64).sum(1))
