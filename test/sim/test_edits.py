"""The harmless edits of `benchmarks/edits.py` are right, and keep the unedited kernel's schedule.

The schedule is what the warps do in the simulator, whichever pass brings it about.
"""

import functools
import os
import runpy
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tilewright as tw

from .kernels import small_integers
from .traces import main_loop_counts, tracing

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "edits.py"))
EDITS, unedited = BENCHMARK["EDITS"], BENCHMARK["unedited"]
SMS, CONSUMER_WARPS, LENGTH, DEPTH = 2, 8, 512, 384
WATCHED_WARP = 5
"""It is in the second warpgroup, and has no thread that an edit singles out."""


@dataclass(frozen=True)
class Schedule:
    stages: tuple
    """Those of each ring of operands."""
    mmas_by_block: tuple
    """The launch's blocks, and how evenly they share the work."""
    multicasts: bool
    consumers_load: bool
    loads_block: bool
    """Some thread of the producer waits for a part of a tile to reach its registers."""
    drains: int
    hidden_exps: int
    turns: int
    barriers: int
    """Other than the waits for a turn."""


def gemm_case(edit):
    a, b = small_integers((256, DEPTH), np.float16), small_integers((LENGTH, DEPTH), np.float16, 1)
    expected = a.astype(np.float32) @ b.astype(np.float32).T
    return edit.build(256, LENGTH, DEPTH, SMS), (a.astype(edit.a_type), b), expected


def attention_case(edit):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, LENGTH, 128)).astype(np.float16)
    weights = np.tril(np.exp(q[0].astype(np.float32) @ k[0].astype(np.float32).T / np.sqrt(128)))
    return edit.build(1, LENGTH), (q, k, v), (weights / weights.sum(1, keepdims=True) @ v[0])[None]


@functools.cache
def schedule_of(name):
    """Also checks the result, and that the simulator finds nothing."""
    case = gemm_case if unedited(name) == "gemm" else attention_case
    function, inputs, expected = case(EDITS[name])
    ids, notes = np.arange(LENGTH, dtype=np.int32), np.zeros(BENCHMARK["NOTES"], np.int32)
    out = np.zeros(expected.shape, np.float16)
    with mock.patch.dict(os.environ, TILEWRIGHT_BACKEND="sim", TILEWRIGHT_SIM_SMS=str(SMS)):
        kernel = tw.compile(function, target="sm_90a", pass_configs={"tl.enable_fast_math": True})
        with tracing() as traces, tw.sim.recording() as reports:
            kernel(*inputs, ids, notes, out)
    assert not (report := tw.sim.Report.merge(reports)).findings, str(report)
    np.testing.assert_allclose(out, expected, atol=3e-3)

    (info,) = kernel.variants[0].kernels.values()
    rings = [b for b in info.buffers if b.name in ("left", "right", "keys", "values")]
    watched = [trace for (_, warp), trace in traces.items() if warp == WATCHED_WARP]
    counts = sum(map(main_loop_counts, watched), start=main_loop_counts([]))
    producers = {k for (_, warp), t in traces.items() if warp >= CONSUMER_WARPS for k, _ in t}
    consumers = [main_loop_counts(t) for (_, warp), t in traces.items() if warp < CONSUMER_WARPS]
    return Schedule(
        stages=tuple({b.layout.shape[0] if len(b.layout.shape) > 2 else 1 for b in rings}),
        mmas_by_block=tuple(sorted(sum(kind == "mma" for kind, _ in t) for t in watched)),
        multicasts="multicast" in producers,
        consumers_load=any(each["load"] or each["async load"] for each in consumers),
        loads_block="fill" in producers,
        drains=counts["drain"],
        hidden_exps=counts["hidden exp"],
        turns=counts["turn"],
        barriers=counts["barrier"] - counts["turn"],
    )


def test_the_plain_gemm_keeps_the_tensor_cores_busy():
    assert schedule_of("gemm") == Schedule((4,), (12, 12), True, False, False, 0, 0, 0, 0)


def test_plain_attention_hides_its_exponentials_and_balances_its_blocks():
    schedule = schedule_of("attention")
    assert schedule.hidden_exps > 0
    assert (schedule.stages, schedule.mmas_by_block) == ((2,), (10, 10))
    assert (schedule.consumers_load, schedule.loads_block, schedule.barriers) == (False, False, 0)


MAY_DIFFER = {
    # The author asks for three stages, and the grid is then a single wave.
    "gemm: two loops in turn": ("stages", "multicasts"),
    # Only the author's threads know the tile, so they start its loads, and no block persists.
    "gemm: a ticket picks the tile": ("consumers_load", "multicasts", "mmas_by_block"),
    # The last MMA of each loop is awaited.
    "gemm: K in three loops": ("drains",),
    # Each warpgroup awaits its MMA earlier, while the other's keeps the tensor cores busy.
    "gemm: A converted": ("drains",),
    "gemm: MMA under an if": ("drains",),
    "gemm: loads and MMA under an if": ("drains",),
    "gemm: an if with an else": ("drains",),
    "gemm: a break": ("drains",),
    "attention: a timer in the loop": ("hidden_exps",),
    # Blocks draw their tiles from a counter, and the simulator's first block draws nearly all.
    "attention: softmax under an if": ("mmas_by_block",),
    "attention: last MMA under an if": ("mmas_by_block",),
}


@pytest.mark.parametrize("name", [name for name in EDITS if name != unedited(name)])
@pytest.mark.slow(after=12)
def test_an_edit_keeps_the_schedule(name):
    edited, plain = schedule_of(name), schedule_of(unedited(name))
    free = {field: getattr(edited, field) for field in MAY_DIFFER.get(name, ())}
    assert edited == replace(plain, **free)
