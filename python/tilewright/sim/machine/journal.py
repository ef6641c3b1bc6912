"""What a run overwrote in global memory, so that the launch can run again from its start."""

from __future__ import annotations

from tilewright.sim.limits import MAX_JOURNAL_BYTES
from tilewright.sim.machine.memory import Region
from tilewright.sim.ptx.types import Array


class Journal:
    def __init__(self, limit_bytes: float = MAX_JOURNAL_BYTES) -> None:
        self._limit_bytes = limit_bytes
        # Rows of a memory, the starts of some, and what those held.
        self._entries: list[tuple[Array, Array, Array]] = []
        self._size_bytes = 0

    @property
    def is_complete(self) -> bool:
        return self._size_bytes <= self._limit_bytes

    def keep(self, region: Region, starts: Array, width: int) -> None:
        """To be called before these rows are written."""
        self._size_bytes += len(starts) * (width + starts.itemsize)
        if not self.is_complete:
            return self._entries.clear()
        rows = region.rows(width)
        self._entries.append((rows, starts, rows[starts]))
        if region.fresh is not None:
            rows, starts = region.fresh.rows(width), starts - region.fresh_start
            self._entries.append((rows, starts, rows[starts]))

    def swap(self) -> None:
        """Undoes the run, or does it again if it was undone."""
        self._entries.reverse()
        for number, (rows, starts, held) in enumerate(self._entries):
            self._entries[number] = rows, starts, rows[starts]
            rows[starts] = held
