"""The switch that makes compiling an error."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar

from tilewright.errors import CompileError

_is_forbidden: bool | None = None
"""None leaves it to the environment."""
_is_forbidden_here: ContextVar[bool | None] = ContextVar("is_forbidden_here", default=None)


class Forbidden(CompileError):
    call = "this"
    """Each caller on the way out puts its own name here."""

    def __str__(self) -> str:
        return (
            f"{self.call} needs a kernel that has not been compiled, and compiling is forbidden; "
            "cover these arguments in `tw.warm_up`, or call `tw.allow_compiling()`"
        )


def forbid_compiling() -> AbstractContextManager[object]:
    """From now on, a call in this process that would compile raises `CompileError` instead.

    Kernels still load from the cache. Under `with`, it holds until the end of the block.
    """
    return _switch(True)


def allow_compiling() -> AbstractContextManager[object]:
    """Undoes `forbid_compiling`. Under `with`, it holds until the end of the block."""
    return _switch(False)


def is_forbidden() -> bool:
    if _is_forbidden is None:
        return os.environ.get("TILEWRIGHT_FORBID_COMPILING") == "1"
    return _is_forbidden


def require() -> None:
    here = _is_forbidden_here.get()
    if is_forbidden() if here is None else here:
        raise Forbidden


@contextmanager
def in_this_thread(may_compile: bool) -> Iterator[None]:
    """Overrides the process's switch, and leaves it as it is for all other threads."""
    token = _is_forbidden_here.set(not may_compile)
    try:
        yield
    finally:
        _is_forbidden_here.reset(token)


def _switch(setting: bool | None) -> ExitStack:
    global _is_forbidden
    undo = ExitStack()
    undo.callback(_switch, _is_forbidden)
    _is_forbidden = setting
    return undo
