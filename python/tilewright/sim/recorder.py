"""Collects the reports of launches that other code makes, in any thread or process."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tilewright.sim.machine.shape import Dims
from tilewright.sim.report import Report

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class _Recording:
    blocks: Sequence[Dims] | None
    step_limit: int | None
    older_threads: frozenset[threading.Thread]
    reports: list[Report] = field(default_factory=list)

    def steers_this_thread(self) -> bool:
        """A thread that was already running has its own work, which must not be cut short."""
        return self in _own.get() or threading.current_thread() not in self.older_threads


_SPOOL = "TILEWRIGHT_SIM_SPOOL"
"""Names a file to which every process appends its id and its reports."""
_STEERING = "TILEWRIGHT_SIM_STEERING"
"""JSON of what replaces the options of each run."""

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


@contextlib.contextmanager
def recording_children(**options: Any) -> Iterator[list[Report]]:
    """Once the block ends, the list has the reports of the processes that started in it.

    `options` are those of `recording`.
    """
    reports: list[Report] = []
    (handle, path), parent = tempfile.mkstemp(), os.getpid()
    outer = {name: os.environ.get(name, "") for name in (_SPOOL, _STEERING)}
    os.environ.update({_SPOOL: path, _STEERING: json.dumps([parent, options])})
    try:
        yield reports
    finally:
        os.environ.update(outer)
        # A child of `os.fork` gets here too.
        if os.getpid() == parent:
            os.unlink(path)
            with open(handle, "rb") as spool, contextlib.suppress(EOFError):
                while True:
                    process, report = pickle.load(spool)
                    reports += [report] * (process != parent)


def chosen_blocks(given: Iterable[Dims] | None) -> Iterable[Dims] | None:
    """The blocks that a run is limited to."""
    chosen = (each.blocks for each in _steering() if each.blocks is not None)
    return next(chosen, _inherited("blocks", given))


def step_limit(given: int) -> int:
    limits = (each.step_limit for each in _steering() if each.step_limit is not None)
    return next(limits, _inherited("step_limit", given))


def _inherited(option: str, default: T) -> T:
    parent, options = json.loads(os.environ.get(_STEERING) or "[0, {}]")
    return default if parent == os.getpid() else options.get(option, default)


def publish(report: Report) -> None:
    for each in _steering() if _own.get() else list(_open):
        each.reports.append(report)
    if path := os.environ.get(_SPOOL):
        with (
            contextlib.suppress(FileNotFoundError),  # A child may outlive the file.
            open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as spool,
        ):
            spool.write(pickle.dumps((os.getpid(), report)))


def _steering() -> list[_Recording]:
    """Innermost first."""
    return [each for each in _open[::-1] if each.steers_this_thread()]
