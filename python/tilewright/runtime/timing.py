"""Times work on a GPU with events."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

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
        return measure(effort.measured_runs or runs(effort.measure_ms))[0]
