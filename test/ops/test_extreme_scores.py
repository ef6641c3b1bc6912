"""Finite inputs give finite and right results, however large the scores or the scale."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw

from .passes import both_passes

EXTREMES = [
    pytest.param("float16", 2.0**4, None, id="steep"),
    pytest.param("float16", 2.0**8, None, id="steeper"),
    pytest.param("float16", 2.0**14, 0.37, id="largest"),
    pytest.param("float16", 1.0, 9e36, id="scale"),
    pytest.param("bfloat16", 2.0**58, 3e30, id="both"),
    pytest.param("bfloat16", 2.0**58, 2.0**-119, id="tiny-scale"),
    pytest.param("bfloat16", 2.0**-45, 9e36, id="tiny-scores"),
]


def problem(dtype, size, queries, keys, width=64):
    """The scores are exact. The first query's are all far below zero, and the second's are zero."""
    rng = np.random.default_rng(1)
    q, k = (rng.integers(-3, 4, (1, 1, n, width)) for n in (queries, keys))
    k[..., :32], q[..., 0, :32], q[..., 1, :] = 3, -3, 0
    v = rng.standard_normal(k.shape)
    return (q * size).astype(dtype), (k * size).astype(dtype), v.astype(dtype)


def exact_weights(q, k, scale, causal):
    scores = q.astype(np.float64) @ k.astype(np.float64).mT
    if causal:
        queries, keys = scores.shape[-2:]
        scores = np.where(np.tri(queries, keys, keys - queries), scores, -np.inf)
    weights = np.exp((scores - scores.max(-1, keepdims=True)) * (scale or q.shape[-1] ** -0.5))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("dtype, size, scale", EXTREMES)
@pytest.mark.parametrize("queries, keys", [(20, 150), (3, 700)], ids=["forward", "decode"])
def test_outputs(assert_close, dtype, size, scale, queries, keys):
    q, k, v = problem(dtype, size, queries, keys)
    expected = exact_weights(q, k, scale, True) @ v.astype(np.float64)
    assert_close(tw.ops.attention(q, k, v, True, scale=scale), expected, roundings=4)


def test_latent_decoding(assert_close):
    q, k, _ = problem("bfloat16", 2.0**50, 3, 140, 576)
    expected = exact_weights(q, k, 1e20, True) @ k[..., :512].astype(np.float64)
    assert_close(tw.ops.mla_decode(q, k[0], scale=1e20) / 2**50, expected / 2**50, 4, "bfloat16")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("queries", [20, 3])
def test_the_greatest_values_stay_what_they_are(dtype, queries):
    q = np.linspace(1, 2000, queries).repeat(64).reshape(1, 1, queries, 64).astype(dtype)
    k, v = (np.full((1, 1, 150, 64), n, dtype) for n in (77, ml_dtypes.finfo(dtype).max))
    assert np.all(tw.ops.attention(q, k, v, True) == v[..., :queries, :])


def gradients(q, k, v, d_out, scale):
    """Ours and the exact ones, in pairs."""
    _, *results = both_passes(q, k, v, d_out, True, scale)
    weights = exact_weights(q, k, scale, True)
    q, k, v, d_out = (each.astype(np.float64) for each in (q, k, v, d_out))
    d_weights = d_out @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    d_scores *= scale or 64**-0.5
    return zip(results, (d_scores @ k, d_scores.mT @ q, weights.mT @ d_out), strict=True)


@pytest.mark.parametrize("dtype, size, scale", EXTREMES[1:4])
def test_gradients_where_one_key_takes_all_the_weight(normal, assert_close, dtype, size, scale):
    q, k, v = problem(dtype, size, 20, 150)
    d_out = normal(*q.shape, dtype=dtype)
    d_out[exact_weights(q, k, scale, True).max(-1) < 1] = 0  # Those of tied keys do not fit.
    for got, exact in gradients(q, k, v, d_out, scale):
        assert_close(got, exact)


def test_gradients_of_close_scores_that_are_far_from_zero(normal, assert_close):
    q, k, v = (np.tile(each, (2, 2, 1, 1)) for each in problem("float16", 1, 20, 150))
    k[..., 0], q[..., 0], q[..., ::3, 0], q[..., 1::3, 0] = 2048, 0, 2048, -2048
    for got, exact in gradients(q, k, v, normal(*q.shape), None):
        assert_close(got[..., 1:].reshape(4, -1), exact[..., 1:].reshape(4, -1), roundings=24)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_softmax(dtype):
    top = ml_dtypes.finfo(dtype).max
    x = np.array([[top, -top, top, 0], [-top] * 4, [-top, -top, -top / 2, -top]], dtype)
    assert tw.ops.softmax(x).tolist() == [[0.5, 0, 0.5, 0], [0.25] * 4, [0, 0, 1, 0]]
