"""Shallow copies of Python objects, to tell whether code changed them and to take that back."""

from __future__ import annotations

import array
import ctypes
import inspect
import operator
import os
import types
from collections import deque
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np

from ..regions import is_at_hand
from . import pytorch
from .libraries import is_inert, is_ours
from .reach import Reach
from .reads import MISSING, contents, entries, is_own_object

_CONTAINERS = (list, dict, set, deque, bytearray, array.array, np.ndarray)
_C_DATA = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure, ctypes.Union)


class State:
    """One thing that can change."""

    can_restore = True

    def __init__(self, owner: Any, name: str, part: Hashable = None) -> None:
        self.owner, self.name, self.key = owner, name, (id(owner), part)
        self._before: list[Any] = []

    def saved(self) -> State:
        self._before = self.now()
        return self

    def now(self) -> list[Any]:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def has_changed(self) -> bool:
        return not _are_same(self._before, self.now())

    def has_only_grown(self) -> bool:
        """Whether it gained entries or attributes, and kept those that it had."""
        return False

    def is_new_attribute(self) -> bool:
        return False


class Items(State):
    """What is in a container, which may be the dictionary of an `owner`'s attributes."""

    def __init__(self, container: Any, owner: Any = None) -> None:
        owner = container if owner is None else owner
        super().__init__(owner, f"a Python {type(owner).__name__}", id(container))
        self._container = container

    def now(self) -> list[Any]:
        if isinstance(self._container, np.ndarray) and not self._container.dtype.hasobject:
            return [self._container.tobytes()]
        return entries(self._container)

    def has_only_grown(self) -> bool:
        if not isinstance(self._container, dict):
            return False
        before, now = self._pairs(self._before), self._pairs(self.now())
        return len(now) > len(before) and all(map(_are_same, before, now))

    def restore(self) -> None:
        container, before = self._container, self._before
        if not self.has_changed():
            return
        if isinstance(container, np.ndarray):
            is_raw = not container.dtype.hasobject
            container.flat[:] = np.frombuffer(before[0], container.dtype) if is_raw else before[1:]
        elif isinstance(container, dict):
            container.clear()
            for key, value in self._pairs(before):
                container[key] = value
        elif isinstance(container, array.array):
            container[:] = array.array(container.typecode, before)
        else:
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(before)

    @staticmethod
    def _pairs(flat: list[Any]) -> list[list[Any]]:
        half = len(flat) // 2
        return [list(pair) for pair in zip(flat[:half], flat[half:], strict=True)]


class Environment(Items):
    def __init__(self) -> None:
        super().__init__(vars(os.environ)["_data"], os.environ)
        self.name = "`os.environ`"

    def restore(self) -> None:
        before = {os.fsdecode(key): os.fsdecode(value) for key, value in self._pairs(self._before)}
        for key in os.environ.keys() - before.keys():
            del os.environ[key]
        os.environ.update(before.items() - os.environ.items())


class Memory(State):
    """The bytes of an object. `place` gives their address and their number."""

    def __init__(self, owner: Any, place: Callable[[], tuple[int, int]]) -> None:
        super().__init__(owner, f"a Python {type(owner).__name__}", "memory")
        self._place = place

    def now(self) -> list[Any]:
        return [ctypes.string_at(*self._place())]

    def restore(self) -> None:
        address, size = self._place()
        ctypes.memmove(address, self._before[0], min(size, len(self._before[0])))


class Version(State):
    """Of a tensor that is too costly to copy."""

    can_restore = False

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor, f"a Python {type(tensor).__name__}", "version")

    def now(self) -> list[Any]:
        return [pytorch.version(self.owner)]

    def restore(self) -> None:
        pass


class Binding(State):
    """An attribute, a global or a closure variable."""

    def __init__(
        self,
        owner: Any,
        name: str,
        get: Callable[[], Any],
        put: Callable[[Any], object],
        is_absent: bool = False,
    ) -> None:
        self._get, self._put, self._is_absent = get, put, is_absent
        super().__init__(owner, name, name)

    def now(self) -> list[Any]:
        return [self._get()]

    def has_only_grown(self) -> bool:
        return self._before[0] is MISSING or self._before[0] is None

    def is_new_attribute(self) -> bool:
        return self._is_absent

    def restore(self) -> None:
        if self.has_changed():
            self._put(self._before[0])


def is_container(value: Any) -> bool:
    return issubclass(type(value), _CONTAINERS)


def attribute_state(owner: Any, name: str) -> State:
    """Of the object's own attribute or slot. No property or `__setattr__` is run."""
    slot = getattr(type(owner), name, None)
    is_slot = type(slot) is types.MemberDescriptorType

    def get() -> Any:
        return getattr(owner, name, MISSING) if is_slot else _attributes(owner).get(name, MISSING)

    def put(value: Any) -> None:
        if not is_slot and not isinstance(owner, type):
            _put(vars(owner), name, value)
            return
        kind: Any = type if isinstance(owner, type) else object
        if value is MISSING:
            kind.__delattr__(owner, name)
        else:
            kind.__setattr__(owner, name, value)

    old = get() if is_slot else inspect.getattr_static(owner, name, MISSING)
    # A number from a block that has ended cannot be read either.
    is_absent = old is MISSING or not is_at_hand(old)
    title = owner.__name__ if isinstance(owner, type | types.ModuleType) else type(owner).__name__
    return Binding(owner, f"`{title}.{name}`", get, put, is_absent)


def states_of(reach: Reach) -> list[State]:
    """Of all that the code may change."""
    states: list[State] = []
    for value in reach.values():
        states += _content_states(value)
        if is_own_object(value) or type(value) is types.FunctionType or pytorch.is_layer(value):
            if reach.reflects and not isinstance(value, type | types.ModuleType):
                states += [Items(vars(value), value)] if hasattr(value, "__dict__") else []
            names = reach.set_attributes | (_slots(value) if reach.reflects else set())
            states += [attribute_state(value, name) for name in sorted(names)]
        elif _takes_attributes(value):
            states += [attribute_state(value, name) for name in sorted(reach.set_attributes)]
    for value in reach.used:
        space = _attributes(value)
        states += [Items(each, value) for each in (space, *space.values()) if is_container(each)]
    for space, name in reach.set_globals:
        states.append(_global_state(space, name))
    for cell, name in reach.set_cells:
        states.append(_variable_state(cell, name))
    return [state.saved() for state in states]


def _content_states(value: Any) -> list[State]:
    if is_container(value):
        return [Items(value)]
    if value is os.environ:
        return [Environment()]
    if issubclass(type(value), _C_DATA):
        return [Memory(value, lambda: (ctypes.addressof(value), ctypes.sizeof(value)))]
    if pytorch.is_layer(value):
        tables = ("_modules", "_parameters", "_buffers")
        return [Items(vars(value)[name], value) for name in tables if name in vars(value)]
    if not pytorch.is_tensor(value):
        return []
    if (storage := pytorch.memory(value)) is None:
        return [Version(value)]
    return [Memory(value, lambda: (storage.data_ptr(), storage.nbytes()))]


def _takes_attributes(value: Any) -> bool:
    """Of a library's object."""
    return type(value).__dictoffset__ != 0 and not (is_ours(value) or is_inert(value))


def _global_state(space: dict[str, Any], name: str) -> State:
    return Binding(
        space, f"`{name}`", lambda: space.get(name, MISSING), lambda value: _put(space, name, value)
    )


def _variable_state(cell: types.CellType, name: str) -> State:
    def put(value: Any) -> None:
        if value is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = value

    return Binding(cell, f"`{name}`", lambda: contents(cell), put)


def _attributes(owner: Any) -> Any:
    return getattr(owner, "__dict__", {})


def _slots(owner: Any) -> set[str]:
    members = (item for kind in type(owner).__mro__[:-1] for item in vars(kind).items())
    return {name for name, member in members if type(member) is types.MemberDescriptorType}


def _put(space: dict[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        del space[name]
    else:
        space[name] = value


def _are_same(before: Collection[Any], now: Collection[Any]) -> bool:
    if len(before) != len(now):
        return False
    return all(map(operator.is_, before, now)) or all(map(_is_same, before, now))


def _is_same(a: Any, b: Any) -> bool:
    is_literal = type(a) is type(b) and type(a) in (int, float, str, bytes, tuple)
    if a is b or not is_literal:
        return a is b
    return _are_same(a, b) if type(a) is tuple else a == b
