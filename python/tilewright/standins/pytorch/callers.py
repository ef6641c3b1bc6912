"""Tells the program from PyTorch and Tilewright, which must know where tensors really are."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any


def calling_package(depth: int = 1) -> str:
    """The package whose code called the caller."""
    try:
        name = sys._getframe(depth + 1).f_globals.get("__name__")
    except ValueError:  # Native code, on a thread of its own.
        return ""
    return str(name).partition(".")[0]


def is_program() -> bool:
    """Whether the program called the caller."""
    return calling_package(2) not in ("torch", "tilewright")


def replace_for_program(owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def either(*args: Any, **options: Any) -> Any:
        return (stand_in if is_program() else real)(*args, **options)

    setattr(owner, name, either)


def publish(name: str, function: Callable[..., Any]) -> None:
    """Replaces a function of `torch`, where `pickle` will find it."""
    function.__module__, function.__name__, function.__qualname__ = "torch", name, name
    setattr(sys.modules["torch"], name, function)
