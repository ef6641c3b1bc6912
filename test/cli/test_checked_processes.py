"""What a checked program and its tests see, and what reaches the report from them."""

import json
import os
import sys
from pathlib import Path

import pytest

from tilewright.cli.main import main

KERNELS = '''
import numpy as np
from tilewright.sim import checked

def fill(grid, stride=4, ending=""):
    out = np.zeros(grid, np.int32)
    checked.launch(f""".version 8.0 .target sm_90 .address_size 64
    .entry fill(.param .u64 p) {{ .reg .b64 a; .reg .b32 b; ld.param.u64 a, [p];
    mov.u32 b, %ctaid.x; mad.wide.u32 a, b, {stride}, a; st.global.u32 [a], b; {ending} }}""",
    [out], grid=grid, block=1)
    return out
'''
SUITE = """
import os, pytest
from filling import fill

@pytest.fixture(scope="module")
def large():
    return fill(500)

def test_fails_on_a_sample(): assert fill(500)[250] == 250
def test_passes_on_a_sample(): assert fill(500)[0] == 0
def test_small(): assert fill(3)[2] == 2
def test_fixture(large): assert large[250] == 250
def test_fixture_again(large): assert large[250] == 250
def test_in_a_child():
    if not os.fork(): os._exit(int(fill(500)[250] != 250))
    assert os.wait()[1] == 0
def test_wrong(): assert fill(3)[2] == 7
def test_racy(): fill(500, stride=0)
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("filling.py").write_text(KERNELS)

    def check(*words, script=""):
        Path("script.py").write_text(f"from filling import *\n{script}")
        return main(["check", *words]), *capfd.readouterr()

    return check


def test_a_suite_with_sampled_launches_in_a_worker(check):
    Path("test_it.py").write_text(SUITE)
    suite = [sys.executable, "-m", "pytest", "-n1", "-p", "no:hypothesispytest", "-rs"]
    status, out, error = check("--json", "--budget", "4000", *suite)
    assert (status, "2 failed, 1 passed, 5 skipped" in error) == (1, True), error
    assert "computed no result: fill ran" in error
    (finding,) = json.loads(out)["findings"]
    assert finding["tests"] == ["test_it.py::test_racy"]


def test_a_script_that_fails_on_a_sample_has_its_own_status(check):
    status, out, error = check("--budget", "4000", "script.py", script="assert fill(500)[250]")
    assert (status, "1 launch sampled" in out, "--full" in error) == (3, True, True)


def test_a_program_goes_on_after_a_waived_error_on_the_chosen_card(check):
    Path("accepted").write_text("data-race -- known")
    Path("program").write_text(
        f"#!{sys.executable}\nimport os, sys, filling\nfilling.fill(2, stride=0)\n"
        "print(sys.argv[1:], os.environ['TILEWRIGHT_TARGET'])"
    )
    os.chmod("program", 0o700)
    options = ["--suppressions", "accepted", "--target", "sm_100a"]
    status, out, _ = check(*options, "--", "./program", "--json")
    assert (status, out.splitlines()[0]) == (0, "['--json'] sm_100a")


@pytest.mark.parametrize(("victim", "status"), [("os.getpid(), 9", 1), ("os.getppid(), 15", 130)])
def test_findings_outlive_a_launch_that_is_cut_short(check, victim, status, monkeypatch):
    monkeypatch.setattr("tilewright.sim.progress._FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr("tilewright.cli.child._POLL_SECONDS", 0.01)
    script = f"""import os, time
from tilewright.sim import coverage
def cut_short(*_):
    time.sleep(0.2)
    os.kill({victim})
    time.sleep(60)
coverage.measure = cut_short
fill(2, stride=0)"""
    done, out, error = check("--write-baseline", "b.json", "script.py", script=script)
    assert (done, "[interrupted]" in out, "1 in the baseline" in out) == (status, True, True)
    assert "0 launches done; fill: 0/2 blocks" in error and not Path("b.json").exists()
