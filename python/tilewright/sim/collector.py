"""Keeps Python's garbage collector from taking a tenth of a launch's time."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

# A launch makes objects by the thousand that live for a while, and frees them without its help.
_YOUNG_OBJECTS = 200_000

_lock = threading.Lock()
# The threshold that each launch in progress found. The first is the program's own.
_found: list[int] = []


@contextlib.contextmanager
def running_seldom() -> Iterator[None]:
    with _lock:
        _found.append(threshold := gc.get_threshold()[0])
        gc.set_threshold(threshold and max(threshold, _YOUNG_OBJECTS))
    try:
        yield
    finally:
        with _lock:
            gc.set_threshold(_found.pop())
