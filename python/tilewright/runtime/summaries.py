"""Reads quickly what a launch needs of an array: its address, and a summary of the rest."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable
from typing import Any

from tilewright.runtime.frameworks import framework_of

FAILURES = (ValueError, TypeError, RuntimeError, OverflowError, struct.error)
"""What a wrong argument raises. The full checks then say what is wrong with it."""

OF_ARRAYS: dict[type, Callable[[Any], tuple[int, Hashable]]] = {}
"""By the types of array seen so far."""


def of_new_array(array: Any) -> tuple[int, Hashable]:
    return OF_ARRAYS.setdefault(type(array), framework_of(array).summary)(array)
