"""Small kernels, and the stand-ins as fixtures."""

import numpy as np
import pytest

import tilewright.language as T

from . import stand_ins


@pytest.fixture
def axpy():
    """`out = a * x + y` on vectors of any length."""
    n = T.dynamic("n")

    @T.prim_func
    def axpy(
        a: T.float32,
        x: T.Tensor((n,), "float32"),
        y: T.Tensor((n,), "float32"),
        out: T.Tensor((n,), "float32"),
    ):
        with T.Kernel(T.ceildiv(n, 256), threads=64) as block:
            for i in T.Parallel(256):
                out[block * 256 + i] = a * x[block * 256 + i] + y[block * 256 + i]

    return axpy


@pytest.fixture
def matmul():
    """A product of any shape, which uses tensor maps and a persistent grid where it can."""
    m, n, k = T.dynamic("m"), T.dynamic("n"), T.dynamic("k")

    @T.prim_func
    def matmul(
        a: T.Tensor((m, k), "float16"),
        b: T.Tensor((k, n), "float16"),
        c: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(T.ceildiv(n, 32), T.ceildiv(m, 64), threads=128) as (x, y):
            a_tile = T.alloc_shared((64, 32), "float16")
            b_tile = T.alloc_shared((32, 32), "float16")
            acc = T.alloc_fragment((64, 32), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, 32), num_stages=2):
                T.copy(a[y * 64, step * 32], a_tile)
                T.copy(b[step * 32, x * 32], b_tile)
                T.gemm(a_tile, b_tile, acc)
            T.copy(acc, c[y * 64, x * 32])

    return matmul


@pytest.fixture
def ints():
    """Makes arrays of small integers, whose products and sums are exact."""
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: rng.integers(-3, 4, shape).astype(dtype)


@pytest.fixture
def fake_driver(monkeypatch):
    with stand_ins.installed(monkeypatch) as fake:
        yield fake


@pytest.fixture
def fake_cupy(fake_driver, monkeypatch):
    return stand_ins.cupy(fake_driver, monkeypatch)


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    if request.param == "real":
        return pytest.importorskip("cupy")
    return request.getfixturevalue("fake_cupy")
