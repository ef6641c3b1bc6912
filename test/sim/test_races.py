"""Races between threads. Each kernel is run with and without what orders it."""

import numpy as np
import pytest

from .kernels import CLUSTER_BARRIER, kinds, run, wait

PAIR = {"grid": 2, "directives": ".reqnctapercluster 2"}


def exchange(between, partner=32):
    """Each thread writes its slot, and then reads that of another."""
    return f"""
    mad.lo.u32 r0, tid, 4, smem; st.shared.b32 [r0], tid;
    {between}
    xor.b32 r1, tid, {partner}; mad.lo.u32 r1, r1, 4, smem; ld.shared.b32 r2, [r1];
    mad.wide.u32 d0, tid, 4, arg0; st.global.b32 [d0], r2;"""


@pytest.mark.parametrize(
    ("between", "partner", "expected"),
    [
        ("", 0, []),
        ("", 32, ["race"]),
        ("bar.sync 0;", 32, []),
        ("bar.sync 1, 64;", 32, []),
        ("add.u32 r9, warp, 1; bar.sync r9, 32;", 32, ["race"]),
        ("bar.warp.sync -1;", 32, ["race"]),
        ("membar.gl;", 32, ["race"]),
        ("", 1, ["race"]),
        ("shfl.sync.idx.b32 r9, tid, 0, 31, -1;", 1, ["race"]),
        ("bar.warp.sync -1;", 1, []),
        ("and.b32 r9, lane, 16; shl.b32 r9, 0xffff, r9; bar.warp.sync r9;", 1, []),
        ("and.b32 r9, lane, 16; shl.b32 r9, 0xffff, r9; bar.warp.sync r9;", 16, ["race"]),
        ("setp.lt.u32 p0, lane, 7; @p0 bar.warp.sync -1; @!p0 bar.warp.sync -1;", 16, []),
    ],
)
def test_a_race_is_found_though_the_result_is_right(between, partner, expected):
    out = np.zeros(64, np.uint32)
    assert kinds(run(exchange(between, partner), out)) == expected
    assert (out == np.arange(64) ^ partner).all()


def test_a_finding_names_both_accesses_their_warps_and_the_cure():
    body = """.loc 1 10 3
    setp.eq.u32 p0, warp, 0; mad.lo.u32 r0, lane, 4, smem; @p0 st.shared.b32 [r0], tid;
    .loc 1 20 5
    .loc 2 7 1, function_name $L__helper, inlined_at 1 20 5
    @!p0 ld.shared.b32 r1, [r0]; @!p0 ld.shared.b32 r1, [r0];"""
    (finding,) = run(body, module='.file 1 "a.py"\n.file 2 "caf\\303\\251.py"').findings
    write, read = finding.sites
    assert (write.role, write.warps, list(map(str, write.source))) == ("write", (0,), ["a.py:10:3"])
    assert (read.warps, list(map(str, read.source))) == ((1,), ["café.py:7:1", "a.py:20:5"])
    assert "bar.sync" in finding.help
    assert finding.count == 2


@pytest.mark.parametrize(("between", "expected"), [("", ["race"]), ("bar.sync 0;", [])])
def test_an_overwrite_must_follow_every_read_not_just_the_last(between, expected):
    body = f"""@first st.shared.b32 [smem], 1; bar.sync 0;
    setp.eq.u32 p0, warp, 1; @p0 ld.shared.b32 r0, [smem]; @first ld.shared.b32 r0, [smem];
    {between} @first st.shared.b32 [smem], 2;"""
    assert kinds(run(body)) == expected


def test_races_are_between_bytes_not_words():
    body = "add.u32 r0, smem, tid; st.shared.u8 [r0], tid; ld.shared.{} r1, [r0];"
    assert kinds(run(body.format("u8"))) == []
    assert kinds(run(body.replace("ld.", "@first ld.").format("u16"))) == ["race"]


def test_one_store_may_have_many_threads_only_if_they_agree():
    assert kinds(run("st.shared.b32 [smem], 7;")) == []
    assert kinds(run("st.shared.b32 [smem], tid;")) == ["race"]


def test_arrive_orders_only_the_side_that_waits():
    body = """setp.eq.u32 p0, warp, {writer}; mad.lo.u32 r0, lane, 4, smem;
    @p0 st.shared.b32 [r0], tid;
    setp.eq.u32 p1, warp, 0; @p1 bar.arrive 1, 64; @!p1 bar.sync 1, 64;
    @!p0 ld.shared.b32 r1, [r0];"""
    assert kinds(run(body.format(writer=0))) == []
    assert kinds(run(body.format(writer=1))) == ["race"]


@pytest.mark.parametrize(
    ("arrive", "count", "expected"),
    [
        ("mbarrier.arrive", 32, []),
        ("mbarrier.arrive.relaxed.cta", 32, ["race"]),
        ("fence.acq_rel.cta; mbarrier.arrive.relaxed.cta", 32, []),
        ("@first mbarrier.arrive", 1, ["race"]),
        ("bar.warp.sync -1; @first mbarrier.arrive", 1, []),
    ],
)
def test_an_mbarrier_passes_on_what_its_arrivers_did(arrive, count, expected):
    body = f"""@first mbarrier.init.shared.b64 [smem + 512], {count}; bar.sync 0;
    mad.lo.u32 r0, lane, 4, smem; setp.eq.u32 p0, warp, 1; @p0 bra consumer;
    st.shared.b32 [r0], tid; {arrive}.shared.b64 _, [smem + 512]; ret;
    consumer: {wait("smem + 512", 0)} ld.shared.b32 r1, [r0];"""
    assert kinds(run(body)) == expected


def test_a_lane_that_arrives_for_its_warp_is_told_to_sync_the_warp():
    body = f"""@first mbarrier.init.shared.b64 [smem + 8], 1; @first st.shared.b32 [smem], 0;
    bar.sync 0; setp.eq.u32 p0, tid, 32; @p0 bra producer; setp.eq.u32 p1, warp, 0;
    @p1 ld.shared.b32 r0, [smem]; @first mbarrier.arrive.shared.b64 _, [smem + 8]; ret;
    producer: {wait("smem + 8", 0)} st.shared.b32 [smem], 1;"""
    (finding,) = run(body).findings
    assert finding.sites[0].threads == "threads 1-31 (warp 0)"
    assert "bar.warp.sync" in finding.help


def test_blocks_race_in_global_memory_though_they_ran_one_after_another():
    out = np.zeros((3, 5), np.uint32)
    (finding,) = run("@first st.global.b32 [arg0 + 28], block;", out, grid=2).findings
    assert "argument 0[1, 2]" in finding.message
    assert [site.block for site in finding.sites] == [(0, 0, 0), (1, 0, 0)]


@pytest.mark.parametrize(("stride", "expected"), [(1, []), (0, ["race"])])
def test_races_in_an_array_of_gigabytes(stride, expected):
    body = f"""mad.wide.u32 d0, tid, 70000000, arg0; mad.wide.u32 d0, block, {stride}, d0;
    add.u32 r0, block, 1; st.global.u8 [d0], r0;"""
    data = np.zeros(64 * 70_000_000, np.uint8)
    assert kinds(run(body, data, grid=2)) == expected
    assert data[63 * 70_000_000 + stride] == 2


@pytest.mark.parametrize(("last", "expected"), [(50, []), (49, ["race"])])
def test_the_last_round_of_a_loop_of_atomics_and_reads_is_still_checked(last, expected):
    body = f"""mov.u32 r0, 0; again: red.global.add.u32 [arg0], 1;
    setp.ne.u32 p0, r0, {last}; @p0 bar.sync 0; ld.global.b32 r1, [arg0]; bar.sync 0;
    add.u32 r0, r0, 1; setp.lt.u32 p0, r0, 50; @p0 bra again;"""
    assert kinds(run(body, np.zeros(1, np.uint32))) == expected


@pytest.mark.parametrize(("offset", "expected"), [(0, ["race"]), (4, [])])
def test_no_barrier_makes_the_read_only_cache_coherent(offset, expected):
    body = f"@first st.global.b32 [arg0], 1; bar.sync 0; ld.global.nc.b32 r0, [arg0 + {offset}];"
    assert kinds(run(body, np.zeros(2, np.uint32))) == expected


def test_arguments_that_overlap_race_with_each_other():
    data = np.arange(65, dtype=np.uint32)
    body = """mul.wide.u32 d0, tid, 4; add.s64 d1, arg0, d0; add.s64 d2, arg1, d0;
    ld.global.b32 r0, [d1]; st.global.b32 [d2], r0;"""
    assert kinds(run(body, data[:64], data[:64])) == []
    assert kinds(run(body, data[:64], data[1:])) == ["race"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("red.global.add.u32 [arg0], 1;", []),
        ("red.global.cta.add.u32 [arg0], 1;", ["race"]),
        ("red.global.add.u32 [arg0], 1; bar.sync 0; ld.global.b32 r0, [arg0];", ["race"]),
        ("red.global.add.u32 [arg0], 1; ld.relaxed.gpu.global.b32 r0, [arg0];", []),
    ],
)
def test_atomics_race_only_with_weak_accesses_or_out_of_scope(body, expected):
    total = np.zeros(1, np.uint32)
    assert kinds(run(body, total, grid=3)) == expected
    assert total[0] == 3 * 64


@pytest.mark.parametrize("writer", [0, 1])
@pytest.mark.parametrize(
    ("store", "load", "after", "expected"),
    [
        ("@first st.release.gpu", "ld.acquire.gpu", "", []),
        ("membar.gl; @first st.volatile", "ld.volatile", "membar.gl;", []),
        ("@first st.relaxed.gpu", "ld.acquire.gpu", "", ["race"]),
        ("@first st.release.gpu", "ld.relaxed.gpu", "", ["race"]),
        ("@first st.release.cta", "ld.acquire.gpu", "", ["race"]),
    ],
)
def test_a_flag_hands_data_to_another_block(writer, store, load, after, expected):
    body = f"""mad.wide.u32 d0, tid, 4, arg0; setp.eq.u32 p0, block, {writer}; @p0 bra produce;
    spin: {load}.global.b32 r0, [arg1]; setp.eq.u32 p1, r0, 0; @p1 bra spin;
    {after} ld.global.b32 r1, [d0]; add.u32 r1, r1, 100; st.global.b32 [d0], r1; ret;
    produce: st.global.b32 [d0], tid; bar.sync 0; {store}.global.b32 [arg1], 1;"""
    data = np.zeros(64, np.uint32)
    assert kinds(run(body, data, np.zeros(1, np.uint32), grid=2)) == expected
    assert (data == np.arange(64) + 100).all()


@pytest.mark.parametrize(("order", "expected"), [("acq_rel", []), ("relaxed", ["race"])])
def test_a_spin_lock_lets_lanes_of_one_warp_take_turns(order, expected):
    body = f"""spin: atom.{order}.gpu.global.cas.b32 r0, [arg0], 0, 1;
    setp.ne.u32 p0, r0, 0; @p0 bra spin;
    ld.global.b32 r1, [arg1]; add.u32 r1, r1, 1; st.global.b32 [arg1], r1;
    atom.{order}.gpu.global.exch.b32 r0, [arg0], 0;"""
    total = np.zeros(1, np.uint32)
    assert kinds(run(body, np.zeros(1, np.uint32), total, grid=2, block=8)) == expected
    assert total[0] == 16


@pytest.mark.parametrize(
    ("before", "between", "after", "expected"),
    [
        (CLUSTER_BARRIER, CLUSTER_BARRIER, "", []),
        ("", CLUSTER_BARRIER, "", ["protocol"]),
        (CLUSTER_BARRIER, "barrier.cluster.arrive.relaxed; barrier.cluster.wait;", CLUSTER_BARRIER,
         ["race"]),
    ],
)  # fmt: skip
def test_distributed_shared_memory_needs_cluster_barriers(before, between, after, expected):
    body = f"""mad.lo.u32 r0, tid, 4, smem; xor.b32 r1, block, 1;
    mapa.shared::cluster.u32 r1, r0, r1;
    {before} st.shared::cluster.b32 [r1], block; {between} ld.shared.b32 r2, [r0]; {after}"""
    assert kinds(run(body, **PAIR)) == expected


@pytest.mark.parametrize(("closing", "expected"), [("", ["protocol"]), (CLUSTER_BARRIER, [])])
def test_a_block_must_outlive_the_reads_of_its_peers(closing, expected):
    body = f"""@first st.shared.b32 [smem], block; xor.b32 r1, block, 1;
    mapa.shared::cluster.u32 r1, smem, r1; {CLUSTER_BARRIER} ld.shared::cluster.b32 r2, [r1];
    {closing}"""
    assert kinds(run(body, **PAIR)) == expected


@pytest.mark.parametrize(
    ("release", "acquire", "expected"),
    [
        (".release.cluster", ".acquire.cluster", []),
        ("", ".acquire.cluster", ["missing-fence?"]),
        (".release.cluster", "", ["missing-fence?"]),
    ],
)
def test_data_for_a_peer_needs_cluster_scope_on_both_sides(release, acquire, expected):
    body = f"""@first mbarrier.init.shared.b64 [smem], 64; {CLUSTER_BARRIER}
    xor.b32 r1, block, 1; mapa.shared::cluster.u32 r1, smem, r1; shl.b32 r0, tid, 2;
    add.u32 r2, r1, r0; st.shared::cluster.b32 [r2 + 8], tid;
    mbarrier.arrive{release}.shared::cluster.b64 _, [r1];
    {wait("smem", 0, acquire)} add.u32 r2, smem, r0; ld.shared.b32 r3, [r2 + 8];"""
    assert kinds(run(body, **PAIR)) == expected


@pytest.mark.parametrize(("careless", "expected"), [(-1, []), (37, ["race"])])
def test_a_lock_orders_each_block_after_all_before_it(careless, expected):
    """Each block reads what all earlier ones wrote, so its clock needs every one of them."""
    body = f"""again: @first atom.acquire.gpu.cas.b32 r0, [arg0], 0, 1; @!first mov.b32 r0, 0;
    setp.ne.u32 p0, r0, 0; @p0 bra again; bar.sync 0; fence.proxy.async;
    setp.lt.u32 p1, tid, block; mad.wide.u32 d0, tid, 4, arg1; @p1 ld.u32 r1, [d0];
    setp.eq.u32 p2, block, {careless}; bar.sync 0; @p2 bra early; bra store;
    early: @first st.release.gpu.b32 [arg0], 0;
    store: mad.wide.u32 d0, block, 4, arg1; @first st.u32 [d0], block; bar.sync 0; @p2 ret;
    @first st.release.gpu.b32 [arg0], 0;"""
    arrays = np.zeros(1, np.uint32), np.zeros(64, np.uint32)
    assert kinds(run(body, *arrays, grid=64, orders=1)) == expected
