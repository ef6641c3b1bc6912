"""`warm_up`, and the switch that forbids compiling."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T
from tilewright.runtime import permission, ptxas, routes, variant

N = T.dynamic("n")
VECTOR = T.Tensor((N,), "float32")


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))


def scaled(x, factor: T.float32, offset=0):
    size = T.const("size")
    x: T.Tensor((size,), "float32")
    out = T.empty((size,), "float32")
    with T.Kernel(1, threads=32):
        for i in T.Parallel(size):
            out[i] = x[i] * factor + offset
    return out


def test_every_size_then_runs_with_no_compile_and_no_python(cupy, ints, monkeypatch):
    function, weight = tw.jit(scaled), cupy.asarray(ints(40))

    def layer(x):
        return tw.ops.rms_norm(x, weight, eps=0.0), function(weight, 2.0, offset=1)

    rows = T.Tensor((T.dynamic("rows"), 40), "float32")
    layer(cupy.asarray(ints(1, 40)))
    tw.warm_up(layer, rows, ranges={"rows": range(1, 100_000)})
    assert tw.warm_up(function, VECTOR, 1.0, ranges={"n": [4, 8, 4]}) == 2
    assert tw.warm_up(function, VECTOR, 1.0, ranges={"n": [4, 8]}) == 0
    monkeypatch.setattr(routes, "record", None)
    with tw.forbid_compiling():
        for size in (4, 8):
            assert_array_equal(function(cupy.asarray(x := ints(size)), 3.0).get(), 3 * x)
        for count in (1, 2, 77):
            normed, _ = layer(cupy.asarray(np.ones((count, 40), "f4")))
            np.testing.assert_allclose(normed.get(), np.tile(weight.get(), (count, 1)), 1e-5)


def test_it_launches_nothing(fake_driver, fake_cupy, axpy):
    kernel, x = tw.compile(axpy), fake_cupy.asarray(np.ones(8, "f4"))
    tw.warm_up(kernel, 1.0, x, x, x)
    tw.warm_up(kernel, 1.0, VECTOR, VECTOR, VECTOR, ranges={"n": range(1, 9)})
    assert "cuModuleLoadData" in fake_driver.calls and "cuLaunchKernelEx" not in fake_driver.calls
    assert len(kernel.variants) == 3  # The usual one, and those for overlaps and for ragged sizes.


def test_a_forbidden_compile_names_its_call(ints, monkeypatch):
    function = tw.jit(scaled)
    function(ints(4), 1.0).sum()
    with tw.forbid_compiling():
        assert_array_equal(function(x := ints(4), 2.0), 2 * x)
        with pytest.raises(tw.CompileError, match=r"scaled\(float32\[6\], 2.0, offset=1\) needs a"):
            function(ints(6), 2.0, offset=1)
        with pytest.raises(tw.CompileError, match=r"quantize_fp8\(float32\[3, 3000\]\) needs a"):
            tw.ops.quantize_fp8(ints(3, 3000))
        with pytest.raises(tw.CompileError, match="scaled_kernel needs a kernel"):
            function.compile(size=7)
        with pytest.raises(tw.CompileError, match="compiling is forbidden"):
            tw.warm_up(function, VECTOR, 1.0, ranges={"n": [9]})
    monkeypatch.setenv("TILEWRIGHT_FORBID_COMPILING", "1")
    with pytest.raises(tw.CompileError, match="compiling is forbidden"):
        function(ints(6), 2.0)
    with tw.allow_compiling():
        function(ints(6), 2.0)


def test_what_another_process_warmed_up_loads_from_the_cache(ints):
    def factory(size):
        @T.prim_func
        def fill(out: T.Tensor((size,), "int32")):
            with T.Kernel(1, threads=32):
                T.fill(out, size)

        return fill

    assert tw.warm_up(tw.jit(factory), N, ranges={"n": [3, 5]}) == 2
    with tw.forbid_compiling():
        fresh, out = tw.jit(factory), np.zeros(5, "i4")
        assert tw.warm_up(fresh, N, ranges={"n": [3, 5]}) == 0
        fresh(5)(out)
    assert out.tolist() == [5] * 5


@pytest.mark.parametrize(
    "ranges, message",
    [
        ({"m": range(4)}, "`ranges` has 'm', which no argument has; their sizes are n"),
        ({"n": range(0)}, "must be a `range` or a list that is not empty"),
        ({"n": (1, 64)}, "must be a `range` or a list"),
        ({"n": 4}, "must be a `range` or a list"),
        ({"n": [1.5]}, "a size is an integer"),
        ({"n": range(-1, 4)}, "a size is an integer"),
        ({"n": range(2**39)}, "the most is 4,194,304"),
        ({"n": range(2**70)}, "a size is an integer"),
        ([4], "must be a dictionary"),
    ],
)
def test_wrong_ranges(ranges, message):
    with pytest.raises(tw.LaunchError, match=message):
        tw.warm_up(tw.ops.softmax, VECTOR, ranges=ranges)


def test_arguments_that_no_size_suits_are_refused():
    a, b = T.Tensor((N, 64), "float16"), T.Tensor((32, 64), "float16")
    with pytest.raises(tw.LaunchError, match=r"matmul cannot take `b`: its shape is \(32, 64\)"):
        tw.warm_up(tw.ops.matmul, a, b, ranges={"n": range(1, 5000)})


def test_a_function_that_needs_elements_is_refused():
    with pytest.raises(tw.LaunchError, match="computes with an array outside Tilewright's"):
        tw.warm_up(lambda x: tw.ops.softmax(x + 1), VECTOR)


def test_a_worker_s_compile_leaves_the_switch_of_other_threads_alone(monkeypatch, axpy):
    """The autotuner's executor may be a pool of threads."""
    usual, seen = tw.compile(axpy).variants[0], []

    def assemble(*args):
        seen.append(permission.is_forbidden())
        return permission.require()

    monkeypatch.setattr(ptxas, "assemble", assemble)
    with tw.forbid_compiling():
        variant.assembled(usual.job, usual.machine, use_cache=True)
    assert seen == [True]
