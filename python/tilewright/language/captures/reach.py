"""Follows the paths in code through live objects, to all that the code can read.

A path from a global, a closure variable or an argument is followed exactly. The value at its end
*escapes*: it may go anywhere. So an escaped function is followed in turn, an escaped container is
read whole, and each path whose root is not known is tried on every escaped object. None of the
author's functions or properties is run.
"""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import enum
import functools
import gc
import importlib.util
import inspect
import os
import pathlib
import sys
import types
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..layouts import Layout
from ..scalars import Operators
from ..walker.source import find_source
from . import libraries
from .attributes import descriptor, fallback
from .bytecode import Path, Step, summarize
from .libraries import is_library, is_ours
from .reads import MISSING, Read, Reads, entries, is_flat, is_own_object
from .syntax import hidden_paths

MAX_FUNCTIONS = 400
MAX_READS = 20_000

_CONTAINERS = (list, tuple, dict, set, frozenset, deque, bytearray)
_SINKS = frozenset(("append", "appendleft", "extend", "insert", "add", "update", "clear"))
"""The methods of containers that tell nothing of what is in them."""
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
_TEXT_METHODS = frozenset(("__repr__", "__str__", "__format__"))
# fmt: off
_LIFE_METHODS = frozenset((
    "__new__", "__init__", "__post_init__", "__setattr__", "__delattr__", "__getattribute__",
))
"""Those that matter only for objects that the code makes itself."""
_IDLE_METHODS = frozenset((
    "__init_subclass__", "__del__", "__dir__", "__reduce__", "__reduce_ex__", "__getstate__",
    "__setstate__", "__annotate__", "__annotate_func__", "__replace__",
))
# fmt: on
_CONVERSIONS = frozenset(("int", "float", "bool", "item", "tolist", "numpy", "cpu", "get"))
_FILE_METHODS = frozenset(dir(pathlib.Path)) - frozenset(dir(pathlib.PurePath))

Steps = tuple[Step, ...]


@dataclass
class _Open:
    """An escaped object, and how many of the paths with unknown roots were tried on it."""

    read: Read
    tried: int = 0
    is_whole: bool = False
    special: set[str] = field(default_factory=set)


class Reach:
    """All that some values let code read, if it is given them and may call them."""

    def __init__(self, is_guard: bool = True, known: Iterable[int] | None = None) -> None:
        """Only for a guard are queries called and `__getattr__` run.

        With `known`, no code is followed, but every attribute is, up to the objects of those ids.
        """
        self.reads = Reads()
        self._is_guard = is_guard
        self._known = None if known is None else frozenset(known)
        self.doubt: str | None = None
        """Why the reads may not be all that the code depends on."""
        self.streams: list[Any] = []
        """Iterators and the like, which change when used and do not show it."""
        self.reflects = known is not None
        """Whether the code may use attributes that it does not name."""
        self.probes = False
        """Whether it may ask if an attribute is there."""
        self.functions = 0
        self.set_attributes: set[str] = set()
        self.set_globals: list[tuple[dict[str, Any], str]] = []
        self.set_cells: list[tuple[types.CellType, str]] = []
        self._formats = False
        self._names: set[str] = set()
        self._loose: dict[Steps, None] = {}
        self._escaped: set[int] = set(self._known or ())
        self._pending: list[Read] = []
        self._open: list[_Open] = []

    def add(self, read: Read, arguments: Mapping[str, Read] | None = None) -> None:
        """`arguments` are some of those that a function is called with, by name."""
        if (
            arguments
            and type(read.value) is types.FunctionType
            and "__wrapped__" not in vars(read.value)
        ):
            code = read.value.__code__
            named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            self._function(read, {name: arguments[name] for name in named if name in arguments})
            self._pending += [each for name, each in arguments.items() if name not in named]
        else:
            self._pending += [read, *(arguments or {}).values()]

    def close(self) -> None:
        """Follows all that was added, until nothing is new."""
        count = -1
        while self._pending or count < (count := len(self._loose) + len(self.reads.all)):
            if self.functions > MAX_FUNCTIONS or len(self.reads.all) > MAX_READS:
                self.doubt = "it reaches too much code or data to watch"
                return
            if self._pending:
                self._escape(self._pending.pop())
            else:
                for each in self._open:
                    self._try_paths(each)

    def objects(self) -> list[Any]:
        """Those that were reached, each once."""
        found = {id(read.value): read.value for read in self.reads.all if read.check != "content"}
        return [value for key, value in found.items() if key not in (self._known or ())]

    # Code

    def _function(self, read: Read, arguments: Mapping[str, Read]) -> None:
        function, reads = read.value, self.reads
        if self._known is not None:
            self._pending += [
                reads.variable(read, n) for n in range(len(function.__closure__ or ()))
            ]
            return
        self.functions += 1
        reads.attribute(read, "__code__")
        self._pending += [
            reads.attribute(read, name) for name in ("__defaults__", "__kwdefaults__")
        ]
        space = reads.attribute(read, "__globals__", check="identity")
        summary, variables = summarize(function.__code__), dict(arguments)
        for number, name in enumerate(function.__code__.co_freevars):
            variables[name] = reads.variable(read, number)
            if name in summary.set_variables:
                self.set_cells.append((function.__closure__[number], name))
        self.set_globals += [(space.value, name) for name in summary.set_globals]
        self.set_attributes |= summary.set_attributes
        self._formats |= summary.formats
        self.probes |= summary.probes
        self.reflects |= summary.matches_classes
        paths = [(path, True) for path in summary.paths]
        if source := find_source(function):
            paths += hidden_paths(source.node).items()
        for path, may_call in paths:
            self._names.add(path.root)
            if path.scope == "global" and not path.root.isidentifier():
                continue  # An import hook put it there, as pytest's does for `assert`.
            if path.scope == "global":
                self._follow(self._global(space, path.root), path.steps, may_call)
            elif path.scope == "module":
                self._import(path, space.value)
            elif path.scope == "variable" and path.root in variables:
                self._follow(variables[path.root], path.steps, may_call)
            if path.scope != "global" and (
                path.root not in variables or path.root in summary.set_variables
            ):
                self._add_loose(path.steps)

    def _global(self, space: Read, name: str) -> Read:
        read = self.reads.entry(space, name)
        if read.value is not MISSING:
            return read
        value = vars(builtins).get(name, MISSING)
        if callable(value) and is_library(value):
            return self.reads.constant(value)
        return self.reads.entry(self.reads.constant(vars(builtins)), name)

    def _import(self, path: Path, space: dict[str, Any]) -> None:
        if path.root.startswith(".") and not space.get("__package__"):
            return
        name = importlib.util.resolve_name(path.root, space.get("__package__"))
        modules = self.reads.constant(sys.modules)
        self._pending += [self.reads.entry(modules, n) for n in (name, name.partition(".")[0])]

    def _add_loose(self, steps: Steps) -> None:
        while steps and steps[0].kind != "attribute":
            steps = steps[1:]
        if steps:
            self._loose[steps] = None
            self._names.update(step.key for step in steps if step.kind == "attribute")
            self.reflects |= Step("attribute", "__dict__") in steps

    # Paths

    def _follow(self, read: Read, steps: Steps, may_call: bool = True) -> None:
        for number, step in enumerate(steps):
            value = read.value
            if value is MISSING or (is_ours(value) and isinstance(value, types.ModuleType)):
                self._add_loose(steps[number + 1 :])
                return
            if type(value) in _CONTAINERS and step.kind == "attribute" and step.key in _SINKS:
                return
            if (after := self._step(read, step, is_exact=True)) is None:
                self._add_loose(steps[number:])
                break
            read = after
        if may_call or not isinstance(read.value, type):
            self._pending.append(read)

    def _step(self, read: Read, step: Step, is_exact: bool) -> Read | None:
        """The value one step on, if a guard can repeat the step."""
        value = read.value
        try:
            if step.kind == "call":
                is_safe = self._is_guard and libraries.is_query(value)
                return self.reads.call(read, step.key) if is_safe else None
            if step.kind == "item":
                is_safe = type(value) in (dict, list, tuple, np.ndarray) or value is os.environ
                return self.reads.item(read, step.key) if is_safe else None
            if read.check == "content" or is_ours(value) or descriptor(value, step.key):
                return None
            if is_library(value) and libraries.is_inert(value):
                return None
            if not (is_exact and self._is_guard) and fallback(value, step.key):
                return None
            return self.reads.attribute(read, step.key)
        except Exception:
            # The code may never take this step, or may catch what it raises.
            return None

    def _try_paths(self, each: _Open) -> None:
        read, value = each.read, each.read.value
        is_own = is_own_object(value)
        loose, each.tried = list(self._loose)[each.tried :], len(self._loose)
        for steps in loose:
            name = steps[0].key
            if not is_own and inspect.getattr_static(value, name, MISSING) is MISSING:
                continue
            if (
                first := self._step(read, steps[0], is_exact=False)
            ) is not None and name != "__class__":
                self._follow(first, steps[1:])
            else:
                self._add_loose(steps[1:])
                if is_own and hasattr(value, "__dict__"):
                    # Where a `cached_property` keeps its value.
                    space = self.reads.attribute(read, "__dict__", check="nothing")
                    self._pending.append(self.reads.entry(space, name))
            # `super()` reaches those that another hides.
            self._definitions(value, [name], skip=first is not None and isinstance(value, type))
        if is_own and self._known is None:
            special = self._special_methods(value) - each.special
            each.special |= special
            self._definitions(value, sorted(special))
            if isinstance(value, types.ModuleType):
                self._pending.append(self.reads.attribute(read, "__getattr__"))
        if is_own and self.reflects and not each.is_whole:
            each.is_whole = True
            self._whole(read)
        elif hasattr(type(value), "__dlpack__") and self._names & _CONVERSIONS:
            self.doubt = f"it may read the elements of a {type(value).__name__}"
        elif isinstance(value, pathlib.Path) and self._names & _FILE_METHODS:
            self.doubt = f"it may read {value}"

    def _special_methods(self, value: Any) -> set[str]:
        """The methods that Python or PyTorch may call without the code naming them."""
        found = {
            name
            for kind in _own_classes(value)
            for name, method in vars(kind).items()
            if (name.startswith("__") or name == "forward") and _is_code(method)
        }
        if not self._formats and self._names.isdisjoint(("str", "repr", "format")):
            found -= _TEXT_METHODS
        if not isinstance(value, type):
            found -= _LIFE_METHODS
        return found - _IDLE_METHODS

    def _definitions(self, value: Any, names: Sequence[str], skip: bool = False) -> None:
        for kind in _own_classes(value)[skip:]:
            space = self.reads.attribute(self.reads.constant(kind), "__dict__", check="nothing")
            self._pending += [self.reads.entry(space, n) for n in names if n in space.value]

    def _whole(self, read: Read) -> None:
        value, reads = read.value, self.reads
        if hasattr(value, "__dict__") and not isinstance(value, type):
            self._pending.append(reads.apply(read, _public_attributes))
        for kind in _own_classes(value):
            if self._known is None:
                self._pending.append(reads.apply(reads.constant(kind), _public_attributes))
            for name, member in vars(kind).items():
                if type(member) is types.MemberDescriptorType and not isinstance(value, type):
                    self._pending.append(reads.attribute(read, name))

    # Values

    def _escape(self, read: Read) -> None:
        value, reads = read.value, self.reads
        if read.check == "content" or value is MISSING or id(value) in self._escaped:
            return
        self._escaped.add(id(value))
        kind = type(value)
        if self._known is not None and issubclass(kind, type | types.ModuleType):
            return
        if kind is types.FunctionType and not is_library(value):
            self._function(read, {})
            self._open.append(_Open(read))
        elif kind is types.MethodType or _is_builtin_method(value):
            self._method(read)
        elif parts := next((_PARTS[base] for base in kind.__mro__ if base in _PARTS), None):
            self._pending += [reads.attribute(read, name) for name in parts]
        elif value is os.environ:
            reads.apply(read, _environment, check="equality")
        elif is_own_object(value):
            self._own_object(read)
        elif is_flat(value):
            reads.content(read)
        elif isinstance(value, Mapping | Sequence | set | frozenset | np.ndarray) and (
            not is_ours(value)
        ):
            self._container(read)
        else:
            self._library_object(read)

    def _container(self, read: Read) -> None:
        if type(read.value) not in (list, tuple):
            read = self.reads.apply(read, entries)
        if is_flat(read.value):
            self.reads.content(read)
        elif self.reads.apply(read, len, check="equality").value > MAX_READS:
            self.doubt = "it reaches too much data to watch"
        else:
            self._pending += [self.reads.item(read, n) for n in range(len(read.value))]

    def _own_object(self, read: Read) -> None:
        value = read.value
        self._open.append(each := _Open(read))
        if isinstance(value, (*_CONTAINERS, np.ndarray)):
            self._container(read)
        elif isinstance(value, int | float | str | bytes) and not isinstance(value, enum.Enum):
            self.reads.apply(read, _base_value)
        elif isinstance(value, Collection) and not isinstance(value, type):
            each.is_whole = True
            self._whole(read)

    def _method(self, read: Read) -> None:
        owner = self.reads.attribute(read, "__self__")
        self._pending.append(owner)
        value = owner.value
        if type(read.value) is types.MethodType:
            self._pending.append(function := self.reads.attribute(read, "__func__"))
            if not is_library(function.value) or is_ours(function.value):
                return
            # What it reads of its object is watched, or else doubted below.
            self._pending.pop()
        name = self.reads.attribute(read, "__name__").value
        if is_own_object(value):
            self.reflects |= not isinstance(value, _CONTAINERS)
        elif isinstance(value, type):
            return
        elif hasattr(type(value), "__dlpack__"):
            self._names.add(name)
            if name.endswith("_") and not name.endswith("__"):
                self._stream(value)
        elif not (_is_value(value) or isinstance(value, Collection | contextvars.ContextVar)):
            if not is_ours(value) and not libraries.is_inert(value):
                self._stream(value)
        elif isinstance(value, pathlib.Path):
            self._names.add(name)

    def _library_object(self, read: Read) -> None:
        value, reads = read.value, self.reads
        if "__wrapped__" in getattr(value, "__dict__", ()):
            self._pending.append(reads.attribute(read, "__wrapped__"))
            if "registry" in vars(value):
                self._pending.append(reads.attribute(read, "registry"))
            if not libraries.is_pure(value):
                self.doubt = f"it calls `{libraries.full_name(value)}`"
            return
        if isinstance(value, Layout):
            self._pending.append(reads.apply(read, _public_attributes))
            return
        reads.pin(read, by="value" if _is_value(value) else "identity")
        if is_ours(value) or libraries.is_inert(value):
            return
        if isinstance(value, contextvars.ContextVar):
            self._pending.append(reads.apply(read, _context_value))
        elif isinstance(value, weakref.ref):
            self._pending.append(reads.call(read, ()))
        elif isinstance(value, Iterator):
            self._stream(value)
            if not self._is_guard:
                self._pending += map(reads.constant, _sources(value))
        elif callable(value):
            self.reflects |= libraries.reflects(value) or libraries.reflects(type(value))
            if libraries.draws(value):
                self._stream(value)
            elif value is os.getenv:
                self._pending.append(reads.constant(os.environ))
            elif not libraries.is_pure(value):
                self.doubt = f"it calls `{libraries.full_name(value)}`"
        else:
            if hasattr(type(value), "__dlpack__"):
                reads.apply(read, _version)
            self._open.append(_Open(read))

    def _stream(self, value: Any) -> None:
        self.doubt = f"it draws from a {type(value).__name__}"
        self.streams.append(value)


def _own_classes(value: Any) -> list[type]:
    kinds = (*value.__mro__, *type.mro(type(value))[:-2]) if isinstance(value, type) else None
    return [kind for kind in kinds or type(value).__mro__ if not is_library(kind)]


def _is_code(value: Any) -> bool:
    return hasattr(type(value), "__get__") and not inspect.isdatadescriptor(value)


def _sources(iterator: Any) -> list[Any]:
    """The iterators that an iterator draws from, and the code that it runs."""
    held = gc.get_referents(iterator)
    held += gc.get_referents(*(each for each in held if type(each) in (tuple, types.FrameType)))
    found = [each for each in held if isinstance(each, Iterator)]
    if not isinstance(iterator, types.GeneratorType):
        return found + [each for each in held if callable(each) and not isinstance(each, type)]
    if (frame := iterator.gi_frame) is None:
        return found
    cells = tuple(types.CellType() for _ in frame.f_code.co_freevars)
    function = types.FunctionType(frame.f_code, frame.f_globals, closure=cells)
    return found if is_library(function) else [*found, function, *frame.f_locals.values()]


def _is_builtin_method(value: Any) -> bool:
    if type(value) not in (types.BuiltinMethodType, types.MethodWrapperType):
        return False
    return not isinstance(value.__self__, types.ModuleType | types.NoneType)


def _is_value(value: Any) -> bool:
    """Whether a library's object is like a number: it cannot change, and has equals."""
    kind: Any = type(value)
    has_equals = kind.__eq__ is not object.__eq__ and kind.__hash__ is not None
    return (
        has_equals
        and not hasattr(kind, "__dlpack__")
        and not issubclass(kind, weakref.ref | Operators)
    )


def _public_attributes(owner: Any) -> dict[str, Any]:
    return {
        name: value for name, value in vars(owner).items() if not name.startswith(("__", "_abc"))
    }


def _environment(environment: Any) -> dict[bytes, bytes]:
    # Going through the mapping would decode every entry, which takes 50 times as long.
    return dict(environment._data)


def _context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _base_value(value: Any) -> str:
    return next(k for k in (int, float, str, bytes) if isinstance(value, k)).__repr__(value)


def _version(array: Any) -> int | None:
    """How often PyTorch has written a tensor in place, if it counts."""
    is_counted = hasattr(array, "is_inference") and not array.is_inference()
    return array._version if is_counted else None
