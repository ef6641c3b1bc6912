"""What a run overwrote in global memory, so that the launch can run again from its start."""

from __future__ import annotations

from tilewright.sim import _core
from tilewright.sim.limits import MAX_JOURNAL_BYTES
from tilewright.sim.machine.memory import Region
from tilewright.sim.ptx.types import Array


class Journal:
    def __init__(self, limit_bytes: float = MAX_JOURNAL_BYTES) -> None:
        self._limit_bytes = limit_bytes
        # A memory, the starts of some rows in it, and what those held.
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
        self._entries.append((region.data, starts, _core.take_rows(region.data, starts, width)))
        if region.fresh is not None:
            flags, starts = region.fresh.written, starts - region.fresh_start
            self._entries.append((flags, starts, _core.take_rows(flags, starts, width)))

    def swap(self) -> None:
        """Undoes the run, or does it again if it was undone."""
        self._entries.reverse()
        for number, (memory, starts, held) in enumerate(self._entries):
            self._entries[number] = memory, starts, _core.take_rows(memory, starts, held.shape[1])
            _core.put_rows(memory, starts, held)
