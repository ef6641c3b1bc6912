"""Keys for plain data: numbers, text, types, NumPy arrays, and containers of those."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any

import numpy as np

from .dtypes import DType
from .scalars import Scalar
from .specs import TensorSpec

_EXACT = frozenset((int, bool, str, DType, type(None), bytes, type(...), type(NotImplemented)))
"""The types whose equal values compile alike, which 0.0 and -0.0 do not."""
_SPELLED = (float, complex, range, slice, np.generic, np.dtype)
_ROWS = frozenset((tuple, list, set, frozenset))
_MAX_DEPTH = 16
_MAX_COPIED_BYTES = 4096


def frozen(value: Any, depth: int = 0) -> tuple[Any, ...]:
    """A key that differs for values that could compile differently, such as 1, 1.0 and True.

    Raises:
        TypeError: If the value is not plain data.
    """
    kind = type(value)
    if kind in _EXACT:
        return kind, value
    if kind is float or is_constant(value):
        return kind, repr(value), getattr(value, "dtype", None)
    if kind is np.ndarray and not value.dtype.hasobject:
        data = value.tobytes()
        content = data if len(data) <= _MAX_COPIED_BYTES else hashlib.sha256(data).digest()
        return value.dtype, value.shape, value.strides, content
    if depth < _MAX_DEPTH:
        if kind in _ROWS:
            if _EXACT.issuperset(kinds := tuple(map(type, value))):
                return kind, kinds, tuple(value)
            return kind, *[frozen(item, depth + 1) for item in value]
        if kind is dict:
            return kind, frozen(tuple(value), depth), frozen(tuple(value.values()), depth)
        if kind is TensorSpec:
            return kind, *[frozen(getattr(value, f.name)) for f in dataclasses.fields(kind)]
    raise TypeError(f"a {kind.__name__} is not plain data")


def is_constant(value: Any) -> bool:
    """Whether a value never changes, and its `repr` says all about it."""
    kind = type(value)
    if issubclass(kind, Scalar):
        return bool(value.is_expression)
    if kind.__module__ == "torch":
        return kind.__name__ in ("dtype", "device", "Size")
    is_library_type = kind.__module__.startswith(("builtins", "numpy", "ml_dtypes"))
    return kind in _EXACT or (
        is_library_type and issubclass(kind, _SPELLED) and kind is not np.void
    )
