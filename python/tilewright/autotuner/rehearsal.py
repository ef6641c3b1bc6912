"""Gives a kernel its first run on a GPU in another process, which has a context of its own.

A fault spoils a context for good, and only the end of its process stops a kernel that hangs.
"""

from __future__ import annotations

import atexit
import functools
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.autotuner.worker import TaskFailed, Worker, WorkerEnded
from tilewright.cases import spare_copies
from tilewright.errors import Error, LaunchError
from tilewright.program import Program, ScalarParam
from tilewright.runtime import calls, driver
from tilewright.runtime.binding import passed_params
from tilewright.runtime.driver import Device
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.variant import Variant
from tilewright.runtime.views import Geometry, View, host_bytes

_IDLE_SECONDS = 15
"""How long a worker waits for another search. Its context takes some of the GPU's memory."""
_SETUP_SECONDS = 300
"""For a worker to start, make its context and copy the arguments."""
_LONGEST_SECONDS = 10**6
_ALIGNMENT_BYTES = 256

_idle: dict[Worker, threading.Timer] = {}
_held: list[Any] = []
"""In a worker, the arguments of the coming runs."""


class _Unavailable(Error):
    """The worker cannot get as far as the launch, which is no fault of the kernel."""


@dataclass(frozen=True)
class _Image:
    """An array's memory, to be rebuilt with the same strides and alignment."""

    geometry: Geometry
    misalignment_bytes: int
    memory: np.ndarray

    @staticmethod
    def of(view: View) -> _Image:
        return _Image(view.geometry, view.span[0] % _ALIGNMENT_BYTES, host_bytes(*view.span))

    def array(self) -> np.ndarray:
        geometry, memory = self.geometry, np.empty(len(self.memory) + _ALIGNMENT_BYTES, np.uint8)
        start = (self.misalignment_bytes - memory.ctypes.data) % _ALIGNMENT_BYTES
        memory[start : start + len(self.memory)] = self.memory
        offset = start - geometry.reach_bytes[0]
        return np.ndarray(geometry.shape, geometry.dtype, memory, offset, geometry.strides_bytes)


class Rehearsal:
    """Borrows the worker for one search or check, and replaces it after a fault or a hang."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._sent: Sequence[Any] | None = None

    def start(self) -> Worker:
        """Does not wait, so the worker's imports can overlap other work."""
        if self._worker is None:
            self._worker = _idle_worker() or Worker({"TILEWRIGHT_BACKEND": "cuda"})
            self._sent = None
        return self._worker

    def close(self) -> None:
        if (worker := self._worker) and worker.is_alive:
            with suppress(WorkerEnded):
                if self._sent is not None:
                    worker.call(functools.partial(_hold, []), _SETUP_SECONDS)
                timer = _idle[worker] = threading.Timer(_IDLE_SECONDS, _retire, [worker])
                timer.daemon = True
                timer.start()
        self._worker = None

    def run(
        self, kernel: Kernel, args: Sequence[Any], device: Device, runs: int, limit_seconds: float
    ) -> float:
        """The seconds that the runs take on copies of these arguments; infinity if none were made.

        Raises:
            LaunchError: If the kernel faults or hangs.
        """
        variant = kernel.variant_for(*spare_copies(kernel, args))
        variant.assembly  # noqa: B018
        limit = min(limit_seconds, _LONGEST_SECONDS)
        task = functools.partial(_run, kernel.program, variant, device.ordinal, runs, limit)
        try:
            self._send(kernel, args)
            return self._call(task, limit + _SETUP_SECONDS)
        except (_Unavailable, TaskFailed) as error:
            _announce_unguarded(str(error))
            return math.inf
        except WorkerEnded as end:
            if end.is_late or end.status == -signal.SIGALRM:
                raise LaunchError(f"it was still running on the GPU after {limit:g} s") from None
            raise LaunchError(f"the process that ran it ended with status {end.status}") from None

    def _send(self, kernel: Kernel, args: Sequence[Any]) -> None:
        self.start()
        if args is self._sent:
            return
        arguments = kernel.bind(args)
        with calls.on_host(arguments, write_back=()) as views:
            values = [
                np.frombuffer(arguments.scalars[param.name], param.dtype)[0]
                if isinstance(param, ScalarParam)
                else _Image.of(views[param.name])
                if arg is not None
                else None
                for param, arg in zip(passed_params(kernel.program), args, strict=True)
            ]
            try:
                self._call(functools.partial(_hold, values), _SETUP_SECONDS)
            except WorkerEnded as end:
                raise _Unavailable(f"it ended with status {end.status}") from None
        self._sent = args

    def _call(self, task: Callable[[], Any], timeout_seconds: float) -> Any:
        worker = self.start()
        try:
            return worker.call(task, timeout_seconds)
        except (WorkerEnded, LaunchError):
            worker.stop()
            self._worker = None
            raise


@functools.cache
def _announce_unguarded(reason: str) -> None:
    logging.getLogger("tilewright").warning(
        "tilewright: a configuration that faults or hangs will end the search, since another "
        "process cannot try it first: %s",
        reason,
    )


def _idle_worker() -> Worker | None:
    with suppress(KeyError):
        worker, timer = _idle.popitem()
        timer.cancel()
        if worker.is_alive:
            return worker
        worker.stop()
    return None


def _retire(worker: Worker) -> None:
    if timer := _idle.pop(worker, None):
        timer.cancel()
        worker.stop()


@atexit.register
def retire_all() -> None:
    for worker in list(_idle):
        _retire(worker)


os.register_at_fork(after_in_child=_idle.clear)


def _hold(values: list[Any]) -> None:
    _held[:] = [value.array() if isinstance(value, _Image) else value for value in values]


def _run(program: Program, variant: Variant, ordinal: int, runs: int, seconds: float) -> float:
    """What the worker does."""
    kernel = Kernel(program, variant.machine.target, variant.job.options, variant)
    with ExitStack() as stack:
        try:
            stack.enter_context(driver.device(ordinal).current())
            call = stack.enter_context(kernel.repeated(*spare_copies(kernel, _held), poisoned=True))
        except Error as error:
            raise _Unavailable(str(error)) from None
        # The alarm ends this process even inside the driver, and even if the parent has gone.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        start = time.monotonic()
        for _ in range(runs):
            call.run()
        driver.call("cuStreamSynchronize", call.stream)
        return time.monotonic() - start
