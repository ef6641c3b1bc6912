import math

import numpy as np
import pytest

import tilewright as tw
from tilewright.ops import product_tiling
from tilewright.ops.kernels.common import Tiles

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * 0.5 * (1 + np.tanh(x / 2)),
    "gelu": lambda x: x * 0.5 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


def wide(x):
    return x.astype(np.float64)


def force(monkeypatch, tiles):
    monkeypatch.setattr(product_tiling, "fastest", lambda *_: tiles)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("m, n, k", [(1, 8, 8), (64, 128, 256), (130, 72, 200), (17, 33, 45)])
def test_matches_float64(normal, assert_close, m, n, k, dtype):
    a, b = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype)
    out = tw.ops.matmul(a, b)
    assert out.dtype == a.dtype
    assert_close(out, wide(a) @ wide(b))


@pytest.mark.parametrize("by_flag", [False, True])
@pytest.mark.parametrize("flips_a, flips_b", [(False, True), (True, False), (True, True)])
def test_transposed_operands(normal, assert_close, flips_a, flips_b, by_flag):
    a, b = normal(72, 136), normal(136, 40)
    left, right = a.T.copy() if flips_a else a, b.T.copy() if flips_b else b
    if by_flag:
        out = tw.ops.matmul(left, right, transpose_a=flips_a, transpose_b=flips_b)
    else:
        out = tw.ops.matmul(left.T if flips_a else left, right.T if flips_b else right)
    assert_close(out, wide(a) @ wide(b))


@pytest.mark.parametrize(
    "a_shape, b_shape",
    [
        ((24,), (24, 16)),
        ((2, 3, 5, 24), (24, 16)),
        ((5, 24), (3, 24, 16)),
        ((3, 5, 24), (3, 24, 16)),
        ((2, 2, 5, 24), (2, 2, 24, 16)),
        ((0, 24), (24, 16)),
        ((5, 0), (0, 16)),
        ((0, 5, 24), (0, 24, 16)),
    ],
)
def test_batches_and_empty_operands(normal, assert_close, a_shape, b_shape):
    a, b = normal(*a_shape), normal(*b_shape)
    assert_close(tw.ops.matmul(a, b), wide(a) @ wide(b))


def test_a_transposed_batch_times_one_matrix(normal, assert_close):
    a, b = normal(3, 24, 8), normal(24, 16)
    assert_close(tw.ops.matmul(a, b, transpose_a=True), wide(a).mT @ wide(b))


def test_views_with_gaps(normal, assert_close):
    a, b = normal(20, 64)[::2, 8:40], normal(64, 32)[::2, ::2]
    assert_close(tw.ops.matmul(a, b), wide(a) @ wide(b))


@pytest.mark.parametrize("out_dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_bias_and_activation(normal, assert_close, name, out_dtype):
    a, b, bias = normal(20, 8), normal(8, 40), normal(40, dtype="float32")
    out = tw.ops.matmul(a, b, bias, activation=name, out_dtype=out_dtype)
    assert out.dtype == out_dtype
    assert_close(out, ACTIVATIONS[name](wide(a) @ wide(b) + bias))


def test_gelu_of_float16_numbers_is_off_by_little_more_than_rounding():
    x = np.arange(0, 2**16, 16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)].reshape(-1, 32)
    out = tw.ops.matmul(x, np.eye(32, dtype=np.float16), activation="gelu")
    np.testing.assert_allclose(out, ACTIVATIONS["gelu"](wide(x)), rtol=2**-11, atol=4e-6)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_keep_nan_and_infinity(name):
    bias = np.array([np.nan, np.inf] * 4, np.float32)
    out = tw.ops.matmul(*np.zeros((2, 8, 8), np.float16), bias, activation=name)
    np.testing.assert_array_equal(out[0], bias)


@pytest.mark.parametrize("flips, splits", [(False, 1), (True, 2)])
def test_last_tiles_that_move_back_store_once(monkeypatch, normal, assert_close, flips, splits):
    force(monkeypatch, Tiles(64, 64, 64, 2, 128, splits, stays_inside=True))
    a, b = normal(88, 88), normal(104, 88)
    a, b = (a.T, b.T.copy()) if flips else (a, b.T)
    assert_close(tw.ops.matmul(a, b), wide(a) @ wide(b))


def test_split_k_finishes_the_whole_sum(monkeypatch, normal, assert_close):
    force(monkeypatch, Tiles(64, 64, 64, 3, 128, splits=3))
    a, b, bias = normal(2, 20, 200), normal(2, 200, 72), normal(72)
    out = tw.ops.matmul(a, b, bias, activation="relu")
    assert_close(out, np.maximum(wide(a) @ wide(b) + bias, 0))


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("kind", ["tensor", "row"])
def test_fp8_with_one_scale_for_a_tensor_or_a_row(normal, assert_close, kind, fast):
    a, b = normal(70, 272, dtype=E4M3), normal(40, 272, dtype=E5M2).T
    shapes = {"tensor": ((1,), (1,)), "row": ((70, 1), (1, 40))}[kind]
    left, right = (normal(*shape, dtype="float32") for shape in shapes)
    out = tw.ops.matmul(a, b, scale_a=left, scale_b=right, fast_accumulation=fast)
    assert out.dtype == "bfloat16"
    assert_close(out, (wide(a) * left) @ (wide(b) * right))


@pytest.mark.parametrize("tiles", [None, Tiles(64, 128, 256, 3, 128, 2, stays_inside=True)])
def test_fp8_with_block_scales(monkeypatch, normal, assert_close, tiles):
    if tiles:
        force(monkeypatch, tiles)
    a, b = normal(2, 35, 272, dtype=E4M3), normal(136, 272, dtype=E4M3)
    left, right = normal(2, 35, 3, dtype="float32"), normal(2, 3, dtype="float32")
    out = tw.ops.matmul(a, b, transpose_b=True, scale_a=left, scale_b=right)
    scaled_a = wide(a) * left.repeat(128, -1)[..., :272]
    scaled_b = wide(b) * right.repeat(128, 0).repeat(128, 1)[:136, :272]
    assert_close(out, scaled_a @ scaled_b.T)


def test_fp8_promoted_in_bands(monkeypatch, normal, assert_close):
    force(monkeypatch, Tiles(256, 128, 256, 2, 256, stays_inside=True))
    a, b = normal(300, 272, dtype=E4M3), normal(40, 272, dtype=E4M3).T
    assert_close(tw.ops.matmul(a, b), wide(a) @ wide(b))


def test_fp8_with_b_stored_by_rows(normal, assert_close):
    a, b = normal(20, 48, dtype=E4M3), normal(48, 32, dtype=E4M3)
    assert_close(tw.ops.matmul(a, b), wide(a) @ wide(b))


def grouped(a, b, sizes):
    out, start = np.zeros((len(a), b.shape[2])), 0
    for matrix, size in zip(b, np.maximum(sizes, 0), strict=True):
        out[start : start + size] = wide(a[start : start + size]) @ wide(matrix)
        start += size
    return out


@pytest.mark.parametrize(
    "m, sizes",
    [(150, [70, 0, 1, 79]), (150, [10, -5, 20, 30]), (150, [100, 2**40, 7, 1]), (300, [129, 171])],
)
def test_grouped(normal, assert_close, m, sizes):
    a, b, sizes = normal(m, 72), normal(len(sizes), 72, 40), np.array(sizes)
    assert_close(tw.ops.grouped_matmul(a, b, sizes), grouped(a, b, sizes))


def test_grouped_with_transposed_weights(normal, assert_close):
    a, b, sizes = normal(40, 72), normal(2, 24, 72), np.array([7, 33], np.int32)
    assert_close(tw.ops.grouped_matmul(a, b, sizes, transpose_b=True), grouped(a, b.mT, sizes))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "m, n, k",
    [(16, 4096, 4096), (100, 1000, 8200), (1024, 3072, 768), (2001, 2999, 1001), (4096, 4104, 520)],
)
def test_large(normal, assert_close, m, n, k):
    a, b = normal(m, k, dtype="bfloat16"), normal(n, k, dtype="bfloat16")
    expected = wide(a) @ wide(b).T
    assert_close(tw.ops.matmul(a, b.T), expected)
    assert_close(tw.ops.matmul(a.T.copy().T, b.T.copy()), expected)


@pytest.mark.gpu
def test_large_grouped(normal, assert_close):
    a, b, sizes = normal(3000, 520), normal(5, 520, 1000), np.array([1000, 1, 0, 1500, 499])
    assert_close(tw.ops.grouped_matmul(a, b, sizes), grouped(a, b, sizes))
