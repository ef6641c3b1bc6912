"""The simulated GPU's memory: host memory, at its own addresses, that libraries lend to kernels."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tilewright.sim.allocations import Allocation, Allocations
from tilewright.sim.ptx.types import Array

_BLANK = np.frombuffer(b"\x8d\x87\x93\x85", np.uint8)
"""Fills memory that nothing has written. It is tiny in every float format, and so harms no
program that computes with padding and drops it."""
_MAX_BLANK_BYTES = 1 << 26
"""A larger block counts as written, so that its pages stay untouched."""


class Storage(Protocol):
    def data_ptr(self) -> int: ...
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class _Owner:
    storage: weakref.ref[Storage]
    address: int
    size_bytes: int

    def is_current(self) -> bool:
        """A storage that is resized moves."""
        now = self.storage()
        return now is not None and (now.data_ptr(), now.nbytes()) == (self.address, self.size_bytes)


class Loan(Allocation):
    """The memory of a storage, or of several that overlap, for as long as they live."""

    def __init__(self, owners: list[_Owner], name: str, blank_item_bytes: int = 0) -> None:
        low = min(owner.address for owner in owners)
        size = max(owner.address + owner.size_bytes for owner in owners) - low
        data = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(low)), np.uint8)
        super().__init__(data, name=name, is_written=not blank_item_bytes)
        self.owners, self._item_bytes = owners, blank_item_bytes
        if blank_item_bytes:
            whole = size - size % len(_BLANK)
            data[:whole].view(np.uint32)[:] = _BLANK.view(np.uint32)
            data[whole:] = _BLANK[: size - whole]

    def notice_host_writes(self) -> None:
        """Whatever wrote it, a byte that is no longer blank has been written."""
        if self.fresh is None:
            return
        written = self.fresh.written
        if not written.all():
            blank = np.tile(_BLANK, -(-len(written) // len(_BLANK)))[: len(written)]
            changed = (self.array != blank) & ~written
            if self._item_bytes % len(_BLANK) == 0:
                written.reshape(-1, len(_BLANK))[changed.view(np.uint32) != 0] = True
            elif changed.any():
                written[:] = True  # Some of many narrow values are blank by chance.
        if written.all():
            self.fresh = None


class Memory(Allocations):
    """Launches take turns, each inside `launch`."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()
        self._reached: dict[Allocation, Callable[[], None] | None] = {}
        self._undoes = False
        # The collector may free a storage in the middle of a change to the table.
        self._freed: list[int] = []

    def lend(self, storage: Storage, name: str, blank_item_bytes: int = 0) -> None:
        """With `blank_item_bytes`, the storage is new, and has elements of that size."""
        address, size = storage.data_ptr(), storage.nbytes()
        if not address or not size:
            return
        with self._lock:
            self._drop_freed()
            held = self._live(address)
            if held and address + size <= held.end:
                return
            owners = [_Owner(weakref.ref(storage, self._on_free(address)), address, size)]
            while other := held or self._first_between(address, address + size):
                self.remove(other)
                if isinstance(other, Loan) and all(map(_Owner.is_current, other.owners)):
                    owners += other.owners
                held = None
            is_blank = len(owners) == 1 and size <= _MAX_BLANK_BYTES
            self.add(Loan(owners, name, blank_item_bytes * is_blank))

    @contextlib.contextmanager
    def launch(self, undo: bool = False) -> Iterator[None]:
        """With `undo`, the memory is afterwards as it was before."""
        with self._lock:
            self._drop_freed()
            self._undoes = undo
            try:
                yield
            finally:
                reached, self._reached, self._undoes = self._reached, {}, False
                for restore in filter(None, reached.values()):
                    restore()

    def assume_written(self) -> None:
        """For a launch that ran only in part: the rest may write anything that it reached."""
        for allocation in self._reached:
            if allocation.fresh:
                allocation.fresh.written[:] = True

    def find(self, address: int) -> Allocation | None:
        found = super().find(address)
        if found is None or found in self._reached:
            return found
        if self._live(address) is None:
            return None
        if isinstance(found, Loan):
            found.notice_host_writes()
        self._reached[found] = _restorer(found) if self._undoes else None
        return found

    def _live(self, address: int) -> Allocation | None:
        found = super().find(address)
        if isinstance(found, Loan) and not all(map(_Owner.is_current, found.owners)):
            self.remove(found)
            return None
        return found

    def _first_between(self, low: int, high: int) -> Allocation | None:
        above = self.around(low)[1]
        return above if above and above.address < high else None

    def _on_free(self, address: int) -> Callable[[object], None]:
        return lambda _: self._freed.append(address)

    def _drop_freed(self) -> None:
        while self._freed:
            self._live(self._freed.pop())


def _restorer(allocation: Allocation) -> Callable[[], None]:
    arrays: list[Array] = [allocation.bytes]
    arrays += [allocation.fresh.written] if allocation.fresh else []
    copies = [array.copy() for array in arrays]

    def restore() -> None:
        for array, copy in zip(arrays, copies, strict=True):
            if (array != copy).any():  # A file may be mapped for reading only.
                array[:] = copy

    return restore


MEMORY = Memory()
