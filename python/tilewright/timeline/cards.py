"""What a GPU could do at best."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tilewright.runtime import driver
from tilewright.runtime.driver import Device
from tilewright_ir.targets import ARCHITECTURES

_FULL_RATE = ("sm_80", "sm_90", "sm_100", "sm_103")
"""The tensor cores of other architectures differ from card to card."""


@dataclass(frozen=True)
class Card:
    name: str
    sm_count: int
    clock_mhz: float
    """The highest. A card under load runs slower."""
    bytes_per_second: float
    """Of its memory. Zero if the driver does not say."""
    mma_bytes_per_cycle: int
    """As for a `Target`. Zero if it is not known."""

    @staticmethod
    def of(device: Device) -> Card:
        attribute = functools.partial(driver.attribute, device.ordinal)
        # The bus moves its width twice in a cycle, and clocks come in kilohertz.
        bus_bytes = attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        is_known = device.architecture in _FULL_RATE
        return Card(
            device.name,
            device.sm_count,
            attribute("CLOCK_RATE") / 1e3,
            2 * bus_bytes * attribute("MEMORY_CLOCK_RATE") * 1e3,
            ARCHITECTURES[device.architecture].mma_bytes_per_cycle if is_known else 0,
        )
