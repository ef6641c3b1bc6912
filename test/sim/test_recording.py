"""Launches from other threads, and grids that are too large to run."""

import os
import shutil
import subprocess
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright.cli.main import main

NOTHING = ".version 8.0\n.target sm_90\n.address_size 64\n.entry nothing() { ret; }"
STORES_BLOCK = NOTHING.replace("() {", "(.param .u64 p) { .reg .b64 a; .reg .b32 v; ").replace(
    "ret;", "ld.param.u64 a, [p]; mov.u32 v, %ctaid.x; st.global.u32 [a], v; ret;"
)


def run_nothing(grid=3):
    return tw.sim.run(NOTHING, [], grid=grid, block=1)


def finished(reports):
    return [report.launches[0].blocks_finished for report in reports]


def test_a_thread_that_starts_inside_is_recorded_and_limited():
    with tw.sim.recording(blocks=[1]) as reports, ThreadPoolExecutor(1) as pool:
        pool.submit(run_nothing).result()
    assert finished(reports) == [1]


def test_an_older_thread_is_recorded_but_runs_its_whole_grid():
    def with_its_own_recording():
        with tw.sim.recording() as own:
            run_nothing(5)
        return own

    with ThreadPoolExecutor(1) as pool:
        pool.submit(threading.get_ident).result()
        with tw.sim.recording(blocks=[1]) as reports:
            pool.submit(run_nothing).result()
            own = pool.submit(with_its_own_recording).result()
    assert (finished(reports), finished(own)) == ([3], [5])


@pytest.mark.parametrize(
    ("start", "status"),
    [
        ("threading.Timer(0.1, launch, [2]).start()", 1),
        ("sys.kept = ThreadPoolExecutor(1); sys.kept.submit(launch, 2)", 1),
        ("sys.kept = ThreadPoolExecutor(1); sys.kept.submit(launch, 1)", 0),
        ("launch(1); threading.Thread(target=launch, args=[0]).start()", 1),
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_command_waits_for_threads_that_the_script_leaves(start, status, tmp_path, monkeypatch):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, threading, numpy, tilewright\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def launch(grid, run=tilewright.sim.run, word=numpy.zeros(1, 'int32')):\n"
        f"    run({STORES_BLOCK!r}, [word], grid=grid, block=1)\n"
        f"{start}\n"
    )
    monkeypatch.setattr("sys.kept", None, raising=False)
    assert main(["check", str(script)]) == status


@pytest.mark.parametrize(("method", "grid"), [("fork", 1), ("fork", 2), ("spawn", 2)])
def test_the_command_sees_launches_of_child_processes(method, grid, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import multiprocessing, numpy, tilewright\n"
        "if __name__ == '__main__':\n"
        f"    child = multiprocessing.get_context({method!r}).Process(\n"
        f"        target=tilewright.sim.run, args=({STORES_BLOCK!r}, [numpy.zeros(1, 'int32')]),\n"
        f"        kwargs=dict(grid={grid}, block=1))\n"
        "    child.start(); child.join()\n"
    )
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    command = [shutil.which("tilewright", path=path), "check", str(script)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, "race" in done.stdout) == (grid - 1, grid == 2), done.stderr


def test_a_vast_grid_is_refused_unless_blocks_are_chosen():
    grid = (2**31 - 1, 65535)
    with pytest.raises(tw.LaunchError, match=r"at most 1,048,576; choose some with `blocks=`"):
        run_nothing(grid)
    assert tw.sim.run(NOTHING, [], grid=grid, block=1, blocks=[(2**31 - 2, 65534)]).ok


def test_chosen_blocks_of_a_vast_call_run_clean(monkeypatch):
    @tw.jit
    def ones(x: T.Tensor(1, "int8")):
        y = T.empty((2**21, 2**7), "int8")
        with T.Kernel(2**21) as row:
            T.fill(y[row, :], x[0])
        return y

    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")
    x = np.ones(1, np.int8)
    with pytest.raises(tw.LaunchError, match="2,097,152 blocks"):
        ones(x)
    with tw.sim.recording(blocks=[2**21 - 1]) as reports:
        y = ones(x)
    assert y[-1].all()
    assert not tw.sim.Report.merge(reports).findings
