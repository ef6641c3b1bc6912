"""Reads the records of one launch as a track of sites and times for each thread that recorded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tilewright_passes.analysis.marks import Lane
from tilewright_passes.records import Row, Table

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
    start: float = 0
    """By the GPU's timer, for comparison with other launches."""
    duration: float = 0
    """From the start of the first block that recorded to the end of the last of all."""
    clock_mhz: float | None = None
    """None in the simulator, whose times are steps. Others are microseconds."""


def read(
    words: NDArray[np.int32], blocks: int, lanes: Sequence[Lane], nominal_mhz: float | None
) -> Reading:
    table = Table(len(words), blocks, len(lanes))
    shape = table.rows, table.columns
    pairs = words.view(np.uint32)[: shape[0] * shape[1]].reshape(*shape, 2)
    ns = words.view(np.int64)[:, 0]
    start_ns, end_ns = ns[: shape[0] * shape[1]].reshape(shape)[[Row.START_NS, Row.END_NS]]
    columns = [int(column) for column in np.flatnonzero(pairs[Row.START, :, 0])]
    if not columns:
        return Reading(clock_mhz=nominal_mhz)

    marks = {column: _marks(pairs[:, column]) for column in columns}
    ended = [column for column in columns if pairs[Row.END, column, 0]]
    mhz, elapsed_ns = nominal_mhz, int((end_ns[ended] - start_ns[ended]).sum())
    if mhz is not None and elapsed_ns >= _LEAST_NS:
        mhz = 1e3 * sum(int(marks[column][1][-1]) for column in ended) / elapsed_ns
    ns_per_unit, cycles_per_unit = (1, 1.0) if mhz is None else (1000, mhz)

    # The timer places a block, and the finer clock of its SM places the threads within it.
    starts = {}
    for column in columns:
        first = next(c for c in columns if c // table.lanes == column // table.lanes)
        later = int(np.diff(pairs[Row.START, [first, column], 1]).view(np.int32)[0])
        starts[column] = int(start_ns[first] - start_ns[columns[0]]) / ns_per_unit
        starts[column] += later / cycles_per_unit
    origin, tracks = min(starts.values()), []
    for column, (sites, cycles) in marks.items():
        times = starts[column] - origin + cycles / cycles_per_unit
        is_whole = column in ended and len(sites) <= table.rows - Row.MARKS
        kept = len(sites) - (not is_whole)
        block, sm = map(int, pairs[Row.PLACE, column])
        lane, end = lanes[column % table.lanes], float(times[-1])
        tracks.append(Track(block, sm, lane, sites[:kept], times[: kept + 1], end, is_whole))
    finish = int(ns[table.finish :].max() - start_ns[columns[0]]) / ns_per_unit - origin
    return Reading(
        tuple(tracks),
        int(pairs[Row.START, columns[0], 0]),
        int(start_ns[columns[0]]) / ns_per_unit + origin,
        max(finish, *(track.end for track in tracks)),
        mhz,
    )


def _marks(column: NDArray[np.uint32]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Its sites, of which the first is 0, and the cycles from its start to each and to its end."""
    cells = column[Row.MARKS :][: np.count_nonzero(column[Row.MARKS :, 0])]
    clocks = np.concatenate([column[Row.START, 1:], cells[:, 1]])
    clocks = np.append(clocks, column[Row.END, 1] if column[Row.END, 0] else clocks[-1])
    # The clock has 32 bits, and so have these differences.
    cycles = np.cumsum(np.diff(clocks, prepend=clocks[0]), dtype=np.int64)
    return np.append(0, cells[:, 0].astype(np.int64)), cycles
