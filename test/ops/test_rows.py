import ml_dtypes
import numpy as np
import pytest

import tilewright as tw

SHAPES = pytest.mark.parametrize(
    "shape, dtype",
    [
        ((5,), "float32"),
        ((3, 3, 1024), "bfloat16"),
        ((5, 1001), "float16"),
        ((2, 5120), "bfloat16"),
        ((1, 20000), "bfloat16"),
        pytest.param((200, 32768), "bfloat16", marks=pytest.mark.gpu),
        ((2, 40000), "float32"),
        ((0, 1024), "bfloat16"),
        pytest.param((3001, 4096), "bfloat16", marks=pytest.mark.gpu),
        pytest.param((300, 50257), "float16", marks=pytest.mark.gpu),
    ],
)


def softmax(x):
    weights = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def normalized(x, eps):
    x = x.astype(np.float64)
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + eps)


@SHAPES
def test_softmax(normal, assert_close, shape, dtype):
    x = normal(*shape, dtype=dtype)
    out = tw.ops.softmax(x)
    assert out.dtype == dtype
    assert_close(out, softmax(x))


def test_softmax_of_extreme_entries(assert_close):
    lowest = np.finfo(np.float32).min
    x = np.array(
        [[-np.inf, 0, 1, -np.inf], [1e9, 1e9, 0, 0], [3e38, 0, 3e38, -3e38], [lowest] * 4],
        np.float32,
    )
    assert_close(tw.ops.softmax(x), softmax(x))


def test_softmax_of_a_long_row_that_starts_masked(normal, assert_close):
    x = normal(1, 40000, dtype="float32")
    x[:, :35000] = -np.inf
    assert_close(tw.ops.softmax(x), softmax(x))


def test_softmax_along_a_strided_dimension(normal, assert_close):
    x = normal(24, 8).T
    assert_close(tw.ops.softmax(x), softmax(x))


@SHAPES
def test_rms_norm(normal, assert_close, shape, dtype):
    x, weight = normal(*shape, dtype=dtype), normal(shape[-1], dtype=dtype)
    assert_close(tw.ops.rms_norm(x, weight, eps=0.1), normalized(x, 0.1) * weight)


@SHAPES
def test_layer_norm(normal, assert_close, shape, dtype):
    x = (normal(*shape, dtype="float32") + 3).astype(dtype)
    weight, bias = normal(2, shape[-1], dtype="float32")
    centred = x - x.astype(np.float64).mean(-1, keepdims=True)
    assert_close(tw.ops.layer_norm(x, weight, bias), normalized(centred, 1e-5) * weight + bias)


def test_layer_norm_keeps_a_small_variance_beside_a_large_mean(normal):
    x = normal(2, 100, dtype="float32") + 1e4
    expected = normalized(x - x.astype(np.float64).mean(-1, keepdims=True), 1e-5)
    np.testing.assert_allclose(tw.ops.layer_norm(x), expected, atol=5e-3)


def assert_quantized(x, values, scales, width, dtype="float8_e4m3fn"):
    x, info = x.astype(np.float64), ml_dtypes.finfo(dtype)
    assert values.dtype == dtype and values.shape == x.shape
    largest = np.maximum.reduceat(np.abs(x), range(0, x.shape[-1], width), -1)
    np.testing.assert_allclose(scales, largest / float(info.max), rtol=1e-6, atol=1e-14)
    exact = x / scales.repeat(width, -1)[..., : x.shape[-1]]
    half_step = np.maximum(np.abs(exact), float(info.tiny)) * float(info.eps) / 2
    assert np.all(np.abs(values.astype(np.float64) - exact) <= half_step * 1.001)


@SHAPES
def test_quantize_by_rows(normal, shape, dtype):
    x = normal(*shape, dtype=dtype)
    assert_quantized(x, *tw.ops.quantize_fp8(x), shape[-1])


def test_quantize_by_blocks_with_one_of_zeros(normal):
    x = normal(2, 19, 304)
    x[0, 0, :128] = 0
    assert_quantized(x, *tw.ops.quantize_fp8(x, "float8_e5m2", blocked=True), 128, "float8_e5m2")
