"""The operators run on the GPU if there is one, and otherwise in the simulator."""

import ml_dtypes  # noqa: F401  (It teaches NumPy the names of bfloat16 and the fp8 types.)
import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime import driver
from tilewright.runtime.kernel import observing

ROUNDING = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-18}


@pytest.fixture(autouse=True)
def clean_kernels():
    """Every kernel that a test runs is free of findings, and of notes from `ptxas`."""
    kernels = []
    with tw.sim.recording() as reports, observing(kernels.append):
        yield
    report = tw.sim.Report.merge(reports)
    assert not report.findings, str(report)
    for kernel in kernels:
        assert all(variant.resources.notes == () for variant in kernel.variants)


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape, dtype="float16": rng.standard_normal(shape, np.float32).astype(dtype)


@pytest.fixture(scope="session")
def assert_close():
    """Each element is within a few roundings of its own size plus that of its row."""

    def assert_close(got, expected, roundings=2, dtype=None):
        assert got.shape == expected.shape
        unit = roundings * ROUNDING[dtype or got.dtype.name]
        typical = np.sqrt(np.mean(expected**2, -1, keepdims=True)) if expected.size else 0
        excess = np.abs(got.astype(np.float64) - expected) - unit * (np.abs(expected) + typical)
        assert np.all(excess <= 1e-7), f"{np.sum(~(excess <= 1e-7))} of {excess.size} are wrong"

    return assert_close


@pytest.fixture
def target(request, monkeypatch):
    """Hopper, unless a test names others. On four simulated SMs, small cases have several waves."""
    name = getattr(request, "param", "sm_90a")
    monkeypatch.setenv("TILEWRIGHT_TARGET", name)
    if name == "sm_100a" or not driver.devices():
        monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "4")
    return name


@pytest.fixture
def tensor(target):
    """Makes PyTorch tensors where the target runs: normal ones of a shape, or those of a list."""
    torch = pytest.importorskip("torch")
    device = "cuda" if target != "sm_100a" and torch.cuda.is_available() else "cpu"
    generator = torch.Generator().manual_seed(0)

    def tensor(*shape, dtype=torch.float16):
        if shape and not isinstance(shape[0], int):
            return torch.as_tensor(shape[0]).to(device)
        return torch.randn(shape, generator=generator).to(dtype).to(device)

    return tensor
