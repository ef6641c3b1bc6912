"""Lets threads meet on an mbarrier where no named barrier is left for them."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import remark

from ...analysis.named_barriers import barrier_ids, range_syncs
from ...analysis.structure import Threads, threads_of
from ...base import KernelPass
from ...edit import before
from ..schedule.channels import new_channel


class SpillBarriers(KernelPass):
    """Turns each `tile.sync` of a range that gets no barrier id into a commit and an await.

    A block has 16 named barriers, and an id that nothing bounds may be any of them. It runs once
    all barriers are in place. Its channels need no release, since no thread can commit again before
    all have committed.

    Before:

        tile.kernel @k(%id: i32) threads(128) grid(1) {
          tile.sync id %id {count = 64}
          tile.sync
        }

    After:

        %meeting = tile.channel "meeting" depth 1
        tile.sync id %id
        tile.commit %meeting[...]
        tile.await %meeting
    """

    name = "tile-spill-barriers"

    def apply(self, kernel: tile.KernelOp) -> None:
        ids, meetings = barrier_ids(kernel), dict[Threads, ir.Value]()
        for op in range_syncs(kernel):
            if (threads := threads_of(op)) in ids:
                continue
            if threads not in meetings:
                text = f"{threads} meet on an mbarrier, because every named barrier may be in use"
                help = "give named barriers ids that are constants, or sums of small numbers"
                remark(op, "sync", text, taken=False, help=help, cost=0.01)
                with op.location:
                    meetings[threads] = new_channel(kernel, "meeting")
            with before(op):
                tile.commit(meetings[threads], tile.acquire(meetings[threads]))
                tile.await_(meetings[threads])
            if isinstance(op, tile.SyncOp):
                op.erase()
