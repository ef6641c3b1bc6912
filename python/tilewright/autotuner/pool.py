"""A pool of compiler processes.

`ProcessPoolExecutor` would either fork a process that has CUDA's threads in it, or run the user's
script again in each worker. These workers start afresh and import only the compiler. A task that
crashes or hangs costs its own worker and nothing else.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tilewright.errors import CompileError

_SERVE = "from tilewright.autotuner.pool import serve; serve()"


class CompilerPool(ThreadPoolExecutor):
    """Each thread passes its tasks to a process of its own."""

    def __init__(self, timeout_seconds: float, workers: int | None = None) -> None:
        super().__init__(workers or len(os.sched_getaffinity(0)))
        self._timeout_seconds = timeout_seconds
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._delegate, pickle.dumps((fn, args, kwargs)))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Abandons what is unfinished, so that an interrupt takes effect at once."""
        super().shutdown(wait=False, cancel_futures=cancel_futures)
        for process in list(self._processes.values()):
            process.kill()
        super().shutdown()
        for thread in list(self._processes):
            self._retire(thread)

    def _delegate(self, task: bytes) -> Any:
        thread = threading.get_ident()
        if thread not in self._processes:
            self._processes[thread] = subprocess.Popen(
                [sys.executable, "-c", _SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        process = self._processes[thread]
        assert process.stdin and process.stdout
        deadline = time.monotonic() + self._timeout_seconds
        timer = threading.Timer(self._timeout_seconds, process.kill)
        timer.start()
        try:
            process.stdin.write(task)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self._retire(thread)
            if time.monotonic() >= deadline:
                raise CompileError(f"compiling took over {self._timeout_seconds:g} s") from None
            raise CompileError(f"the compiler's process ended with status {status}") from None
        finally:
            timer.cancel()
        if error is not None:
            raise error
        return result

    def _retire(self, thread: int) -> int:
        process = self._processes.pop(thread)
        process.kill()
        process.communicate()
        return process.returncode


def serve() -> None:
    """Runs pickled tasks from standard input until it closes."""
    tasks, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a task prints must stay out of the replies.
    while tasks.peek(1):
        fn, args, kwargs = pickle.load(tasks)
        try:
            reply = pickle.dumps((fn(*args, **kwargs), None))
        except CompileError as error:
            reply = pickle.dumps((None, error))
        except Exception as error:
            reply = pickle.dumps((None, CompileError(f"the compiler failed: {error!r}")))
        replies.write(reply)
        replies.flush()
