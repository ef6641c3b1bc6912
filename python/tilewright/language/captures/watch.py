"""Keys for the present state of all that a function can read, cheap enough for every launch."""

from __future__ import annotations

import keyword
import logging
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..keys import frozen
from . import pytorch
from .reach import Reach
from .reads import MISSING, Read, is_fixed, is_own_object

MAX_GUARDS = 128

Guard = Callable[..., Hashable]
"""Gives the key, or None if the objects are no longer linked as they were when it was made."""

_FAILS = {
    "identity": "{0} is not {1}",
    "weak": "{0} is not {1}() or {0} is None",
    "equality": "type({0}) is not type({1}) or {0} != {1}",
    "type": "type({0}) is not {1}",
}


class Watch:
    """Watches a function, or any object that holds some."""

    def __init__(
        self,
        function: Any,
        summarize: Callable[[Any], Hashable] = frozen,
        despite_doubt: bool = False,
        is_traced: bool = False,
    ) -> None:
        """`summarize` gives the key of plain data that can change.

        With `despite_doubt`, a key covers what is known to be read, even if more may be.

        If the function `is_traced`, it runs only under `tracing`, which sees whether it computes
        with tensors. Otherwise the key has the versions of tensors and the settings of layers.
        """
        self._function, self._summarize = function, summarize
        self._despite_doubt, self._is_traced = despite_doubt, is_traced
        self._reaches_tensors = self._uses_elements = False
        self._guards: dict[tuple[str, ...], list[Guard]] = {}
        self.last: Guard = lambda: None
        """The latest guard for a call that passes no objects."""

    def key(self, objects: Mapping[str, Any] = types.MappingProxyType({})) -> Hashable:
        """Equal keys mean that the function reads equal values. None means that it may not.

        `objects` are those of its arguments that are not plain data.
        """
        names, values = tuple(objects), objects.values()
        guards = self._guards.get(names, [])
        for guard in guards:
            if (key := guard(*values)) is not None:
                break
        else:
            guard = self._new_guard(objects)
            if (key := guard(*values)) is None:
                return None
        if not guards or guard is not guards[0]:
            others = [other for other in guards if other is not guard]
            self._guards[names] = [guard, *others[: MAX_GUARDS - 1]]
        if not names:
            self.last = guard
        return key

    def tracing(self) -> AbstractContextManager[None]:
        is_unknown = self._reaches_tensors and not self._uses_elements
        return pytorch.on_element_use(self._distrust) if is_unknown else nullcontext()

    def _distrust(self) -> None:
        self._uses_elements, self._guards, self.last = True, {}, lambda: None

    def _new_guard(self, objects: Mapping[str, Any]) -> Guard:
        reach = Reach()
        arguments = {
            name: reach.reads.argument(number, value)
            for number, (name, value) in enumerate(objects.items())
        }
        reach.add(reach.reads.constant(self._function), arguments)
        reach.close()
        self._reaches_tensors |= bool(reach.tensors)
        if reach.tensors and self._uses_elements:
            reach.doubt = "it uses the elements of a tensor"
        if not self._is_traced:
            reach.add_layers()
            for read in reach.tensors:
                if pytorch.is_tensor(read.value):
                    reach.reads.apply(read, pytorch.version)
        if reach.doubt is None or self._despite_doubt:
            return _compiled(reach.reads.all, self._summarize)
        name = getattr(self._function, "__name__", "a function")
        logging.getLogger("tilewright").info("`%s` is traced at each call: %s", name, reach.doubt)
        return lambda *values: None


def _compiled(reads: Sequence[Read], summarize: Callable[[Any], Hashable]) -> Guard:
    """One function with no loops, which repeats the reads."""
    space: dict[str, Any] = {"MISSING": MISSING, "frozen": summarize, "token": object()}
    names = {read: f"v{number}" for number, read in enumerate(reads)}
    lines, parts = [], ["token"]

    def constant(value: Any) -> str:
        space[name := f"c{len(space)}"] = value
        return name

    for read in reads:
        name, value = names[read], read.value
        owner = read.owner and names[read.owner]
        if read.template == "{1}":
            names[read] = constant(value)
            continue
        if read.template.startswith("getattr") and value is not MISSING and _is_name(read.operand):
            lines.append(f"{name} = {owner}.{read.operand}")
        else:
            lines.append(f"{name} = {read.template.format(owner, constant(read.operand))}")
        if read.check == "content":
            quick = (
                f"{constant(summarize(value))} if {name} is {constant(value)} else "
                if is_fixed(value)
                else ""
            )
            parts.append(f"{quick}frozen({name})")
        elif read.check == "value":
            lines.append(f"if type({name}) is not {constant(type(value))}: return None")
            parts.append(name)
        elif read.first is not None:
            lines.append(f"if {name} is not {names[read.first]}: return None")
        elif read.check != "nothing":
            check, expected = _expectation(read)
            lines.append(f"if {_FAILS[check].format(name, constant(expected))}: return None")
    for group in _lookalikes(reads):
        identities = ", ".join(f"id({names[read]})" for read in group)
        lines.append(f"if len({{{identities}}}) < {len(group)}: return None")
    body = "\n  ".join([*lines, f"return ({', '.join(parts)},)"])
    exec(f"def guard(*arguments):\n try:\n  {body}\n except Exception:\n  return None", space)
    guard: Guard = space.pop("guard")
    return guard


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def _expectation(read: Read) -> tuple[str, Any]:
    if read.check == "type":
        return "type", type(read.value)
    is_array = hasattr(type(read.value), "__dlpack__")
    if read.check == "identity" and is_array and type(read.value).__weakrefoffset__:
        return "weak", weakref.ref(read.value)
    return read.check, read.value


def _lookalikes(reads: Sequence[Read]) -> list[list[Read]]:
    """Objects that only `is` may tell apart, so that they must stay apart."""
    groups = defaultdict(list)
    for read in reads:
        if read.check == "type" and type(read.value) is types.FunctionType:
            groups[id(read.value.__code__)].append(read)
        elif read.check == "type" and is_own_object(read.value):
            groups[id(type(read.value))].append(read)
    return [group for group in groups.values() if len(group) > 1]
