"""Reads the records of one launch as a track of sites and times for each thread that recorded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tilewright_passes.analysis.marks import Lane
from tilewright_passes.mark_table import END, Row, Table

_LEAST_NS = 20_000
"""The global timer may tick only once a microsecond, so less time cannot show the clock's rate."""


@dataclass(frozen=True, eq=False)
class Track:
    """What one thread did. Times count from the start of its kernel."""

    block: int
    """In the grid that was launched, with x running fastest."""
    sm: int
    lane: Lane
    sites: NDArray[np.int64]
    """Indices of the kernel's sites, in the order of time."""
    times: NDArray[np.float64]
    """When each of them began, and then when the last ended."""
    end: float
    """When the thread ended."""
    is_whole: bool
    """If not, its marks stop early."""

    @property
    def durations(self) -> NDArray[np.float64]:
        return np.diff(self.times)

    @property
    def coverage(self) -> float:
        """The share of the thread's time that has marks."""
        life = self.end - self.times[0]
        return 1.0 if self.is_whole or life <= 0 else float((self.times[-1] - self.times[0]) / life)


@dataclass(frozen=True)
class Reading:
    tracks: tuple[Track, ...] = ()
    blocks: int = 0
    """How many were launched."""
    start_ns: int = 0
    """By the GPU's timer, for comparison with other launches."""
    duration: float = 0
    """From the start of the first block that recorded to the end of the last of all."""
    clock_mhz: float | None = None
    """None in the simulator, whose times are steps. Others are microseconds."""


@dataclass(frozen=True, eq=False)
class _Column:
    """One thread's cells."""

    slot: int
    lane: Lane
    block: int
    sm: int
    blocks: int
    start_ns: int
    start_clock: int
    sites: NDArray[np.int64]
    """The first is 0, for what comes before the first mark."""
    cycles: NDArray[np.int64]
    """From its start to each of those, and to its end."""
    end_ns: int | None
    """None if it left without its last mark."""

    @staticmethod
    def of(cells: NDArray[np.uint32], slot: int, lane: Lane) -> _Column:
        def wide(row: int) -> int:
            return int(cells[row, 0]) | int(cells[row, 1]) << 32

        stop = Row.MARKS + int(np.isin(cells[Row.MARKS :, 0], (0, END)).argmax())
        has_ended, marks = cells[stop, 0] == END, cells[Row.MARKS : stop]
        clocks = np.concatenate([cells[Row.START, 1:], marks[:, 1]])
        clocks = np.append(clocks, cells[stop, 1] if has_ended else clocks[-1])
        (block, sm), (blocks, clock) = cells[Row.PLACE].tolist(), cells[Row.START].tolist()
        sites = np.append(0, marks[:, 0].astype(np.int64))
        # The clock has 32 bits, and so have these differences.
        cycles = np.cumsum(np.diff(clocks, prepend=clocks[0]), dtype=np.int64)
        end_ns = wide(stop + 1) if has_ended else None
        return _Column(
            slot, lane, block, sm, blocks, wide(Row.START_NS), clock, sites, cycles, end_ns
        )


def read(
    words: NDArray[np.int32], blocks: int, lanes: Sequence[Lane], nominal_mhz: float | None
) -> Reading:
    table = Table(len(words), blocks, len(lanes))
    cells = words.view(np.uint32)[: table.rows * table.columns].reshape(table.rows, blocks, -1, 2)
    columns = [
        _Column.of(cells[:, slot, lane], slot, lanes[lane])
        for slot, lane in np.argwhere(cells[Row.START, ..., 0]).tolist()
    ]
    if not columns:
        return Reading(clock_mhz=nominal_mhz)
    mhz = nominal_mhz and (_measured_mhz(columns) or nominal_mhz)
    ns_per_unit, cycles_per_unit = (1000, mhz) if mhz else (1, 1)
    firsts, zero_ns = {each.slot: each for each in reversed(columns)}, columns[0].start_ns

    def start_of(column: _Column) -> float:
        """The timer places a block, and the finer clock of its SM the threads within it."""
        first = firsts[column.slot]
        later = (column.start_clock - first.start_clock + 2**31) % 2**32 - 2**31
        return (first.start_ns - zero_ns) / ns_per_unit + later / cycles_per_unit

    origin, tracks = min(map(start_of, columns)), []
    for each in columns:
        times = start_of(each) - origin + each.cycles / cycles_per_unit
        is_whole = each.end_ns is not None and len(each.sites) <= table.marks
        kept = len(each.sites) - (not is_whole)
        own = each.sites[:kept], times[: kept + 1], float(times[-1])
        tracks.append(Track(each.block, each.sm, each.lane, *own, is_whole))
    finish = (int(words[table.finish :].view(np.int64).max()) - zero_ns) / ns_per_unit - origin
    duration = max(finish, *(track.end for track in tracks))
    start_ns = zero_ns + round(origin * ns_per_unit)
    return Reading(tuple(tracks), columns[0].blocks, start_ns, duration, mhz)


def _measured_mhz(columns: Sequence[_Column]) -> float | None:
    lives = [(int(c.cycles[-1]), c.end_ns - c.start_ns) for c in columns if c.end_ns is not None]
    elapsed_ns = sum(ns for _, ns in lives)
    return (
        1e3 * sum(cycles for cycles, _ in lives) / elapsed_ns if elapsed_ns >= _LEAST_NS else None
    )
