"""Tensors whose contiguous dimension is not their last."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T


def doubling(way):
    rows, columns, step = T.dynamic("rows, columns, step")

    @T.prim_func
    def main(
        x: T.StridedTensor((rows, columns), (1, step), "float16"),
        out: T.StridedTensor((rows, columns), (1, step), "float16"),
    ):
        with T.Kernel(T.ceildiv(rows, 64), threads=128) as block:
            kept = (T.alloc_fragment if way == "fragment" else T.alloc_shared)((64, 32), "float16")
            for part in T.Pipelined(T.ceildiv(columns, 32), num_stages=2 * (way == "fetch")):
                if way == "loop":
                    for i, j in T.Parallel(64, 32):
                        at = block * 64 + i, part * 32 + j
                        out[at] = x[at] * 2
                else:
                    T.copy(x[block * 64, part * 32], kept)
                    for i, j in T.Parallel(64, 32):
                        kept[i, j] *= 2
                    T.copy(kept, out[block * 64, part * 32])

    return tw.compile(main)


@pytest.mark.parametrize("way", ["loop", "fragment", "shared", "fetch"])
def test_columns_move_as_whole_vectors(launch, way):
    kernel = doubling(way)
    for rows in (72, 69):
        x = (np.arange(75 * 80) % 999).astype(np.float16).reshape(75, 80)
        out = np.zeros_like(x)
        args = x.T[:rows], out.T[:rows]
        launch(kernel, *args)
        assert_array_equal(out, np.where(np.arange(80) < rows, x * 2, 0))
        accesses = re.findall(r"(?:ld|st)\.global\S*", kernel.variant_for(*args).ptx)
        assert {".v4." in each for each in accesses} == {rows == 72}
