"""Keys for all that a `jit` function compiles in: its arguments, globals and closure variables."""

from __future__ import annotations

import dataclasses
import inspect
import operator
import types
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from .dtypes import DType
from .scalars import Scalar
from .walker.functions import Macro

Reader = Callable[[], Any]

_PLAIN = frozenset((int, bool, str, DType, type(None), bytes))
_MAX_DEPTH = 16


class _Same:
    """Equal to another only if both hold one object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value


def frozen(value: Any, depth: int = 0, follow: bool = True) -> tuple[Any, ...]:
    """A key that differs for values that could compile differently, such as 1, 1.0 and True.

    With `follow`, the key of a function covers the variables that it reads.
    """
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, float | np.generic | np.dtype | range) or (
        isinstance(value, Scalar) and value.is_expression
    ):
        return kind, repr(value), getattr(value, "dtype", None)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if depth < _MAX_DEPTH:
        if isinstance(value, tuple | list | set | frozenset):
            return kind, *(frozen(item, depth + 1, follow) for item in value)
        if isinstance(value, dict):
            return kind, *(frozen(item, depth + 1, follow) for item in value.items())
        if isinstance(value, types.SimpleNamespace):
            return kind, frozen(vars(value), depth + 1, follow)
        if dataclasses.is_dataclass(kind):
            return kind, *(
                frozen(getattr(value, f.name), depth + 1, follow) for f in dataclasses.fields(kind)
            )
    if follow and isinstance(value, types.FunctionType | Macro):
        return _Same(value), *(frozen(read(), follow=False) for read in _readers(value))
    return _Same(value), _settings(value)


def _settings(value: Any) -> Hashable:
    """The attributes of an object that are numbers or text, which may change between calls."""
    attributes = getattr(value, "__dict__", {}).items()
    return tuple([(k, repr(v)) for k, v in attributes if isinstance(v, int | float | str)])


def _is_fixed(value: Any) -> bool:
    """Whether an object keeps its key for as long as it lives."""
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    return type(value) in _PLAIN or isinstance(value, float | types.FunctionType | Macro | Scalar)


def _code_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _code_names(inner)


def _captures(function: Any, seen: set[Any]) -> Iterator[Reader]:
    """A reader for each global and closure variable that a function, or one it calls, may use."""
    seen.add(function)
    space = function.__globals__
    readers = [
        partial(space.get, name) for name in set(_code_names(function.__code__)) & space.keys()
    ]
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            cell.cell_contents  # noqa: B018 (raises if the cell is empty)
            readers.append(partial(getattr, cell, "cell_contents"))
    for read in readers:
        value = read()
        inner = getattr(value, "__wrapped__", None) if isinstance(value, Macro) else value
        if isinstance(inner, types.FunctionType) and inner not in seen:  # noqa: SIM102
            if isinstance(value, Macro) or inner.__globals__ is space:
                yield from _captures(inner, seen)
        if not isinstance(value, types.ModuleType):
            yield read


def _readers(function: Any) -> list[Reader]:
    function = inspect.unwrap(function)
    return list(_captures(function, set())) if isinstance(function, types.FunctionType) else []


class Captures:
    """Watches the variables that a function reads from outside."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._state: tuple[list[Reader], list[Any] | None, Hashable] = [], None, ()

    def key(self) -> Hashable:
        """A key for their present values. Every launch runs this."""
        readers, known, key = self._state
        values = [read() for read in readers]
        if known is None or not all(map(operator.is_, values, known)):
            key = tuple([frozen(value, follow=False) for value in values])
            self._state = readers, values if all(map(_is_fixed, values)) else None, key
        return key

    def renewed_key(self) -> Hashable:
        """`key`, after finding the variables again: a global or a helper may be new."""
        self._state = _readers(self._function), None, ()
        return self.key()
