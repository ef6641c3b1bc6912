"""Finds the global, constant or parameter memory behind an address, during one launch."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright.sim.allocations import Allocation, Allocations
from tilewright.sim.check.shadow import Shadow
from tilewright.sim.machine.memory import SLOT_BITS, Region, Window
from tilewright.sim.ptx.types import Array

# A stray address this close to an allocation is described as an overrun of it.
_NEAR_BYTES = 1 << 18


class Windows(dict[int, Window]):
    """The windows that have a slot to themselves, by slot, and those of the allocations."""

    def __init__(self, allocations: Allocations | None) -> None:
        self.allocations = allocations
        # Is told of an allocation before the launch first accesses it.
        self.on_open: Callable[[Allocation], object] = lambda allocation: None
        self.opened: dict[Allocation, Window] = {}

    def at(self, address: int) -> Window | None:
        """The window that holds an address, or else the one that it has strayed from."""
        window = self.get(address >> SLOT_BITS)
        if self.allocations is None or (window and window.low <= address < window.high):
            return window
        if allocation := self.allocations.find(address):
            return self.of(allocation)
        below, above = self.allocations.around(address)
        past = address - below.end if below else _NEAR_BYTES
        short = above.address - address if above else _NEAR_BYTES
        nearest = below if past <= short else above
        return self.of(nearest) if nearest and min(past, short) < _NEAR_BYTES else window

    def keys_of(self, addresses: Array) -> Array:
        """A number for each address, which is the same only where `at` gives the same."""
        if self.allocations is None:
            return np.asarray(addresses >> SLOT_BITS << SLOT_BITS)
        distinct, places = np.unique(addresses, return_inverse=True)
        keys, start = np.empty_like(distinct), 0
        while start < len(distinct):
            address = int(distinct[start])
            window, stop = self.at(address), start + 1
            if window and window.low <= address < window.high:
                stop = int(distinct.searchsorted(window.high))
            keys[start:stop] = window.low if window else address >> SLOT_BITS << SLOT_BITS
            start = stop
        return np.asarray(keys[places])

    def regions(self) -> list[Region]:
        """The global memory that the launch has reached."""
        regions = (window.region for window in [*self.values(), *self.opened.values()])
        return [each for each in dict.fromkeys(regions) if each.space == "global"]

    def host_spans(self) -> list[tuple[int, int, Region]]:
        """Where each window of global memory starts and ends on the host, and its region."""
        spans = []
        for window in [*self.values(), *self.opened.values()]:
            if window.region.space == "global":
                shift = window.region.host_address - window.origin
                spans.append((window.low + shift, window.high + shift, window.region))
        return spans

    def of(self, allocation: Allocation) -> Window:
        if allocation not in self.opened:
            self.on_open(allocation)
            name, low, data = allocation.name, allocation.address, allocation.bytes
            region = Region("global", data, allocation.describe, Shadow(len(data)))
            region.fresh = allocation.fresh
            is_writable = allocation.array.flags.writeable
            self.opened[allocation] = Window(name, region, low, low, allocation.end, is_writable)
        return self.opened[allocation]
