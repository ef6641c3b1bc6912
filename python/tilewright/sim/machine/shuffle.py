"""Orders of blocks and atomics, other than the plain one, that the hardware might choose."""

from __future__ import annotations

import collections
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")
# Blocks that wait for the one before them all poll at once, so a longer wave costs its square.
_WAVE_CLUSTERS = 32
_MAX_PAUSES = 16
_CONTENDERS = 4


class Shuffle:
    """Order 2 is the reverse of the plain one. The later orders are seeded by their number."""

    def __init__(self, number: int) -> None:
        self.number = number
        # Of `random`, only this method is promised to give the same numbers in every Python.
        self._draw = random.Random(number).random
        self._pauses: collections.Counter[int] = collections.Counter()

    def __str__(self) -> str:
        return f"order {self.number} ({'reversed' if self.number == 2 else 'shuffled'})"

    def permuted(self, items: Iterable[_Item]) -> list[_Item]:
        return [*items][::-1] if self.number == 2 else sorted(items, key=lambda _: self._draw())

    def waves(self, clusters: Iterator[_Item], room: int) -> Iterator[_Item]:
        """A GPU starts clusters in order, so only those that it holds at once can overtake."""
        while wave := list(itertools.islice(clusters, min(room, _WAVE_CLUSTERS))):
            yield from self.permuted(wave)
            if room < 2 * _WAVE_CLUSTERS:
                yield from clusters

    def pauses(self, block_serial: int) -> bool:
        """Whether threads let all others go first after an atomic, so that locks are contended."""
        self._pauses[block_serial] += 1
        return self.number > 2 and self._pauses[block_serial] <= _MAX_PAUSES

    def wants_more(self, resident_clusters: int) -> bool:
        """Whether another cluster starts before the threads that paused go on."""
        return self.number > 2 and resident_clusters < _CONTENDERS
