"""What the operators should give, in PyTorch's float64, and the comparison with it."""

import pytest

torch = pytest.importorskip("torch")

every_target = pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_100a"], indirect=True)


def case(*values, gpu=False, id=None):
    """A case that is marked `gpu` would only add to the time of a run in the simulator."""
    return pytest.param(*values, marks=[pytest.mark.gpu] * gpu, id=id or "-".join(map(str, values)))


def assert_near(got, expected, roundings=4, dtype=None):
    """In norm and in the worst entry, by the roundings of the result's type."""
    assert got.shape == expected.shape
    unit = roundings * torch.finfo(dtype or got.dtype).eps / 2
    got, expected = got.double(), expected.double()
    assert torch.equal(got.isfinite(), expected.isfinite())
    errors, expected = ((got - expected).nan_to_num(0), expected.nan_to_num(0, 0, 0))
    assert errors.norm() <= unit * expected.norm() + 1e-6
    assert not errors.numel() or errors.abs().max() <= 2 * unit * expected.abs().max() + 1e-6


def assert_near_with_gradients(ours, reference, inputs, roundings=4):
    """Both take the inputs, which the reference gets in float64, and give one or more tensors."""
    results = []
    for function in (ours, reference):
        leaves = [(x if function is ours else x.double()).detach().requires_grad_() for x in inputs]
        outs = function(*leaves)
        outs = outs if isinstance(outs, tuple) else (outs,)
        generator = torch.Generator().manual_seed(1)
        slopes = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in outs]
        results.append([*outs, *torch.autograd.grad(outs, leaves, slopes)])
    for number, (got, expected) in enumerate(zip(*results, strict=True)):
        try:
            assert_near(got, expected, roundings, inputs[0].dtype)
        except AssertionError as error:
            raise AssertionError(f"result or gradient {number} is wrong") from error


def band(queries, keys, before=None, after=None):
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    return (ahead >= (-keys - queries if before is None else -before)) & (
        ahead <= (keys + queries if after is None else after)
    )


def attention(q, k, v, seen=None, scale=None, softcap=None, score=None, bias=0, sinks=None, kept=1):
    """The output and the log-sum-exp, of (..., heads, length, size)."""
    k, v = (x.double().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.double() @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    scores = (scores if score is None else score(scores)) + bias
    if seen is not None:
        scores = scores.masked_fill(~seen.to(q.device), -torch.inf)
    sink = scores.new_tensor(-1e300) if sinks is None else sinks.double()[:, None, None]
    scores = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
    lse = scores.logsumexp(-1)
    return scores.softmax(-1)[..., :-1] * kept @ v, lse.masked_fill(lse < -1e299, -torch.inf)
