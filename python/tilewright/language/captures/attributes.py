"""Finds the code of the author's that the use of an object runs, without running it."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Set
from typing import Any

from .libraries import is_library
from .reads import MISSING, is_own_object

_TEXT_METHODS = frozenset(("__repr__", "__str__", "__format__"))
# fmt: off
_LIFE_METHODS = frozenset((
    "__new__", "__init__", "__post_init__", "__getattribute__",
))
"""Those that matter only for objects that the code makes itself."""
_IDLE_METHODS = frozenset((
    "__init_subclass__", "__del__", "__dir__", "__reduce__", "__reduce_ex__", "__getstate__",
    "__setstate__", "__annotate__", "__annotate_func__", "__replace__",
))
# fmt: on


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


def may_have(owner: Any, name: str) -> bool:
    """Whether a library's object has an attribute. A module's `__getattr__` may import or warn."""
    is_dynamic = hasattr(type(owner), "__getattr__") and not isinstance(owner, types.ModuleType)
    return is_dynamic or inspect.getattr_static(owner, name, MISSING) is not MISSING


def unnamed_methods(value: Any, formats: bool, set_attributes: Set[str]) -> set[str]:
    """Those that Python or PyTorch may call for code that does not read their names."""
    found = {
        name
        for kind in own_classes(value)
        for name, member in vars(kind).items()
        if hasattr(type(member), "__get__")
        if (name in set_attributes if inspect.isdatadescriptor(member) else _is_special(name))
    }
    found -= _IDLE_METHODS if formats else _IDLE_METHODS | _TEXT_METHODS
    return found if isinstance(value, type) else found - _LIFE_METHODS


def _is_special(name: str) -> bool:
    return name.startswith("__") or name == "forward"


def own_classes(value: Any) -> list[type]:
    kinds = (*value.__mro__, *type.mro(type(value))[:-2]) if isinstance(value, type) else None
    return [kind for kind in kinds or type(value).__mro__ if not is_library(kind)]
