"""Calls memory by the names of a kernel's arguments, in the findings of one launch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.sim.allocations import Allocation
from tilewright.standins.memory import MEMORY


@dataclass(frozen=True)
class Argument:
    """A view. A kernel may go beyond it, to any byte of its storage."""

    name: str
    address: int
    shape: Sequence[int]
    strides_bytes: Sequence[int]
    item_bytes: int

    def element(self, address: int) -> str | None:
        index, rest = [0] * len(self.shape), address - self.address
        for axis in sorted(range(len(index)), key=lambda axis: -self.strides_bytes[axis]):
            if (stride := self.strides_bytes[axis]) > 0 and rest > 0:
                index[axis] = min(rest // stride, self.shape[axis] - 1)
                rest -= index[axis] * stride
        return f"{self.name}{index or ''}" if 0 <= rest < self.item_bytes else None


@contextlib.contextmanager
def named(arguments: Iterable[Argument]) -> Iterator[None]:
    """Goes inside `MEMORY.launch`."""
    views: dict[Allocation, list[Argument]] = {}
    for argument in arguments:
        if allocation := MEMORY.find(argument.address):
            views.setdefault(allocation, []).append(argument)
    before = {allocation: (allocation.name, allocation.describe) for allocation in views}
    for allocation, each in views.items():
        allocation.rename(" or ".join(dict.fromkeys(view.name for view in each)))
        allocation.describe = functools.partial(_describe, allocation.address, each)
    try:
        yield
    finally:
        for allocation, (name, describe) in before.items():
            allocation.rename(name)
            allocation.describe = describe


def _describe(base: int, views: list[Argument], offset: int) -> str:
    found = filter(None, (view.element(base + offset) for view in views))
    return " or ".join(found) or f"byte {offset:,} of the storage of {views[0].name}"
