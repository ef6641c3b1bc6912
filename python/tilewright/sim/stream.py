"""The launches that a dependent launch may overlap. Each thread of the host has its own."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from tilewright.sim.check.prerequisites import Footprint
from tilewright.sim.machine.scheduler import Machine
from tilewright.sim.report import plain_name

# A chain of kernels that all let the next start early is followed this far back.
_MAX_RUNNING = 4


class _Stream(threading.local):
    def __init__(self) -> None:
        self.running: list[Footprint] = []
        self.is_followed = False


_stream = _Stream()


def synchronize() -> None:
    """Says that every launch so far is over, as it is after a copy or another library's kernel."""
    _stream.running = []


def running() -> list[Footprint]:
    return _stream.running


@contextlib.contextmanager
def following(owner: object, goes_on: bool) -> Iterator[None]:
    """Lets the launches in the block overlap, and those around it too if the stream `goes_on`.

    `owner` is kept for as long as they may be running, so that its memory is not used again.
    """
    if not goes_on:
        synchronize()
    before, _stream.is_followed = set(_stream.running), True
    try:
        yield
    finally:
        _stream.is_followed = False
        for footprint in set(_stream.running) - before:
            footprint.owners.append(owner)
        if not goes_on:
            synchronize()


def add(machine: Machine, owner: object, is_checked: bool) -> None:
    """Notes a launch. Outside a check nothing tells when the host waits, so it stands alone."""
    before, _stream.running = machine.prerequisites, []
    if is_checked or _stream.is_followed:
        name = plain_name(machine.program.entry.name)
        own = Footprint(name, machine.windows.regions(), bool(before.triggered), [owner])
        earlier = [] if before.shields_next else before.running[1 - _MAX_RUNNING :]
        _stream.running = [*earlier, own]
