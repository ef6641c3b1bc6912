"""What shared memory holds from another buffer is unset. What the buffer itself got is not."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

SHAPE = (128, 256)


@pytest.mark.parametrize("way", ["sum", "atomic", "tile atomic", "copy"])
def test_buffer_that_is_read_before_its_first_write(way):
    @T.prim_func
    def main(clears: T.int32, x: T.Tensor(SHAPE, "float32"), y: T.Tensor(SHAPE, "float32")):
        with T.Kernel(1):
            early, late = T.alloc_shared(SHAPE, "float32"), T.alloc_shared(SHAPE, "float32")
            T.copy(x, early)
            for j in T.Parallel(256):
                y[0, j] = early[1, 255 - j]
            if clears > 0:
                T.clear(late[0, :])
            if way == "tile atomic":
                T.atomic_add(late[0, :], x[0, :])
            for j in T.Parallel(256):
                if way == "sum":
                    late[0, j] += x[0, j]
                elif way == "atomic":
                    T.atomic_add(late[0, j], x[0, j])
            T.copy(late[0, :], y[1, :])

    kernel, x = tw.compile(main), np.ones(SHAPE, np.float32)
    assert kernel.resources.shared_bytes < 2 * x.nbytes
    assert not tw.check(kernel, 1, x, x.copy()).findings
    report = tw.check(kernel, 0, x, x.copy())
    assert not report.ok
    assert "comes from late[0, " in report.findings[0].message


def test_shared_buffer_that_a_loop_allocates_is_one_buffer_for_all_trips(launch):
    @T.prim_func
    def main(y: T.Tensor((3, 128), "float32")):
        with T.Kernel(1):
            for k in T.serial(3):
                row = T.alloc_shared(128, "float32")
                for i in T.Parallel(128):
                    if i >= 32 * k:
                        row[i] = k
                T.copy(row, y[k, :])

    y = np.zeros((3, 128), np.float32)
    launch(main, y)
    np.testing.assert_array_equal(y, np.minimum.outer(np.arange(3), np.arange(128) // 32))


def test_conversions_that_share_bytes_around_a_loop_leave_nothing_over(launch):
    @T.prim_func
    def main(a: T.Tensor((64, 32), "float16"), trips: T.int32, y: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            acc = T.alloc_fragment((64, 32), "float32")
            owners = T.Fragment((64, 32), forward_thread_fn=lambda i, j: i + j // 2 % 2 * 64)
            T.annotate_layout({acc: owners})
            T.copy(a, left)
            T.copy(a[:32, :], right)
            T.gemm(left, right, acc, clear_accum=True)
            for _ in T.serial(trips):
                T.gemm(left, right, acc)
            T.copy(acc, y)

    a = np.random.default_rng(0).integers(-3, 4, (64, 32)).astype(np.float16)
    kernel = tw.compile(main, out_idx=[-1], target="sm_80")
    np.testing.assert_array_equal(launch(kernel, a, 2), 3 * (np.float32(a) @ np.float32(a[:32])))
