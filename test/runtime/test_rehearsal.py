"""A configuration that faults or hangs is dropped, and the search goes on."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T
from tilewright.autotuner import rehearsal, worker

# The worker gets the stand-in driver too. As on a GPU, a fault spoils the context, and a deadlock
# never ends.
STAND_IN = f"""
import sys
sys.path[:] = sys.argv[1:]
import runpy, time, pytest
from tilewright.autotuner import worker

stand_ins = runpy.run_path({str(Path(__file__).with_name("stand_ins.py"))!r})
fake = (installation := stand_ins["installed"](pytest.MonkeyPatch())).__enter__()
launch = fake.cuLaunchKernelEx

def launched(*args):
    try:
        return launch(*args)
    except AssertionError as error:
        if "deadlock" in str(error):
            time.sleep(60)
        fake.failing |= {{"cuStreamSynchronize", "cuMemAlloc"}}
        return (0,)

fake.cuLaunchKernelEx = launched
worker.serve()
"""


def negate(x, limit: T.int32, flaw):
    """The flaws show only with the call's own values."""
    n = T.dynamic("n")
    x: T.Tensor((n,), "float32")
    y = T.empty((n,), "float32")
    with T.Kernel(1, threads=32):
        if flaw == "hang":
            never = T.alloc_barrier(1)
            if x[n - 1] > limit:
                T.mbarrier_wait_parity(never, 0)
        if flaw == "trap":
            T.device_assert(x[n - 1] <= limit, "too large")
        for i in T.Parallel(32):
            if i < n:
                y[i] = -x[i]
    return y


@pytest.fixture
def workers(monkeypatch, tmp_path):
    """The processes that a test starts. It must leave none behind."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    started, start = [], worker.Worker.__init__

    def recorded(self, *args):
        start(self, *args)
        started.append(self._process.pid)

    rehearsal.retire_all()
    monkeypatch.setattr(worker.Worker, "__init__", recorded)
    yield started
    rehearsal.retire_all()
    for pid in started:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.fixture(params=["simulator", "stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request, monkeypatch, workers):
    if request.param == "simulator":
        monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")
    if request.param == "stand-in":
        request.getfixturevalue("fake_driver")
        monkeypatch.setattr(worker, "_SERVE", STAND_IN)
    return request.param


def tuned(flaws, **options):
    options = {"timer": lambda *_: 1, "timeout": 2, "executor": ThreadPoolExecutor(1), **options}
    return tw.autotune(configs={"flaw": flaws}, **options)(negate)


def test_flawed_configurations_are_dropped(backend, workers):
    x = np.arange(9, dtype="f4")[1:]
    function = tuned(["hang", "trap", "none"])
    assert_array_equal(function(x, 8), -x)
    assert function.compile(x, 8).config == {"flaw": "hang"}
    assert len(workers) == (backend != "simulator")

    x = np.arange(16, dtype="f4")
    assert_array_equal(function(x, 8), -x)
    hang, trap, none = function.compile(x, 8).tuning.trials
    assert ("deadlock" if backend == "simulator" else "still running") in hang.dropped
    assert ("too large" if backend == "simulator" else "CUDA_ERROR") in trap.dropped
    assert not none.dropped


@pytest.mark.parametrize(
    "backend", ["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_the_worker_gets_arguments_of_every_kind(backend, workers, caplog, ints):
    def product(a, b, unused, factor: T.float32, stages):
        a: T.StridedTensor((64, 64), (128, 1), "bfloat16")
        b: T.Tensor((64, 64), "bfloat16")
        unused: T.Tensor((1,), "int32")
        c = T.zeros((64, 64), "float32")
        with T.Kernel(1):
            a_tile, b_tile = (T.alloc_shared((64, 64), "bfloat16") for _ in "ab")
            acc = T.alloc_fragment((64, 64), "float32")
            for _ in T.Pipelined(1, num_stages=stages):
                T.copy(a, a_tile)
                T.copy(b, b_tile)
                T.gemm(a_tile, b_tile, acc, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                c[i, j] += factor * acc[i, j]
        return c

    def reference(a, b, unused, factor):
        return factor * (a.astype("f4") @ b.astype("f4"))

    rehearsal._announce_unguarded.cache_clear()
    options = {"timer": lambda *_: 1, "executor": ThreadPoolExecutor(1), "ref_prog": reference}
    function = tw.autotune(configs={"stages": [2]}, **options)(product)
    for start in (0, 1):
        args = ints(64, 128, dtype="bfloat16")[:, start:][:, :64], ints(64, 64, dtype="bfloat16")
        assert_array_equal(function(*args, None, 2.0 + start), reference(*args, None, 2 + start))
    assert (len(workers), caplog.text) == (1, "")


def test_with_no_gpu_the_first_configuration_that_runs_serves(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")
    x = np.ones(8, "f4")
    assert tuned(["hang", "trap", "none"], timer=None).compile(x, 0).config == {"flaw": "none"}


def test_a_gpu_that_no_other_process_can_use_is_still_tuned_on(
    fake_driver, workers, monkeypatch, caplog
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    rehearsal._announce_unguarded.cache_clear()
    x = np.ones(8, "f4")
    assert_array_equal(tuned(["none"], ref_prog=lambda x, _: -x)(x, 0), -x)
    assert "another process cannot try it first" in caplog.text


@pytest.mark.gpu
def test_tensors_on_a_gpu_survive_the_search(workers):
    torch = pytest.importorskip("torch")
    function = tuned(["trap", "hang", "none"], timer=None, rep=5, ref_prog=lambda x, _: -x)
    x = torch.arange(17.0, device="cuda")[1:]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        assert torch.equal(function(x, 8), -x)
    assert function.compile(x, 8).config == {"flaw": "none"}

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = function(x, 8)
        with pytest.raises(tw.LaunchError, match="while a CUDA graph is captured"):
            function(x, 9)
    graph.replay()
    assert torch.equal(y, -x)
