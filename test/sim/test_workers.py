"""Long launches on several cores: the same report and the same bytes as on one."""

import mmap
import os
import threading

import numpy as np
import pytest

from tilewright import sim
from tilewright.errors import LaunchError
from tilewright.sim.machine import transcript, workers

from .kernels import kernel

BLOCKS, THREADS = 12, 32
OWN = "mov.u32 r1, %ctaid.x; mad.lo.u32 r2, r1, 32, tid; mad.wide.u32 d0, r2, 4, arg0;"
ADD = "ld.global.u32 r3, [d0]; add.u32 r3, r3, r2; st.global.u32 [d0], r3;"


def in_block(number, text):
    return f"setp.ne.u32 p0, r1, {number}; @p0 bra past; {text} past:"


@pytest.fixture
def played(monkeypatch):
    """The clusters that were taken from workers, which start after the first."""
    clusters, play = [], transcript.Transcript.play

    def spy(self, *args):
        return play(self, *args) and not clusters.append(self.cluster[0])

    monkeypatch.setattr(workers, "LEAST_SECONDS", 0)
    monkeypatch.setattr(workers, "TRIAL_SECONDS", float("inf"))
    monkeypatch.setattr(workers, "LEAST_CLUSTER_SECONDS", 0)
    monkeypatch.setattr(transcript.Transcript, "play", spy)
    return clusters


def outcome(body, count, make=None, is_fresh=False, **options):
    array = make() if make else np.arange(BLOCKS * THREADS, dtype=np.uint32)
    fresh = [sim.Fresh("out", array)] * is_fresh
    options = {"grid": BLOCKS, "block": THREADS, "workers": count, "fresh": fresh} | options
    options["shared_bytes"] = 16
    report = sim.run(kernel(OWN + body, [array]), [array], **options)
    return report.findings, report.launches, array.tolist(), [each.gaps() for each in fresh]


@pytest.mark.parametrize(
    ("body", "rules", "last"),
    [
        (ADD, [], 11),
        (ADD + in_block(7, "bar.sync 0;"), [], 11),
        # Warnings are counted over all blocks, and name the first.
        ("st.shared.u32 [smem], r1; st.shared.b32 [smem], r1;", ["same-value-stores"], 11),
        (ADD + in_block(7, "ld.global.u32 r4, [d0 - 128];"), ["data-race"], 6),
        (ADD + in_block(7, "ld.global.u32 r4, [d0 + 128];"), ["data-race"], 7),
        (ADD + in_block(7, "st.global.u32 [d0 - 896], r1;"), ["data-race"], 6),
        (ADD + in_block(5, "st.global.u32 [d0 + 4000], r1;"), ["out-of-bounds"], 4),
        (ADD + in_block(5, "trap;"), ["trap"], 4),
        (ADD + in_block(5, "red.global.add.u32 [d0], 1;"), [], 4),
        (in_block(5, "mov.u32 r3, %clock; st.global.u32 [d0], r3;"), [], 4),
        ("atom.global.add.u32 r3, [arg0], 1;", [], 0),
    ],
)
def test_workers_change_no_finding_and_no_byte(played, body, rules, last):
    alone = outcome(body, 1)
    assert ([finding.rule for finding in alone[0]], played) == (rules, [])
    assert outcome(body, 3) == alone
    assert played == list(range(1, last + 1))


def test_what_workers_write_counts_as_written(played):
    body = "setp.ne.u32 p0, r1, 9; @p0 st.global.u32 [d0], r2;"
    shared = outcome(body, 2, is_fresh=True)
    assert "the first is out[288]" in shared[3][0].message
    assert (shared, len(played)) == (outcome(body, 1, is_fresh=True), BLOCKS - 1)


@pytest.mark.parametrize("fault", ["trap;", "red.add.u32 [d0], 1;"])
def test_a_worker_writes_nothing_to_memory_that_is_mapped_as_shared(played, fault):
    def make():
        return np.frombuffer(mmap.mmap(-1, 4 * BLOCKS * THREADS), np.uint32)

    body = in_block(7, fault) + ADD
    assert (outcome(body, 3, make), len(played)) == (outcome(body, 1, make), 6)


def test_a_sample_is_the_same(played):
    def make():
        return np.zeros(400 * THREADS, np.uint32)

    shared = outcome(ADD, 2, make, grid=400, budget=30_000)
    assert shared[1][0].sample and played
    assert shared == outcome(ADD, 1, make, grid=400, budget=30_000)


def test_a_dependent_launch_meets_what_workers_wrote(played):
    array = np.zeros(BLOCKS * THREADS, np.uint32)
    reader = kernel("ld.global.u32 r0, [arg0 + 1000]; griddepcontrol.wait;", [array])
    with sim.recording():
        sim.run(kernel(OWN + ADD, [array]), [array], grid=BLOCKS, block=THREADS, workers=2)
        (finding,) = sim.run(reader, [array], grid=1, block=1).findings
    assert (finding.rule, finding.sites[0].block, 7 in played) == (
        "dependent-launch",
        (7, 0, 0),
        True,
    )


@pytest.mark.parametrize("fault", [lambda: os._exit(3), lambda: threading.Event().wait()])
def test_a_worker_that_dies_or_hangs_is_given_up(played, monkeypatch, fault):
    run = transcript.Transcriber.run
    monkeypatch.setattr(workers, "_PATIENCE_SECONDS", 1)
    monkeypatch.setattr(
        transcript.Transcriber, "run", lambda self, at: fault() if at[0] == 1 else run(self, at)
    )
    assert (outcome(ADD, 2), played) == (outcome(ADD, 1), [])


def test_workers_that_fall_behind_are_ended(played, monkeypatch):
    monkeypatch.setattr(workers.Workers, "_are_behind", lambda self, machine: len(played) == 4)
    assert (outcome(ADD, 2), played) == (outcome(ADD, 1), [1, 2, 3, 4])


def test_a_thread_may_launch_and_no_process_is_left(played, monkeypatch):
    children, fork, outcomes = [], os.fork, []
    monkeypatch.setattr(os, "fork", lambda: children.append(fork()) or children[-1])
    thread = threading.Thread(target=lambda: outcomes.append(outcome(ADD, 2)))
    thread.start()
    thread.join()
    assert (outcomes, len(children), len(played)) == ([outcome(ADD, 1)], 2, BLOCKS - 1)
    for pid in children:
        with pytest.raises(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


def test_the_workers_of_pytest_xdist_share_the_cores(monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", str(os.cpu_count()))
    assert workers.available_cores() == 1


def test_a_count_of_workers_is_positive():
    with pytest.raises(LaunchError, match="workers must be an integer of at least 1"):
        outcome(ADD, 0)
