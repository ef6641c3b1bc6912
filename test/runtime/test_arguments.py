"""What a call accepts, what it refuses, and which variant it gets."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T

X = np.zeros(8, np.float32)
FROZEN = np.broadcast_to(X, 8)
ASKEW = np.zeros(33, np.uint8)[1:].view(np.float32)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((1.0, X, X), "axpy takes 4 arguments (a, x, y, out), and was given 3"),
        (("1", X, X, X), "`a`: it must be a number, and is of type str"),
        ((10**400, X, X, X), "`a`: int too large"),
        ((1.0, [0.0] * 8, X, X), "`x`: it must be an array, and is of type list"),
        ((1.0, None, X, X), "`x`: it is None, and the kernel uses it"),
        ((1.0, X, X.astype("f8"), X), "`y`: its elements are float64, and must be float32"),
        ((1.0, X, X.astype(">f4"), X), "`y`: its elements are >f4"),
        ((1.0, X, X.reshape(2, 4), X), "`y`: its shape is (2, 4), and must be (n,)"),
        ((1.0, X, X[:4], X), "must be (n,) = (8,), since n is dimension 0 of `x`"),
        ((1.0, X[::-1], X, X), "`x`: its strides are (-1,), and must be (1,); pass a contiguous"),
        ((1.0, np.zeros(8, "f4,u1")["f0"], X, X), "`x`: its strides of (5,) bytes are not whole"),
        ((1.0, ASKEW, X, X), "`x`: its address is not a multiple of 4 bytes"),
        ((1.0, X, X, FROZEN), "`out`: it is read-only"),
    ],
)
def test_wrong_arguments_are_named_before_anything_runs(axpy, args, message):
    with tw.sim.recording() as reports, pytest.raises(tw.LaunchError) as error:
        tw.compile(axpy)(*args)
    assert message in str(error.value)
    assert not reports


def test_read_only_and_empty_arguments(launch, axpy):
    kernel = tw.compile(axpy, out_idx=-1)
    assert_array_equal(launch(kernel, 1, FROZEN, X + 2), X + 2)
    assert launch(kernel, 1, X[:0], X[:0]).shape == (0,)
    assert len(kernel.variants) == 1


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        ("bool", True, 2),
        ("int8", -128, 128),
        ("uint16", np.int64(65535), -1),
        ("int32", 7, 7.0),
        ("uint64", 2**64 - 1, 2**64),
        ("float16", 0.1, None),
        ("bfloat16", ml_dtypes.bfloat16(1.5), 1j),
        ("float64", 0.1, X),
    ],
)
def test_scalars(launch, dtype, good, bad):
    @T.prim_func
    def store(value: T.dtype(dtype), out: T.Tensor((1,), dtype)):
        with T.Kernel(1, threads=1):
            out[0] = value

    kernel = tw.compile(store, out_idx=1)
    assert launch(kernel, good)[0] == np.array(good, dtype)
    with pytest.raises(tw.LaunchError, match="cannot take `value`"):
        kernel(bad)


def test_dynamic_strides(launch, ints):
    rows, columns, down, across = map(T.dynamic, ("rows", "columns", "down", "across"))

    @T.prim_func
    def gather(
        x: T.StridedTensor((rows, columns), (down, across), "float32"),
        out: T.Tensor((rows, columns), "float32"),
    ):
        with T.Kernel(1, threads=32):
            T.copy(x[0:8, 0:8], out[0:8, 0:8])

    kernel, x = tw.compile(gather, out_idx=-1), ints(8, 8)
    for view in (x, x.T, x[::2, 1::3], x[::-1, ::-1], x[:1], np.broadcast_to(x[0], (5, 8))):
        assert_array_equal(launch(kernel, view), view)


def test_sizes_that_cannot_be_used():
    n, m = T.dynamic("n"), T.dynamic("m")

    @T.prim_func
    def shrink(by: T.int32, x: T.Tensor((n, m), "int8"), out: T.Tensor((n - 2,), "int8")):
        with T.Kernel(1, n // by, threads=32):
            out[0] = x[0, 0] + m

    kernel = tw.compile(shrink, out_idx=-1)
    for by, shape, message in [
        (1, (1, 1), r"`out`: its shape would be \(-1,\)"),
        (0, (4, 1), "n // by: it divides by zero"),
        (-1, (4, 1), "axis 1 of its grid is n // by = -4, and must be 0 to 65535"),
        (1, (65536, 1), "axis 1 of its grid is n // by = 65536"),
    ]:
        with pytest.raises(tw.LaunchError, match=message):
            kernel(by, np.zeros(shape, np.int8))


def test_an_overlap_gets_a_variant_that_keeps_the_order(launch, ints):
    @T.prim_func
    def shift(x: T.Tensor((8, 64), "float32"), out: T.Tensor((8, 64), "float32")):
        with T.Kernel(1, threads=128):
            row = T.alloc_shared((64,), "float32")
            for step in T.Pipelined(8, num_stages=3):
                T.copy(x[step, :], row)
                for i in T.Parallel(64):
                    out[step, i] = row[i] + 1

    kernel, whole = tw.compile(shift), ints(16, 64)
    launch(kernel, whole[:8], whole[8:])
    assert len(kernel.variants) == 1
    launch(kernel, whole[:8], whole[1:9])
    assert_array_equal(whole[:9], whole[0] + np.arange(9)[:, None])
    assert len(kernel.variants) == 2


def test_ragged_rows_get_a_variant_without_their_tensor_maps(launch, matmul, ints):
    kernel, a, b = tw.compile(matmul, out_idx=-1), ints(9, 20, dtype="f2"), ints(20, 8, dtype="f2")
    assert_array_equal(launch(kernel, a, b), a.astype("f4") @ b)
    assert "aligned to 16 bytes: b, c;" in str(kernel.explain(a, b))


def test_an_explicit_tma_copy_lists_what_is_wrong_with_its_argument():
    n = T.dynamic("n")

    @T.prim_func
    def fetch(x: T.Tensor((8, n), "float32"), out: T.Tensor((8, 32), "float32")):
        with T.Kernel(1, threads=32):
            tile, ready = T.alloc_shared((8, 32), "float32"), T.alloc_barrier(32)
            T.tma_copy(x[0:8, 0:32], tile, barrier=ready)
            T.barrier_arrive(ready)
            T.barrier_wait(ready, 0)
            T.copy(tile, out)

    with pytest.raises(tw.LaunchError) as error:
        tw.compile(fetch, out_idx=-1)(np.zeros(265, "f4")[1:].reshape(8, 33))
    assert "`x`: its address is 4 past a multiple of 16 bytes" in str(error.value)
    assert "`x`: its innermost size is 132 bytes, not a multiple of 16" in str(error.value)
    assert "T.tma_copy(x[0:8, 0:32]" in str(error.value)


class Exporter:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def test_any_dlpack_producer(launch, axpy, ints):
    x, out = ints(8), ints(8)
    launch(axpy, 2.0, Exporter(x), Exporter(FROZEN), Exporter(out))
    assert_array_equal(out, 2 * x)
    with pytest.raises(tw.LaunchError, match="`out`: it is read-only"):
        tw.compile(axpy)(2.0, x, x, Exporter(FROZEN))
    with pytest.raises(tw.LaunchError, match="`out`: Exporter offers no way to make new arrays"):
        tw.compile(axpy, out_idx=-1)(2.0, Exporter(x), x)


def test_a_size_is_solved_from_an_expression(launch):
    m, n, k = T.dynamic("m, n, k")

    @T.prim_func
    def sizes(
        x: T.Tensor((m * n, 9 - k), "int8"),
        starts: T.Tensor((4 * (m + 1) - 2,), "int8"),
        out: T.Tensor((n,), "int32"),
    ):
        with T.Kernel(n, threads=1) as block:
            out[block] = m * 100 + n * 10 + k

    kernel, x = tw.compile(sizes, out_idx=-1), np.zeros((6, 5), np.int8)
    assert launch(kernel, x, np.zeros(10, np.int8)).tolist() == [234] * 3
    assert launch(kernel, x, np.zeros(14, np.int8)).tolist() == [324] * 2
    for length, message in [
        (11, r"`starts`: its shape is \(11,\), and must be .* = \(10,\)"),
        (18, r"`x`: its shape is \(6, 5\), and must be \(m \* n, 9 - k\) = \(4, 5\)"),
        (2, "no size or stride of an argument gives n"),
    ]:
        with pytest.raises(tw.LaunchError, match=message):
            kernel(x, np.zeros(length, np.int8))


@pytest.mark.parametrize(("places", "count"), [(-1, 1.0), (1, np.nan), (1, np.inf)])
def test_a_grid_that_is_no_number(places, count):
    @T.prim_func
    def idle(places: T.int32, count: T.float32):
        with T.Kernel(1 << places, T.int32(count)):
            pass

    with pytest.raises(tw.LaunchError, match="idle cannot compute the size"):
        tw.compile(idle)(places, count)


def test_an_output_that_cannot_be_allocated():
    @T.prim_func
    def vast(x: T.Tensor(1), out: T.Tensor((2**31 - 1,) * 2)):
        with T.Kernel(1):
            out[0, 0] = x[0]

    with pytest.raises(tw.LaunchError, match="vast cannot take `out`: array is too big"):
        tw.compile(vast, out_idx=1)(X[:1])
