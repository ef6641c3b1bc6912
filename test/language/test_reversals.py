"""Run-time indices below zero: a halo reads zeros, and a reversal is refused."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T


@pytest.mark.parametrize("way", ["read", "write", "row", "thread", "block", "halved"])
def test_index_that_only_falls_below_zero_is_refused(way):
    @T.prim_func
    def main(x: T.Tensor((T.dynamic("n"), 8), "float32"), y: T.Tensor((8, 8), "float32")):
        with T.Kernel(2, threads=32) as block:
            for i in T.serial(x.shape[0]):
                if way == "read":
                    y[i, 0] = x[-1 - i, 0]
                elif way == "write":
                    y[0, -(i + 1)] = x[i, 0]
                elif way == "row":
                    T.copy(x[-1 - i, :], y[i, :])
                elif way == "thread":
                    y[i, T.get_thread_binding()] = x[i, -1 - T.get_thread_binding()]
            for j in T.Parallel(4):
                if way == "block":
                    y[0, block * 4 + j] = x[0, -1 - (block * 4 + j)]
                elif way == "halved":
                    y[block, j] = x[0, -1 - j // 2]

    with pytest.raises(tw.CompileError, match="falls from -1") as caught:
        tw.compile(main)
    assert "n - 1 - i" in str(caught.value)
    assert "test_reversals.py" in str(caught.value)


@pytest.mark.parametrize("size", [1, 2, 8])
def test_halos_read_zeros(size, launch):
    @T.prim_func
    def main(x: T.Tensor(size, "float32"), y: T.Tensor((4, size), "float32")):
        with T.Kernel(1, threads=32) as block:
            for i in T.Parallel(size):
                y[0, i] = x[i - 1]
                y[1, i] = x[block * size - 1 - i]
                y[2, i] = x[size - 1 - i]
                y[3, i] = 0
                for tap in T.unroll(3):
                    y[3, i] += x[i - 1 - tap] + x[tap - 3 - i]

    x, y = np.arange(1, size + 1, dtype=np.float32), np.ones((4, size), np.float32)
    launch(main, x, y)
    sums = [x[max(i - 3, 0) : i].sum() for i in range(size)]
    np.testing.assert_array_equal(y, [[0, *x[:-1]], [0] * size, x[::-1], sums])
