"""Finds the code of the author's that an attribute runs, without running it."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from .libraries import is_library
from .reads import MISSING, is_own_object


def descriptor(owner: Any, name: str) -> Any:
    """The property or descriptor that computes an attribute, or None."""
    found = inspect.getattr_static(owner, name, None)
    if isinstance(found, property):
        return None if is_library(found.fget) else found
    is_own = hasattr(type(found), "__get__") and not is_library(type(found))
    is_wrapper = isinstance(found, functools.cached_property | functools.partialmethod)
    return found if is_own or is_wrapper else None


def fallback(owner: Any, name: str) -> Any:
    """The `__getattr__` that an attribute is left to, or None."""
    is_there = inspect.getattr_static(owner, name, MISSING) is not MISSING
    method = inspect.getattr_static(owner, "__getattr__", None)
    return None if is_there or is_library(method) else method


def attribute_code(owner: Any, name: str) -> Any:
    return (descriptor(owner, name) or fallback(owner, name)) if is_own_object(owner) else None
