"""Collects the reports of launches that other code makes, in any thread, and steers them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tilewright.sim import spool, stream
from tilewright.sim.machine.shape import Dims
from tilewright.sim.report import Report
from tilewright.sim.review import current_test, history


@dataclass(frozen=True, eq=False)
class _Recording:
    blocks: Sequence[Dims] | None
    step_limit: int | None
    older_threads: frozenset[threading.Thread]
    reports: list[Report] = field(default_factory=list)

    def steers_this_thread(self) -> bool:
        """A thread that was already running has its own work, which must not be cut short."""
        return self in _own.get() or threading.current_thread() not in self.older_threads


# Oldest first.
_open: list[_Recording] = []
_own: ContextVar[tuple[_Recording, ...]] = ContextVar("recordings", default=())


@contextlib.contextmanager
def recording(
    *, blocks: Sequence[Dims] | None = None, step_limit: int | None = None
) -> Iterator[list[Report]]:
    """Collects the report of every run that any thread makes during the `with` block, in order.

    `blocks` and `step_limit`, if given, replace those of each run in this thread and in the threads
    that start meanwhile. An older thread that has a recording of its own keeps its reports.
    """
    current = _Recording(blocks, step_limit, frozenset(threading.enumerate()))
    token = _own.set((*_own.get(), current))
    _open.append(current)
    try:
        yield current.reports
    finally:
        _open.remove(current)
        _own.reset(token)
        stream.synchronize()


def chosen_blocks(given: Iterable[Dims] | None) -> Iterable[Dims] | None:
    """The blocks that a run is limited to."""
    policy = spool.policy()
    chosen = [*(each.blocks for each in _steering()), policy.blocks if policy else None]
    return next((each for each in chosen if each is not None), given)


def option(name: str, given: Any) -> Any:
    """A keyword of `run`, as the recordings or the command replace it."""
    policy = spool.policy()
    asked = policy.options.get(name, given) if policy else given
    own = (getattr(each, name, None) for each in _steering())
    return next((each for each in own if each is not None), asked)


def is_listening() -> bool:
    """Whether this thread's launches are being checked, and not only computed."""
    return bool(_steering() or spool.policy())


def publish(report: Report, launch_id: str = "") -> None:
    for each in _steering() if _own.get() else list(_open):
        each.reports.append(report)
    if policy := spool.policy():
        spool.send(report, launch_id)
        if (test := current_test()) and not report.ok:
            spool.leave_note(test, "errors", "found")
        for launch in report.launches:
            # A program knows of the blocks that it chose, and of an error that it was told of.
            is_cut = launch.has_stopped and (report.ok or policy.keeps_going)
            if not launch.is_computed and (launch.sample or policy.blocks or is_cut):
                ran = f"{launch.blocks_finished:,} of {launch.grid_blocks:,} blocks"
                history.uncomputed = history.uncomputed or f"{launch.kernel} ran {ran}"
                if test:
                    spool.leave_note(test, "uncomputed", history.uncomputed)


def _steering() -> list[_Recording]:
    """Innermost first."""
    return [each for each in _open[::-1] if each.steers_this_thread()]
