"""Tables of earlier results, which must not grow without bound."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_REMEMBERED = 1024


def remember(table: dict[Any, _Value], key: Hashable, value: _Value) -> _Value:
    """Adds to a table that is emptied when full, which needs no lock and no work on a hit."""
    if len(table) >= _REMEMBERED:
        table.clear()
    table[key] = value
    return value
