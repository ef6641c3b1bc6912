"""What every test shares: a cache, verified passes, the markers and the `launch` fixture."""

import collections
import cProfile
import gc
import os
import re
import sys
import tempfile

import pytest

import tilewright as tw
from tilewright.runtime import driver


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # Workers inherit it, and share what they compile.
        cache = tempfile.TemporaryDirectory(prefix="tilewright-cache-")
        config.add_cleanup(cache.cleanup)
        os.environ["TILEWRIGHT_CACHE_DIR"] = cache.name
    os.environ["TILEWRIGHT_VERIFY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the cases that are marked slow")


def pytest_collection_modifyitems(config, items):
    if config.getoption("slow") or driver.devices():
        return
    kept = collections.Counter()
    for item in (each for each in items if not each.get_closest_marker("gpu")):
        test = item.nodeid.partition("[")[0]
        if any(_is_slow(item, kept[test], *m.args, **m.kwargs) for m in item.iter_markers("slow")):
            item.add_marker(pytest.mark.skip("slow: runs with --slow, or where there is a GPU"))
        else:
            kept[test] += 1


def _is_slow(item, earlier_cases, pattern="", after=0):
    return earlier_cases >= after and bool(re.search(pattern, item.name))


def pytest_collection_finish():
    # Searching the imported modules for garbage, again and again, would take a sixth of the time.
    gc.freeze()
    gc.set_threshold(10_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not driver.devices():
        pytest.skip(f"needs a GPU: {driver.absence()}")


@pytest.fixture
def count_calls():
    """Gives a function's result and the calls that it made, which no other load on the machine
    changes."""

    def count_calls(function):
        profile = cProfile.Profile()
        result = profile.runcall(function)
        return result, sum(entry.callcount for entry in profile.getstats())

    return count_calls


def _as_numpy(result):
    """A call with no arrays returns PyTorch's if some other test has imported it."""
    if isinstance(result, list | tuple):
        return type(result)(map(_as_numpy, result))
    if not hasattr(result, "cpu"):
        return result
    data = result.cpu().reshape(-1).view(sys.modules["torch"].uint8).numpy()
    return data.view(str(result.dtype).removeprefix("torch.")).reshape(result.shape)


@pytest.fixture(scope="session")
def launch():
    """Calls a kernel, a `T.prim_func` or a `tw.jit` function that holds `T.Kernel`.

    It runs on the GPU if there is one for the target. Otherwise it runs in the simulator, which
    must find nothing, not even a warning. Either way `ptxas` must take the PTX without a note:
    it quietly repairs `wgmma` sequences, so a right result alone would prove too little.
    Whatever the compiler declined must come with a way out.
    """

    def launch(kernel, *args, **kwargs):
        if isinstance(kernel, tw.JitFunction):
            kernel, args = kernel.resolve(*args, **kwargs)
        elif not isinstance(kernel, tw.Kernel):
            kernel = tw.compile(kernel, **kwargs)
        with tw.sim.recording() as reports:
            result = kernel(*args)
        if not any(hasattr(arg, "__dlpack__") for arg in args):
            result = _as_numpy(result)
        report = tw.sim.Report.merge(reports)
        assert not report.findings, str(report)
        variant = kernel.variant_for(*args)
        assert variant.resources.notes == ()
        assert [each.text for each in variant.remarks if not (each.taken or each.help)] == []
        return result

    return launch
