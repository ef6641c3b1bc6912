import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T
from tilewright.autotuner import AutoTuner, set_autotune_inputs
from tilewright.autotuner.pool import CompilerPool


def doubler(size, threads=32, factor=2, spare=1):
    assert threads % 32 == 0, "whole warps only"

    @T.prim_func
    def double(x: T.Tensor((size,), "float32"), out: T.Tensor((size,), "float32")):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_shared((size * spare,), "float32")
            T.copy(x, tile[:size])
            for i in T.Parallel(size):
                out[i] = factor * tile[size - 1 - i]

    return double


def reference(x):
    return 2 * (x.flip(0) if hasattr(x, "flip") else x[::-1])


class Timer:
    """Runs the kernel, and pretends that 64 threads are best."""

    def __init__(self):
        self.threads = []

    def __call__(self, kernel, args):
        kernel(*args)
        (info,) = kernel.variants[0].kernels.values()
        self.threads.append(info.threads)
        return 1 + abs(info.threads - 64)


@pytest.fixture
def timer(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    return Timer()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(1) as executor:
        yield executor


def test_the_best_right_configuration_wins_and_the_rest_say_why(timer, caplog):
    configs = [
        {"threads": 32},
        {"threads": 48},
        {"threads": 64, "factor": 3},
        {"threads": 64, "spare": 4096},
        {"threads": 96, "pass_configs": {"tl.enable_fast_math": True}},
        {"threads": 64},
    ]
    tune = tw.autotune(configs=configs, ref_prog=reference, timer=timer)
    kernel = tune(tw.jit(out_idx=-1)(doubler))(64)
    assert (kernel.config, kernel.latency, timer.threads) == ({"threads": 64}, 1, [32, 96, 64])
    reasons = [trial.dropped for trial in kernel.tuning.trials]
    assert "whole warps only" in reasons[1]
    assert "elements differ" in reasons[2]
    assert "shared memory" in reasons[3]
    assert "threads=48: dropped: whole warps only" in caplog.text
    assert str(kernel.tuning).startswith("threads=64: 1.0000 ms\n")
    x = np.arange(64, dtype="f4")
    assert_array_equal(kernel(x), reference(x))


def test_winners_are_remembered_until_the_kernel_changes(timer, threads):
    def tuned():
        tune = tw.autotune(configs={"threads": [32, 64]}, timer=timer, executor=threads)
        return tune(tw.jit(doubler))

    function = tuned()
    assert function(8) is function(8)
    assert str(tuned()(8).tuning) == str(function(8).tuning)
    assert timer.threads == [32, 64]
    assert function(8, factor=5).config == {"threads": 64}
    assert timer.threads == [32, 64] * 2
    assert function(8, 128).config is None


def test_an_edited_reference_starts_a_new_search(timer, threads):
    def tuned(ref_prog):
        tune = tw.autotune(
            configs={"factor": [2, 3]}, ref_prog=ref_prog, timer=timer, executor=threads
        )
        return tune(tw.jit(out_idx=-1)(doubler))(8).config

    assert tuned(lambda x: reference(x)) == {"factor": 2}
    assert tuned(lambda x: 1.5 * reference(x)) == {"factor": 3}


def test_winners_are_remembered_by_gpu(fake_driver, timer, threads):
    for context in (100, 101, 100):
        fake_driver.contexts.append(context)
        tune = tw.autotune(configs=[{"threads": 32}], timer=timer, executor=threads)
        tune(tw.jit(target="sm_80")(doubler))(8)
    assert timer.threads == [32, 32]


def test_a_launch_tunes_on_copies_of_what_it_writes(timer, threads):
    def add_in_place(total, x):
        total += x

    @tw.autotune(configs={"n": [32, 64]}, ref_prog=add_in_place, timer=timer, executor=threads)
    @tw.jit
    def accumulate(total, x, n):
        total: T.StridedTensor((8,), (2,), "float32")
        x: T.Tensor((8,), "float32")
        with T.Kernel(1, threads=n):
            for i in T.Parallel(8):
                total[i] += x[i]

    total, x = np.zeros(16, "f4"), np.ones(8, "f4")
    accumulate(total[::2], x)
    accumulate(total[::2], x)
    assert (total.tolist(), timer.threads) == ([2, 0] * 8, [32, 64])
    assert tw.check(accumulate, total[::2], x).ok
    assert "threads(32)" in accumulate.get_tir(total[::2], x).script()


def test_arguments_that_cannot_be_made_up_are_given(timer, threads, axpy):
    tuner = AutoTuner.from_kernel(lambda unused: axpy, [{"unused": 0}])
    tuner.set_compile_args(out_idx=-1).set_profile_args(timer=timer, executor=threads)
    with pytest.raises(tw.LaunchError, match="nothing gives the scalar `a`"):
        tuner.run()
    x = np.ones(4, "f4")
    with set_autotune_inputs(1.0, x, x):
        assert tuner.run().config == {"unused": 0}
    assert tuner.run(supply_prog=lambda params: [1.0, x, x]).latency == 1


def test_with_no_gpu_the_first_right_configuration_serves(monkeypatch, threads, caplog):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")
    tune = tw.autotune(configs={"factor": [1, 2, 2.0]}, ref_prog=reference, executor=threads)
    kernel = tune(tw.jit(out_idx=-1)(doubler))(8)
    assert (repr(kernel.config), kernel.latency) == ("{'factor': 2}", None)
    assert "no GPU to time" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"configs": []}, "configs is empty"),
        ({"configs": [32]}, "a list of dictionaries"),
        ({"configs": {"threads": 32}}, "a dictionary of lists"),
        ({"configs": [{"thread": 32}]}, "unexpected keyword argument 'thread'"),
        ({"configs": [{"threads": 1}]}, "no configuration of doubler works:\n  threads=1: dropped"),
        ({"configs": [{}], "timeout": "60"}, "cannot take '60' for `timeout`"),
        ({"configs": [{}], "executor": 8}, "cannot take 8 for `executor`"),
        ({"configs": [{"threads": 32}], "ref_prog": lambda *_: 0}, "only arrays are compared"),
        ({"configs": [{}], "reps": 1}, "autotune has no option `reps`"),
    ],
)
def test_wrong_searches(options, message):
    with pytest.raises(tw.Error, match=message):
        tw.autotune(**options)(doubler)(8)


def test_compiling_on_dask(timer):
    distributed = pytest.importorskip("distributed")
    local = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "scheduler_port": 0}
    with distributed.Client(**local, dashboard_address=None) as client:
        configs, executor = {"threads": [32, 64], "spare": [1, 4096]}, client.get_executor()
        kernel = tw.autotune(configs=configs, timer=timer, executor=executor)(doubler)(64)
    assert kernel.config == {"threads": 64, "spare": 1}
    assert "shared memory" in kernel.tuning.trials[1].dropped


def test_a_worker_that_crashes_or_hangs_costs_one_task():
    with CompilerPool(timeout_seconds=60, workers=1) as pool:
        crash, fault, fine = pool.submit(os._exit, 3), pool.submit(int, ""), pool.submit(print, 1)
        assert "ended with status 3" in str(crash.exception())
        assert "the compiler failed: ValueError" in str(fault.exception())
        assert fine.result() is None
    with CompilerPool(timeout_seconds=0.1) as pool:
        assert "took over 0.1 s" in str(pool.submit(time.sleep, 60).exception())


@pytest.mark.gpu
@pytest.mark.parametrize("early_stop", [False, True])
def test_the_faster_configuration_wins_on_a_gpu(early_stop):
    torch = pytest.importorskip("torch")

    @tw.autotune(configs={"blocks": [1, 512, 2]}, ref_prog=torch.neg, rep=10, early_stop=early_stop)
    @tw.jit
    def negate(x, blocks):
        size = T.const("size")
        x: T.Tensor((size,), "float32")
        out = T.empty((size,), "float32")
        with T.Kernel(blocks, threads=256) as block:
            for step in T.serial(size // blocks // 1024):
                for i in T.Parallel(1024):
                    at = (step * blocks + block) * 1024 + i
                    out[at] = -x[at]
        return out

    x = torch.randn(1 << 22 + early_stop, device="cuda")
    assert torch.equal(negate(x), -x)
    kernel = negate.compile(x)
    assert kernel.config == {"blocks": 512}
    assert 0.2 < kernel.latency / kernel.ref_latency < 5


def test_a_winner_serves_other_values_of_a_loose_parameter(timer, threads):
    configs, loose = [{"threads": 32}, {"threads": 64}], ["size", "threads"]
    tune = tw.autotune(configs=configs, timer=timer, executor=threads, do_not_specialize=loose)
    tuned = tune(tw.jit(out_idx=-1)(doubler))
    assert tuned(64, threads=32).config == {"threads": 64}
    kernel, x = tuned(128), np.arange(128, dtype=np.float32)
    assert kernel.config == {"threads": 64}
    assert timer.threads.count(32) == 1
    assert_array_equal(kernel(x), reference(x))
