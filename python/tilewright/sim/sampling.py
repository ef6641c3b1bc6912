"""Chooses the clusters that stand for a grid which is too large to run.

Clusters run in the grid's order, until their steps show that the rest would pass the budget. Then
the grid's corners run, and some seeded clusters. Only steps count, so a sample is the same on any
machine and under any load.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator

from tilewright.sim.flow import dependence
from tilewright.sim.machine.scheduler import Machine
from tilewright.sim.report import Dim3, Sample

# Making a block's registers and memories takes about as long as this many steps.
_BLOCK_STEPS = 100
# The first clusters get this part of the budget, and so do the seeded ones.
_SHARE = 64
_LEAST_FIRST = _LEAST_SEEDED = 2
# A sample would be a good part of fewer clusters than these, so they run and give a result.
_LEAST_LEFT_OUT = 16
_DRAWS = re.compile(r"atom\b.*\.(add|inc)\.[us]")


class _DrawsAllWork(Exception):
    """The first cluster is taking the work of the others from a counter, and there is too much."""


class Sampler:
    def __init__(self, machine: Machine, budget: int) -> None:
        self._machine, self._budget = machine, budget
        # The blocks finished and the work done, each time that a cluster could have started.
        self._history = [(0, 0)]
        self._is_needed = False
        machine.is_enough = self._is_enough

    def run(self, clusters: Iterable[Dim3], on_progress: Callable[[], None]) -> Sample | None:
        """Gives None if nothing had to be left out."""
        machine = self._machine
        most_steps = min(self._budget, machine.step_limit // 2)

        def watch() -> None:
            on_progress()
            is_alone = not machine.blocks_finished and machine.shape.clusters != (1, 1, 1)
            if is_alone and machine.steps > most_steps and self._draws_work:
                raise _DrawsAllWork

        try:
            machine.run(clusters, watch)
        except _DrawsAllWork:
            return Sample(0, (), 0, self._budget)
        return self._run_rest(on_progress) if self._is_needed else None

    @functools.cached_property
    def _draws_work(self) -> bool:
        """Whether the result of an atomic increment decides if it runs again."""
        program, ran = self._machine.program, self._machine.trail.ran
        draws = [op for op in program.ops if ran[op.index] and _DRAWS.match(op.opcode)]
        draws = [op for op in draws if ".shared" not in op.opcode]
        return any(op.index in dependence.steered_by(program, [op]) for op in draws)

    def _work(self) -> int:
        return self._machine.steps + _BLOCK_STEPS * self._machine.blocks_finished

    def _is_enough(self) -> bool:
        """Whether the clusters that have not started are too much work. Once true, it stays so."""
        shape, done, work = self._machine.shape, self._machine.blocks_finished, self._work()
        if self._is_needed or done == self._history[-1][0]:
            return self._is_needed
        self._history.append((done, work))
        left = math.prod(shape.grid) - done
        if (
            done >= _LEAST_FIRST * shape.cluster_blocks
            and left >= _LEAST_LEFT_OUT * shape.cluster_blocks
            and work * _SHARE >= self._budget
        ):
            # The later half says more, since the first block may have drawn everybody's tiles.
            blocks_before, work_before = self._history[(len(self._history) - 1) // 2]
            self._is_needed = left * (work - work_before) > self._budget * (done - blocks_before)
        return self._is_needed

    def _run_rest(self, on_progress: Callable[[], None]) -> Sample:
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
