"""Tensors at addresses that a kernel reads, and barriers for the whole grid."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T


@T.prim_func
def chain(tensors: T.Tensor(3, T.ptr), rows: T.Tensor(3, "int32")):
    with T.Kernel(1, threads=32):
        tile = T.alloc_shared((4, 8), "float32")
        for k in T.Pipelined(2, num_stages=2):
            T.copy(T.make_tensor(tensors[k], (rows[k], 8))[0, 0], tile)
            target = T.make_tensor(tensors[k + 1], (rows[k + 1], 8), "float32", strides=(8, 1))
            for i, j in T.Parallel(4, 8):
                target[i, j] = tile[i, 7 - j] + 1


@pytest.fixture
def on_the_host(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")
    rows = np.int32([3, 4, 2])
    arrays = [np.arange(count * 8, dtype=np.float32).reshape(count, 8) for count in rows]
    return arrays, np.int64([array.ctypes.data for array in arrays]), rows


def test_each_trip_reads_what_the_last_one_wrote(launch, on_the_host):
    (first, second, third), *table = on_the_host
    launch(chain, *table)
    assert_array_equal(second, np.pad(first, [(0, 1), (0, 0)])[:, ::-1] + 1)
    assert_array_equal(third, first[:2] + 2)


def test_a_check_changes_nothing_and_a_stray_address_is_a_finding(on_the_host):
    arrays, tensors, rows = on_the_host
    assert tw.check(chain, tensors, rows).ok
    assert_array_equal(arrays[1].ravel(), np.arange(32))
    tensors[1] = 4096
    assert {each.kind for each in tw.check(chain, tensors, rows).findings} == {"out-of-bounds"}


def test_a_tensor_at_the_address_of_an_element(launch):
    @T.prim_func
    def main(x: T.Tensor(16, "int32")):
        with T.Kernel(1, threads=32):
            T.fill(T.make_tensor_from_addr(T.address_of(x[3]), (2, 3), "int32"), 7)
            for i in T.Parallel(16):
                x[i] += 1

    launch(main, x := np.zeros(16, np.int32))
    assert x.tolist() == [1] * 3 + [8] * 6 + [1] * 7


def test_an_argument_is_written_through_its_address(launch):
    @T.prim_func
    def main(x: T.Tensor(8, "int32"), y: T.Tensor(8, "int32")):
        with T.Kernel(1, threads=32):
            source = T.make_tensor(T.address_of(x[0]), 8, "int32")
            T.copy(source, T.make_tensor(T.address_of(y[0]), 8, "int32"))

    kernel, y = tw.compile(main), np.zeros(8, np.int32)
    launch(kernel, np.arange(8, dtype=np.int32), y)
    assert y.tolist() == list(range(8)) and kernel.written & {"x", "y"} == {"y"}


def test_an_address_left_for_another_kernel_counts_as_a_write():
    @T.prim_func
    def main(x: T.Tensor(8, "int32"), y: T.Tensor(8, "int32"), table: T.Tensor(1, "int64")):
        with T.Kernel(1, threads=1):
            table[0] = T.address_of(y[0])
        with T.Kernel(1, threads=32):
            T.copy(x, T.make_tensor(table[0], 8, "int32"))

    assert tw.compile(main).written & {"x", "y"} == {"y"}


@pytest.mark.parametrize("grain", [3, 4])
def test_rows_of_whole_vectors_are_stored_as_such(launch, grain):
    @T.prim_func
    def main(x: T.Tensor(256, "int32"), count: T.int32):
        with T.Kernel(1, threads=32):
            rows = T.make_tensor(T.address_of(x[grain]), (2, count * grain), "int32")
            for i, j in T.Parallel(2, 64):
                rows[i, j] = 7

    kernel, x = tw.compile(main), np.zeros(256, np.int32)
    launch(kernel, x, 5)
    assert x.tolist() == [0] * grain + [7] * 10 * grain + [0] * (256 - 11 * grain)
    assert ("st.global.v4" in kernel.get_kernel_source()) == (grain == 4)


def test_blocks_exchange_rows_at_barriers(launch):
    @T.prim_func
    def main(x: T.Tensor((3, 2, 64), "int32")):
        with T.Kernel(3, threads=64) as block:
            for k in range(4):
                for i in T.Parallel(64):
                    x[block, (k + 1) % 2, i] = x[(block + 1) % 3, k % 2, 63 - i] + 1
                T.sync_grid()

    kernel, x = tw.compile(main), np.arange(384, dtype=np.int32).reshape(3, 2, 64)
    for _ in range(2):
        expected = np.roll(x[:, 0], -4, 0) + 4
        launch(kernel, x)
        assert_array_equal(x[:, 0], expected)
