"""Other orders of blocks and atomics, and the trials that clear a race in doubt."""

import numpy as np
import pytest

from tilewright import sim

from .kernels import rules, run

# The block that draws the last ticket reads every part. Block 0 forgets its fence.
LAST_BLOCK = """@!first ret; mad.wide.u32 d0, block, 4, arg0; st.global.b32 [d0], 1;
setp.ne.u32 p0, block, {careless}; @p0 membar.gl;
atom.global.add.u32 r0, [arg1], 1; membar.gl; st.global.b32 [d0 + 16], r0;
setp.ne.u32 p0, r0, 3; @p0 ret; ld.global.v4.b32 {{r1, r2, r3, r4}}, [arg0];"""


@pytest.mark.parametrize(
    ("careless", "orders", "expected"), [(3, 1, []), (3, 3, ["data-race"]), (9, 3, [])]
)
def test_a_race_that_needs_another_block_to_come_last(careless, orders, expected):
    parts, counter = np.zeros(8, np.uint32), np.zeros(1, np.uint32)
    report = run(LAST_BLOCK.format(careless=careless), parts, counter, grid=4, orders=orders)
    assert rules(report) == expected
    assert all("order 2 (reversed)" in finding.help for finding in report.findings)
    assert (parts.tolist(), counter[0]) == ([1, 1, 1, 1, 0, 1, 2, 3], 4)
    assert report.launches[0].orders == (2 if expected else orders)


def test_a_fault_on_the_path_of_a_contended_lock():
    body = """@!first ret; spin: atom.acquire.gpu.global.cas.b32 r0, [arg0], 0, 1;
    setp.eq.u32 p0, r0, 0; @p0 bra held; ld.global.b32 r1, [arg1]; bra spin;
    held: ld.global.b32 r1, [arg1]; add.u32 r1, r1, 1; st.global.b32 [arg1], r1;
    atom.release.gpu.global.exch.b32 r0, [arg0], 0;"""
    for orders, expected in (2, []), (None, ["data-race"]):
        total = np.zeros(1, np.uint32)
        assert rules(run(body, np.zeros(1, np.uint32), total, grid=4, orders=orders)) == expected
        assert total[0] == 4


def test_a_kernel_that_counts_on_the_order_of_its_lanes_atomics():
    body = """atom.global.add.u32 r0, [arg0], 1; mad.wide.u32 d0, r0, 4, arg1;
    st.global.b32 [d0], 1; mad.wide.u32 d0, tid, 4, arg1; ld.global.b32 r1, [d0];"""
    for orders, expected in (1, []), (2, ["data-race"]):
        report = run(body, np.zeros(1, np.uint32), np.zeros(64, np.uint32), orders=orders)
        assert rules(report) == expected


@pytest.mark.parametrize("sm_count", [1, 132])
def test_blocks_may_count_on_those_before_them_having_started(sm_count):
    body = """@!first ret; mad.wide.u32 d0, block, 4, arg0;
    spin: ld.acquire.gpu.global.b32 r0, [d0]; setp.eq.u32 p0, r0, 0; @p0 bra spin;
    add.u32 r0, r0, 1; st.release.gpu.global.b32 [d0 + 4], r0;"""
    sums = np.eye(1, 41, dtype=np.uint32)[0]
    report = run(body, sums, grid=40, block=1024, sm_count=sm_count)
    assert (rules(report), report.launches[0].orders) == ([], 3)
    assert (sums == np.arange(1, 42)).all()


def test_a_kernel_that_cannot_tell_orders_apart_runs_once():
    report = run("atom.global.add.u32 r0, [arg0], 1;", np.zeros(1, np.uint32), grid=4)
    assert report.launches[0].orders == 1


def test_other_orders_leave_no_trace():
    out = np.zeros(8, np.uint32)
    fresh = sim.Fresh("out", out)
    body = """@!first ret; atom.global.add.u32 r0, [arg1], 1; mad.lo.u32 r0, block, 2, r0;
    mad.wide.u32 d0, r0, 4, arg0; st.global.b32 [d0], 7;"""
    assert run(body, out, np.zeros(1, np.uint32), grid=2, fresh=[fresh]).launches[0].orders == 2
    assert out.tolist() == [7, 0, 0, 7, 0, 0, 0, 0]
    assert (fresh.written[::4] == (out == 7)).all()


COPIES = """mad.wide.u32 d0, lane, 4, arg0; ld.global.b32 r0, [d0]; add.u32 r1, r0, r0;
setp.eq.u32 p0, warp, 0; @p0 st.global.b32 [d0], r1;"""
OUT = "mad.wide.u32 d1, tid, 4, arg1; st.global.b32 [d1], r2;"
BRANCH = """mad.wide.u32 d1, tid, 4, arg1; mov.b32 r2, 1; setp.lt.u32 p1, r0, 9;
@p1 bra small; ld.param.b32 r2, [param0]; small:"""
THROUGH_SHARED = """mad.lo.u32 r3, tid, 4, smem; st.shared.b32 [r3], r1; bar.sync 0;
mad.lo.u32 r3, lane, 4, smem; ld.shared.b32 r2, [r3 + {}];"""


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("", ["dropped-load"]),
        ("selp.b32 r2, r1, 0, p0;" + OUT, ["dropped-load"]),
        (THROUGH_SHARED.format(0) + OUT, ["dropped-load"]),
        (THROUGH_SHARED.format(128) + OUT, ["data-race"]),
        (BRANCH + "@p0 st.global.b32 [d1], r2;", ["dropped-load"]),
        (BRANCH + "st.global.b32 [d1], r2;", ["data-race"]),
        (BRANCH.replace("small:", "st.global.b32 [d1], 1; small:"), ["data-race"]),
        ("mov.b32 r2, r1;" + OUT, ["data-race"]),
        ("setp.eq.u32 p1, r0, 99; @p1 ret;", ["data-race"]),
        ("ld.global.b32 r2, [d0];" + OUT, ["data-race", "dropped-load"]),
    ],
)
def test_spare_threads_may_load_copies_only_to_drop_them(rest, expected):
    data = np.arange(32, dtype=np.uint32)
    assert rules(run(COPIES + rest, data, np.zeros(64, np.uint32))) == expected
    assert (data == 2 * np.arange(32)).all()


SQUARES = """mad.wide.u32 d0, lane, 4, arg0; ld.global.b32 r0, [d0]; mul.f32 r1, r0, r0;
shfl.sync.bfly.b32 r1, r1, 1, 31, -1; fma.rn.f32 r1, r0, r0, r1;
shr.u32 r2, lane, 1; mad.wide.u32 d1, r2, 4, arg1;"""


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("", ["rounded-stores"]),
        ("and.b32 r3, lane, 1; add.u32 r1, r1, r3;", ["store-collision"]),
        ("add.f32 r1, r1, r0;", ["store-collision"]),
    ],
)
def test_copies_of_a_sum_may_differ_only_by_rounding(change, expected):
    data = np.random.default_rng(0).normal(size=32).astype(np.float32)
    sums = np.zeros(16, np.float32)
    report = run(f"{SQUARES} {change} st.global.b32 [d1], r1;", data, sums, block=32)
    assert rules(report) == expected
    assert change or np.allclose(sums, (data * data).reshape(16, 2).sum(1))


@pytest.mark.parametrize(("careless", "expected"), [(7, ["data-race"]), (99, [])])
def test_each_kind_of_group_runs_again(careless, expected):
    """Four groups of four blocks, of which only one takes a path of its own."""
    body = f"""@!first ret; shr.u32 r5, block, 2; mad.wide.u32 d1, r5, 4, arg1;
    mad.wide.u32 d0, block, 4, arg0; st.global.b32 [d0], 1;
    setp.eq.u32 p0, block, {careless}; @p0 bra draw; membar.gl;
    draw: atom.global.add.u32 r0, [d1], 1; membar.gl; setp.ne.u32 p0, r0, 3; @p0 ret;
    mad.wide.u32 d0, r5, 16, arg0; ld.global.v4.b32 {{r1, r2, r3, r4}}, [d0];"""
    counters = np.zeros(4, np.uint32)
    assert rules(run(body, np.zeros(16, np.uint32), counters, grid=16)) == expected
    assert (counters == 4).all()
