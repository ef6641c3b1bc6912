"""What `matmul` does before and after its product."""

import pytest

import tilewright as tw
from tilewright.ops import product_tiling
from tilewright.ops.kernels.common import Tiles

from .exact import assert_near, assert_near_with_gradients, case, every_target, torch

functional = torch.nn.functional


def gated(a, b, bias, residual, norm=None):
    a = (
        a.double()
        if norm is None
        else functional.rms_norm(a.double(), norm.shape, norm.double(), 1e-6)
    )
    gate, other = (a @ b.double().T + bias).chunk(2, -1)
    return functional.silu(gate) * other + residual


def ours(a, b, bias, residual, norm=None, **more):
    return tw.ops.matmul(a, b.T, bias, activation="swiglu", residual=residual, norm=norm, **more)


@every_target
@pytest.mark.parametrize("m", [1, 70])
@pytest.mark.slow(after=2)
def test_norm_swiglu_and_residual(tensor, m):
    inputs = tensor(m, 136), tensor(172, 136) / 8, tensor(172), tensor(m, 86), tensor(136)
    assert_near(ours(*inputs, constant_b=True), gated(*inputs))


def test_their_gradients(tensor):
    inputs = tensor(2, 4, 24), tensor(32, 24) / 4, tensor(32), tensor(2, 4, 16), tensor(24)
    assert_near_with_gradients(ours, gated, inputs)


@pytest.mark.parametrize(
    "tiles",
    [Tiles(16, 128, 64, 2, 128, splits=2), Tiles(128, 128, 64, 2, 256, stays_inside=True)],
    ids=["split", "moved"],
)
def test_accumulating_into_a_view(monkeypatch, tensor, tiles):
    monkeypatch.setattr(product_tiling, "fastest", lambda *_: tiles)
    inputs, whole = (
        (tensor(150, 136), tensor(176, 136) / 8, tensor(176), tensor(150, 88)),
        tensor(150, 104),
    )
    expected, out = whole.double(), whole[:, 8:96]
    expected[:, 8:96] += gated(*inputs)
    assert ours(*inputs, out=out, accumulate=True) is out
    assert_near(whole, expected)


@pytest.mark.parametrize("m", [1, 130])
def test_an_out_that_is_also_an_operand(tensor, m):
    a, b = tensor(m, 136), tensor(136, 136)
    expected = a.double() @ b.double().T + a
    assert_near(tw.ops.matmul(a, b.T, residual=a, out=a), expected)


@pytest.mark.parametrize("m", [case(m, gpu=True) for m in (1, 7, 100, 500, 3000)])
@pytest.mark.parametrize("n, k", [(4104, 2048), (1000, 14336), (9000, 520)])
def test_large(tensor, m, n, k):
    inputs = tensor(m, k), tensor(2 * n, k) * k**-0.5, tensor(2 * n), tensor(m, n), tensor(k)
    assert_near(ours(*inputs), gated(*inputs))
    out = tensor(m, 2 * n, dtype=torch.float32)
    expected = out + inputs[0].double() @ inputs[1].double().T
    assert_near(tw.ops.matmul(inputs[0], inputs[1].T, out=out, accumulate=True), expected, 256)


@pytest.mark.gpu
@pytest.mark.parametrize("m, n, k", [(4096, 4096, 4096), (16, 2048, 8192), (512, 1024, 16384)])
def test_fp8_sums_are_as_accurate_as_those_of_cublas(tensor, m, n, k):
    a, b = (tensor(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    one, expected = tensor([1.0]), a.double() @ b.double().T
    theirs = torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32)
    error = (tw.ops.matmul(a, b.T, out_dtype="float32") - expected).norm()
    assert error <= 1.001 * (theirs - expected).norm()
