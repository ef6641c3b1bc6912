"""What shared memory a kernel would take if its pipelined loops had other numbers of stages."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import STAGES
from tilewright_ir.types import shape_of

from .fetches import pipelined_loop
from .pool import Claim, Demand, Pool
from .structure import Op, attribute, identity

DOUBLE = 2
"""The fewest stages with which loads and work overlap."""

Stages = dict[int | None, int]
"""For each pipelined loop, in program order. None stands for the fetches outside all of them."""


class Rings:
    def __init__(self, kernel: tile.KernelOp, fetches: list[Op]) -> None:
        self.demand = Demand(kernel)
        self.loops: dict[int | None, Op] = {}
        self.asked: Stages = {None: 1}
        self.fillers: dict[ir.Value, set[int | None]] = {}
        for fetch in fetches:
            key, loop = None, pipelined_loop(fetch)
            if loop is not None and (asked := attribute(loop, STAGES)):
                key = identity(loop)
                self.loops[key], self.asked[key] = loop, asked
            self.fillers.setdefault(fetch.ring, set()).add(key)

    def slots(self, stages: Stages) -> dict[ir.Value, int]:
        """A ring gets more than it has only from a loop that gets more than it asked for."""
        return {
            ring: max(
                stages[key]
                if stages[key] > self.asked[key]
                else min(stages[key], shape_of(ring)[0])
                for key in keys
            )
            for ring, keys in self.fillers.items()
        }

    def plan(self, stages: Stages, others: Sequence[Claim] = ()) -> Pool:
        slots = self.slots(stages)

        def resized(claim: Claim) -> Claim:
            return self.demand.resized(claim, slots[claim.buffer]) if claim.slots else claim

        return self.demand.plan([*map(resized, self.demand.claims), *others])
