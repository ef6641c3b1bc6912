"""Records a route for every call of a family, and compiles their kernels side by side."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.autotuner.pool import CompilerPool
from tilewright.errors import LaunchError
from tilewright.runtime import _launcher, cache, description, permission
from tilewright.runtime.compiler import Job
from tilewright.runtime.machine import Machine
from tilewright.runtime.placeholders import Placeholder, Recording
from tilewright.runtime.recording import Place
from tilewright.runtime.variant import Variant, assembled, finished, supplier

from .families import Family, Point


class _Pending(Exception):
    """A call needs a kernel that is still being compiled."""


class Workshop:
    """Gives the variants that are ready, and has a pool of processes start on the others."""

    def __init__(self, pool: CompilerPool) -> None:
        self._pool = pool
        self.orders: dict[tuple[Job, Machine], Future[Variant]] = {}

    def variant(self, job: Job, machine: Machine) -> Variant:
        if (job, machine) not in self.orders:
            try:
                return finished(job, machine, may_compile=False)
            except permission.Forbidden:
                if permission.is_forbidden():
                    raise
            self.orders[job, machine] = self._pool.submit(
                assembled, job, machine, cache.is_enabled()
            )
        if not self.orders[job, machine].done():
            raise _Pending
        return self.orders[job, machine].result()


@contextmanager
def workshop() -> Iterator[Workshop]:
    with CompilerPool(math.inf) as pool:
        token = supplier.set((own := Workshop(pool)).variant)
        try:
            yield own
        finally:
            supplier.reset(token)


class Cover(NamedTuple):
    routes: list[tuple[Point, Recording]]
    """Each with the first call that takes it."""
    refusals: list[LaunchError]


def cover(
    family: Family,
    attempt: Callable[[Recording, Point], None],
    shop: Workshop,
    device: int | None = None,
    varying: Sequence[Place] | None = None,
) -> Cover:
    """`attempt` records a call, with the numbers that are `varying` as its first variables.

    A call that is refused, or that waits for a kernel, shares that fate with all that pass the
    guards which it has met. So only one call of each kind runs in Python.
    """
    found, settled = Cover([], []), list[bytes]()
    while True:
        known, is_waiting = _launcher.Routes(False), False
        for guards in settled:
            known.add([], guards, [], attempt, 0)
        for points, table in family.tables(varying):
            row = -1
            while (row := known.first_without([], table, row + 1)) < len(table):
                point, recording = {n: int(x[row]) for n, x in points.items()}, Recording(device)
                try:
                    attempt(recording, point)
                    found.routes.append((point, recording))
                except LaunchError as error:
                    found.refusals.append(error)
                except (TypeError, AttributeError) as error:
                    if Placeholder.__name__ not in str(error):
                        raise
                    raise LaunchError(
                        f"{family.name} computes with an array outside Tilewright's kernels, and "
                        f"here arrays have no elements ({error}); pass a function that only calls "
                        "kernels and operators"
                    ) from error
                except _Pending:
                    known.add([], description.guards_of(recording), [], attempt, 0)
                    is_waiting = True
                    continue
                settled.append(description.guards_of(recording))
                known.add([], settled[-1], [], attempt, 0)
        if not is_waiting:
            return found
        wait(shop.orders.values())
