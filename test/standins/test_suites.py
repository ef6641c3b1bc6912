"""`tilewright check pytest` on suites that ask for Triton, Gluon and PyTorch's GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def test_unmodified_suites_pass_and_their_faults_are_reported(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sm_90a")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    # Suites that run without a GPU today set these, and would launch nothing or name no line.
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    suites = HERE / "triton_suite.py", HERE / "pytorch_suite.py"
    pytest_words = ["-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "-q", "--tb=short"]
    command = ["tilewright", "check", "--json", sys.executable, *pytest_words, *suites]
    done = subprocess.run(command, capture_output=True, text=True)
    verdict = next(line for line in done.stderr.splitlines() if " passed" in line)
    assert "failed" not in verdict and "skipped" not in verdict, done.stderr
    # The suite catches what its faulty kernels raise, which does not hide them.
    assert done.returncode == 1
    found = {finding["kind"] for finding in json.loads(done.stdout)["findings"]}
    assert found >= {"race", "out-of-bounds", "uninitialized", "protocol"}


def test_an_older_triton_is_refused_at_its_first_launch():
    from tilewright import Error
    from tilewright.standins.triton import install

    class Old:
        __version__, JITFunction = "3.5.1", type("JITFunction", (), {})

    install(Old)
    with pytest.raises(Error, match=r"needs Triton 3\.6 or later, not 3\.5\.1"):
        Old.JITFunction().run()
