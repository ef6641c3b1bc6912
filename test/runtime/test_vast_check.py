"""`tw.check` on some blocks of tensors that are too large to copy."""

import numpy as np

import tilewright as tw
import tilewright.language as T


def test_copies_of_vast_arrays_have_their_contents_and_their_overlaps():
    @T.prim_func
    def main(x: T.Tensor((2**20, 256), "int8"), y: T.Tensor((2**20, 256), "int8")):
        with T.Kernel(2**20, threads=1) as row:
            y[row, 1] = x[row, 0] + 1
            assert x[row, 1] == 8

    x = np.zeros((2**20, 256), np.int8)
    x[[3, -1], 0] = 7
    assert tw.check(main, x, x, blocks=[3, 2**20 - 1]).ok
    assert not tw.check(main, x, x, blocks=[4]).ok
    assert x[3, 1] == 0
