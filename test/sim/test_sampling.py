"""Samples of large grids, what follows from them, and coverage."""

import numpy as np
import pytest

from tilewright import LaunchError, sim
from tilewright.sim import checked, review, spool
from tilewright.sim.report import plain_name

from .kernels import kernel, rules, run, wait

OWN_WORD = "mad.wide.u32 d0, block, 4, arg0;"
MARK = f"{OWN_WORD} st.global.u32 [d0], 1;"
BUDGET = 4000


def sampled(body, grid=200, **options):
    words = np.zeros(np.prod(grid) + 1, np.int32)
    return run(body, words, grid=grid, block=1, budget=BUDGET, **options), words


def test_a_sample_has_the_first_and_the_last_block_and_repeats():
    report, words = sampled(MARK)
    (launch,) = report.launches
    ran = [*range(launch.sample.first), *(x for x, _, _ in launch.sample.others)]
    assert np.flatnonzero(words).tolist() == sorted(ran) and {0, 1, 199} < set(ran)
    assert (report.ok, report.is_computed, launch.blocks_finished) == (True, False, len(ran))
    assert "sampled: the first 2, then (199, 0, 0)" in str(report) and "clean" not in str(report)
    assert sampled(MARK)[0] == report


def test_the_corners_of_a_vast_grid_run_as_whole_clusters():
    report = run("", grid=(2**30, 65535, 3), block=1, cluster=2, budget=BUDGET)
    corners = {(x, y, z) for x in (2**30 - 2, 2**30 - 1) for y in (0, 65534) for z in (0, 2)}
    assert corners < set(report.launches[0].sample.others)


def test_a_grid_within_the_budget_or_of_few_blocks_is_computed():
    assert sampled(MARK, 30)[0].is_computed
    assert run("", grid=17, block=1, budget=1).is_computed


def test_a_race_between_the_first_and_the_last_block():
    body = "rem.u32 r0, block, 199; mad.wide.u32 d0, r0, 4, arg0; st.global.u32 [d0], block;"
    assert rules(sampled(body)[0]) == ["data-race"]


def test_waiting_for_a_block_that_was_left_out_is_no_deadlock():
    chain = f"""{OWN_WORD} setp.eq.u32 p0, block, 0; @p0 bra done;
    spin: ld.acquire.gpu.u32 r0, [d0]; setp.eq.u32 p0, r0, 0; @p0 bra spin;
    done: st.release.gpu.u32 [d0 + 4], 1;"""
    report, _ = sampled(chain)
    assert rules(report) == [] and "waited for a block that was left out" in str(report)


def test_a_deadlock_within_the_last_block_is_one():
    body = "setp.ne.u32 p0, block, 199; @p0 ret; mbarrier.init.shared.b64 [smem], 1;"
    body += wait("smem", 0)
    assert rules(sampled(body)[0]) == ["deadlock"]


def test_a_block_that_draws_all_the_work_is_cut_short_but_an_endless_loop_is_not():
    draw = "next: atom.global.add.u32 r0, [arg0], 1; {} setp.lt.u32 p0, r0, {}; @p0 bra next;"
    busy = "add.u32 r1, r0, 1;" * 200
    assert sampled(draw.format("", 50), 20)[0].is_computed
    report, _ = sampled(draw.format(busy, 10**6), 20, step_limit=30_000)
    assert (rules(report), report.is_computed, "from a counter" in str(report)) == ([], False, True)
    endless = draw.format(busy + "mov.u32 r0, 0;", 1).replace("u32 r0, [", "u32 r2, [")
    assert rules(sampled(endless, 20, step_limit=30_000)[0]) == ["step-limit"]


def test_blocks_that_all_meet_are_not_sampled():
    meet = """red.release.gpu.add.u32 [arg0], 1;
    spin: ld.acquire.gpu.u32 r0, [arg0]; setp.lt.u32 p0, r0, 40; @p0 bra spin;"""
    report = run(meet, np.zeros(1, np.int32), grid=40, block=1, budget=1)
    assert (rules(report), report.is_computed) == ([], True)


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ("mad.wide.u32 d1, r0, 4, arg0; st.global.u32 [d1], block;", "unconfirmed"),
        ("setp.ne.u32 p0, r0, 0; @p0 bra fine; trap; fine:", "unconfirmed"),
        ("add.u32 r0, r0, block; st.global.u32 [arg0], r0;", "data-race"),
    ],
    ids=["address", "branch", "value"],
)
def test_a_later_error_counts_unless_missing_values_can_explain_it(body, rule, monkeypatch):
    body = f"{OWN_WORD} ld.global.u32 r0, [d0 + 400]; {body}"
    monkeypatch.setattr(review.history, "uncomputed", "")
    with spool.opened(spool.Policy(options={"budget": BUDGET})):
        assert not run(body, np.zeros(200, np.int32), grid=2, block=1).ok
        _, words = sampled(MARK)
        assert rules(run(body, words, grid=2, block=1)) == [rule]


def test_a_front_end_raises_unless_told_to_keep_going():
    words = np.zeros(1, np.int32)
    ptx = kernel("st.global.u32 [arg0], block;", [words])
    with pytest.raises(checked.FindingsError, match="data-race"):
        checked.launch(ptx, [words], grid=2, block=1)
    with spool.opened(spool.Policy(keeps_going=True)) as messages:
        assert not checked.launch(ptx, [words], grid=2, block=1).ok
        with pytest.raises(sim.PtxError):
            checked.launch("nonsense", [], grid=1, block=1)
        messages.receive()
    assert rules(sim.Report.merge(messages.reports)) == ["data-race", "unsupported"]


def coverage_line(*reports):
    lines = str(sim.Report.merge(reports)).splitlines()
    return "".join(line for line in lines if line.startswith("coverage"))


def test_coverage_names_what_never_ran_in_any_launch():
    body = "bar.sync 0; setp.eq.u32 p0, block, 0; @p0 ret;\nbar.sync 1;"
    line = kernel(body).splitlines().index("bar.sync 1;") + 1
    assert f"1 of 2 synchronisation instructions never ran: bar.sync (PTX line {line})" in (
        coverage_line(run(body))
    )
    assert "every synchronisation" in coverage_line(run(body), run(body, grid=2))


def test_coverage_names_a_pipeline_that_never_wrapped():
    def ring(trips):
        body = f"""mbarrier.init.shared.b64 [smem], 1; mbarrier.init.shared.b64 [smem + 8], 1;
        mbarrier.init.shared.b64 [smem + 16], 1; mbarrier.arrive.shared.b64 _, [smem + 16];
        mbarrier.test_wait.parity.shared.b64 p1, [smem + 16], 0; @p1 bra ready;
        {wait("smem + 16", 0)} ready: mov.u32 r0, 0; ld.global.u32 r3, [arg0];
        next: and.b32 r1, r0, 1; mad.lo.u32 r1, r1, 8, smem; bfe.u32 r2, r0, 1, 1;
        mbarrier.arrive.shared.b64 _, [r1]; {wait("r1", "r2")}
        add.u32 r0, r0, 1; setp.lt.u32 p0, r0, r3; @p0 bra next;"""
        return run(body, np.array([trips], np.int32), block=1)

    assert coverage_line(ring(2)).count("mbarrier.try_wait") == 1
    assert "kernel: pipelines never wrapped" in coverage_line(ring(2))
    assert "every pipeline wrapped" in coverage_line(ring(2), ring(3))


def test_the_summary_of_many_launches_is_short_and_has_each_error_once():
    words = np.zeros(1, np.int32)
    few = [run("st.global.u32 [arg0], block;", words, grid=n, block=1) for n in (2, 3)]
    merged = sim.Report.merge(few * 1000)
    assert len(merged.findings) == 1 and len(str(merged).splitlines()) < 12
    assert "2,000 launches ran 5,000 of 5,000 blocks" in str(merged)


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ("softmax_2", "softmax_2"),
        ("_Z4sortILi128EEvPi", "sort"),
        ("_Z4sort6Params", "sort"),
        ("_ZN3lib14V_300100_SM_906detail4SortILi8EEEvPi", "lib::detail::Sort"),
    ],
)
def test_the_plain_name_of_a_kernel(entry, name):
    assert plain_name(entry) == name


def test_the_help_speaks_the_kernels_language():
    racy, own = (
        "st.shared.u32 [smem], 1; ld.shared.u32 r0, [smem];",
        {"bar.sync": "sync()", "x.y": ""},
    )
    (finding,) = run("@first " + racy, spellings=own).findings
    assert finding.help.endswith("; in your source, bar.sync is sync()")
    with pytest.raises(LaunchError, match="spellings must be a dict"):
        run("", spellings=[])
