"""The names by which code gets at what the object of a library hides."""

from __future__ import annotations

import logging
import pathlib
from collections.abc import Set
from typing import Any

from .pytorch import is_tensor

_CONVERSIONS = frozenset(("int", "float", "bool", "item", "tolist", "numpy", "cpu", "get"))
_FILE_METHODS = frozenset(dir(pathlib.Path)) - frozenset(dir(pathlib.PurePath))
_LEVELS = frozenset(("level", "disabled", "isEnabledFor", "getEffectiveLevel"))
_LOGGERS = frozenset(("getLogger", "root"))


def unwatchable(value: Any, names: Set[str]) -> str | None:
    """What code with these names may read through a value, and no guard can."""
    kind = value if isinstance(value, type) else type(value)
    if hasattr(type(value), "__dlpack__") and names & _CONVERSIONS and not is_tensor(value):
        return f"the elements of a {kind.__name__}"
    if issubclass(kind, pathlib.Path) and names & _FILE_METHODS:
        return "a file" if value is kind else str(value)
    if names & _LEVELS and (value is logging.getLogger or (value is logging and names & _LOGGERS)):
        return "the level of a logger that it looks up"
    return None


def reads_level(value: Any, names: Set[str]) -> bool:
    return issubclass(type(value), logging.Logger | logging.LoggerAdapter) and bool(names & _LEVELS)
