"""Times work on a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from tilewright.errors import LaunchError
from tilewright.runtime import driver
from tilewright.runtime.driver import Device

FLUSH_BYTES = 256 * 2**20
"""More than any L2 cache. Writing it also keeps the GPU busy while the next call is launched."""

_TRIAL_RUNS = 3
_MOST_RUNS = 10_000


@dataclass(frozen=True)
class Effort:
    """How long to warm up and to measure. A count of runs, if not zero, overrides a time."""

    warmup_ms: float = 25
    measure_ms: float = 100
    warmup_runs: int = 0
    measured_runs: int = 0
    flush_bytes: int = FLUSH_BYTES
    give_up_ms: float = math.inf
    """If the first few runs all take longer, they are the only ones."""
    kernels_only: bool = False
    """Count only the time in which kernels and copies run, which takes PyTorch's profiler."""


def times_ms(run: Callable[[], object], device: Device, stream: int, effort: Effort) -> list[float]:
    """The time of each measured run, from a cold L2 cache."""
    run()  # The first call may compile.
    with device.current(), ExitStack() as stack:
        flush = driver.call("cuMemAlloc", max(effort.flush_bytes, 1))
        stack.callback(driver.api().cuMemFree, flush)

        def mark() -> object:
            event = driver.call("cuEventCreate", 0)
            stack.callback(driver.api().cuEventDestroy, event)
            return event

        def measure(count: int) -> tuple[list[float], float]:
            """Also gives the time from one run to the next, flush included."""
            first, pairs = mark(), [(mark(), mark()) for _ in range(count)]
            driver.call("cuEventRecord", first, stream)
            for start, end in pairs:
                driver.call("cuMemsetD8Async", flush, 0, effort.flush_bytes, stream)
                driver.call("cuEventRecord", start, stream)
                run()
                driver.call("cuEventRecord", end, stream)
            driver.call("cuStreamSynchronize", stream)
            period = driver.call("cuEventElapsedTime", first, pairs[-1][1]) / count
            return [driver.call("cuEventElapsedTime", *pair) for pair in pairs], period

        trial, period = measure(_TRIAL_RUNS)
        if min(trial) > effort.give_up_ms:
            return trial

        def runs(duration_ms: float) -> int:
            return min(max(int(duration_ms / max(period, 1e-3)), 1), _MOST_RUNS)

        for _ in range(effort.warmup_runs or runs(effort.warmup_ms)):
            run()
        count = effort.measured_runs or runs(effort.measure_ms)
        return _traced_ms(run, device, count, effort) if effort.kernels_only else measure(count)[0]


def _traced_ms(
    run: Callable[[], object], device: Device, count: int, effort: Effort
) -> list[float]:
    import torch

    # No benchmark fills a tensor of this type, so its kernel marks where each run starts.
    flush = torch.empty(effort.flush_bytes // 16 + 1, dtype=torch.complex128, device=device.ordinal)
    kinds = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=kinds, acc_events=True) as profile:
        for _ in range(count):
            flush.fill_(1)
            run()
        torch.cuda.synchronize(device.ordinal)
    events = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    times: list[float] = []
    for event in sorted(events, key=lambda each: each.time_range.start):
        if "FillFunctor<c10::complex<double>" in event.name:
            times.append(0)
        elif times:
            times[-1] += event.time_range.elapsed_us() / 1000
    if not times:
        raise LaunchError("CUPTI saw no kernel; another profiler may be using it")
    return times
