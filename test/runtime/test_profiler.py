"""The profiler and the helpers that TileLang's scripts call around a kernel."""

import itertools
import sys
import time

import numpy as np
import pytest
from tilewright.carver.arch import driver
from tilewright.utils.tensor import get_tensor_supply, torch_assert_close

import tilewright as tw
import tilewright.language as T
from tilewright.runtime.supply import supply

Supply = tw.TensorSupplyType
INF, NAN = np.inf, np.nan


@T.prim_func
def square(x: T.Tensor((64, 64), "float16"), counts: T.Tensor((64, 64), "uint8")):
    with T.Kernel(1, threads=128):
        for i, j in T.Parallel(64, 64):
            x[i, j] *= x[i, j] + counts[i, j]


@pytest.fixture(params=["numpy", "torch"])
def framework(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.delitem(sys.modules, "torch", raising=False)
    return pytest.importorskip(request.param)


@pytest.mark.parametrize(
    ("kind", "mean", "deviation", "counts"),
    [
        (Supply.Integer, 0, 2**0.5, {0, 1, 2}),
        (Supply.Auto, 0, 3**-0.5, {0, 1, 2}),
        (Supply.Normal, -1, 1, {0, 1, 2}),
        (Supply.Randn, 0, 1, {0, 1, 2}),
        (Supply.Zero, 0, 0, {0}),
        (Supply.One, 1, 0, {1}),
    ],
)
def test_made_up_arguments(framework, kind, mean, deviation, counts):
    tw.testing.set_random_seed(0)
    x, integers = supply(square.program, kind, {})
    assert x.dtype == framework.float16
    values = np.array(x.tolist())
    assert [values.mean(), values.std()] == pytest.approx([mean, deviation], abs=0.1)
    assert set(np.ravel(integers.tolist())) == counts


def test_made_up_arguments_have_the_declared_strides(framework):
    @T.prim_func
    def main(
        x: T.StridedTensor((3, 4, 5), (T.dynamic("plane"), 16, 2), "float32"),
        out: T.Tensor((3, 4, 5), "float32"),
    ):
        with T.Kernel(1):
            T.copy(x, out)

    tw.compile(main, out_idx=1).get_profiler().assert_allclose(lambda x: x, atol=0, rtol=0)


def test_a_profiler_compares_what_a_kernel_writes(framework):
    profiler = tw.compile(square).get_profiler(Supply.Integer)
    profiler.assert_allclose(lambda x, counts: x * (x + counts))
    profiler.assert_consistent(repeat=1)
    assert profiler.run_once(lambda x, counts: tuple(x.shape)) == (64, 64)
    with pytest.raises(AssertionError, match="of 4096 elements differ"):
        profiler.assert_allclose(lambda x, counts: x * x)
    with pytest.raises(AssertionError, match="the kernel has 1 outputs, the reference 2"):
        profiler.assert_allclose(lambda x, counts: (x, x))


def test_assert_close(framework):
    def compare(actual, expected, **options):
        tw.testing.assert_close(framework.asarray(actual), framework.asarray(expected), **options)

    compare([1.005, NAN, INF], [1.0, NAN, INF])
    compare([1.0, 5.0], [1.0, 2.0], max_mismatched_ratio=0.5)
    for got, want in [(1.02, 1.0), (NAN, 1.0), (1.0, NAN), (1.0, INF), (-INF, INF)]:
        with pytest.raises(AssertionError, match=rf"1 of 2 .* at \[0, 1\], which is {got:g} where"):
            compare([[0.0, got]], [[0.0, want]])
    with pytest.raises(AssertionError, match=r"the shape is \(1,\), and \(2,\) was expected"):
        compare([1.0], [1.0, 1.0])


def test_tilelangs_tensor_helpers(framework):
    ones = get_tensor_supply(Supply.One)(square.program.params[0])
    torch_assert_close(ones, ones * 1.25, atol=0.25, base_name="ours")
    with pytest.raises(AssertionError, match="4096 of 4096"):
        torch_assert_close(ones, ones * 1.25, 0, 0.2)


def test_do_bench_summarises_the_measured_runs(monkeypatch, fake_driver):
    monkeypatch.setattr(tw.profiler, "times_ms", lambda *args: [1.0, 2.0, 6.0])
    modes = [tw.profiler.do_bench(int, return_mode=m) for m in ("min", "median", "mean", "max")]
    assert modes == [1, 2, 3, 6]
    assert tw.profiler.do_bench(int, quantiles=[0.5, 0.75]) == [2, 4]
    with pytest.raises(tw.Error, match="return_mode is 'best', and must be one of min, max"):
        tw.profiler.do_bench(int, return_mode="best")


def test_timing_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(tw.runtime.driver, "devices", tuple)
    with pytest.raises(tw.LaunchError, match="timing needs a GPU"):
        tw.compile(square).get_profiler().do_bench()


@pytest.mark.gpu
def test_cupti_leaves_out_the_time_between_kernels():
    torch = pytest.importorskip("torch")

    def with_a_pause():
        torch.cuda._sleep(1000)
        torch.cuda.synchronize()
        time.sleep(0.05)

    assert 0 < tw.profiler.do_bench(with_a_pause, 1, 1, backend="cupti") < 50
    assert tw.profiler.do_bench(with_a_pause, 1, 1) >= 50


@pytest.mark.gpu
def test_do_bench_agrees_with_tritons():
    torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton.testing")
    calls = itertools.count()

    def wait():
        next(calls)
        torch.cuda._sleep(2_000_000)

    with torch.cuda.stream(torch.cuda.Stream()):
        ours = tw.profiler.do_bench(wait, _n_warmup=2, _n_repeat=20, return_mode="min")
        assert next(calls) == 1 + 3 + 2 + 20
        assert ours == pytest.approx(triton.do_bench(wait, return_mode="min"), rel=0.2)
    assert 0 < tw.compile(square).get_profiler().do_bench(rep=5, return_mode="min") < ours


def test_small_helpers(monkeypatch):
    assert [tw.cdiv(n, 4) for n in (0, 1, 4, 5)] == [0, 1, 1, 2]
    assert [tw.next_power_of_2(n) for n in (0, 1, 2, 3, 1024, 1025)] == [1, 1, 2, 4, 1024, 2048]
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "6")
    assert driver.get_num_sms() == 6


def test_markers(fake_driver):
    testing = tw.testing
    markers = [
        testing.requires_cuda,
        testing.requires_cuda_compute_version(8),
        testing.requires_cuda_compute_version_eq(9, 0),
        testing.requires_package("numpy"),
        testing.requires_cuda_compute_version_lt(9),
        testing.requires_package("no_such_package"),
    ]

    def is_skipped(marker):
        def test(): ...

        return marker(test).pytestmark[0].args[0]

    assert list(map(is_skipped, markers)) == [False] * 4 + [True] * 2
