"""Copies of a call's arrays in another memory, which keep their alignment and their overlaps."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np

from tilewright.runtime import driver
from tilewright.runtime.views import View, host_bytes
from tilewright_ir.targets import VECTOR_BYTES

_KEPT_ALIGNMENT_BYTES = 256
_MAX_EAGER_BYTES = 1 << 26
_PAGE_BYTES = 1 << 18


@contextmanager
def mirrored(
    views: Mapping[str, View], device: int | None, write_back: Collection[str]
) -> Iterator[dict[str, View]]:
    """Copies to a GPU, or to the host for None. A GPU's context must be current if one takes part.

    The views named in `write_back` get their changes, unless the block raises.
    """
    copies: dict[str, View] = {}
    with ExitStack() as stack:
        for low, high, names in _overlapping(views):
            start = _allocate(high - low + _KEPT_ALIGNMENT_BYTES, device, stack)
            # Only this much of it picks the variant. The rest would split a GPU's cache lines.
            lead = low if device is None else low % VECTOR_BYTES
            start += (lead - start) % _KEPT_ALIGNMENT_BYTES
            _copy(start, device, low, views[names[0]].device, high - low)
            for name in names:
                address = views[name].address - low + start
                copies[name] = dataclasses.replace(views[name], address=address, device=device)
        before = {name: _snapshot(views[name]) for name in write_back}
        yield copies
        for name in write_back:
            _restore(views[name], copies[name], before[name])


class LazyCopies:
    """Host copies of host views. A vast one gets each page when the simulator first uses it."""

    def __init__(self, views: Mapping[str, View]) -> None:
        self.views: dict[str, View] = {}
        self._waiting: list[tuple[np.ndarray, np.ndarray, set[int]]] = []
        for low, high, names in _overlapping(views):
            memory = np.empty(high - low + _KEPT_ALIGNMENT_BYTES, np.uint8)
            lead = (low - memory.ctypes.data) % _KEPT_ALIGNMENT_BYTES
            copy = memory[lead : lead + high - low]
            if len(copy) > _MAX_EAGER_BYTES:
                self._waiting.append((copy, host_bytes(low, high), set()))
            elif len(copy):
                copy[:] = host_bytes(low, high)
            for name in names:
                address = views[name].address - low + memory.ctypes.data + lead
                self.views[name] = dataclasses.replace(views[name], address=address, owner=memory)
        self.pager = self._page_in if self._waiting else None

    def _page_in(self, addresses: np.ndarray, width: int) -> None:
        for copy, source, present in self._waiting:
            offsets = addresses - copy.ctypes.data
            if not 0 <= offsets[0] < len(copy):
                continue
            # No row is longer than a page, so its two ends name all of its pages.
            pages = np.union1d(offsets // _PAGE_BYTES, (offsets + width - 1) // _PAGE_BYTES)
            for page in set(pages.tolist()) - present:
                span = slice(page * _PAGE_BYTES, (page + 1) * _PAGE_BYTES)
                copy[span] = source[span]
                present.add(page)


def _overlapping(views: Mapping[str, View]) -> list[tuple[int, int, list[str]]]:
    groups: list[tuple[int, int, list[str]]] = []
    for (low, high), name in sorted((view.span, name) for name, view in views.items()):
        if groups and low < groups[-1][1]:
            start, end, names = groups.pop()
            groups.append((start, max(end, high), [*names, name]))
        else:
            groups.append((low, high, [name]))
    return groups


def _allocate(size_bytes: int, device: int | None, stack: ExitStack) -> int:
    if device is None:
        memory = np.empty(size_bytes, np.uint8)
        stack.callback(id, memory)  # Holds it until the stack unwinds.
        return int(memory.ctypes.data)
    address = driver.call("cuMemAlloc", size_bytes)
    # After a fault this fails too, and the fault is the error worth seeing.
    stack.callback(driver.api().cuMemFree, address)
    return int(address)


def _copy(target: int, to: int | None, source: int, origin: int | None, size_bytes: int) -> None:
    if not size_bytes:
        return
    if to is None and origin is None:
        ctypes.memmove(target, source, size_bytes)
    else:
        driver.call("cuMemcpyDtoH" if to is None else "cuMemcpyHtoD", target, source, size_bytes)


def _snapshot(view: View) -> bytes | None:
    """The memory of a host view with gaps, which belong to others and may change meanwhile."""
    low, high = view.span
    has_gaps = high - low > view.geometry.size * view.geometry.dtype.itemsize
    return host_bytes(low, high).tobytes() if has_gaps and view.device is None else None


def _restore(view: View, copy: View, before: bytes | None) -> None:
    low, high = view.span
    if before is None:
        _copy(low, view.device, copy.span[0], copy.device, high - low)
        return
    after = np.empty(high - low, np.uint8)
    _copy(after.ctypes.data, None, copy.span[0], copy.device, high - low)
    np.copyto(host_bytes(low, high), after, where=after != np.frombuffer(before, np.uint8))
