"""A tuned function serves only winners that were checked for the call at hand."""

import functools
import gc
import os
import subprocess
import sys
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T
from tilewright.autotuner import rehearsal, set_autotune_inputs

BLOCKS = {"block": [64, 4]}
FACTORS = {"factor": [3, 2]}


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """All configurations cost the same, so the first that passes wins."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))

    def timer(kernel, args):
        tune.timed.append(kernel.config)
        return 1

    def tune(function, configs=BLOCKS, **options):
        options = {"executor": executor, "timer": timer, **options}
        return tw.autotune(configs=configs, **options)(function)

    tune.timed = []
    with ThreadPoolExecutor(1) as executor:
        yield tune
    rehearsal.retire_all()


def whole_blocks(x, block):
    n = T.dynamic("n")
    x: T.Tensor((n,), "float32")
    y = T.empty((n,), "float32")
    with T.Kernel(n // block, threads=32) as b:
        for i in T.Parallel(block):
            y[b * block + i] = -x[b * block + i]
    return y


def head(x: T.Tensor((64,), "float32"), count: T.int32, block):
    """Negates the first `count` elements, if those are whole blocks."""
    y = T.empty((64,), "float32")
    with T.Kernel(1, threads=32):
        for i in T.Parallel(64):
            y[i] = -x[i] if i < count // block * block else x[i]
    return y


def head_reference(x, count):
    return np.where(np.arange(64) < count, -x, x)


def scale(x: T.Tensor((4,), "float32"), factor):
    y = T.empty((4,), "float32")
    with T.Kernel(1, threads=32):
        for i in T.Parallel(4):
            y[i] = factor * x[i]
    return y


def ramp(size):
    return np.arange(1, size + 1, dtype="f4")


def test_other_sizes_are_checked_once_and_searched_only_if_they_fail(tune):
    checked = []
    negate = tune(whole_blocks, ref_prog=lambda x: checked.append(len(x)) or -x)
    for size in (64, 128, 68):
        assert_array_equal(negate(ramp(size)), -ramp(size))
    assert [config["block"] for config in tune.timed] == [64, 4, 4]
    count = len(checked)
    assert [negate.compile(ramp(n)).config["block"] for n in (128, 68, 64)] == [64, 4, 64]
    assert_array_equal(negate(ramp(68)), -ramp(68))
    assert len(checked) == count
    with pytest.raises(tw.CompileError, match="no configuration"):
        negate(ramp(66))
    with pytest.raises(tw.LaunchError, match="cannot take `x`"):
        negate(np.ones(64))


@pytest.mark.parametrize("fresh", [False, True], ids=["in memory", "on disk"])
@pytest.mark.parametrize("guard", ["ref_prog", "configs"])
def test_other_scalars(tune, guard, fresh):
    options = {
        "ref_prog": head_reference,
        "configs": lambda x, count: [{"block": n} for n in (64, 4) if count % n == 0],
    }
    function = tune(head, **{guard: options[guard]})
    for count in (64, 8, 64):
        function = tune(head, **{guard: options[guard]}) if fresh else function
        assert_array_equal(function(ramp(64), count), head_reference(ramp(64), count))


def test_other_strides(tune):
    def gather(x, assumed):
        step = T.dynamic("step")
        x: T.StridedTensor((4,), (step,), "float32")
        y = T.empty((4,), "float32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                y[i] = x[i] * (assumed or step)
        return y

    function = tune(gather, {"assumed": [1, 0]}, ref_prog=lambda x: x * (x.strides[0] // 4))
    for step in (1, 2):
        assert_array_equal(function(ramp(4 * step)[::step]), step * ramp(4 * step)[::step])


@pytest.mark.parametrize("is_held", [False, True], ids=["function", "kernel"])
def test_the_fast_route_serves_only_what_was_checked(tune, fake_cupy, is_held):
    seen = []

    def configs(x, count):
        seen.append(count)
        return [{"block": n} for n in (64, 4) if count % n == 0]

    function, x = tune(head, configs), fake_cupy.asarray(ramp(64))
    call = function.compile(x, 64) if is_held else function
    for counts in ((64, 64, 8, 8), (64, 8, 64, 8)):
        before = len(seen)
        for count in counts:
            assert_array_equal(call(x, count).get(), head_reference(ramp(64), count))
    assert len(seen) == before


def test_a_kernel_from_a_factory_is_checked_for_other_sizes(tune):
    def factory(block):
        n = T.dynamic("n")

        @T.prim_func
        def negate(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
            with T.Kernel(n // block, threads=32) as b:
                for i in T.Parallel(block):
                    y[b * block + i] = sign * x[b * block + i]

        return negate

    sign = -1
    with set_autotune_inputs(ramp(64)):
        kernel = tune(tw.jit(out_idx=1)(factory), ref_prog=np.negative)()
    assert kernel.config == {"block": 64}
    assert_array_equal(kernel(ramp(68)), -ramp(68))
    sign = 1
    assert_array_equal(kernel(ramp(128)), -ramp(128))
    with pytest.raises(tw.LaunchError, match="call the tuned function again"):
        kernel(ramp(72))


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return self.apply(x)

    def apply(self, x):
        return self.factor * x


REFERENCES = {
    "closure": lambda scaler: lambda x: scaler.factor * x,
    "default": lambda scaler: lambda x, scaler=scaler: scaler(x),
    "partial": lambda scaler: functools.partial(Scaler.apply, scaler),
    "method": lambda scaler: scaler.apply,
    "object": lambda scaler: scaler,
    "table": lambda scaler: lambda x, table=vars(scaler): table["factor"] * x,  # noqa: B008
}


@pytest.mark.parametrize("make", REFERENCES.values(), ids=REFERENCES)
def test_other_references(tune, make):
    for factor in (2, 3):
        scaler = Scaler(factor)
        function = tune(scale, {"factor": [2, 3]}, ref_prog=make(scaler))
        assert function(ramp(4))[0] == factor
    scaler.factor = 2
    assert function(ramp(4))[0] == 2


def test_a_changed_value_that_only_the_winner_reads(tune):
    settings = types.SimpleNamespace(factor=2)

    def scaled(x: T.Tensor((4,), "float32"), is_set):
        assert is_set
        y = T.empty((4,), "float32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                y[i] = settings.factor * x[i]
        return y

    function = tune(scaled, {"is_set": [False, True]})
    for settings.factor in (2, 3):
        assert function(ramp(4))[0] == settings.factor


def test_a_changed_object_in_the_winning_configuration(tune, fake_cupy):
    def scaled(x: T.Tensor((4,), "float32"), scaler):
        y = T.empty((4,), "float32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                y[i] = scaler.factor * x[i]
        return y

    scaler, x = Scaler(2), fake_cupy.asarray(ramp(4))
    function = tune(scaled, [{"scaler": scaler}])
    for scaler.factor in (2, 2, 2, 3):
        assert function(x).get()[0] == scaler.factor


@pytest.mark.parametrize(
    "check",
    [
        lambda got, _: got[0][0] == 2,
        lambda got, _: got[0] == 2 * ramp(4),
        lambda got, _: {2: None}[got[0][0]],
    ],
)
def test_manual_checks_need_no_reference(tune, check):
    assert tune(scale, {"factor": [5, 2]}, manual_check_prog=check)(ramp(4))[0] == 2


def test_a_tuned_function_keeps_no_argument_alive(tune):
    function, x = tune(whole_blocks, lambda x: BLOCKS, ref_prog=np.negative), ramp(64)
    function(x)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("place", ["working folder", "front of the path"])
def test_workers_are_not_misled_by_a_module_with_a_standard_name(tmp_path, place):
    (tmp_path / "secrets.py").write_text("raise SystemExit(7)")
    script = (
        "import os, sys; from tilewright.autotuner.pool import CompilerPool\n"
        + ("os.chdir(sys.argv[1])" if place == "working folder" else "sys.path[:0] = sys.argv[1:]")
        + "\nwith CompilerPool(60) as pool: assert pool.submit(abs, -1).result() == 1"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], env=os.environ, check=True)


def test_a_search_stays_out_of_a_traced_graph(tune):
    torch = pytest.importorskip("torch")
    from torch.fx.experimental.proxy_tensor import make_fx

    function = tune(whole_blocks, ref_prog=torch.neg)
    for mode in ("real", "symbolic"):
        graph = make_fx(lambda x: function(x), tracing_mode=mode)(torch.ones(64))
        assert len(graph.graph.nodes) == 3
        assert graph(torch.ones(68)).tolist() == [-1] * 68


def test_a_large_kernel_is_not_simulated_before_it_is_called(tune, monkeypatch):
    def factory(block):
        @T.prim_func
        def clear(x: T.Tensor((1 << 20,), "int8")):
            with T.Kernel(1):
                T.clear(x[:block])

        return clear

    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")
    with tw.sim.recording() as reports:
        assert tune(factory)().config == {"block": 64}
    assert reports == []


def in_place(x: T.Tensor((4,), "float32"), factor):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(4):
            x[i] = factor * x[i]


def with_state(x: T.Tensor((4,), "float32"), state: T.Tensor((4,), "float32"), factor):
    y = T.empty((4,), "float32")
    with T.Kernel(1, threads=32):
        for i in T.Parallel(4):
            y[i] = x[i]
            if factor:
                state[i] = factor * x[i]
            elif i == 0:
                state[i] = 2 * x[i]
    return y


def writes_state(x, state):
    state[:] = 2 * x
    return x


def test_a_small_update_in_place_is_checked_on_the_values_given(tune):
    x = ramp(4)
    tune(in_place, {"factor": [50.0, 0.999]}, ref_prog=lambda x: 0.999 * x)(x)
    np.testing.assert_allclose(x, 0.999 * ramp(4))
    with pytest.raises(AssertionError, match="differ"):
        tw.jit(in_place).compile(factor=-7).get_profiler().assert_allclose(lambda x: 0.999 * x)


@pytest.mark.parametrize("reference", [writes_state, lambda x, state: (x, 2 * x)])
@pytest.mark.parametrize("before", [0, 2, 7])
def test_an_argument_written_beside_the_result_is_compared(tune, reference, before):
    function = tune(with_state, {"factor": [3, 0, 2]}, ref_prog=reference)
    assert function.compile(ramp(4), before * ramp(4)).config == {"factor": 2}


def test_scratch_space_that_the_reference_leaves_is_not_compared():
    profiler = tw.jit(with_state).compile(factor=3).get_profiler()
    profiler.assert_allclose(lambda x, state: x)


def test_a_reference_may_work_in_place_on_an_input(tune):
    torch = pytest.importorskip("torch")
    for x in (ramp(4), torch.arange(1.0, 5)):
        y = tune(scale, FACTORS, ref_prog=lambda x: x.__imul__(2))(x)
        assert (x.tolist(), y.tolist()) == ([1, 2, 3, 4], [2, 4, 6, 8])


@pytest.mark.parametrize("blank", [0, np.nan])
@pytest.mark.parametrize("holds_kernel", [False, True])
@pytest.mark.parametrize("backend", ["default", "fake_driver"])
def test_a_verdict_on_zeros_or_nan_is_not_kept(request, tune, backend, holds_kernel, blank):
    if backend == "fake_driver":
        request.getfixturevalue(backend)
    calls, x = [], np.full(4, blank, "f4")
    function = tune(scale, FACTORS, ref_prog=lambda x: calls.append(1) or 2 * x)
    function = function.compile(x) if holds_kernel else function
    for _ in range(2):
        function(x)
    x[:] = 1
    assert function(x).tolist() == [2] * 4
    count = len(calls)
    assert function(x).tolist() == [2] * 4
    assert len(calls) == count


def test_a_reference_that_reads_a_clock_or_a_tensor_is_still_watched(tune):
    torch = pytest.importorskip("torch")
    weights, gain = torch.ones(4), [3]

    def reference(x):
        time.time()
        return x.float() * weights * gain[0]

    function = tune(scale, FACTORS, ref_prog=reference)
    assert function(torch.ones(4))[0] == 3
    gain[0] = 1
    weights.fill_(2)
    assert function(torch.ones(4))[0] == 2
    gain[0] = 1.5
    assert function(torch.ones(4))[0] == 3


@pytest.mark.parametrize(
    "verdict",
    [
        lambda errors: (not errors.any(), np.count_nonzero(errors)),
        lambda errors: {"ok": not errors.any(), "worst": errors.max()},
        lambda errors: float(not errors.any()),
        lambda errors: int(not errors.any()),
        lambda errors: 1 / (1 + errors.max()),
        np.count_nonzero,
        np.max,
        abs,
    ],
)
def test_every_form_of_a_verdict_picks_the_right_configuration(tune, verdict):
    def check(got, want):
        return verdict(abs(got[0] - want[0]))

    assert tune(scale, FACTORS, ref_prog=lambda x: 2 * x, manual_check_prog=check)(ramp(4))[0] == 2
