"""What a run leaves behind for its coverage."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(eq=False)
class Trail:
    """An mbarrier is known by its offset in shared memory, whichever block has it."""

    # For each op, whether any thread ran it.
    ran: bytearray
    # The index of a wait that passed, and its mbarrier.
    waits: set[tuple[int, int]] = field(default_factory=set)
    # The mbarriers that completed a second phase.
    wrapped: set[int] = field(default_factory=set)

    def add(self, other: Trail) -> None:
        both = int.from_bytes(self.ran, "little") | int.from_bytes(other.ran, "little")
        self.ran[:] = both.to_bytes(len(self.ran), "little")
        self.waits |= other.waits
        self.wrapped |= other.wrapped
