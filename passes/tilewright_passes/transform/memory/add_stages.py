"""Gives pipelined loops more stages where their loads would be late, and memory is spare."""

from __future__ import annotations

import math

from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import STAGES
from tilewright_ir.diagnostics import remark
from tilewright_ir.targets import WARP_THREADS, WARPGROUP_THREADS

from ...analysis.fetches import size_bytes
from ...analysis.latencies import LOAD_LATENCY, SM_BYTES_PER_CYCLE
from ...analysis.pool import MAX_PLANNED_BLOCKS, Pool, blocks_per_sm
from ...analysis.rings import Rings, Stages
from ...analysis.structure import Op, is_disabled, threads_of, trip_count, walk
from ...analysis.work import body_cost, cost_of
from ...base import KernelPass
from ...edit import set_attribute, set_slots

_MOST_STAGES = 8
_STAGING_BYTES_PER_WARP = 4096
"""The most that `tile-stage-writes` will take."""


class AddStages(KernelPass):
    """Lengthens rings until a load has the time to land, if that costs an SM none of its blocks.

        %ring = tile.alloc : 1x64x64xf16              %ring = tile.alloc : 8x64x64xf16
        scf.for { tile.fetch %ring } {stages = 1} ->  scf.for { tile.fetch %ring } {stages = 8}

    A loop whose trips are known gets a stage for at most half of them.
    """

    name = "tile-add-stages"

    def apply(self, kernel: tile.KernelOp) -> None:
        if is_disabled(kernel, "more_stages") or not (fetches := walk(kernel, tile.FetchOp)):
            return
        rings = Rings(kernel, fetches)
        stages, first = dict(rings.asked), rings.plan(rings.asked)
        if not 0 < (blocks := blocks_per_sm(kernel, first)) < MAX_PLANNED_BLOCKS:
            return
        wanted = {key: _stages_for(loop, blocks) for key, loop in rings.loops.items()}
        staging = rings.demand.staging(
            kernel.threads.value // WARP_THREADS * _STAGING_BYTES_PER_WARP
        )

        def is_free(pool: Pool) -> bool:
            waits = pool.stalls > first.stalls or pool.shares_in_loops > first.shares_in_loops
            return not waits and blocks_per_sm(kernel, pool) >= blocks

        while short := [key for key in wanted if stages[key] < wanted[key]]:
            key = min(short, key=lambda key: stages[key] / wanted[key])
            more: Stages = {**stages, key: stages[key] + 1}
            if is_free(rings.plan(more, [staging])):
                stages = more
            else:
                del wanted[key]
        for ring, slots in rings.slots(stages).items():
            set_slots(ring, slots)
        for key, loop in rings.loops.items():
            if stages[key] > rings.asked[key]:
                text = (
                    f"the loop gets {stages[key]} stages, as with {rings.asked[key]} it would wait"
                )
                remark(loop, "pipeline", f"{text} for its loads, and shared memory is spare")
                set_attribute(loop, STAGES, stages[key])


def _stages_for(loop: Op, blocks: int) -> int:
    """One to work on, and those that the loop goes through while a load is under way."""
    fetches, groups = walk(loop, tile.FetchOp), threads_of(loop).count / WARPGROUP_THREADS
    work = (body_cost(loop) - sum(map(cost_of, fetches))) * max(blocks * groups, 1)
    trip = max(work, blocks * sum(map(size_bytes, fetches)) / SM_BYTES_PER_CYCLE)
    trips = trip_count(loop) if isinstance(loop, scf.ForOp) else None
    most = _MOST_STAGES if trips is None else min(-(-trips // 2), _MOST_STAGES)
    return min(1 + math.ceil(LOAD_LATENCY / trip), most)
