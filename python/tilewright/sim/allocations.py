"""Memory that kernels know by address, and that outlives a launch."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tilewright.errors import LaunchError
from tilewright.sim.fresh import Fresh
from tilewright.sim.machine.memory import SLOT_BITS, SPACE_BASE
from tilewright.sim.ptx.types import Array

_RESERVED = range(SPACE_BASE["shared"], SPACE_BASE["const"] + (1 << SLOT_BITS))
_ADDRESS_LIMIT = 1 << 62


class Allocation:
    """A contiguous array, at the address by which kernels know it: by default its host address.

    With `is_written=False`, `fresh` follows which of its bytes have been written.
    """

    def __init__(
        self,
        array: Array,
        address: int | None = None,
        name: str | None = None,
        *,
        is_written: bool = True,
    ) -> None:
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            raise LaunchError(f"an allocation needs an array of numbers, not {array!r:.60}")
        if not array.flags.c_contiguous:
            raise LaunchError("the array of an allocation must be contiguous")
        self.array, self.address = array, array.ctypes.data if address is None else int(address)
        self.end = self.address + array.nbytes
        self.name = name or f"the allocation at {self.address:#x}"
        is_reserved = self.address < _RESERVED.stop and self.end > _RESERVED.start
        if is_reserved or self.address <= 0 or self.end > _ADDRESS_LIMIT:
            raise LaunchError(f"{self.name} cannot lie at {self.address:#x}, which is not global")
        self.fresh = None if is_written else Fresh(self.name, array, is_padded=True)
        self.describe: Callable[[int], str] = lambda at: f"byte {at:,} of {self.name}"
        """Names the byte at an offset, in findings."""

    def rename(self, name: str) -> None:
        self.name = name
        if self.fresh:
            self.fresh.name = name

    @property
    def bytes(self) -> Array:
        return self.array.reshape(-1).view(np.uint8)


class Allocations:
    """Allocations that do not overlap. A launch pays only for those that it touches."""

    def __init__(self, allocations: Iterable[Allocation | Array] = ()) -> None:
        self._addresses: list[int] = []
        self._by_address: dict[int, Allocation] = {}
        for allocation in allocations:
            self.add(allocation)

    def __len__(self) -> int:
        return len(self._addresses)

    def __iter__(self) -> Iterator[Allocation]:
        return (self._by_address[address] for address in self._addresses)

    def add(self, allocation: Allocation | Array) -> Allocation:
        new = allocation if isinstance(allocation, Allocation) else Allocation(allocation)
        if new.array.nbytes:
            for other in filter(None, self.around(new.address)):
                if other.address < new.end and new.address < other.end:
                    raise LaunchError(f"{new.name} overlaps {other.name}")
            bisect.insort(self._addresses, new.address)
            self._by_address[new.address] = new
        return new

    def remove(self, allocation: Allocation) -> None:
        """From now on an access to it is out of bounds."""
        if self._by_address.get(allocation.address) is allocation:
            del self._by_address[allocation.address]
            del self._addresses[bisect.bisect_left(self._addresses, allocation.address)]

    def find(self, address: int) -> Allocation | None:
        """The allocation that holds an address. A launch asks when it first goes there."""
        below = self.around(address)[0]
        return below if below and address < below.end else None

    def around(self, address: int) -> tuple[Allocation | None, Allocation | None]:
        """The last allocation that starts at or before an address, and the next."""
        addresses, at = self._addresses, bisect.bisect_right(self._addresses, address)
        return (
            self._by_address[addresses[at - 1]] if at else None,
            self._by_address[addresses[at]] if at < len(addresses) else None,
        )
