"""Reads of Python values, each an expression in an earlier one, and what must stay the same."""

from __future__ import annotations

import argparse
import enum
import threading
import types
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..keys import is_constant
from ..specs import TensorSpec
from .libraries import is_library

MISSING = object()
"""The value of an attribute, a global or a variable that is not there."""

Check = Literal["content", "value", "identity", "equality", "type", "alias", "nothing"]

RECORDS = (types.SimpleNamespace, argparse.Namespace, threading.local)
_FIXED = (type, types.ModuleType, types.CodeType, enum.Enum)
_FRESH = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
"""Each read of an attribute makes a new one."""
_MAX_DEPTH = 8
_COMMON = frozenset((int, float, bool, str, type(None)))


@dataclass(eq=False)
class Read:
    value: Any
    check: Check
    """`content` and `value` go into the key. Other changes need new reads."""
    owner: Read | None = None
    template: str = "{1}"
    """An expression, in which `{0}` is the owner's value and `{1}` the operand."""
    operand: Any = None
    first: Read | None = None
    """For an alias, the read that first gave the same object."""


class Reads:
    """In an order in which each comes after its owner. None is made twice."""

    def __init__(self) -> None:
        self.all: list[Read] = []
        self.namespaces: set[int] = set()
        self._by_object: dict[int, Read] = {}
        self._made: dict[Hashable, Read] = {}

    def argument(self, number: int, value: Any) -> Read:
        return self._read(None, f"arguments[{number}]", None, lambda: value)

    def constant(self, value: Any) -> Read:
        return self._read(None, "{1}", value, lambda: value, "nothing")

    def namespace(self, space: dict[str, Any]) -> Read:
        """Of a module, or the table of modules. Only the entries that are read from it matter."""
        self.namespaces.add(id(space))
        return self.constant(space)

    def attributes(self, owner: Read) -> Read:
        """The same, of a class or an object."""
        read = self.attribute(owner, "__dict__", check="nothing")
        self.namespaces.add(id(read.value))
        return read

    def attribute(self, owner: Read, name: str, check: Check | None = None) -> Read:
        def get() -> Any:
            return getattr(owner.value, name, MISSING)

        return self._read(owner, "getattr({0}, {1}, MISSING)", name, get, check)

    def entry(self, space: Read, name: str) -> Read:
        """Of a namespace."""
        if name in space.value:
            return self.item(space, name)
        return self._read(space, "{1} in {0} or MISSING", name, lambda: MISSING)

    def item(self, owner: Read, key: Any) -> Read:
        return self._read(owner, "{0}[{1}]", key, lambda: owner.value[key])

    def call(self, function: Read, arguments: tuple[Any, ...]) -> Read:
        return self._read(function, "{0}(*{1})", arguments, lambda: function.value(*arguments))

    def apply(
        self, owner: Read, function: Callable[[Any], Any], check: Check | None = None
    ) -> Read:
        return self._read(owner, "{1}({0})", function, lambda: function(owner.value), check)

    def variable(self, function: Read, number: int) -> Read:
        """Of a closure."""
        cell = function.value.__closure__[number]
        if contents(cell) is MISSING:
            return self._read(
                function, f"{{1}}({{0}}.__closure__[{number}])", contents, lambda: MISSING
            )
        template = f"{{0}}.__closure__[{number}].cell_contents"
        return self._read(function, template, None, lambda: contents(cell))

    def content(self, read: Read) -> None:
        """Puts all that is in a container of plain data into the key."""
        self.all.append(Read(read.value, "content", read, "{0}"))

    def pin(self, read: Read, by: Check) -> None:
        if read.check == "type":
            read.check = by

    def _read(
        self,
        owner: Read | None,
        template: str,
        operand: Any,
        get: Callable[[], Any],
        check: Check | None = None,
    ) -> Read:
        key = owner, template, operand if type(operand) in (str, int) else (id(operand),)
        if key not in self._made:
            value = get()
            read = Read(value, check or _check_of(value), owner, template, operand)
            self.all.append(read)
            if read.check == "type" and type(value) not in _FRESH:
                first = self._by_object.setdefault(id(value), read)
                if first is not read:
                    read.check, read.first = "alias", first
            self._made[key] = read.first or read
        return self._made[key]


def _check_of(value: Any) -> Check:
    if is_fixed(value):
        return "content"
    return "identity" if value is MISSING or issubclass(type(value), _FIXED) else "type"


def is_fixed(value: Any, depth: int = 0) -> bool:
    """Whether a value is plain data that cannot change."""
    if type(value) in (tuple, frozenset) and depth < _MAX_DEPTH:
        return _COMMON.issuperset(map(type, value)) or all(is_fixed(v, depth + 1) for v in value)
    return is_constant(value) or type(value) is TensorSpec


def is_flat(value: Any) -> bool:
    """Whether a value is a container of plain data, in which nothing but itself can change."""
    kind = type(value)
    if kind is dict:
        return is_fixed(tuple(value)) and is_fixed(tuple(value.values()))
    if kind is np.ndarray:
        return not value.dtype.hasobject
    return kind in (list, tuple, set, frozenset) and is_fixed(tuple(value))


def is_own_object(value: Any) -> bool:
    """Whether it is a module, class or object of the author's, whose attributes are its state."""
    kind = type(value)
    return kind is not types.FunctionType and (issubclass(kind, RECORDS) or not is_library(value))


def entries(container: Any) -> list[Any]:
    """The items, or the keys and then the values. No method of the author's is called."""
    if isinstance(container, dict) and not is_library(container):
        return [*dict.keys(container), *dict.values(container)]
    if isinstance(container, Mapping):
        return [*container, *container.values()]
    if isinstance(container, np.ndarray):
        return [container.shape, *np.asarray(container).ravel().tolist()]
    kinds: tuple[Any, ...] = (list, tuple, set, frozenset, deque, type(container))
    return list(next(kind for kind in kinds if isinstance(container, kind)).__iter__(container))


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
