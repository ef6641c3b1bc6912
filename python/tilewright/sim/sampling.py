"""Chooses the clusters that stand for a grid which is too large to run.

Clusters run in the grid's order, until their steps show that the rest would pass the budget. Then
the grid's corners run, and some seeded clusters. Only steps count, so a sample is the same on any
machine and under any load.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator

from tilewright.sim.machine.scheduler import Machine
from tilewright.sim.report import Dim3, Sample

# Making a block's registers and memories takes about as long as this many steps.
_BLOCK_STEPS = 100
# The first clusters get this part of the budget, and so do the seeded ones.
_SHARE = 64
_LEAST_FIRST = _LEAST_SEEDED = 2
# A sample would be a good part of fewer clusters than these, so they run and give a result.
_LEAST_LEFT_OUT = 16


class Sampler:
    def __init__(self, machine: Machine, budget: int) -> None:
        self._machine, self._budget = machine, budget
        # The blocks finished and the work done, each time that a cluster could have started.
        self._history = [(0, 0)]
        self.is_needed = False

    def _work(self) -> int:
        return self._machine.steps + _BLOCK_STEPS * self._machine.blocks_finished

    def is_enough(self) -> bool:
        """Whether the clusters that have not started are too much work. Once true, it stays so."""
        shape, done, work = self._machine.shape, self._machine.blocks_finished, self._work()
        if self.is_needed or done == self._history[-1][0]:
            return self.is_needed
        self._history.append((done, work))
        left = math.prod(shape.grid) - done
        if (
            done >= _LEAST_FIRST * shape.cluster_blocks
            and left >= _LEAST_LEFT_OUT * shape.cluster_blocks
            and work * _SHARE >= self._budget
        ):
            # The later half says more, since the first block may have drawn everybody's tiles.
            blocks_before, work_before = self._history[(len(self._history) - 1) // 2]
            self.is_needed = left * (work - work_before) > self._budget * (done - blocks_before)
        return self.is_needed

    def run_rest(self, on_progress: Callable[[], None]) -> Sample:
        machine, shape = self._machine, self._machine.shape
        first, others, waiting = machine.blocks_finished, list[Dim3](), 0
        for cluster in self._rest():
            if machine.has_stopped:
                break
            if cluster not in machine.taken:
                others += shape.blocks_of(cluster)
                waiting += machine.run_alone(cluster, on_progress)
        return Sample(first, tuple(others), waiting, self._budget)

    def _rest(self) -> Iterator[Dim3]:
        nx, ny, nz = self._machine.shape.clusters
        yield from itertools.product((nx - 1, 0), (ny - 1, 0), (nz - 1, 0))
        # Of `random`, only this method is promised to give the same numbers in every Python.
        draw, enough = random.Random(0).random, self._work() + self._budget // _SHARE
        for count in range(nx * ny * nz // 2):
            if count >= _LEAST_SEEDED and self._work() >= enough:
                return
            yield int(draw() * nx), int(draw() * ny), int(draw() * nz)
