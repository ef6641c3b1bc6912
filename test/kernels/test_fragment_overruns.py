"""Indices outside a fragment that stays in registers, or is staged a piece at a time."""

import numpy as np

import tilewright as tw
import tilewright.language as T


def test_window_that_stays_in_registers():
    @T.prim_func
    def main(at: T.int32, x: T.Tensor((64, 64), "float32"), y: T.Tensor((32, 64), "float32")):
        with T.Kernel(1):
            whole = T.alloc_fragment((64, 64), "float32")
            T.copy(x, whole)
            T.copy(whole[at : at + 32, :], y)

    kernel, x = tw.compile(main), np.ones((64, 64), np.float32)
    assert kernel.resources.local_bytes == kernel.resources.shared_bytes == 0
    assert not tw.check(kernel, 32, x, x[:32].copy()).findings
    assert "whole[64, 63] is outside whole" in str(tw.check(kernel, 33, x, x[:32].copy()))


def test_fragment_that_is_staged_in_pieces():
    @T.prim_func
    def main(at: T.int32, x: T.Tensor((256, 256), "float32"), y: T.Tensor((8, 8), "float32")):
        with T.Kernel(1, threads=512):
            large = T.alloc_fragment((256, 256), "float32")
            T.copy(x, large)
            for i, j in T.Parallel(8, 8):
                y[i, j] = large[j * at, i]

    kernel, x = tw.compile(main), np.ones((256, 256), np.float32)
    assert not tw.check(kernel, 36, x, np.zeros((8, 8), np.float32)).findings
    assert "large[259, 0] is outside" in str(tw.check(kernel, 37, x, np.zeros((8, 8), np.float32)))
