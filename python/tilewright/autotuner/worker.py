"""A process that takes tasks which may crash or hang.

`ProcessPoolExecutor` would either fork a process that has CUDA's threads in it, or run the user's
script again. A worker starts afresh, and imports only what its tasks need.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tilewright.errors import Error

_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class WorkerEnded(Exception):
    def __init__(self, status: int, is_late: bool) -> None:
        self.status, self.is_late = status, is_late


class TaskFailed(Exception):
    """A task raised something other than an `Error`."""


class Worker:
    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVE, *_import_path()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **(environment or {})},
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, task: Callable[[], Any], timeout_seconds: float) -> Any:
        """Raises the task's `Error`, `TaskFailed`, or `WorkerEnded` if no reply comes in time."""
        tasks, replies = self._process.stdin, self._process.stdout
        assert tasks and replies
        deadline = time.monotonic() + timeout_seconds
        timer = threading.Timer(min(timeout_seconds, threading.TIMEOUT_MAX), self.kill)
        timer.start()
        try:
            pickle.dump(task, tasks, pickle.HIGHEST_PROTOCOL)
            tasks.flush()
            result, error = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            is_late = time.monotonic() >= deadline
            raise WorkerEnded(self.stop(), is_late) from None
        except BaseException:
            self.stop()
            raise
        finally:
            timer.cancel()
        if error is not None:
            raise error
        return result

    def kill(self) -> None:
        """Any thread may call this, to end a `call`."""
        self._process.kill()

    def stop(self) -> int:
        """Ends the process, waits until it is gone, and gives its status."""
        self.kill()
        with suppress(BrokenPipeError), self._process:
            pass
        return self._process.wait()


def serve() -> None:
    """Runs pickled tasks from standard input until it closes."""
    tasks, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a task prints must stay out of the replies.
    # An interrupt at the terminal is for the parent, which ends its busy workers itself.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while tasks.peek(1):
        task = pickle.load(tasks)
        try:
            reply = pickle.dumps((task(), None))
        except Error as error:
            reply = pickle.dumps((None, error))
        except Exception as error:
            reply = pickle.dumps((None, TaskFailed(repr(error))))
        replies.write(reply)
        replies.flush()


def _import_path() -> list[str]:
    """This process's, with the standard library first and the working folder last.

    The folders ahead of it here may have come after it was imported, and may shadow it.
    """
    library = Path(sysconfig.get_path("stdlib"))

    def rank(entry: str) -> int:
        is_standard = Path(entry) == library or Path(entry).name == "lib-dynload"
        return 0 if is_standard else 1 if Path(entry).is_absolute() else 2

    return sorted(map(str, sys.path), key=rank)
