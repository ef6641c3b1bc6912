"""The memory that some kernels need beside their arguments: counters, and room for partial sums.

Launches that may run at the same time must not share it. Those on one stream do not, so each
stream keeps its own. A graph may be replayed on any stream, so it gets counters of its own, and
takes the rest from its framework, as it does scratch tensors. A kernel leaves its counters at
zero, so they are cleared only once.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright.runtime import driver
from tilewright.runtime.driver import Device
from tilewright.runtime.frameworks import Framework
from tilewright.runtime.launches import Workspace

Start = Callable[[], tuple[Any]]
Packer = Callable[[Mapping[str, int]], tuple[Start, object]]

_ALIGNMENT_BYTES = 256
_ZEROS_BYTES = 1 << 20
_PER_THREAD_STREAM = 2
"""This handle names another stream in each thread."""

_lock = threading.Lock()
_kept: dict[Hashable, tuple[int, int]] = {}
"""The address and size of each owner's memory. None is freed, since packed launches hold it."""
_zeros: dict[Device, tuple[int, int]] = {}
"""What is left of the last block of zeros."""


def starter(
    needs: Sequence[Workspace], pack: Packer, framework: Framework, device: Device, stream: int
) -> Start:
    """A launch that gets its workspaces when it starts. The device's context must be current."""
    is_capturing, usual = driver.api().cuStreamIsCapturing, list[tuple[Start, object]]()

    def start() -> tuple[Any]:
        status, capture = is_capturing(stream)
        if usual and not (status or capture):
            return usual[0][0]()
        if status:
            return (status,)
        owner: Hashable = stream, stream == _PER_THREAD_STREAM and threading.get_ident()
        if capture:
            owner = owner, int(driver.api().cuStreamGetCaptureInfo(stream)[2])
        addresses, borrowed = dict[str, int](), []
        for zeroed in (True, False):
            own = [need for need in needs if need.is_zeroed == zeroed]
            sizes = [need.size_bytes + -need.size_bytes % _ALIGNMENT_BYTES for need in own]
            if own and capture and not zeroed:
                array, address = framework.scratch(device.ordinal, sum(sizes))
                borrowed.append(array)
            elif own:
                address = _memory(device, owner, zeroed, sum(sizes))
            addresses |= {need.name: address + sum(sizes[:n]) for n, need in enumerate(own)}
        packed = pack(addresses)
        if not capture and stream != _PER_THREAD_STREAM:
            usual.append(packed)
        return packed[0]()

    return start


def _memory(device: Device, owner: Hashable, zeroed: bool, size_bytes: int) -> int:
    with _lock:
        address, held = _kept.get((device, owner, zeroed), (0, 0))
        if held < size_bytes:
            held = max(size_bytes, 2 * held)
            with _despite_captures():
                address = _new_zeros(device, held) if zeroed else _allocate(held)
            _kept[device, owner, zeroed] = address, held
        return address


def _allocate(size_bytes: int) -> int:
    return int(driver.call("cuMemAlloc", size_bytes))


def _new_zeros(device: Device, size_bytes: int) -> int:
    address, left = _zeros.get(device, (0, 0))
    if left < size_bytes:
        left = max(size_bytes, _ZEROS_BYTES)
        address = _allocate(left)
        # On the caller's stream, this could become part of a graph.
        stream = driver.call("cuStreamCreate", driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING)
        driver.call("cuMemsetD8Async", address, 0, left, stream)
        driver.call("cuStreamSynchronize", stream)
        driver.call("cuStreamDestroy", stream)
    _zeros[device] = address + size_bytes, left - size_bytes
    return address


@contextmanager
def _despite_captures() -> Iterator[None]:
    """While any stream is captured, the driver refuses to allocate unless the thread says so."""
    relaxed = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = driver.call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", mode)
