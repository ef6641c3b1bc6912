"""What libraries ship and the hardware tolerates, each beside true faults of the nearest shape."""

import numpy as np
import pytest

from .kernels import CLUSTER_BARRIER, aligned, rules, run, wait

PAIR = {"grid": 2, "directives": ".reqnctapercluster 2"}
SHUFFLE = "shfl.sync.idx.b32 r9, tid, 0, 31, -1;"
HALF_SHUFFLE = (
    "and.b32 r8, lane, 16; shl.b32 r8, 0xffff, r8; shfl.sync.bfly.b32 r9, tid, 1, 31, r8;"
)
WGMMA = "wgmma.fence.sync.aligned; wgmma.commit_group.sync.aligned;"
READ = "ld.shared.b32 r0, [smem];"


@pytest.mark.parametrize(
    ("steps", "arrivers", "expected"),
    [
        (READ + "bar.warp.sync -1;", 4, []),
        (READ + WGMMA, 4, ["warp-convergence"]),
        (READ + SHUFFLE, 4, ["warp-convergence"]),
        (READ, 4, ["data-race"]),
        (WGMMA + READ, 4, ["data-race"]),
        (READ + WGMMA + READ.replace("r0", "r1"), 4, ["data-race", "warp-convergence"]),
        (READ + HALF_SHUFFLE, 4, ["data-race"]),
        (READ + WGMMA, 1, ["data-race"]),
    ],
)
def test_a_lane_releases_for_the_lanes_that_met_it(steps, arrivers, expected):
    body = f"""@first mbarrier.init.shared.b64 [smem + 8], {arrivers};
    @first st.shared.b32 [smem], 0; bar.sync 0;
    setp.eq.u32 p0, tid, 128; @p0 bra producer; setp.ge.u32 p0, tid, 128; @p0 ret;
    {steps} setp.lt.u32 p1, warp, {arrivers}; setp.eq.and.u32 p1, lane, 0, p1;
    @p1 mbarrier.arrive.shared.b64 _, [smem + 8]; ret;
    producer: {wait("smem + 8", 0)} st.shared.b32 [smem], 1;"""
    assert rules(run(body, block=160)) == expected


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("", "bar.warp.sync -1;", []),
        ("", SHUFFLE, ["warp-convergence"]),
        ("", "", ["data-race"]),
        (SHUFFLE, "", ["data-race"]),
        ("", HALF_SHUFFLE, ["data-race"]),
    ],
)
def test_a_lane_acquires_for_the_lanes_that_meet_it(before, after, expected):
    body = f"""@first mbarrier.init.shared.b64 [smem + 8], 1; bar.sync 0;
    @first st.shared.b32 [smem], 5; @first mbarrier.arrive.shared.b64 _, [smem + 8];
    setp.eq.u32 p0, warp, 0; @p0 ret; {before}
    setp.ne.u32 p1, lane, 0; @p1 bra rest; {wait("smem + 8", 0)} rest: {after} {READ}"""
    assert rules(run(body)) == expected


@pytest.mark.parametrize(
    ("fence", "expected"),
    [("fence.proxy.async;", ["warp-convergence"]), ("", ["proxy-fence", "warp-convergence"])],
)
def test_convergence_does_not_stand_in_for_a_proxy_fence(fence, expected):
    body = f"""@first mbarrier.init.shared.b64 [smem + 512], 1; bar.sync 0;
    setp.eq.u32 p0, tid, 32; @p0 bra store; setp.ne.u32 p0, warp, 0; @p0 ret;
    mad.lo.u32 r0, tid, 4, smem; st.shared.b32 [r0], tid; {fence}
    elect.sync _|p1, -1; @p1 mbarrier.arrive.shared.b64 _, [smem + 512]; ret;
    store: {wait("smem + 512", 0)} cp.async.bulk.global.shared::cta.bulk_group [arg0], [smem], 128;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    assert rules(run(body, aligned(np.zeros(32, np.uint32)))) == expected


@pytest.mark.parametrize(
    ("write", "fence", "read", "expected"),
    [
        ("st.shared.b32 [smem], 1;", "", READ, ["relaxed-barrier"]),
        ("st.shared.b32 [smem], 1;", "fence.acq_rel.cluster;", READ, []),
        ("st.shared.b32 [smem], 1;", "", "ld.shared::cluster.b32 r0, [r1];", ["data-race"]),
        ("st.shared::cluster.b32 [r1], 1;", "", READ, ["data-race"]),
        ("st.global.b32 [d0], 1;", "", "ld.global.b32 r0, [d0];", ["data-race"]),
    ],
)
def test_a_relaxed_cluster_barrier_is_named(write, fence, read, expected):
    body = f"""xor.b32 r1, block, 1; mapa.shared::cluster.u32 r1, smem, r1;
    mad.wide.u32 d0, block, 4, arg0; {CLUSTER_BARRIER} @first {write}
    {fence} barrier.cluster.arrive.relaxed; barrier.cluster.wait; {read} {CLUSTER_BARRIER}"""
    report = run(body, np.zeros(2, np.uint32), **PAIR)
    assert rules(report) == expected
    assert all("is .relaxed" in finding.help for finding in report.findings)


def test_a_relaxed_arrival_is_named():
    body = f"""@first mbarrier.init.shared.b64 [smem + 8], 1; bar.sync 0;
    @first st.shared.b32 [smem], 5; @first mbarrier.arrive.relaxed.cta.shared.b64 _, [smem + 8];
    {wait("smem + 8", 0)} {READ}"""
    (finding,) = run(body).findings
    assert (finding.rule, ".relaxed" in finding.help) == ("data-race", True)


@pytest.mark.parametrize(
    ("release", "early", "late", "load", "expected", "words"),
    [
        ("membar.gl;", "", "", "ld.volatile.global", ["missing-acquire"], "second fence"),
        ("membar.gl;", "", "", "ld.global.cg", ["missing-acquire"], "second fence"),
        ("membar.gl;", "", "", "ld.global", ["data-race"], "second fence"),
        ("membar.gl;", "", "membar.cta;", "ld.global", ["data-race"], "second fence"),
        ("membar.gl;", "membar.gl;", "", "ld.global", [], ""),
        ("membar.gl;", "", "membar.gl;", "ld.global", [], ""),
        ("", "", "", "ld.volatile.global", ["data-race"], "a release and an acquire"),
        ("", "membar.gl;", "", "ld.volatile.global", ["data-race"], "a release and an acquire"),
    ],
)
def test_the_last_block_needs_a_second_fence(release, early, late, load, expected, words):
    body = f"""@!first bra all; mad.wide.u32 d0, block, 4, arg0; st.global.b32 [d0], 1;
    {release} atom.global.add.u32 r0, [arg1], 1; {early} st.shared.b32 [smem], r0;
    all: bar.sync 0; ld.shared.b32 r0, [smem]; setp.ne.u32 p0, r0, 2; @p0 ret;
    setp.ge.u32 p0, tid, 3; @p0 ret; {late} mad.wide.u32 d0, tid, 4, arg0; {load}.b32 r1, [d0];"""
    report = run(body, np.zeros(3, np.uint32), np.zeros(1, np.uint32), grid=3)
    assert rules(report) == expected
    assert all(words in finding.help for finding in report.findings)


STORE = "cp.async.bulk.global.shared::cta.bulk_group [arg0], [r1], 16;"
REDUCE = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [arg0], [r1], 16;"
DRAIN = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"


@pytest.mark.parametrize(
    ("stride", "steps", "expected", "result"),
    [
        (0, STORE + DRAIN, [], 1),
        (0, REDUCE + DRAIN, [], 64),
        (0, STORE, ["exit-before-store"], 1),
        (16, STORE + DRAIN, ["data-race"], None),
        (0, STORE + "bar.sync 0; st.shared.b32 [r0], 0;" + DRAIN, ["data-race"], 1),
    ],
)
def test_many_threads_may_issue_the_same_bulk_store(stride, steps, expected, result):
    body = f"""mad.lo.u32 r0, tid, 16, smem; add.u32 r2, tid, 1;
    st.shared.v4.b32 [r0], {{r2, r2, r2, r2}}; fence.proxy.async; bar.sync 0;
    mad.lo.u32 r1, tid, {stride}, smem; {steps}"""
    out = aligned(np.zeros(4, np.uint32))
    assert rules(run(body, out)) == expected
    assert result is None or (out == result).all()


def test_a_block_may_not_exit_with_a_load_on_its_way():
    body = """@!first ret; mbarrier.init.shared.b64 [smem + 64], 1; fence.proxy.async;
    cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [smem], [arg0], 16,
    [smem + 64];"""
    assert rules(run(body, aligned(np.zeros(4, np.uint32)))) == ["exit-in-flight"]


@pytest.mark.parametrize(
    ("body", "block", "expected"),
    [
        ("bar.arrive 2, 256; bar.sync 2, 256;", 128, []),
        ("setp.lt.u32 p0, tid, 128; @p0 bar.arrive 2, 256; @p0 bar.sync 2, 256;", 256, []),
        ("bar.arrive 2, 384; bar.sync 2, 384;", 128, ["deadlock"]),
        ("bar.arrive 2, 256; bar.arrive 2, 256;", 128, ["barrier-reuse"]),
        # Either of the first warpgroup's arrivals could be the one that the second meets.
        ("setp.lt.u32 p0, tid, 128; @p0 bar.arrive 2, 256; @p0 bar.sync 2, 256;"
         "@!p0 bar.arrive 2, 256;", 256, ["barrier-reuse"]),
    ],
)  # fmt: skip
def test_a_warpgroup_may_prime_its_own_barrier(body, block, expected):
    assert rules(run(body, block=block)) == expected


def test_a_primed_barrier_orders_only_those_that_came():
    body = """setp.lt.u32 p0, tid, 32; @!p0 st.shared.b32 [smem], 1;
    @p0 bar.arrive 1, 64; @p0 bar.sync 1, 64; @p0 ld.shared.b32 r0, [smem]; bar.sync 0;"""
    assert rules(run(body)) == ["data-race"]


LOADS = """tcgen05.ld.sync.aligned.32x32b.x1.b32 {r1}, [r0];
tcgen05.ld.sync.aligned.32x32b.x1.b32 {r2}, [r0];"""
USE = "st.global.b32 [arg0 + 4 * {0}], r{0};"


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (USE.format(1) + USE.format(2), "", ["tcgen05-wait"]),
        (USE.format(1), "", ["data-race", "tcgen05-wait"]),
        ("mov.b32 r3, r1; mov.b32 r4, r2;", "", ["data-race"]),
        ("", USE.format(1) + USE.format(2), ["data-race", "tcgen05-wait"]),
    ],
)
def test_a_load_from_tensor_memory_is_over_once_it_is_consumed(before, after, expected):
    body = f"""tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [smem], 32;
    bar.sync 0; ld.shared.b32 r0, [smem];
    tcgen05.st.sync.aligned.32x32b.x1.b32 [r0], {{block}}; tcgen05.wait::st.sync.aligned;
    {LOADS} {before} bar.sync 0; tcgen05.dealloc.cta_group::1.sync.aligned.b32 r0, 32; {after}"""
    assert rules(run(body, np.zeros(3, np.uint32), block=32, target="sm_100a")) == expected


@pytest.mark.parametrize("issuer", [0, 1])
def test_both_blocks_of_a_pair_own_their_columns_once_one_does(issuer):
    body = f"""mad.lo.u32 r0, tid, 16, smem; st.shared.v4.b32 [r0], {{0, 0, 0, 0}};
    @first mbarrier.init.shared.b64 [smem + 1024], 1; fence.proxy.async; {CLUSTER_BARRIER}
    tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [smem + 1032], 32;
    tcgen05.fence::before_thread_sync; bar.sync 0; tcgen05.fence::after_thread_sync;
    ld.shared.b32 r0, [smem + 1032]; setp.eq.and.u32 p0, block, {issuer}, first;
    bfe.u32 r1, smem, 4, 14; cvt.u64.u32 d0, r1; or.b64 d0, d0, 0x400800080000;
    @p0 tcgen05.cp.cta_group::2.32x128b.warpx4 [r0], d0;
    @p0 tcgen05.commit.cta_group::2.mbarrier::arrive::one.multicast::cluster.b64 [smem + 1024], 3;
    {wait("smem + 1024", 0)} {CLUSTER_BARRIER}
    tcgen05.dealloc.cta_group::2.sync.aligned.b32 r0, 32;"""
    assert rules(run(body, block=32, target="sm_100a", **PAIR)) == []


@pytest.mark.parametrize(("bits", "expected"), [(1 << 30, []), (1 << 29, ["out-of-bounds"])])
def test_the_address_of_a_scale_may_carry_its_id(bits, expected):
    body = f"""@first mbarrier.init.shared.b64 [smem + 8192], 1;
    tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [smem + 8200], 256;
    tcgen05.fence::before_thread_sync; bar.sync 0; tcgen05.fence::after_thread_sync;
    ld.shared.b32 r0, [smem + 8200]; add.u32 r2, r0, {128 + bits}; setp.ne.u32 p0, 0, 0;
    bfe.u32 r1, smem, 4, 14; cvt.u64.u32 d0, r1; or.b64 d0, d0, 0x401000080000;
    @first tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [r0], d0, d0, 0x28A00010,
    [r2], [r2], p0;
    @first tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [smem + 8192];
    {wait("smem + 8192", 0)} tcgen05.dealloc.cta_group::1.sync.aligned.b32 r0, 256;"""
    assert rules(run(body, block=32, shared_bytes=8208, target="sm_100a")) == expected


COMMIT = "@p0 tcgen05.commit.cta_group::2.mbarrier::arrive::one.multicast::cluster.b64 [{}], {};"
AWAITED, LAST = COMMIT.format("smem + 1024", 3), COMMIT.format("smem + 1040", "{}")
COPY = "@p0 tcgen05.cp.cta_group::2.32x128b.warpx4 [r0], d0;"


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (COPY + AWAITED + LAST.format(1), ["exit-before-commit"]),
        (COPY + AWAITED + LAST.format(2), ["exit-before-commit"]),
        (AWAITED + COPY + LAST.format(1), ["data-race", "exit-in-flight", "peer-lifetime"]),
    ],
)
def test_a_last_commit_need_not_be_awaited_if_its_work_was(steps, expected):
    body = f"""mad.lo.u32 r0, tid, 16, smem; st.shared.v4.b32 [r0], {{0, 0, 0, 0}};
    @first mbarrier.init.shared.b64 [smem + 1024], 1;
    @first mbarrier.init.shared.b64 [smem + 1040], 1;
    tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [smem + 1032], 32; fence.proxy.async;
    tcgen05.fence::before_thread_sync; {CLUSTER_BARRIER} tcgen05.fence::after_thread_sync;
    ld.shared.b32 r0, [smem + 1032]; setp.eq.and.u32 p0, block, 0, first;
    bfe.u32 r1, smem, 4, 14; cvt.u64.u32 d0, r1; or.b64 d0, d0, 0x400800080000;
    {steps} {wait("smem + 1024", 0)} {CLUSTER_BARRIER}
    tcgen05.dealloc.cta_group::2.sync.aligned.b32 r0, 32;"""
    assert rules(run(body, block=32, target="sm_100a", **PAIR)) == expected


@pytest.mark.parametrize(
    ("space", "between", "writer", "expected"),
    [
        ("global", SHUFFLE, 3, ["warp-convergence"]),
        ("global", "", 3, ["data-race"]),
        ("global", HALF_SHUFFLE, 19, ["data-race"]),
        ("global", SHUFFLE, 35, ["data-race"]),
        ("shared", SHUFFLE, 3, ["data-race"]),
    ],
)
def test_a_lane_may_overwrite_what_its_warp_loaded_before_a_shuffle(
    space, between, writer, expected
):
    at = "arg0" if space == "global" else "smem"
    body = f"""@first st.shared.b32 [smem], 0; bar.sync 0; @first ld.{space}.b32 r0, [{at}];
    {between} setp.eq.u32 p0, tid, {writer}; @p0 st.{space}.b32 [{at}], 1;
    @first st.global.b32 [arg0 + 4], r0;"""
    assert rules(run(body, np.zeros(2, np.uint32))) == expected


@pytest.mark.parametrize(
    ("fence", "group", "expected"),
    [
        ("fence.mbarrier_init.release.cluster;", 1, []),
        ("", 1, ["mbarrier-init"]),
        ("", 2, ["relaxed-barrier"]),
    ],
)
def test_only_warps_that_allocated_together_may_skip_the_fence_of_an_init(fence, group, expected):
    body = f"""@first mbarrier.init.shared.b64 [smem], 32; {fence}
    barrier.cluster.arrive.relaxed; barrier.cluster.wait;
    tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32 [smem + 8], 32; bar.sync 0;
    xor.b32 r1, block, 1; mapa.shared::cluster.u32 r1, smem, r1; ld.shared.b32 r0, [smem + 8];
    mbarrier.arrive.shared::cluster.b64 _, [r1]; {wait("smem", 0)}
    tcgen05.dealloc.cta_group::{group}.sync.aligned.b32 r0, 32;"""
    report = run(body, block=32, target="sm_100a", **PAIR)
    assert rules(report) == expected
    assert all(".relaxed" in finding.help for finding in report.findings)
