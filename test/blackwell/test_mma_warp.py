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
