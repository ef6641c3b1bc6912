"""The GPU that a checked program is told it has: the one that `TILEWRIGHT_TARGET` names."""

from __future__ import annotations

import os
from dataclasses import dataclass

from tilewright.runtime import machine
from tilewright_ir import targets


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    sm_count: int
    sm_threads: int
    sm_blocks: int
    block_shared_bytes: int
    """The most that a block can opt in to."""
    l2_bytes: int
    memory_bytes: int
    default_shared_bytes: int = 48 * 1024
    reserved_shared_bytes: int = targets.RESERVED_SHARED_BYTES
    sm_registers: int = targets.REGISTERS_PER_SM
    block_threads: int = targets.MAX_BLOCK_THREADS
    warp_threads: int = targets.WARP_THREADS
    # An H100's. Programs work out peak rates from them, and nothing is timed.
    clock_khz: int = 1_980_000
    memory_clock_khz: int = 2_619_000
    memory_bus_bits: int = 5120

    @property
    def sm_shared_bytes(self) -> int:
        return self.block_shared_bytes + self.reserved_shared_bytes


def card() -> Card:
    found = machine.choose("auto", None)
    return Card(
        found.simulated_name,
        found.capability,
        found.sm_count,
        found.card.sm_threads,
        found.card.sm_blocks,
        found.card.shared_bytes,
        found.card.typical_l2_bytes,
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    )
