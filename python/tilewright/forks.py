"""Keeps a fork from copying a lock that another thread holds, which the child would never get."""

from __future__ import annotations

import _imp
import functools
import os
import sys
import threading
import time
import traceback
from types import FrameType

_PACKAGES = ("tilewright", "tilewright_ir", "tilewright_passes")
_PATIENCE_SECONDS = 30
_DELICATE = (("importlib._bootstrap", "_find_and_load"), ("subprocess", "__init__"))
"""A child would inherit half a module, or pipes whose end the parent then awaits."""


def protect() -> None:
    os.register_at_fork(before=_wait, after_in_parent=_imp.release_lock, after_in_child=_renew)


def _wait() -> None:
    """Lets other threads finish our imports. The import lock keeps them from starting more."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    _imp.acquire_lock()
    while _is_any_thread_delicate() and time.monotonic() < deadline:
        _imp.release_lock()
        try:
            time.sleep(0.002)
        finally:
            _imp.acquire_lock()


def _is_any_thread_delicate() -> bool:
    own = threading.get_ident()
    return any(_is_delicate(top) for thread, top in sys._current_frames().items() if thread != own)


def _is_delicate(top: FrameType) -> bool:
    is_inside = False
    for frame, _ in traceback.walk_stack(top):
        module = frame.f_globals.get("__name__")
        is_inside |= (module, frame.f_code.co_name) in _DELICATE
        if _is_ours(module) and (is_inside or frame.f_code.co_name == "<module>"):
            return True
    return False


def _renew() -> None:
    """Before Python 3.12, each `cached_property` has one lock for all objects."""
    _imp.release_lock()
    lock = type(threading.Lock())
    for space in [vars(module) for name, module in sys.modules.items() if _is_ours(name)]:
        for name, value in list(space.items()):
            if type(value) is lock:
                space[name] = threading.Lock()
            for member in vars(value).values() if isinstance(value, type) else ():
                if type(member) is functools.cached_property and "lock" in vars(member):
                    vars(member)["lock"] = threading.RLock()


def _is_ours(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _PACKAGES
