"""Arithmetic that only Blackwell has, against NumPy."""

import numpy as np
import pytest

from .kernels import aligned, kinds, run

X, Y = np.float32(1.5), np.float32(-0.375)
# r1 and r2 hold X and Y, h1 and h2 the same in float16, and h3 holds Y in bfloat16.
START = """mov.f32 r1, 1.5; mov.f32 r2, -0.375; cvt.rn.f16.f32 h1, r1; cvt.rn.f16.f32 h2, r2;
cvt.rn.bf16.f32 h3, r2; mov.b64 d1, {r1, r2}; mov.b64 d2, {r2, r2}; mov.f32 r4, 0.0;"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("add.rn.f32.f16 r3, h1, r2;", [X + Y, 0]),
        ("sub.f32.bf16 r3, h3, r1; sub.sat.f32.bf16 r4, h3, r1;", [Y - X, 0]),
        ("fma.rz.f32.f16 r3, h1, h2, r1;", [X * Y + X, 0]),
        ("fma.rn.f32x2 d3, d1, d2, d1; mov.b64 {r3, r4}, d3;", [X * Y + X, Y * Y + Y]),
        ("mul.f32x2 d3, d1, d2; mov.b64 {r3, r4}, d3;", [X * Y, Y * Y]),
        ("max.f32 r3, r2, r4, r1; min.abs.f32 r4, r1, r1, r2;", [X, -Y]),
        ("redux.sync.max.abs.f32 r3, r2, -1;", [-Y, 0]),
        (
            "{ .reg .b8 q; cvt.rn.satfinite.e2m1x2.f32 q, 100.0, r2; cvt.rn.f16x2.e2m1x2 r5, q; }"
            "mov.b32 {h4, h5}, r5; cvt.f32.f16 r3, h4; cvt.f32.f16 r4, h5;",
            [-0.5, 6],
        ),
        (
            "cvt.rp.satfinite.ue8m0x2.f32 h4, r1, 0.25; cvt.rn.bf16x2.ue8m0x2 r5, h4;"
            "mov.b32 {h4, h5}, r5; cvt.f32.bf16 r3, h4; cvt.f32.bf16 r4, h5;",
            [0.25, 2],
        ),
    ],
)
def test_result(body, expected):
    out = aligned(np.zeros(2, np.float32))
    body = f"{START} {body} st.global.v2.b32 [arg0], {{r3, r4}};"
    assert kinds(run(body, out, target="sm_100a")) == []
    assert out.tolist() == expected
