"""Reads quickly what tells the geometry of one array from that of another."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable
from typing import Any

from tilewright.runtime.frameworks import framework_of

FAILURES = (ValueError, TypeError, RuntimeError, OverflowError, struct.error)
"""What a wrong argument raises. The full checks then say what is wrong with it."""

_BY_TYPE: dict[type, Callable[[Any], Hashable]] = {type(None): lambda absent: ()}


def summary(array: Any) -> Hashable:
    """Equal only for equal geometries and devices, or None if the framework offers no such."""
    return _BY_TYPE.get(type(array), _of_new_type)(array)


def _of_new_type(array: Any) -> Hashable:
    return _BY_TYPE.setdefault(type(array), framework_of(array).summary)(array)
