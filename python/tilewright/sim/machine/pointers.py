"""Host memory that a kernel reaches through addresses which it reads, and not as an argument."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.sim.check.shadow import Shadow
from tilewright.sim.machine.memory import SLOT_BITS, Region, Window, global_address
from tilewright.sim.ptx.types import Array

Memory = Callable[[int, int], Array | None]
"""Gives the bytes at a host address, by their number, or None if there are none."""

_FIRST_SLOT = 1 << 12
"""Past those of the arguments, and of any host address."""
_KEPT_ALIGNMENT = 256


class Pointers:
    def __init__(self, windows: dict[int, Window], memory: Memory | None) -> None:
        self._windows, self._memory = windows, memory
        self._known = [
            (window, window.origin - window.region.data.ctypes.data)
            for window in windows.values()
            if window.region.space == "global"
        ]
        """Each window, and what its addresses exceed the host's by."""

    def simulated(self, address: int, size_bytes: int) -> int:
        """The same address if it names no memory, so that only an access there is an error."""
        for window, shift in self._known:
            if window.low <= address + shift <= window.high - size_bytes:
                return address + shift
        if (
            not size_bytes
            or not self._memory
            or (data := self._memory(address, size_bytes)) is None
        ):
            return address
        low = global_address(_FIRST_SLOT + len(self._known)) + address % _KEPT_ALIGNMENT
        name = f"the tensor at {address:#x}"
        region = Region("global", data, lambda at: f"byte {at:,} of {name}", Shadow(size_bytes))
        window = self._windows[low >> SLOT_BITS] = Window(name, region, low, low, low + size_bytes)
        self._known.append((window, low - address))
        return low
