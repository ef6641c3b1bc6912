"""None for tensors that a kernel never touches, and tensors that each call clears."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

n, m = T.dynamic("n, m")


def biased(use):
    @T.prim_func
    def main(
        bias: T.Tensor((m,), "float32"),
        x: T.Tensor((n,), "float32"),
        flag: T.Tensor((), "int32"),
        out: T.Tensor((m if use == "shape" else n,), "float32"),
    ):
        with T.Kernel(m if use == "grid" else 1, threads=32):
            for i in T.Parallel(n):
                dead = bias[i]  # noqa: F841
                out[i] = x[i] + (bias[i] if use == "values" else m if use == "size" else 0)

    return tw.compile(main, out_idx=-1)


def test_none_for_a_tensor_whose_only_load_is_dead(launch, ints):
    kernel, x = biased(None), ints(5)
    assert launch(kernel, None, x, None).tolist() == x.tolist()
    assert tw.check(kernel, None, x, None).ok
    with pytest.raises(tw.LaunchError, match="`bias`: its elements are int32"):
        kernel(ints(3, dtype="i4"), x, None)


@pytest.mark.parametrize("use", ["values", "size", "grid", "shape"])
def test_none_for_a_tensor_that_is_needed(ints, use):
    reason = "the kernel uses it" if use == "values" else "no other argument gives the size m"
    with pytest.raises(tw.LaunchError, match=f"cannot take `bias`: it is None, and {reason}"):
        biased(use)(None, ints(5), None)


def test_repeated_calls_with_and_without_none(cupy, ints):
    kernel = biased(None)
    for bias in (None, cupy.asarray(ints(3))) * 2:
        x = ints(5)
        assert kernel(bias, cupy.asarray(x), None).get().tolist() == x.tolist()
    with pytest.raises(tw.LaunchError, match="`x`: it is None"):
        kernel(None, None, None)


def histogram(values: T.Tensor((n,), "int32"), bins: T.int32):
    counts, nothing = T.zeros(bins, "int32"), T.zeros((0, 3), dtype="float16")
    untouched, scratch = T.zeros(3, 2), T.zeros((1,), T.int32)
    with T.Kernel(n, threads=1) as i:
        T.atomic_add(counts[values[i]], 1 + scratch[0])
    return counts, nothing, untouched


def test_zeros_come_back_from_a_gpu_though_no_kernel_writes_them(fake_driver):
    untouched = tw.jit(histogram)(np.array([3, 0, 3], np.int32), 5)[2]
    assert untouched.tolist() == [[0, 0]] * 3
    assert fake_driver.calls.count("cuMemcpyDtoH") == 3


def test_zeros_in_the_simulator(launch):
    values = np.array([3, 0, 3], np.int32)
    results = launch(tw.jit(histogram), values, 5)
    assert [each.tolist() for each in results] == [[1, 0, 0, 2, 0], [], [[0, 0]] * 3]
    assert not tw.check(tw.jit(histogram), values, 5).findings


@pytest.mark.parametrize("values", [[3, 0, 3], []])
def test_zeros_are_cleared_at_every_launch(cupy, values):
    function, expected = tw.jit(histogram), [values.count(value) for value in range(5)]
    moved = cupy.asarray(np.array(values, np.int32))
    for _ in range(3):
        assert function(moved, 5)[0].get().tolist() == expected
    with function.compile().repeated(moved, 5) as call:
        call.run()
        call.run()
    assert call.made["counts"].get().tolist() == expected


def test_zeros_are_cleared_on_the_current_stream(fake_driver, fake_cupy):
    fake_cupy.state.stream = 7
    tw.jit(histogram)(fake_cupy.asarray(np.zeros(1, np.int32)), 5)
    assert fake_driver.streams == [7] * 4
