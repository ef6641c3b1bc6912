"""Collects the reports of launches that other code makes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from tilewright.sim.machine.shape import Dims
from tilewright.sim.report import Report


@dataclass(frozen=True)
class Recording:
    blocks: Sequence[Dims] | None
    step_limit: int | None
    reports: list[Report] = field(default_factory=list)


# Outermost first.
active: ContextVar[tuple[Recording, ...]] = ContextVar("recordings", default=())


@contextlib.contextmanager
def recording(
    *, blocks: Sequence[Dims] | None = None, step_limit: int | None = None
) -> Iterator[list[Report]]:
    """Collects the report of every run inside the `with` block, in order.

    `blocks` and `step_limit`, if given, replace those of each run.
    """
    current = Recording(blocks, step_limit)
    token = active.set((*active.get(), current))
    try:
        yield current.reports
    finally:
        active.reset(token)
