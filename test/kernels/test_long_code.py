"""Long straight-line code is cut into runs that LLVM takes one at a time."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T


@pytest.mark.parametrize(("rows", "cuts"), [(512, 0), (640, 2)])
def test_only_very_many_stores_are_cut_into_runs(rows, cuts):
    @T.prim_func
    def main(y: T.Tensor((rows * 128,), "int32")):
        with T.Kernel(1):
            for group in list(range(rows // 128)):
                for i in T.Parallel(128 * 128):
                    y[i * (rows // 128) + group] = i

    assert tw.compile(main).mlir("threads").count('"", "~{memory}"') == cuts


def test_one_thread_can_fill_a_large_buffer():
    @T.prim_func
    def main(y: T.Tensor((2048,), "int32")):
        with T.Kernel(1):
            tile = T.alloc_shared(2048, "int32")
            if T.get_thread_binding() == 0:
                T.fill(tile, 1)
            T.copy(tile, y)

    assert tw.compile(main).resources.local_bytes == 0


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("rounds", [10, 100])
def test_only_a_very_deep_expression_is_hidden_from_llvm(launch, rounds, dtype):
    def mixed(x, least, greatest):
        value = x
        for _ in range(rounds):
            value = greatest(least(value, 700) * x + x, least(value, 900) - x)
        return value

    @T.prim_func
    def main(x: T.Tensor((32,), dtype)):
        with T.Kernel(1, threads=32):
            x[T.get_thread_binding()] = mixed(x[T.get_thread_binding()], T.min, T.max)

    kernel, x = tw.compile(main), np.arange(-16, 16, dtype=dtype)
    assert ("llvm.inline_asm" in kernel.mlir("threads")) == (rounds == 100)
    want = mixed(x, np.minimum, np.maximum)
    launch(main, x)
    assert_array_equal(x, want)
