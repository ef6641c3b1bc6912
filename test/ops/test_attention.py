import numpy as np
import pytest

import tilewright as tw
from tilewright.ops import tiling

from .passes import both_passes


def weights_of(q, k, causal, scale=None):
    q, k = q.astype(np.float64), k.astype(np.float64).repeat(q.shape[1] // k.shape[1], 1)
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if causal:
        queries, keys = scores.shape[-2:]
        scores = np.where(np.tri(queries, keys, keys - queries), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e30))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def reference(q, k, v, causal, scale=None):
    return weights_of(q, k, causal, scale) @ v.astype(np.float64).repeat(
        q.shape[1] // k.shape[1], 1
    )


def gradients(q, k, v, d_out, causal):
    group, weights = q.shape[1] // k.shape[1], weights_of(q, k, causal)
    q, d_out = q.astype(np.float64), d_out.astype(np.float64)
    d_weights = d_out @ v.astype(np.float64).repeat(group, 1).mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    d_scores *= q.shape[-1] ** -0.5
    d_k, d_v = (
        x.reshape(*k.shape[:2], group, *k.shape[2:]).sum(2)
        for x in (d_scores.mT @ q, weights.mT @ d_out)
    )
    return d_scores @ k.astype(np.float64).repeat(group, 1), d_k, d_v


def case(*values, gpu=False):
    return pytest.param(*values, marks=[pytest.mark.gpu] * gpu, id="-".join(map(str, values)))


SHAPES = "batch, heads, kv_heads, queries, keys, size, causal, dtype"
CASES = [
    case(2, 2, 1, 70, 200, 64, False, "float16"),
    case(1, 2, 1, 200, 330, 64, True, "bfloat16"),
    case(1, 1, 1, 130, 130, 96, True, "float16"),
    case(1, 1, 1, 128, 384, 128, False, "bfloat16"),
    case(1, 2, 2, 260, 260, 128, True, "float16"),
    case(1, 1, 1, 70, 170, 256, True, "float16"),
    case(1, 1, 1, 20, 30, 24, False, "float16"),
    *(
        case(2, 16, 2, queries, keys, size, causal, "bfloat16", gpu=True)
        for size in (64, 96, 128, 256)
        for queries, keys, causal in ((1024, 1024, False), (777, 1111, True))
    ),
]


@pytest.mark.parametrize(SHAPES, CASES)
def test_forward(normal, assert_close, batch, heads, kv_heads, queries, keys, size, causal, dtype):
    q = normal(batch, heads, queries, size, dtype=dtype)
    k, v = normal(2, batch, kv_heads, keys, size, dtype=dtype)
    out = tw.ops.attention(q, k, v, causal)
    assert out.dtype == dtype
    assert_close(out, reference(q, k, v, causal), roundings=4)


@pytest.mark.parametrize(SHAPES, CASES)
@pytest.mark.slow(after=2)
def test_backward(normal, assert_close, batch, heads, kv_heads, queries, keys, size, causal, dtype):
    q, d_out = normal(2, batch, heads, queries, size, dtype=dtype)
    k, v = normal(2, batch, kv_heads, keys, size, dtype=dtype)
    _, *results = both_passes(q, k, v, d_out, causal)
    for got, expected in zip(results, gradients(q, k, v, d_out, causal), strict=True):
        # A row's gradient can cancel to nothing, so errors are judged against the whole head.
        assert_close(got.reshape(batch, -1), expected.reshape(batch, -1), roundings=24)


@pytest.mark.parametrize(
    "size, causal, dtype",
    [
        *((size, True, "float16") for size in (64, 96, 128)),
        *((size, False, "bfloat16") for size in (64, 96, 128)),
        (64, False, "float16"),
    ],
)
@pytest.mark.slow(after=2)
def test_forward_with_the_tiles_of_a_large_problem(
    monkeypatch, normal, assert_close, size, causal, dtype
):
    work = tiling.AttentionWork((8, 32, 4096, size), size, dtype, 4096, causal)
    chosen = tiling.for_attention(work, tiling.chip(None))
    assert chosen[1] == (dtype == "bfloat16")
    monkeypatch.setattr(tiling, "for_attention", lambda *_: chosen)
    q, (k, v) = normal(1, 1, 200, size, dtype=dtype), normal(2, 1, 1, 400, size, dtype=dtype)
    assert_close(tw.ops.attention(q, k, v, causal), reference(q, k, v, causal), roundings=4)


def test_scores_far_below_zero_do_not_overflow_beyond_the_last_key(normal):
    q, k = np.full((1, 1, 20, 64), 4, np.float16), np.full((1, 1, 30, 64), -4, np.float16)
    v, d_out = normal(1, 1, 30, 64), normal(1, 1, 20, 64)
    _, *results = both_passes(q, k, v, d_out, False)
    for got, expected in zip(results, gradients(q, k, v, d_out, False), strict=True):
        np.testing.assert_allclose(got, expected, atol=0.01)


def test_views_of_a_packed_projection_and_a_given_scale(normal, assert_close):
    q, k, v = normal(1, 40, 3, 2, 64).transpose(2, 0, 3, 1, 4)
    out = tw.ops.attention(q, k, v, scale=2.5)
    assert_close(out, reference(q, k, v, False, 2.5), roundings=4)


def test_no_queries(normal):
    q = normal(1, 2, 0, 64)
    assert tw.ops.attention(q, q, q, causal=True).shape == q.shape


@pytest.mark.parametrize(
    SHAPES,
    [
        case(1, 8, 2, 1, 300, 128, False, "bfloat16"),
        case(2, 4, 1, 3, 130, 64, True, "float16"),
        case(1, 24, 1, 3, 70, 64, True, "float16"),
        case(1, 1, 1, 1, 1200, 64, False, "float16"),
        case(1, 2, 1, 1, 70, 256, False, "float16"),
        case(3, 32, 8, 1, 5000, 128, False, "bfloat16", gpu=True),
        case(1, 8, 1, 4, 30001, 96, True, "float16", gpu=True),
    ],
)
@pytest.mark.slow(after=2)
def test_few_queries(
    normal, assert_close, batch, heads, kv_heads, queries, keys, size, causal, dtype
):
    q = normal(batch, heads, queries, size, dtype=dtype)
    k, v = normal(2, batch, kv_heads, keys, size, dtype=dtype)
    assert_close(tw.ops.attention(q, k, v, causal), reference(q, k, v, causal), roundings=4)


def test_decoding_reads_nothing_beyond_each_length(normal, assert_close):
    q, (k, v) = normal(5, 2, 2, 64), normal(2, 5, 1, 150, 64)
    lengths = np.array([150, 67, 1, 0, 999], np.int32)
    for sequence, length in enumerate(lengths):
        k[sequence, :, length:] = v[sequence, :, length:] = np.nan
    out = tw.ops.decode(q, k, v, lengths)
    for b, length in enumerate(lengths):
        expected = reference(q[[b]], k[[b], :, :length], v[[b], :, :length], True)
        assert_close(out[[b]], expected, roundings=4)


@pytest.mark.parametrize(
    "heads, queries, lengths",
    [case(16, 1, [140, 3]), case(40, 2, [70]), case(128, 1, [4096, 1, 3001], gpu=True)],
)
@pytest.mark.slow(after=1)
def test_latent_decoding(normal, assert_close, heads, queries, lengths):
    q = normal(len(lengths), heads, queries, 576, dtype="bfloat16")
    cache = normal(len(lengths), max(lengths), 576, dtype="bfloat16")
    out = tw.ops.mla_decode(q, cache, np.array(lengths), scale=0.05)
    for b, length in enumerate(lengths):
        k = cache[[b], None, :length]
        assert_close(out[[b]], reference(q[[b]], k, k[..., :512], True, 0.05), roundings=4)
