"""Writes a recording as the description that the native launcher reads. `launcher/Route.h` has
the other side."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tilewright.runtime import _launcher, dlpack
from tilewright.runtime.launches import Map, Number, Pointer, Scalar, Workspace
from tilewright.runtime.placeholders import Clearing, Launching, Placeholder, Recording
from tilewright.runtime.views import Fresh, Geometry
from tilewright.symbolic import SymInt, maximum, select
from tilewright_ir.targets import VECTOR_BYTES

_OPERATORS = {name: number for number, name in enumerate(_launcher.OPERATORS)}
_OF_NUMBERS = ("resident", "workspace")
"""The operators whose operands are no registers."""
_ALIGNMENT_BYTES = 256
_CONTAINERS = {type(None): 0, Placeholder: 1, list: 2, tuple: 3}
_MAP_ELEMENTS = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
"""The driver's numbers for the types that a reducing copy must know."""
_UNSIGNED_ELEMENTS = {1: 0, 2: 1, 4: 2, 8: 4}
"""By their bytes. All other types move as these."""


class Function(NamedTuple):
    """A kernel, as the launcher loads it."""

    cubin: bytes
    symbol: str
    threads: int
    shared_bytes: int
    cluster: int
    streams: bool


def words(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}q", *numbers)


def counted(items: Iterable[bytes]) -> bytes:
    parts = list(items)
    return words(len(parts)) + b"".join(parts)


def numbering(table: dict[Any, int]) -> Callable[[Any], int]:
    return lambda item: table.setdefault(item, len(table))


def native(functions: Iterable[Function]) -> list[_launcher.Function]:
    return list(map(_loadable, functions))


@functools.cache
def _loadable(function: Function) -> _launcher.Function:
    return _launcher.Function(_binary(function.cubin), *function[1:])


_binary = functools.cache(_launcher.Binary)


class _Code:
    """Instructions, each after those that it uses."""

    def __init__(self, variables: Sequence[SymInt]) -> None:
        self._registers: dict[Any, int] = {(id(x),): n for n, x in enumerate(variables)}
        self._instructions: list[bytes] = []

    def register(self, value: Any) -> int:
        key = (id(value),) if type(value) is SymInt else int(value)
        if key not in self._registers:
            if type(value) is not SymInt:
                self._add("constant", 0, (value + 2**63) % 2**64 - 2**63)
            elif value.kind in _OF_NUMBERS:
                self._add(value.kind, *value.operands)
            else:
                self._add(value.kind, *map(self.register, value.operands))
            self._registers[key] = len(self._registers)
        return self._registers[key]

    def listed(self, values: Iterable[Any]) -> bytes:
        return counted(words(self.register(value)) for value in values)

    def given(self, value: SymInt) -> SymInt:
        """Notes that the caller fills the next register."""
        self._registers[id(value),] = len(self._registers)
        return value

    def guard(self, value: SymInt, reason: int) -> None:
        self._add("guard", self.register(value), value.hint, reason)

    def taken(self) -> bytes:
        """Those since the last time."""
        instructions, self._instructions = self._instructions, []
        return counted(instructions)

    def _add(self, kind: str, a: int = 0, b: int = 0, c: int = 0) -> None:
        self._instructions.append(words(_OPERATORS[kind], a, b, c))


def guards_of(recording: Recording) -> bytes:
    """The description of a route that ends in Python."""
    return _guarded(recording, lambda reason: 0).taken()


def _guarded(recording: Recording, reasons: Callable[[str], int]) -> _Code:
    code = _Code(recording.symbols.variables)
    for value, reason in recording.symbols.guards:
        code.guard(value, reasons(reason))
    return code


def describe(
    recording: Recording,
    functions: Callable[[Function], int],
    reasons: Callable[[str], int] = lambda reason: 0,
) -> bytes:
    """Of one that has no obstacle. The two functions give the numbers of what it refers to."""
    symbols, results = recording.symbols, recording.results
    code, guards = _guarded(recording, reasons), len(symbols.guards)
    outputs = {x.address.number: x for x in results if isinstance(x.address, Fresh)}
    offsets, scratch_bytes = {}, 0
    for number, each in enumerate(recording.allocations):
        if number not in outputs:
            offsets[number] = scratch_bytes
            scratch_bytes += _padded(each.geometry.size * each.geometry.dtype.itemsize)
    head = counted(words(dlpack.TYPES[x.dtype]) + code.listed(x.shape) for x in outputs.values())
    head += words(code.register(scratch_bytes))
    guarded = code.taken()

    addresses = {n: code.given(symbols.node("output", (n,))) for n in outputs}
    scratch = code.given(symbols.node("scratch", ()))
    addresses |= {number: scratch + offset for number, offset in offsets.items()}

    def placed(address: Any) -> Any:
        return addresses[address.number] if isinstance(address, Fresh) else address

    def numbered(result: Placeholder) -> int:
        if isinstance(result.address, Fresh):
            return list(outputs).index(result.address.number)
        return -1 - recording.arguments.index(result)

    written = set(map(id, recording.written))
    head += counted(words(n) for n, x in enumerate(recording.arguments) if id(x.address) in written)
    head += words(_CONTAINERS[type(recording.result)])
    head += counted(words(numbered(result)) for result in results)
    steps = counted(
        words(-1, code.register(placed(step.address)), code.register(step.size_bytes))
        if isinstance(step, Clearing)
        else words(functions(_function(step))) + _launch(recording, index, step, code, placed)
        for index, step in enumerate(recording.steps)
    )
    assert len(symbols.guards) == guards, "what follows the guards must not branch"
    return guarded + head + code.taken() + steps


def _function(step: Launching) -> Function:
    info, cubin = step.launch.info, step.variant.assembly.cubin
    streams = bool(info.streaming_bytes)
    return Function(cubin, info.symbol, info.threads, info.shared_bytes, info.cluster, streams)


def _launch(
    recording: Recording, index: int, step: Launching, code: _Code, placed: Callable[[Any], Any]
) -> bytes:
    launch, node = step.launch, recording.symbols.node
    resident, workspaces = node("resident", (index,)), dict[str, Any]()
    for is_zeroed in (True, False):
        own = [x for x in launch.values if isinstance(x, Workspace) and x.is_zeroed == is_zeroed]
        sizes = [_padded(each.size_bytes) for each in own]
        start = node("workspace", (is_zeroed, sum(sizes)))
        workspaces |= {each.name: start + sum(sizes[:n]) for n, each in enumerate(own)}

    def word(value: Pointer | Map | Scalar | Workspace | Number) -> Any:
        if isinstance(value, Number):
            return value.value
        if isinstance(value, Workspace):
            return workspaces[value.name]
        found = step.words[value.name]
        return int.from_bytes(found, "little") if isinstance(found, bytes) else placed(found)

    shared_bytes = launch.shared_bytes(resident, node("sm_count", ()), node("shared_bytes", ()))
    return b"".join(
        (
            words(launch.is_cooperative, launch.info.dependent_launch),
            code.listed(launch.grid(resident)),
            words(code.register(shared_bytes)),
            code.listed(map(word, launch.values)),
            counted(
                words(number) + _tensor_map(value, step.geometries[value.name], code)
                for number, value in enumerate(launch.values)
                if isinstance(value, Map)
            ),
        )
    )


def _tensor_map(value: Map, tensor: Geometry, code: _Code) -> bytes:
    """The driver counts dimensions from the innermost."""
    seen = value.describes(tensor)
    element = _MAP_ELEMENTS.get(seen.dtype.name) or _UNSIGNED_ELEMENTS[seen.dtype.itemsize]
    # The driver checks even the strides that are never used.
    strides = [
        select(size > 1, step, maximum(step - step % VECTOR_BYTES, 0))
        for size, step in zip(seen.shape[:-1], seen.strides_bytes[:-1], strict=True)
    ]
    return b"".join(
        (
            words(element, value.swizzle_bytes),
            counted(map(words, reversed(value.box))),
            code.listed(reversed(seen.shape)),
            code.listed(reversed(strides)),
            words(code.register(seen.reach_bytes[1])),
        )
    )


def _padded(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _ALIGNMENT_BYTES
