"""Commit groups, by which each thread counts its asynchronous operations."""

from __future__ import annotations

from typing import Generic, TypeVar

from tilewright.sim.machine.threads import Threads

_Work = TypeVar("_Work")


class Groups(Generic[_Work]):
    """Pending work. Threads that diverge have different groups, so each entry names its own."""

    def __init__(self) -> None:
        self._open: list[tuple[int, _Work]] = []
        self._committed: list[tuple[int, list[tuple[int, _Work]]]] = []

    def add(self, threads: Threads, work: _Work) -> None:
        self._open.append((threads.bits, work))

    def commit(self, threads: Threads) -> None:
        self._committed.append((threads.bits, self._open))
        others = ~threads.bits
        self._open = [
            (rest, work) for b, work in self._open if b is not threads.bits and (rest := b & others)
        ]

    def wait(self, threads: Threads, allowed: int) -> list[tuple[int, _Work]]:
        """Retires all but each thread's newest `allowed` groups, and gives the work in them."""
        allowed = min(allowed, len(self._committed))
        # Entry n has the threads that have at least n groups newer than the one in hand.
        have_newer = [threads.bits] + [0] * allowed
        retired, kept = [], []
        for bits, members in reversed(self._committed):
            done = bits & have_newer[allowed]
            if done:
                retired += [(both, work) for b, work in members if (both := b & done)]
            if done != bits:
                kept.append((bits ^ done, members))
            for n in range(allowed, 0, -1):
                have_newer[n] |= have_newer[n - 1] & bits
        self._committed = kept[::-1]
        return retired
