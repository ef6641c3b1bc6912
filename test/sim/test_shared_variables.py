"""Volatile shared arrays, and overruns from one shared variable into the next."""

import numpy as np
import pytest

from .kernels import aligned, rules, run

FILL = "mad.lo.u32 r0, tid, 4, smem; st.volatile.shared.b32 [r0], tid;"
OUT = "mad.wide.u32 d0, tid, 4, arg0; st.global.b32 [d0], r2;"


def out():
    return aligned(np.zeros(64, np.uint32))


@pytest.mark.parametrize(
    ("between", "partner", "expected"),
    [
        ("", 0, []),
        ("", 32, ["volatile-race"]),
        ("membar.cta;", 32, ["volatile-race"]),
        ("bar.sync 0;", 32, []),
        ("", 1, ["volatile-lanes"]),
        ("bar.warp.sync -1;", 1, []),
    ],
)
@pytest.mark.parametrize("load", ["ld.volatile.shared.b32 r2, [r1];", "GENERIC"])
def test_volatile_data_needs_a_barrier(between, partner, load, expected):
    if load == "GENERIC":
        load = "cvt.u64.u32 d1, r1; cvta.shared.u64 d1, d1; ld.volatile.b32 r2, [d1];"
    body = f"{FILL} {between} xor.b32 r1, tid, {partner}; mad.lo.u32 r1, r1, 4, smem; {load} {OUT}"
    assert rules(run(body, out())) == expected


def test_a_volatile_overwrite_must_follow_the_reads():
    body = f"""{FILL} bar.sync 0; xor.b32 r1, r0, 128; ld.volatile.shared.b32 r2, [r1];
    st.volatile.shared.b32 [r0], r2; {OUT}"""
    assert rules(run(body, out())) == ["volatile-race"]


SPIN = "spin: ld.volatile.shared.b32 r3, [smem + 512]; setp.eq.u32 p1, r3, 0; @p1 bra spin;"
PEELED = f"""ld.volatile.shared.b32 r3, [smem + 512]; setp.ne.u32 p1, r3, 0; @p1 bra go;
{SPIN} go: st.global.b32 [arg0], r3;"""
SIGNAL = "bar.warp.sync -1; @first st.volatile.shared.b32 [smem + 512], 1;"


@pytest.mark.parametrize(
    ("produce", "wait", "expected"),
    [
        (FILL + SIGNAL, SPIN, []),
        (FILL + SIGNAL, PEELED, []),
        (FILL + SIGNAL.replace("st.volatile.shared.b32", "red.shared.add.u32"), SPIN, []),
        (SIGNAL + FILL, SPIN, ["volatile-race"]),
    ],
)
def test_a_volatile_flag_hands_over_volatile_data(produce, wait, expected):
    body = f"""@first st.shared.b32 [smem + 512], 0; bar.sync 0;
    setp.eq.u32 p0, warp, 1; @p0 bra consumer; {produce} ret;
    consumer: {wait} mad.lo.u32 r1, lane, 4, smem; ld.volatile.shared.b32 r2, [r1]; {OUT}"""
    assert rules(run(body, out())) == expected


ARRAYS = ".shared .align 16 .b32 a[62]; .shared .align 4 .b32 b[64];"
WRITE = "st.shared.b32 [r0], 1;"


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ("mov.u32 r0, a; mad.lo.u32 r0, tid, 4, r0;" + WRITE, "byte 248 of a, which has 248"),
        ("mov.u32 r0, b; mad.lo.u32 r0, tid, 4, r0;" + WRITE, None),
        ("st.shared.b32 [b + -4], 1;", "byte -4 of b"),
        ("st.shared.b32 [pool + -4], 1;", "byte -4 of pool"),
        ("st.shared.v4.b32 [a + 240], {1, 1, 1, 1};", "16 bytes at byte 240 of a"),
        ("mov.u64 d0, a; cvta.shared.u64 d0, d0; st.b32 [d0 + 248], 1;", "reaches byte 0 of b"),
        ("""mov.u32 r0, a; mov.u32 r1, 0; @!first ret; again: st.shared.b32 [r0], 1;
         add.u32 r0, r0, 4; add.u32 r1, r1, 1; setp.le.u32 p0, r1, 62; @p0 bra again;""", "of a"),
        ("mov.u32 r1, a; mov.u32 r2, b; selp.b32 r0, r1, r2, first;" + WRITE, None),
        ("mov.u32 r0, a; @first mov.u32 r0, b;" + WRITE, None),
        ("mov.u32 r1, a; mov.u32 r2, b; sub.u32 r2, r2, r1; add.u32 r0, r1, r2;" + WRITE, None),
        ("mov.u32 r1, a; and.b32 r1, r1, 15; mov.u32 r0, b; add.u32 r0, r0, r1;" + WRITE, None),
    ],
)  # fmt: skip
def test_an_address_stays_in_its_variable(steps, words):
    report = run(f"mov.u32 r9, a; mov.u32 r9, b; {steps}", module=ARRAYS)
    assert rules(report) == ["out-of-bounds"] * bool(words)
    assert not words or words in str(report)
