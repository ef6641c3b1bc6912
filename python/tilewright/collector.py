"""Keeps Python's cycle collector out of our imports and compiles."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: set[object] = set()


@contextmanager
def paused() -> Iterator[None]:
    """Either makes enough objects to set off a full collection, and few garbage cycles.

    With PyTorch imported, one such collection takes longer than the passes of a small kernel.
    Where threads overlap, the pause ends with the one that began it.
    """
    if not gc.isenabled():
        yield
        return
    _pauses.add(token := object())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(token)


def _resume_in_child() -> None:
    """The thread that would have ended the pause is not there."""
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
