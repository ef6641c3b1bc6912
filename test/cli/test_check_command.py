"""`tilewright check COMMAND`, on a test suite that asks for TileLang and for a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import math
import tilelang
import tilelang.language as T
import tilelang.testing
import torch

@tilelang.jit
def doubled(x, racy=False):
    x: T.Tensor(64, "float32")
    y = T.empty(64, "float32")
    with T.Kernel(2, threads=32) as block:
        for i in T.Parallel(32):
            y[i + (0 if racy else block * 32)] = x[block * 32 + i] * 2
    return y

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return doubled(x)

    @staticmethod
    def backward(ctx, grad):
        return doubled(torch.zeros(64, device=grad.device) + grad)

@tilelang.testing.requires_cuda_compute_version(9, 0)
def test_clean():
    assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    host = torch.arange(64.0)
    x = host.cuda().requires_grad_()
    assert x.is_cuda and x.device.type == "cuda" and not host.is_cuda
    assert x.data_ptr() != host.data_ptr() and x.to("cuda") is x
    noise = torch.randn(64, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
    y = Double.apply(x)
    y.backward(noise)
    torch.cuda.synchronize()
    assert y.is_cuda and y.cpu().tolist() == (host * 2).tolist() and not y.cpu().is_cuda
    torch.testing.assert_close(x.grad, noise * 2)
    assert math.isnan(tilelang.profiler.do_bench(lambda: doubled(noise)))

def test_racy():
    doubled(torch.arange(64.0, device="cuda"), racy=True)
"""


def check(*words, cwd):
    command = ["tilewright", "check", *words]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def test_every_launch_of_a_suite_is_checked(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sm_90a")
    (tmp_path / "test_suite.py").write_text(SUITE)
    done = check("--json", sys.executable, "-m", "pytest", "-q", "--tb=short", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert done.returncode == 1 and "1 failed, 1 passed" in done.stderr, done.stderr
    assert len(report["launches"]) == 4
    assert "race" in [finding["kind"] for finding in report["findings"]]


def test_options_reach_the_command_and_no_launch_is_no_success(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "quickstart.py"
    done = check("--step-limit", "10", sys.executable, script, cwd=tmp_path)
    assert done.returncode == 1 and "step-limit" in done.stdout
    done = check(sys.executable, "-c", "pass", cwd=tmp_path)
    assert done.returncode == 2 and "launched no kernel" in done.stderr
