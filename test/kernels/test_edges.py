"""Indices at and past the edge of a buffer on the chip."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

ALLOCATORS = [T.alloc_fragment, T.alloc_local, T.alloc_shared]


def with_buffer(statements, allocate, size):
    @T.prim_func
    def main(x: T.Tensor((size,), "float32"), out: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=128):
            held = allocate((size,), "float32")
            T.copy(x, held)
            statements(held, out, size)

    return tw.compile(main, out_idx=1)


@T.macro
def by_choice(held, out, size):
    for i in T.Parallel(1024):
        out[i] = held[i] if i < size else 0.0


@T.macro
def by_if_then_else(held, out, size):
    for i in T.Parallel(1024):
        out[i] = T.if_then_else(i < size, held[i], 0.0)


@T.macro
def by_short_circuit(held, out, size):
    for i in T.Parallel(1024):
        out[i] = i + 1 if i < size and held[i] > 0 else 0


@T.macro
def by_break(held, out, size):
    T.clear(out)
    if T.get_thread_binding() == 0:
        for i in T.serial(1024):
            if i == size:
                break
            out[i] = held[i]


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize("allocate", ALLOCATORS)
@pytest.mark.parametrize("statements", [by_choice, by_if_then_else, by_short_circuit, by_break])
def test_a_guarded_read_stays_inside(launch, statements, allocate, size):
    x = np.arange(1, size + 1, dtype=np.float32)
    out = launch(with_buffer(statements, allocate, size), x)
    np.testing.assert_array_equal(out, np.pad(x, (0, 1024 - size)))


@T.macro
def long_loop(held, out, size):
    for i in T.Parallel(64):
        held[i] = out[i]


@T.macro
def previous_element(held, out, size):
    for i in T.serial(size):
        out[i] = held[i - 1]


@T.macro
def one_for_each_thread(held, out, size):
    out[T.get_thread_binding()] = held[T.get_thread_binding()]


@T.macro
def one_window_too_many(held, out, size):
    for k in T.serial(3):
        T.copy(held[k * 4 : k * 4 + 4], out[k * 4 : k * 4 + 4])


@pytest.mark.parametrize("allocate", ALLOCATORS)
@pytest.mark.parametrize(
    ("statements", "index"),
    [
        (long_loop, 63),
        (previous_element, -1),
        (one_for_each_thread, 127),
        (one_window_too_many, 11),
    ],
)
def test_a_certain_overrun_is_refused(statements, index, allocate):
    cause = rf"test_edges.py:\d+:\d+: error: an index of `held` reaches {index}, outside a dim"
    with pytest.raises(tw.CompileError, match=cause):
        with_buffer(statements, allocate, 8)


@pytest.mark.parametrize("shift", [-5, 0])
def test_a_store_may_start_before_its_tensor(launch, shift):
    @T.prim_func
    def main(x: T.Tensor((64, 64), "float16"), shift: T.int32, y: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            T.copy(x, tile)
            T.copy(tile, y[shift, 0])

    x, y = np.arange(4096).reshape(64, 64).astype("float16"), np.zeros((64, 64), "float16")
    launch(main, x, shift, y)
    np.testing.assert_array_equal(y, np.pad(x[-shift:], ((0, -shift), (0, 0))))


def test_each_global_store_fills_whole_sectors(launch):
    @T.prim_func
    def main(x: T.Tensor((8, 512), "int8"), y: T.Tensor((8, 512), "int32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((8, 512), "int32")
            T.copy(x, tile)
            T.copy(tile, y)

    kernel, x = tw.compile(main, out_idx=1), np.arange(4096).reshape(8, 512).astype("int8")
    np.testing.assert_array_equal(launch(kernel, x), x)
    assert "threads = [128: d1*4]" in kernel.mlir("scheduled")
