"""For each byte of a memory, the accesses that a later one could race with.

Bytes with the same past share one `History`, and the shadow holds its number. A cell of the shadow
covers as many bytes as every access so far has treated alike, and is split when one does not. A
large memory has cells only for the pages that were touched.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilewright.sim.check.clocks import Scope
from tilewright.sim.check.events import Access, Effect
from tilewright.sim.ptx.types import Array

_COARSEST_SHIFT = 7
_FIRST_SWEEP = 1024
_PAGE_SHIFT = 12
_MAX_UNPAGED_BYTES = 1 << 20
_MAX_REPEAT_DISTANCE = 32


class _Link:
    """A list of accesses, newest first, whose tail other lists may share."""

    __slots__ = ("access", "rest")

    def __init__(self, access: Access, rest: _Link | None) -> None:
        self.access, self.rest = access, rest


class History(NamedTuple):
    """The last plain write, and the reads and atomic writes since."""

    write: Access | None = None
    reads: _Link | None = None
    strong_reads: _Link | None = None
    updates: _Link | None = None


class Shadow:
    def __init__(self, size_bytes: int) -> None:
        self._shift = _COARSEST_SHIFT
        # Each page's place among the cells, from 1. None if every byte has a cell.
        self._pages: Array | None = None
        self._page_count = 1
        if size_bytes > _MAX_UNPAGED_BYTES:
            self._pages, size_bytes = np.zeros((size_bytes >> _PAGE_SHIFT) + 1, np.int32), 0
        self._cells = np.zeros((size_bytes >> self._shift) + 1, np.int32)
        self._histories = {0: History()}
        self._count = 1
        self._sweep_at = _FIRST_SWEEP
        self._has_narrow_scope = False

    def last_write(self, offset: int) -> Access | None:
        assert self._pages is None, "only shared and tensor memory are asked, and they are small"
        return self._histories[int(self._cells[offset >> self._shift])].write

    def record(self, access: Access) -> list[Access]:
        """Adds an access, and returns the earlier ones that conflict with it unless ordered."""
        cells = self._cells_of(access)
        before = self._cells[cells]
        changes = before[1:][before[1:] != before[:-1]]
        numbers = sorted({int(before[0]), *changes.tolist()})
        histories = [self._histories[number] for number in numbers]
        self._has_narrow_scope |= access.actor.scope in (Scope.CTA, Scope.CLUSTER)
        rivals = list(dict.fromkeys(self._rivals(histories, access)))
        if access.effect is Effect.WRITE:
            self._cells[cells] = self._add(History(access))
        else:
            # The new histories are numbered in the same order as the old.
            first, *others = [self._add(_extended(history, access)) for history in histories]
            self._cells[cells] = first + np.array(numbers).searchsorted(before) if others else first
        if len(self._histories) > self._sweep_at:
            self._sweep()
        return rivals

    def _cells_of(self, access: Access) -> Array | slice:
        if self._shift:
            edges = int(np.bitwise_or.reduce(access.starts)) | access.width
            shift = (edges & -edges).bit_length() - 1
            if shift < self._shift:
                self._cells = np.repeat(self._cells, 1 << self._shift - shift)
                self._shift = shift
        first, count = access.starts >> self._shift, access.width >> self._shift
        if len(first) == 1 and self._pages is None:
            return slice(first[0], first[0] + count)
        cells = first if count == 1 else (first[:, None] + np.arange(count)).ravel()
        return cells if self._pages is None else self._paged(self._pages, cells)

    def _paged(self, table: Array, cells: Array) -> Array:
        bits = _PAGE_SHIFT - self._shift
        pages = cells >> bits
        if len(fresh := np.unique(pages[table[pages] == 0])):
            table[fresh] = np.arange(self._page_count, self._page_count + len(fresh))
            self._page_count += len(fresh)
            if (needed := self._page_count << bits) > len(self._cells):
                self._cells = np.pad(self._cells, (0, needed * 3 // 2 - len(self._cells)))
        return np.asarray(cells + (table[pages] - pages << bits))

    def _rivals(self, histories: list[History], access: Access) -> Iterator[Access]:
        is_weak, writes = access.actor.scope is None, access.effect is not Effect.READ
        seen: set[_Link] = set()
        for history in histories:
            if history.write:
                yield history.write
            if writes:
                yield from _walk(history.reads, seen)
            strong = (history.updates, history.strong_reads) if writes else (history.updates,)
            for link in strong:
                if is_weak:
                    yield from _walk(link, seen)
                elif link and self._has_narrow_scope and not _share_scope(link.access, access):
                    yield link.access

    def _add(self, history: History) -> int:
        self._histories[self._count] = history
        self._count += 1
        return self._count - 1

    def _sweep(self) -> None:
        """Forgets the histories that no byte has any more."""
        cells = self._cells
        changes = cells[1:][cells[1:] != cells[:-1]]
        live = {0, int(cells[0]), *np.unique(changes).tolist()}
        self._histories = {number: self._histories[number] for number in live}
        self._sweep_at = 2 * len(live) + max(_FIRST_SWEEP, len(cells) >> 8)


def _walk(link: _Link | None, seen: set[_Link]) -> Iterator[Access]:
    while link is not None and link not in seen:
        seen.add(link)
        yield link.access
        link = link.rest


def _share_scope(first: Access, second: Access) -> bool:
    """Whether two strong accesses are each within the other's scope."""
    a, b = first.actor, second.actor
    if Scope.CTA in (a.scope, b.scope):
        return a.block is b.block
    return Scope.CLUSTER not in (a.scope, b.scope) or a.block.cluster == b.block.cluster


def _extended(history: History, access: Access) -> History:
    write, reads, strong_reads, updates = history
    if reads and updates:
        # Neither list would end, and each is walked for every entry of the other.
        reads, updates = _without_repeat(reads, access), _without_repeat(updates, access)
    if access.effect is Effect.UPDATE:
        return History(write, reads, strong_reads, _push(updates, access))
    if access.actor.scope is None:
        return History(write, _push(reads, access), strong_reads, updates)
    return History(write, reads, _push(strong_reads, access), updates)


def _without_repeat(head: _Link, access: Access) -> _Link | None:
    """The list without an earlier round of a loop, for which the new access can stand."""
    newer: list[Access] = []
    link: _Link | None = head
    while link is not None and len(newer) < _MAX_REPEAT_DISTANCE:
        if access.repeats(link.access):
            link = link.rest
            for kept in reversed(newer):
                link = _Link(kept, link)
            return link
        newer.append(link.access)
        link = link.rest
    return head


def _push(link: _Link | None, access: Access) -> _Link:
    # Whatever would race with the new access races with a sealed block's too, so one is enough.
    if link is not None and link.access.actor.block.sealed:
        return link
    return _Link(access, link)
