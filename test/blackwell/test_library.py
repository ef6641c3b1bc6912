"""`tw.ops` on sm_100a: right, clean, free of spills, and with its products on tcgen05."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime.kernel import observing

from ..ops.passes import both_passes


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sm_100a")
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "2")
    kernels = []
    with tw.sim.recording() as reports, observing(kernels.append):
        yield kernels
    report = tw.sim.Report.merge(reports)
    assert not report.findings, str(report)
    for variant in (variant for kernel in kernels for variant in kernel.variants):
        assert variant.machine.target == "sm_100a"
        assert (variant.resources.spill_bytes, variant.resources.notes) == (0, ())


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_close(got, expected, tolerance=2e-3):
    np.testing.assert_allclose(np.float64(got), expected, atol=tolerance * np.abs(expected).max())


def assert_on_tcgen05(kernels):
    ptx = "".join(variant.ptx for kernel in kernels for variant in kernel.variants)
    assert "tcgen05.mma" in ptx
    assert "mma.sync" not in ptx


def weights_of(q, k, causal):
    scores = np.float64(q) @ np.float64(k).mT / q.shape[-1] ** 0.5
    queries, keys = scores.shape[-2:]
    weights = np.exp(scores) * (np.tri(queries, keys, keys - queries) if causal else 1)
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "m, n, k, dtype",
    [
        (520, 520, 136, np.float16),
        (8, 264, 1024, ml_dtypes.bfloat16),
        (136, 272, 256, ml_dtypes.float8_e4m3fn),
    ],
)
def test_matmul(launched, m, n, k, dtype):
    a, b = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype)
    assert_close(tw.ops.matmul(a, b.T, out_dtype="float32"), np.float64(a) @ np.float64(b).T)
    assert_on_tcgen05(launched)


def test_grouped_matmul(launched):
    a, b = normal(200, 128), normal(2, 128, 136)
    expected = np.concatenate([np.float64(a[:70]) @ b[0], np.float64(a[70:]) @ b[1]])
    assert_close(tw.ops.grouped_matmul(a, b, np.array([70, 130], np.int32)), expected)
    assert_on_tcgen05(launched)


@pytest.mark.parametrize("size, causal", [(64, False), (128, True), (256, True)])
@pytest.mark.slow(after=1)
def test_attention_and_its_gradients(launched, size, causal):
    (q, d_out), (k, v) = normal(2, 1, 1, 136, size), normal(2, 1, 1, 300, size)
    weights = weights_of(q, k, causal)
    out, *results = both_passes(q, k, v, d_out, causal)
    assert_close(out, weights @ v)
    d_weights = np.float64(d_out) @ np.float64(v).mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) / size**0.5
    for got, expected in zip(
        results, (d_scores @ k, d_scores.mT @ q, weights.mT @ d_out), strict=True
    ):
        assert_close(got, expected, 4e-3)
    assert_on_tcgen05(launched)


@pytest.mark.parametrize("size", [128, 256])
def test_decode(launched, size):
    q, (k, v) = normal(1, 4, 1, size), normal(2, 1, 1, 300, size)
    assert_close(tw.ops.decode(q, k, v), weights_of(q, k, False) @ v)
    assert_on_tcgen05(launched)


def test_latent_decode(launched):
    q, cache = normal(1, 40, 1, 576), normal(1, 140, 576)
    expected = weights_of(q, cache[None], False) @ cache[None, ..., :512]
    assert_close(tw.ops.mla_decode(q, cache, scale=576**-0.5), expected)
    assert_on_tcgen05(launched)


def test_rows():
    x = normal(5, 1000)
    assert_close(tw.ops.softmax(x), np.exp(np.float64(x)) / np.exp(np.float64(x)).sum(1)[:, None])
    assert_close(
        tw.ops.rms_norm(x, x[0]), x / np.sqrt((np.float64(x) ** 2).mean(1))[:, None] * x[0]
    )
