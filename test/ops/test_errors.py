import numpy as np
import pytest

import tilewright as tw
from tilewright import ops


def half(*shape):
    return np.zeros(shape, np.float16)


def of(dtype, *shape):
    return np.zeros(shape, dtype)


A, B, FP8 = half(4, 8), half(8, 16), of("float8_e4m3fn", 256, 256)
Q, ONE = half(1, 4, 32, 64), of("float32", 1)

REFUSALS = {
    "matmul cannot take `a`: it must be an array, and is of type list": lambda: ops.matmul([1], B),
    "`b`: it must be an array, and is of type NoneType": lambda: ops.matmul(A, None),
    "`a`: its elements are float32, and must be float16, bfloat16, float8_e4m3fn or float8_e5m2": (
        lambda: ops.matmul(of("float32", 4, 8), B)
    ),
    "`b`: its elements are bfloat16, and must be float16": (
        lambda: ops.matmul(A, B.astype("bfloat16"))
    ),
    "`a`: its shape is (), and must be (..., K)": lambda: ops.matmul(half(), B),
    "`b`: its shape is (8,), and must be that of a matrix": lambda: ops.matmul(A, half(8)),
    "`b`: its shape is (16, 8), and must be (..., 8, N)": lambda: ops.matmul(A, B.T),
    "`b`: its shape is (8, 16), and must be (..., N, 8)": (
        lambda: ops.matmul(A, B, transpose_b=True)
    ),
    "`a`: its shape is (2, 4, 8), and must be that of one matrix, or of a batch of (3,)": (
        lambda: ops.matmul(half(2, 4, 8), half(3, 8, 16))
    ),
    "`bias`: its shape is (), and must be (16,)": lambda: ops.matmul(A, B, half()),
    "`activation`: it is 'swish', and must be None, relu, silu, gelu, gelu_tanh, swiglu or": (
        lambda: ops.matmul(A, B, activation="swish")
    ),
    "`transpose_a`: it is 'no', and must be True or False": (
        lambda: ops.matmul(A, B, transpose_a="no")
    ),
    "`out_dtype`: it is int8, and must be": lambda: ops.matmul(A, B, out_dtype=np.int8),
    "`a`: it is float16, and only fp8 operands have scales": lambda: ops.matmul(A, B, scale_a=ONE),
    "`scale_b`: it must be an array": lambda: ops.matmul(FP8, FP8, scale_a=ONE),
    "must be one element each, (256, 1) and (1, 256) or (256, 2) and (2, 2)": (
        lambda: ops.matmul(FP8, FP8, scale_a=of("float32", 256), scale_b=ONE)
    ),
    "grouped_matmul cannot take `sizes`: its shape is (3,), and must be (2,)": (
        lambda: ops.grouped_matmul(A, half(2, 8, 16), of("int32", 3))
    ),
    "`b`: its shape is (8, 16), and must be (groups, 8, N)": (
        lambda: ops.grouped_matmul(A, B, of("int32", 1))
    ),
    "attention cannot take `q`: its shape is (4, 32, 64), and must be (batch, heads": (
        lambda: ops.attention(Q[0], Q, Q)
    ),
    "`q`: its head size is 512, and must be 8, 16, ... or 256": (
        lambda: ops.attention(*half(3, 1, 1, 8, 512))
    ),
    "`k`: its shape is (1, 4, 32, 32), and must be (1, kv_heads, keys, 64)": (
        lambda: ops.attention(Q, Q[..., :32], Q)
    ),
    "`q`: its head size is 20": lambda: ops.attention(*half(3, 1, 1, 8, 20)),
    "`k`: its 3 heads do not divide the 4 of `q`": lambda: ops.attention(Q, Q[:, :3], Q[:, :3]),
    "`v`: its shape is (1, 4, 8, 64), and must be (1, 4, 32, 64)": (
        lambda: ops.attention(Q, Q, Q[:, :, :8])
    ),
    "`k`: it has 8 keys, and needs 32 so that every query sees one": (
        lambda: ops.attention(Q, Q[:, :, :8], Q[:, :, :8], causal=True)
    ),
    "`k`: it has 0 keys": lambda: ops.attention(Q, Q[:, :, :0], Q[:, :, :0]),
    "`causal`: it is an array, and must be True or False": lambda: ops.attention(Q, Q, Q, Q),
    "`scale`: it is -1, and must be a positive number": lambda: ops.attention(Q, Q, Q, scale=-1),
    "`scale`: it is nan": lambda: ops.decode(Q, Q, Q, scale=float("nan")),
    "decode cannot take `lengths`: its elements are float32": lambda: ops.decode(Q, Q, Q, ONE),
    "mla_decode cannot take `q`: its shape is (1, 4, 32, 64)": lambda: ops.mla_decode(Q, Q[0]),
    "`cache`: its shape is (2, 8, 576), and must be (1, keys, 576)": (
        lambda: ops.mla_decode(half(1, 2, 1, 576), half(2, 8, 576))
    ),
    "softmax cannot take `x`: its elements are float64": lambda: ops.softmax(np.zeros(4)),
    "`x`: its shape is (), and must be (..., columns)": lambda: ops.softmax(half()),
    "rms_norm cannot take `weight`: its shape is (4,), and must be (8,)": (
        lambda: ops.rms_norm(A, half(4))
    ),
    "layer_norm cannot take `eps`: it is '1e-5'": lambda: ops.layer_norm(A, eps="1e-5"),
    "`dtype`: it is int8, and must be float8_e4m3fn or float8_e5m2": (
        lambda: ops.quantize_fp8(A, "int8")
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_the_argument_and_the_rule(message):
    with pytest.raises(tw.LaunchError) as caught:
        REFUSALS[message]()
    assert message in str(caught.value)
