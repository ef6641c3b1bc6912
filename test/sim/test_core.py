"""The native core: what it computes of undefined bytes, and that it trusts no offset."""

import numpy as np
import pytest

from tilewright.sim import _core
from tilewright.sim.check.shadow import Shadow

from .kernels import kinds, run

# r1 has a defined low half, and r2 a defined high half. h1 is never written.
HALVES = "mov.b16 h0, 0x0102; mov.b32 r1, {h0, h1}; mov.b32 r2, {h1, h0};"


@pytest.mark.parametrize(
    ("line", "defined"),
    [
        ("add.u32 r0, r1, 1;", [0]),
        ("add.u32 r0, r2, 1;", []),
        ("mul.lo.u32 r0, r1, r1;", [0]),
        ("and.b32 r0, r1, 0xFFFF;", [0, 1]),
        ("or.b32 r0, r2, 0xFFFF;", [0, 1]),
        ("xor.b32 r0, r2, 5;", [1]),
        ("shl.b32 r0, r1, 16;", [0, 1]),
        ("shr.u32 r0, r1, 16;", [1]),
        ("shr.s32 r0, r1, 16;", []),
        ("shr.u32 r0, 1, r2;", []),
        ("prmt.b32 r0, r1, r2, 0x7610;", [0, 1]),
        ("bfi.b32 r0, r1, r2, 0, 16;", [0, 1]),
        ("bfe.u32 r0, r2, 16, 16;", [0, 1]),
        ("cvt.s32.s16 r0, r2;", []),
        ("cvt.u32.u16 r0, r1;", [0, 1]),
        ("setp.eq.u32 p0, tid, 0; selp.b32 r0, r1, r2, p0;", [0]),
        ("setp.eq.u32 p0, r1, 0; selp.b32 r0, 1, 2, p0;", []),
        ("add.f32 r0, r1, 1.0;", []),
        ("cvt.rn.f16x2.f32 r0, r1, 1.0;", [0]),
        ("mov.b64 d0, {r1, r2}; mov.b64 {r3, r0}, d0;", [1]),
    ],
)
def test_which_halves_of_a_result_are_defined(line, defined):
    def is_defined(half):
        body = f"{HALVES} {line} mov.b32 {{h2, h3}}, r0; st.global.b16 [arg0], h{2 + half};"
        return kinds(run(body, np.zeros(1, np.uint16), block=1)) == []

    assert [half for half in (0, 1) if is_defined(half)] == defined


def test_an_undefined_guard_among_computations_is_reported_at_its_line():
    body = "mov.b32 r0, 0;\n@p5 add.u32 r0, r0, 1;\nmov.b32 r1, r0;"
    (finding,) = run(body).findings
    assert (finding.rule, finding.sites[-1].instruction) == ("uninitialized-use", "add.u32")


def test_half_products_add_in_the_order_of_k():
    """2^24 + 1 + 1 is 2^24 from the left, and 2^24 + 2 in any order that adds the ones first."""
    body = """and.b32 r9, lane, 3; setp.eq.u32 p0, r9, 0; setp.eq.u32 p1, r9, 1;
    selp.b32 r1, 0x3C00, 0, p1; selp.b32 r1, 0x3C006C00, r1, p0; mov.b32 r2, 0;
    mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {r4, r5, r6, r7}, {r1, r1}, {r1},
    {r2, r2, r2, r2}; mad.wide.u32 d0, tid, 16, arg0; st.global.v4.b32 [d0], {r4, r5, r6, r7};"""
    out = np.zeros(128, np.float32)
    assert run(body, out, block=32).ok
    assert set(out.tolist()) == {2.0**24}


@pytest.mark.parametrize("start", [-1, 13, 2**63 - 1, -(2**63)])
def test_a_row_outside_its_memory_is_refused(start):
    memory, starts = np.zeros(16, np.uint8), np.array([0, start])
    for access in (
        lambda: _core.take_rows(memory, starts, 4),
        lambda: _core.put_rows(memory, starts, np.ones((2, 4), np.uint8)),
        lambda: _core.fill_rows(memory, starts, 4, True),
        lambda: Shadow(16).has_rival(starts, 4, True),
    ):
        with pytest.raises(ValueError, match="out of bounds"):
            access()
    assert not memory.any()
