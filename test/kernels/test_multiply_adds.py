"""Products that no tensor core takes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T

RANDOM = np.random.default_rng(0)


def product(m, n, k, threads, flips, dtypes):
    """Of `a` and `b` twice over, with sums that the first of two trips clears."""
    a_shape, b_shape = (k, m) if flips[0] else (m, k), (n, k) if flips[1] else (k, n)

    @T.prim_func
    def main(
        a: T.Tensor(a_shape, dtypes[0]),
        b: T.Tensor(b_shape, dtypes[1]),
        trips: T.int32,
        c: T.Tensor((m, n), dtypes[2]),
    ):
        with T.Kernel(1, threads=threads):
            left, right = T.alloc_shared(a_shape, dtypes[0]), T.alloc_shared(b_shape, dtypes[1])
            sums = T.alloc_fragment((m, n), dtypes[2])
            T.copy(a, left)
            T.copy(b, right)
            T.fill(sums, 7)
            for trip in T.serial(trips):
                T.gemm(left, right, sums, *flips, clear_accum=trip == 0)
            T.copy(sums, c)

    return tw.compile(main, -1), a_shape, b_shape


FLOATS = ("float32",) * 3


@pytest.mark.parametrize(
    ("m", "n", "k", "threads", "flips", "dtypes"),
    [
        (32, 64, 32, 128, (False, False), FLOATS),
        (64, 32, 32, 64, (True, True), FLOATS),
        (21, 10, 6, 96, (True, False), FLOATS),
        (3, 2, 5, 128, (False, True), FLOATS),
        (16, 24, 8, 32, (True, False), ("float64",) * 3),
        (12, 20, 12, 20, (False, True), ("float16",) * 3),
        (12, 20, 12, 7, (False, False), ("int8", "int8", "int32")),
    ],
)
def test_any_shape_on_any_threads(launch, m, n, k, threads, flips, dtypes):
    kernel, *shapes = product(m, n, k, threads, flips, dtypes)
    a, b = (RANDOM.integers(-3, 4, s).astype(t) for s, t in zip(shapes, dtypes, strict=False))
    expected = np.float64(a.T if flips[0] else a) @ (b.T if flips[1] else b)
    assert_array_equal(launch(kernel, a, b, 2), 2 * expected)
    assert "fused multiply-adds" in str(kernel.explain())


def test_code_and_registers_do_not_grow_with_the_depth():
    kernel = product(64, 128, 128, 128, (False, True), FLOATS)[0]
    ptx = kernel.get_kernel_source()
    assert kernel.resources.spill_bytes == 0
    assert ptx.count("fma.rn") == 16 * ptx.count("ld.shared") == 4 * 64
