"""Lets threads meet on an mbarrier where no named barrier is left for them."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import integer

from ...analysis.named_barriers import barrier_ids, range_syncs
from ...analysis.structure import Threads, threads_of
from ...base import KernelPass
from ...edit import at_start, before, new_barriers, variable


@dataclass(frozen=True)
class SpillBarriers(KernelPass):
    """Turns each `tile.sync` of a range that gets no barrier id into an arrival and a wait.

    A block has 16 named barriers, and an id that nothing bounds may be any of them. It runs once
    all barriers are in place, and leaves mbarriers to be placed and variables to be promoted.

    Before:

        tile.kernel @k(%id: i32) threads(128) grid(1) {
          tile.sync id %id {count = 64}
          tile.sync
        }

    After:

        %meeting = tile.alloc_barriers "meeting" arrivals [128]
        tile.sync id %id
        tile.arrive %meeting[...]
        tile.wait %meeting[...]
    """

    name = "tile-spill-barriers"

    def apply(self, kernel: tile.KernelOp) -> None:
        ids, spilled = barrier_ids(kernel), dict[Threads, tuple[ir.Value, ir.Value]]()
        for op in range_syncs(kernel):
            if (threads := threads_of(op)) in ids:
                continue
            if threads not in spilled:
                text = f"{threads} meet on an mbarrier, because every named barrier may be in use"
                help = "give named barriers ids that are constants, or sums of small numbers"
                remark(op, "sync", text, taken=False, help=help, cost=0.01)
                with at_start(kernel), op.location:
                    barriers = new_barriers("meeting", 1, threads.count)
                    spilled[threads] = barriers, variable("phase", integer(32))
            barriers, phase = spilled[threads]
            with before(op):
                parity = tile.load(phase, [])
                tile.arrive(barriers, constant(0))
                tile.wait(barriers, constant(0), parity)
                tile.store(arith.xori(parity, constant(1)), phase, [])
            if isinstance(op, tile.SyncOp):
                op.erase()
