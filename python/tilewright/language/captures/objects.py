"""Ways to look into the kinds of object that keep their state out of sight."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..scalars import Operators
from .libraries import is_library
from .reads import MISSING

_PARTS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    functools.singledispatchmethod: ("dispatcher",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    type(contextlib.contextmanager(iter)(())): ("gen",),
    np.vectorize: ("pyfunc",),
}


def parts(wrapper: Any) -> tuple[str, ...]:
    """The attributes that decide what a wrapper of a function does. Other objects have none."""
    return next((_PARTS[base] for base in type(wrapper).__mro__ if base in _PARTS), ())


def sources(iterator: Any) -> list[Any]:
    """What an iterator draws from, and the code that it runs."""
    held = gc.get_referents(iterator)
    held += gc.get_referents(*(each for each in held if type(each) in (tuple, types.FrameType)))
    if not isinstance(iterator, types.GeneratorType):
        return [each for each in held if not isinstance(each, type)]
    found = [each for each in held if isinstance(each, Iterator)]
    if (frame := iterator.gi_frame) is None:
        return found
    cells = tuple(types.CellType() for _ in frame.f_code.co_freevars)
    function = types.FunctionType(frame.f_code, frame.f_globals, closure=cells)
    return found if is_library(function) else [*found, function, *frame.f_locals.values()]


def is_builtin_method(value: Any) -> bool:
    if type(value) not in (types.BuiltinMethodType, types.MethodWrapperType):
        return False
    return not isinstance(value.__self__, types.ModuleType | types.NoneType)


def is_value(value: Any) -> bool:
    """Whether a library's object is like a number: it cannot change, and has equals."""
    kind: Any = type(value)
    has_equals = (
        kind.__eq__ is not object.__eq__ and kind.__hash__ is not None and kind is not np.void
    )
    return (
        has_equals
        and not hasattr(kind, "__dlpack__")
        and not issubclass(kind, weakref.ref | Operators)
    )


def hides_content(value: Any) -> bool:
    """Whether a library's object gives out something that may change, by no attribute."""
    protocols = ("__getitem__", "__iter__", "__len__", "__bool__", "__index__", "__float__")
    return not is_value(value) and any(hasattr(type(value), name) for name in protocols)


def public_attributes(owner: Any) -> dict[str, Any]:
    return {
        name: value for name, value in vars(owner).items() if not name.startswith(("__", "_abc"))
    }


def environment(environment: Any) -> dict[bytes, bytes]:
    # Going through the mapping would decode every entry, which takes 50 times as long.
    return dict(environment._data)


def context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def base_value(value: Any) -> str:
    return next(k for k in (int, float, str, bytes) if isinstance(value, k)).__repr__(value)


def log_levels(logger: Any) -> tuple[Any, ...]:
    """All that decides what a logger, or an adapter of one, lets through."""
    logger = getattr(logger, "logger", logger)
    return logger.level, logger.getEffectiveLevel(), logger.disabled, logger.manager.disable
