"""Runs a user's script inside a command."""

from __future__ import annotations

import os
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tilewright.errors import Error

_POLL_SECONDS = 0.02


@contextmanager
def as_main_program(script: Path, args: Sequence[str], **variables: str) -> Iterator[None]:
    """Sets up what `python script` would, with these environment variables."""
    argv, path, environment = sys.argv, sys.path, dict(os.environ)
    sys.argv, sys.path = [str(script), *args], [str(script.resolve().parent), *path]
    os.environ.update(variables)
    try:
        yield
    finally:
        sys.argv, sys.path = argv, path
        os.environ.clear()
        os.environ.update(environment)


@contextmanager
def awaiting_threads() -> Iterator[list[BaseException | None]]:
    """Waits, as Python does at exit, for the threads that start meanwhile. Gives their failures."""
    older, show = set(threading.enumerate()), threading.excepthook
    failures: list[BaseException | None] = []

    def note(failure: threading.ExceptHookArgs) -> None:
        if failure.exc_type is not SystemExit:
            failures.append(failure.exc_value)
        show(failure)

    threading.excepthook = note
    try:
        yield failures
        # A pool's worker looks idle between two tasks too, so it takes two looks to be sure.
        quiet_looks = 0
        while quiet_looks < 2 and (started := set(threading.enumerate()) - older):
            time.sleep(_POLL_SECONDS)
            quiet_looks = 0 if any(map(_is_at_work, started)) else quiet_looks + 1
    finally:
        threading.excepthook = show


def _is_at_work(thread: threading.Thread) -> bool:
    """The idle workers of a pool that was never shut down end only when Python does."""
    frame = sys._current_frames().get(thread.ident or 0)
    if thread.daemon or frame is None:
        return False
    callers = [each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)]
    return callers[0] != "concurrent.futures.thread" and "concurrent.futures.process" not in callers


def run_script(path: Path, args: Sequence[str], name: str = "__main__") -> dict[str, Any]:
    """Runs it as `python` would, and gives its globals, unless it exits by itself."""
    if not path.is_file():
        raise Error(f"there is no file {path}")
    with as_main_program(path, args):
        try:
            return runpy.run_path(str(path), run_name=name)
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise Error(f"{path} exited with {stop.code!r}") from None
            return {}
        except Error:
            raise
        except Exception:
            raise Error(f"{path} failed:\n{traceback.format_exc().rstrip()}") from None
