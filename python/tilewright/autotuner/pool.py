"""A pool of compiler processes. A task that crashes or hangs costs its own and nothing else."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tilewright.autotuner.worker import TaskFailed, Worker, WorkerEnded
from tilewright.errors import CompileError


class CompilerPool(ThreadPoolExecutor):
    """Each thread passes its tasks to a process of its own."""

    def __init__(self, timeout_seconds: float, workers: int | None = None) -> None:
        super().__init__(workers or len(os.sched_getaffinity(0)))
        self._timeout_seconds = timeout_seconds
        self._workers: dict[int, Worker] = {}

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._delegate, functools.partial(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Abandons what is unfinished, so that an interrupt takes effect at once."""
        super().shutdown(wait=False, cancel_futures=cancel_futures)
        for worker in list(self._workers.values()):
            worker.kill()
        super().shutdown()
        while self._workers:
            self._workers.popitem()[1].stop()

    def _delegate(self, task: Callable[[], Any]) -> Any:
        thread = threading.get_ident()
        if thread not in self._workers:
            self._workers[thread] = Worker()
        try:
            return self._workers[thread].call(task, self._timeout_seconds)
        except TaskFailed as failure:
            raise CompileError(f"the compiler failed: {failure}") from None
        except WorkerEnded as end:
            del self._workers[thread]
            if end.is_late:
                raise CompileError(f"compiling took over {self._timeout_seconds:g} s") from None
            raise CompileError(f"the compiler's process ended with status {end.status}") from None
