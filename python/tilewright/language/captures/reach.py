"""Follows the paths in code through live objects, to all that the code can read.

A path from a global, a closure variable or an argument is followed exactly. The value at its end
*escapes*: it may go anywhere. So an escaped function is followed in turn, an escaped container is
read whole, and each path whose root is not known is tried on every escaped object. None of the
author's functions or properties is run.
"""

from __future__ import annotations

import builtins
import contextvars
import enum
import importlib.util
import os
import pathlib
import sys
import types
import weakref
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..buffers import Buffer
from ..layouts import Layout
from ..scalars import Scalar
from ..walker.source import find_source
from . import libraries, objects, pytorch
from .attributes import descriptor, fallback, may_have, own_classes, unnamed_methods
from .bytecode import Step, summarize
from .caches import CachedResults
from .libraries import is_library, is_ours
from .names import reads_level, unwatchable
from .reads import MISSING, RECORDS, Check, Read, Reads, entries, is_flat, is_own_object
from .syntax import hidden_paths

MAX_FUNCTIONS = 400
MAX_READS = 20_000

_CONTAINERS = (list, tuple, dict, set, frozenset, deque, bytearray)
_SINKS = frozenset(("append", "appendleft", "extend", "insert", "add", "update", "clear"))
"""The methods of containers that tell nothing of what is in them."""

Steps = tuple[Step, ...]


@dataclass
class _Open:
    """An escaped object, and how many of the paths with unknown roots were tried on it."""

    read: Read
    tried: int = 0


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
        self.caches: list[Any] = []
        """The functions whose results `functools` keeps."""
        self.tensors: list[Read] = []
        """PyTorch's tensors and layers that escape. No read covers their elements."""
        self.used: list[Any] = []
        """The objects of libraries whose methods it may call."""
        self.functions = 0
        self.set_attributes: set[str] = set()
        self.set_globals: list[tuple[dict[str, Any], str]] = []
        self.set_cells: list[tuple[types.CellType, str]] = []
        self._formats = False
        self._namespaces = 0
        self._names: set[str] = set()
        self._loose: dict[Steps, None] = {}
        self._escaped: dict[int, Read | None] = dict.fromkeys(self._known or ())
        self._pending: list[Read] = []
        self._open: list[_Open] = []
        self._opaque: list[Read] = []
        """Escaped objects on which no path is tried."""

    def add(self, read: Read, arguments: Mapping[str, Read] | None = None) -> None:
        """`arguments` are some of those that a function is called with, by name."""
        is_function = type(read.value) is types.FunctionType
        if arguments and is_function and "__wrapped__" not in vars(read.value):
            code = read.value.__code__
            named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            self._function(read, {name: arguments[name] for name in named if name in arguments})
            self._pending += [each for name, each in arguments.items() if name not in named]
        else:
            self._pending += [read, *(arguments or {}).values()]

    def close(self) -> None:
        """Follows all that was added, until nothing is new."""
        count = -1
        while count < (count := len(self._loose) + len(self._escaped) + len(self.reads.all)):
            for each in self._open:
                self._attempt(self._try_paths, each)
            while self._pending:
                if self.functions > MAX_FUNCTIONS or len(self.reads.all) > MAX_READS:
                    self.doubt = "it reaches too much code or data to watch"
                    return
                self._attempt(self._escape, self._pending.pop())
        for read in self._opaque:
            self._attempt(self._try_names, read)

    def add_layers(self) -> None:
        """Adds all that PyTorch's own code may read if the layers that were reached are called."""
        for read in self.tensors:
            if pytorch.is_layer(read.value):
                self._pending.append(self.reads.apply(read, pytorch.members))
                if is_library(type(read.value).forward):
                    self._pending.append(self.reads.apply(read, pytorch.settings))
                self.close()

    def _attempt(self, look: Callable[[Any], None], at: Read | _Open) -> None:
        try:
            look(at)
        except Exception as error:
            self.doubt = f"it reaches an object that cannot be looked into ({error!r})"

    def values(self) -> list[Any]:
        """Those that were reached, each once."""
        found = {id(read.value): read.value for read in self.reads.all if read.check != "content"}
        hidden = self.reads.namespaces.union(self._known or ())
        return [value for key, value in found.items() if key not in hidden]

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
        for name in ("__defaults__", "__kwdefaults__"):
            check: Check | None = None if getattr(function, name) else "identity"
            self._pending.append(reads.attribute(read, name, check))
        if read.check != "nothing":
            reads.attribute(read, "__globals__", check="identity")
        summary, cells = summarize(function.__code__), function.__code__.co_freevars
        for name, cell in zip(cells, function.__closure__ or (), strict=True):
            if name in summary.set_variables:
                self.set_cells.append((cell, name))
        self.set_globals += [(function.__globals__, name) for name in summary.set_globals]
        self.set_attributes |= summary.set_attributes
        self._formats |= summary.formats
        self.probes |= summary.probes
        self.reflects |= summary.reflects
        paths = [(path, True) for path in summary.paths]
        if source := find_source(function):
            paths += hidden_paths(source.node).items()
        for (scope, root, steps), may_call in paths:
            if steps and steps[-1].kind == "count":
                # A counter flows only into itself, so a guard need not look at it.
                if self._is_guard and len(steps) == 1:
                    continue
                steps = (*steps[:-2], Step("test")) if self._is_guard else steps[:-1]
            start = None
            if scope == "module":
                self._import(root, function.__globals__)
            elif scope == "global" and root.isidentifier():  # pytest adds others, for `assert`.
                self._names.add(root)
                start = self._global(reads.namespace(function.__globals__), root)
            elif scope == "variable" and root in cells:
                start = reads.variable(read, cells.index(root))
            elif scope == "variable":
                start = arguments.get(root)
            if start is not None:
                self._follow(start, steps, may_call)
            if scope != "global" and (start is None or root in summary.set_variables):
                self._add_loose(steps)

    def _global(self, space: Read, name: str) -> Read:
        read = self.reads.entry(space, name)
        if read.value is not MISSING:
            return read
        value = vars(builtins).get(name, MISSING)
        if callable(value) and is_library(value):
            return self.reads.constant(value)
        return self.reads.entry(self.reads.namespace(vars(builtins)), name)

    def _import(self, module: str, space: dict[str, Any]) -> None:
        if module.startswith(".") and not space.get("__package__"):
            return
        name = importlib.util.resolve_name(module, space.get("__package__"))
        modules = self.reads.namespace(sys.modules)
        self._pending += [self.reads.entry(modules, n) for n in (name, name.partition(".")[0])]

    def _add_loose(self, steps: Steps) -> None:
        while steps and steps[0].kind != "attribute":
            steps = steps[1:]
        if steps:
            self._loose[steps] = None
            self._names.update(step.key for step in steps if step.kind == "attribute")
            self.reflects |= not self._names.isdisjoint(("__dict__", "format", "format_map"))

    # Paths

    def _follow(self, read: Read, steps: Steps, may_call: bool = True) -> None:
        for number, step in enumerate(steps):
            value = read.value
            if step.kind == "test":
                return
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
            if step.key in pytorch.VIEWS and pytorch.is_tensor(value):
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
            if is_own or may_have(value, steps[0].key):
                self._try_path(read, steps)
        formats = self._formats or not self._names.isdisjoint(("str", "repr", "format"))
        if is_own and self._known is None:
            unnamed = unnamed_methods(value, formats, self.set_attributes)
            self._definitions(value, sorted(unnamed))
            if isinstance(value, types.ModuleType):
                self._pending.append(self.reads.attribute(read, "__getattr__"))
        # A namespace is printed, and compared with another, by code that is not followed.
        is_shown = is_own and is_library(value) and (formats or self._namespaces > 1)
        is_layer = pytorch.is_layer(value)
        is_shown |= is_layer and is_library(value) and not self._names.isdisjoint(("str", "repr"))
        if (is_own or is_layer) and (self.reflects or is_shown):
            self._whole(read)
        if is_layer and (self._names & pytorch.LISTINGS or objects.hides_content(value)):
            self._pending.append(self.reads.apply(read, pytorch.members))
        self._try_names(read)

    def _try_names(self, read: Read) -> None:
        if what := unwatchable(read.value, self._names):
            self.doubt = f"it may read {what}"
        elif reads_level(read.value, self._names):
            self.reads.apply(read, objects.log_levels)

    def _try_path(self, read: Read, steps: Steps) -> None:
        value, name = read.value, steps[0].key
        first = None if name in vars(object) else self._step(read, steps[0], is_exact=False)
        if first is not None:
            self._follow(first, steps[1:])
        else:
            self._add_loose(steps[1:])
            if is_own_object(value) and hasattr(value, "__dict__"):
                # Where a `cached_property` keeps its value.
                space = self.reads.attributes(read)
                self._pending.append(self.reads.entry(space, name))
        # `super()` reaches the definitions that another hides.
        self._definitions(value, [name])

    def _definitions(self, value: Any, names: Sequence[str]) -> None:
        for kind in own_classes(value):
            space = self.reads.attributes(self.reads.constant(kind))
            self._pending += [self.reads.entry(space, n) for n in names if n in space.value]

    def _whole(self, read: Read) -> None:
        value, reads = read.value, self.reads
        if hasattr(value, "__dict__") and not isinstance(value, type):
            self._pending.append(reads.apply(read, objects.public_attributes))
        for kind in own_classes(value):
            if self._known is None:
                self._pending.append(reads.apply(reads.constant(kind), objects.public_attributes))
            for name, member in vars(kind).items():
                if type(member) is types.MemberDescriptorType and not isinstance(value, type):
                    self._pending.append(reads.attribute(read, name))

    # Values

    def _escape(self, read: Read) -> None:
        value, reads = read.value, self.reads
        if read.check == "content" or value is MISSING or value is None:
            return
        if id(value) in self._escaped:
            if self._escaped[id(value)] is not read:
                reads.pin(read, by="identity")
            return
        self._escaped[id(value)] = read
        kind = type(value)
        self._namespaces += (value if kind is type else kind) in RECORDS
        if self._known is not None and issubclass(kind, type | types.ModuleType):
            return
        if kind is types.FunctionType and not is_library(value):
            self._function(read, {})
            self._open.append(_Open(read))
        elif kind is types.MethodType or objects.is_builtin_method(value):
            self._method(read)
        elif parts := objects.parts(value):
            self._pending += [reads.attribute(read, name) for name in parts]
        elif value is os.environ:
            reads.apply(read, objects.environment, check="equality")
        elif is_own_object(value):
            self._own_object(read)
        elif is_flat(value):
            reads.content(read)
        elif isinstance(value, Mapping | Sequence | set | frozenset | np.ndarray) and (
            isinstance(value, tuple) or not is_ours(value)
        ):
            self._container(read)
        else:
            self._library_object(read)

    def _container(self, read: Read) -> None:
        if isinstance(read.value, defaultdict):
            self._pending.append(self.reads.attribute(read, "default_factory"))
        if not self._is_guard and isinstance(read.value, UserDict | UserList | ChainMap):
            self._whole(read)
        if type(read.value) not in (list, tuple):
            read = self.reads.apply(read, entries)
        if is_flat(read.value):
            self.reads.content(read)
        elif self.reads.apply(read, len, check="equality").value > MAX_READS:
            self.doubt = "it reaches too much data to watch"
        else:
            self._pending += [
                self.reads.item(read, number)
                for number, item in enumerate(read.value)
                if self._is_guard or not isinstance(item, Scalar | Buffer | int | float)
            ]

    def _own_object(self, read: Read) -> None:
        value = read.value
        self._open.append(_Open(read))
        if pytorch.is_layer(value):
            self.tensors.append(read)
        if isinstance(value, (*_CONTAINERS, np.ndarray)):
            self._container(read)
        elif isinstance(value, int | float | str | bytes) and not isinstance(value, enum.Enum):
            self.reads.apply(read, objects.base_value)
        elif hasattr(type(value), "__dlpack__"):
            self.reads.pin(read, by="identity")
            self._array(read)
        elif isinstance(value, Collection) and not isinstance(value, type):
            self._whole(read)

    def _method(self, read: Read) -> None:
        owner = self.reads.attribute(read, "__self__")
        self._pending.append(owner)
        value = owner.value
        if type(read.value) is types.MethodType:
            function = self.reads.attribute(read, "__func__")
            if not is_library(function.value) or is_ours(function.value):
                self._pending.append(function)
                return
        name = self.reads.attribute(read, "__name__").value
        if name == "__subclasses__":
            self.doubt = f"it lists the subclasses of `{value.__name__}`"
        elif pytorch.is_layer(value):
            self._names.add(name)
            self.reflects |= name not in pytorch.LISTINGS
        elif is_own_object(value):
            self.reflects |= not isinstance(value, _CONTAINERS)
        elif isinstance(value, type):
            return
        elif hasattr(type(value), "__dlpack__"):
            self._names.add(name)
            # A write through `.data` shows only in a copy of the memory.
            writes = name.endswith("_") and not name.endswith("__") and pytorch.is_tensor(value)
            if writes and pytorch.memory(value) is None:
                self._stream(value)
        elif not (
            objects.is_value(value) or isinstance(value, Collection | contextvars.ContextVar)
        ):
            if is_ours(value) or libraries.is_inert(value):
                self._names.add(name)
            elif libraries.changes_unseen(value, read.value):
                self._stream(value)
            else:
                self.doubt = f"it calls `{type(value).__name__}.{name}`"
                self.used.append(value)
        elif isinstance(value, pathlib.Path):
            self._names.add(name)

    def _library_object(self, read: Read) -> None:
        value, reads = read.value, self.reads
        if "__wrapped__" in getattr(value, "__dict__", ()):
            if is_ours(value):
                reads.pin(read, by="identity")
                self._pending.append(reads.constant(value.__wrapped__))
                return
            self._pending.append(reads.attribute(read, "__wrapped__"))
            if type(value) is libraries.CACHED:
                self.caches.append(value)
                self._pending.append(reads.apply(read, CachedResults()))
            if "registry" in vars(value):
                self._pending.append(reads.attribute(read, "registry"))
            if not libraries.is_pure(value):
                self.doubt = f"it calls `{libraries.full_name(value)}`"
            return
        if isinstance(value, Layout):
            self._pending.append(reads.apply(read, objects.public_attributes))
            return
        reads.pin(read, by="value" if objects.is_value(value) else "identity")
        if is_ours(value):
            return
        if libraries.is_inert(value):
            self._opaque.append(read)
        elif pytorch.is_layer(value):
            self.tensors.append(read)
            self._open.append(_Open(read))
        elif isinstance(value, contextvars.ContextVar):
            self._pending.append(reads.apply(read, objects.context_value))
        elif isinstance(value, weakref.ref):
            self._pending.append(reads.call(read, ()))
        elif isinstance(value, Iterator):
            self._stream(value)
            if not self._is_guard:
                self._pending += map(reads.constant, objects.sources(value))
        elif callable(value):
            self._library_function(read)
        else:
            if hasattr(type(value), "__dlpack__"):
                self._array(read)
            elif objects.hides_content(value):
                self.doubt = f"it may read what a {type(value).__name__} holds"
            self._open.append(_Open(read))

    def _library_function(self, read: Read) -> None:
        value = read.value
        self.reflects |= libraries.reflects(value) or libraries.reflects(type(value))
        if libraries.draws(value):
            self._stream(value)
        elif value is os.getenv:
            self._pending.append(self.reads.constant(os.environ))
        elif libraries.is_setting(value):
            # Its arguments are not known. Only those of autocast choose among settings.
            for arguments in (("cpu",), ("cuda",)) if "autocast" in value.__name__ else ((),):
                self._setting(read, arguments)
        elif isinstance(value, type) and issubclass(value, pathlib.PurePath):
            self._opaque.append(read)
        elif not libraries.is_pure(value):
            self.doubt = f"it calls `{libraries.full_name(value)}`"
        elif libraries.takes_default_dtype(value):
            self.reads.apply(self.reads.constant(None), pytorch.default_dtype)
        if not isinstance(value, type | types.FunctionType) and hasattr(value, "__dict__"):
            self._open.append(_Open(read))

    def _setting(self, function: Read, arguments: tuple[str, ...]) -> None:
        if (result := self._step(function, Step("call", arguments), is_exact=True)) is None:
            self.doubt = f"it calls `{libraries.full_name(function.value)}`"
        else:
            self._pending.append(result)

    def _array(self, read: Read) -> None:
        if pytorch.is_tensor(read.value):
            self.tensors.append(read)
            self.reads.apply(read, pytorch.layout, check="equality")

    def _stream(self, value: Any) -> None:
        self.doubt = f"it draws from a {type(value).__name__}"
        self.streams.append(value)
