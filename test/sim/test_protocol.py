"""Deadlocks, misused barriers, register budgets and runs that cannot finish."""

import numpy as np
import pytest

from .kernels import CLUSTER_BARRIER, kinds, run, wait

INIT = "@first mbarrier.init.shared.b64 [smem], {count}; bar.sync 0;"
ARRIVE = "mbarrier.arrive.shared.b64 _, [smem];"


def test_a_deadlock_says_who_waits_for_what():
    body = f"""{INIT.format(count=3)} setp.eq.u32 p0, warp, 2; @p0 bar.sync 5, 64;
    @first mbarrier.arrive.expect_tx.shared.b64 _, [smem], 1024; {wait("smem", 0)}"""
    (finding,) = run(body, block=96).findings
    assert finding.kind == "deadlock"
    roles = {site.warps: site.role for site in finding.sites}
    assert "1 of 3 arrivals and 0 of 1,024 bytes" in roles[0, 1]
    assert "barrier 5, where 32 of 64 have arrived" in roles[2,]


def test_polling_is_deadlock_only_if_it_gets_nowhere(monkeypatch):
    monkeypatch.setattr("tilewright.sim.limits.MAX_IDLE_ROUNDS", 1000)
    body = """mov.u32 r0, 0; again: ld.volatile.global.b32 r1, [arg0];
    add.u32 r0, r0, {step}; setp.lt.u32 p0, r0, {tries}; @p0 bra again;"""
    flag = np.zeros(1, np.uint32)
    assert kinds(run(body.format(step=1, tries=500), flag)) == []
    assert kinds(run(body.format(step="r1", tries=1), flag)) == ["deadlock"]
    assert kinds(run(body.format(step=1, tries=2**31), flag)) == ["deadlock"]


def test_blocks_that_wait_for_each_other_must_fit_the_gpu():
    body = """@first red.release.gpu.global.add.u32 [arg0], 1;
    spin: ld.acquire.gpu.global.b32 r0, [arg0]; setp.lt.u32 p0, r0, 3; @p0 bra spin;"""

    def meet(sm_count):
        return run(body, np.zeros(1, "u4"), grid=3, shared_bytes=200_000, sm_count=sm_count)

    assert kinds(meet(3)) == []
    assert "holds 2 blocks on 2 SMs" in meet(2).findings[0].help


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("setp.eq.u32 p0, warp, 1; @p0 exit; bar.sync 0;", []),
        ("bar.sync warp;", ["deadlock"]),
        ("bar.sync 16;", ["protocol"]),
        ("bar.sync 1, 48;", ["protocol"]),
        ("bar.sync 1, 32;", ["protocol"]),
        ("bar.sync 1, 128;", ["deadlock"]),
        ("@first bar.sync 0; @!first bar.sync 0;", ["protocol"]),
        ("@first barrier.sync 0; @!first barrier.sync 0;", []),
        ("setp.eq.u32 p0, warp, 0; @p0 bar.arrive 1, 64; @p0 bar.arrive 1, 64;", ["protocol"]),
        ("@first shfl.sync.idx.b32 r0, tid, 0, 31, -1; bar.sync 0;", ["deadlock"]),
        ("shfl.sync.idx.b32 r0, tid, 0, 31, 1;", ["protocol"]),
        ("barrier.cluster.wait;", ["deadlock"]),
        ("barrier.cluster.arrive; " + CLUSTER_BARRIER, ["protocol"]),
        ("trap;", ["protocol"]),
    ],
)
def test_barriers(body, expected):
    assert kinds(run(body)) == expected


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (INIT.format(count=1) + ARRIVE, "too many"),
        (INIT.format(count=0), "must be 1 to"),
        (ARRIVE, "no initialized mbarrier"),
        (INIT.format(count=64).replace("bar.sync 0;", "") + ARRIVE, "after its initialization"),
        (INIT.format(count=64) + "@first st.shared.b32 [smem + 4], 0;" + ARRIVE, "overwritten"),
        (INIT.format(count=64) + "@first mbarrier.inval.shared.b64 [smem];" + ARRIVE, "no init"),
        (INIT.format(count=64) + ARRIVE + ARRIVE, "previous phase"),
        (INIT.format(count=1) + "mbarrier.expect_tx.shared.b64 [smem], 100000;", "more than"),
        (INIT.format(count=1).replace("[smem]", "[smem + 4]"), "misaligned"),
    ],
)
def test_misused_mbarriers(body, words):
    assert words in str(run(body))


def test_an_mbarrier_goes_through_its_phases():
    turn = "mbarrier.arrive.shared.b64 d0, [smem];"
    by_state = "{ again: mbarrier.test_wait.shared.b64 p0, [smem], d0; @!p0 bra again; }"
    drop = "setp.eq.u32 p1, warp, 1; @p1 mbarrier.arrive_drop.shared.b64 _, [smem]; @p1 exit;"
    steps = [turn, by_state, turn, wait("smem", 1), drop, turn, by_state, turn, by_state]
    assert kinds(run(INIT.format(count=64) + "\n".join(steps))) == []


@pytest.mark.parametrize(("between", "expected"), [("", ["protocol?"]), ("bar.sync 0;", [])])
def test_a_waiter_that_the_next_phase_does_not_need_could_hang(between, expected):
    turn = "@first " + ARRIVE
    report = run(f"{INIT.format(count=1)} {turn} {wait('smem', 0)} {between} {turn}")
    assert kinds(report) == expected
    assert [site.warps for f in report.findings for site in f.sites] == [(1,)] * len(expected)


@pytest.mark.parametrize("end", ["inval.shared.b64 [smem]", "init.shared.b64 [smem], 1"])
@pytest.mark.parametrize(("between", "expected"), [("", ["race"]), ("bar.sync 0;", [])])
def test_an_mbarrier_must_outlive_its_waiters(end, between, expected):
    body = f"{INIT.format(count=64)} {ARRIVE} {wait('smem', 0)} {between} @first mbarrier.{end};"
    assert kinds(run(body)) == expected


def test_a_waiter_that_skips_a_phase_could_pass_early():
    body = f"""{INIT.format(count=1)} @!first bra late;
    {ARRIVE} {wait("smem", 0)} {ARRIVE} late: {wait("smem", 1)}"""
    assert "two phases early" in str(run(body))


@pytest.mark.parametrize(
    ("producer", "consumer", "expected"),
    [
        ("dec.sync.aligned.u32 40", "inc.sync.aligned.u32 232", []),
        ("dec.sync.aligned.u32 24", "inc.sync.aligned.u32 240", []),
        ("dec.sync.aligned.u32 40", "inc.sync.aligned.u32 240", ["protocol"]),
        ("inc.sync.aligned.u32 40", "dec.sync.aligned.u32 160", ["protocol"]),
    ],
)
def test_the_register_budget(producer, consumer, expected):
    body = f"setp.lt.u32 p0, tid, 128; @!p0 setmaxnreg.{consumer}; @p0 setmaxnreg.{producer};"
    assert kinds(run(body, block=384, directives=".maxntid 384 .minnctapersm 1")) == expected


def test_a_block_starts_with_no_more_registers_than_its_largest_increase():
    body = """setp.lt.u32 p0, tid, 128;
    @p0 setmaxnreg.dec.sync.aligned.u32 40; @!p0 setmaxnreg.inc.sync.aligned.u32 232;"""
    assert kinds(run(body, block=256, directives=".reqntid 256 .minnctapersm 1")) == []


@pytest.mark.parametrize(("count", "expected"), [(24, []), (32, ["protocol?"])])
def test_the_warps_of_a_warpgroup_ask_for_the_same_registers_anywhere(count, expected):
    shrink = "setmaxnreg.dec.sync.aligned.u32"
    body = f"setp.eq.u32 p0, warp, 0; @p0 {shrink} 24; @!p0 {shrink} {count};"
    assert kinds(run(body, block=128, directives=".maxnreg 64")) == expected


@pytest.mark.parametrize(
    "opcode",
    [
        "frobnicate.b32 r0",
        "add.quickly.s32 r0, r1, r1",
        "add.thrice.s32 r0, r1, r1, h0",
        "vadd4.u32.u32.u32 r0.b0, r1, r1, r1",
    ],
)
def test_an_unknown_instruction_is_reported_if_it_runs(opcode):
    (finding,) = run(f"{opcode};").findings
    assert (finding.kind, finding.severity) == ("incomplete", "error")
    assert opcode.split()[0] in finding.message
    assert run(f"bra over; {opcode}; over:").ok


def test_an_endless_loop_ends_at_the_step_limit():
    (finding,) = run("again: add.u32 r0, tid, 1; bra again;", step_limit=5000).findings
    assert finding.kind == "incomplete"
    assert "5,000 steps" in finding.message


def test_a_flood_of_errors_ends_the_run():
    report = run("\n".join(["st.shared.b32 [smem + 5000], 0;"] * 300))
    assert len(report.findings) == 101
    assert report.findings[-1].kind == "incomplete"
