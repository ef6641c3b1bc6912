"""The state of one program's CUDA, and the table of the functions that it may call."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tilewright.sim.report import Dim3
from tilewright.standins.card import Card, card
from tilewright.standins.cuda.errors import Code, Failure, invalid
from tilewright.standins.cuda.process import Local, Process

if TYPE_CHECKING:
    from tilewright.standins.cuda.heap import Heap
    from tilewright.standins.cuda.modules import Module

Int = int
"""An argument of 32 bits. A plain `int` is a pointer, a size or a handle."""

T = TypeVar("T")
Function = Callable[..., int | None]
"""Takes the session and the arguments. It returns nothing on success, unless it has a result."""

FUNCTIONS: dict[str, Function] = {}
# Above the streams that have fixed numbers, and no address in a program.
_FIRST_HANDLE = 0x1F00_0000_0000
_FIRST_ARCHITECTURE = 80


class Session:
    def __init__(self, process: Process, heap: Heap) -> None:
        self.process, self.heap = process, heap
        self.thread = 0
        # The next wait for the GPU fails too, which is where programs look for a kernel's errors.
        self.has_failed_launch = False
        self.last_errors: dict[int, Code] = {}
        self.pending: dict[int, BaseException] = {}
        # What handles stand for. The addresses of a program's kernels and variables are handles.
        self.objects: dict[int, object] = {}
        self.binaries: dict[int, Module] = {}
        self.registrations_seen = 0
        self.last_stream: object = None
        self.limits: dict[int, int] = {}
        self._handles = itertools.count(_FIRST_HANDLE, 16)
        self._strings: dict[str, int] = {}

    @functools.cached_property
    def card(self) -> Card:
        """The one that was named, or else the default, unless the kernels are all for another."""
        found, others = card(), []
        if os.environ.get("TILEWRIGHT_TARGET") or isinstance(self.process, Local):
            return found
        units = (unit for module in self.binaries.values() for unit in module.read())
        for entry in itertools.chain.from_iterable(units):
            if entry.is_ptx and entry.runs_on(found.capability):
                return found
            others += [entry.architecture] * (entry.architecture >= _FIRST_ARCHITECTURE)
        if others:
            os.environ["TILEWRIGHT_TARGET"] = f"sm_{min(others)}"
        return card()

    def new_handle(self, thing: object) -> int:
        handle = next(self._handles)
        self.objects[handle] = thing
        return handle

    def the(self, kind: type[T], handle: int) -> T:
        if not isinstance(thing := self.objects.get(handle), kind):
            raise invalid(f"{handle:#x} is no {kind.__name__.lower()}", Code.INVALID_HANDLE)
        return thing

    def string(self, text: str) -> int:
        """Its address in the program, for good."""
        if text not in self._strings:
            data = text.encode() + b"\0"
            self._strings[text] = self.process.map(len(data))
            self.process.put(self._strings[text], f"{len(data)}s", data)
        return self._strings[text]

    def raise_pending(self) -> None:
        if error := self.pending.pop(threading.get_ident(), None):
            raise error


def api(*names: str) -> Callable[[Function], Function]:
    """Names the CUDA functions that one stands for. It may leave out their last parameters."""

    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def has_no_effect(names: str) -> None:
    """For hints, and for what means nothing where all work is done in order and at once."""
    api(*names.split())(lambda session: None)


def answers(names: str, layout: str, *values: float, position: int = 0) -> None:
    """For functions that only store a constant where the parameter at `position` points."""

    @api(*names.split())
    def answer(session: Session, first: int, second: int, third: int) -> None:
        session.process.put((first, second, third)[position], layout, *values)


@functools.cache
def find(name: str) -> Function | None:
    """Later versions of a function add parameters at the end, unless they are listed."""
    name = re.sub(r"_pt(sz|ds)$", "", name)
    return FUNCTIONS.get(name) or FUNCTIONS.get(re.sub(r"_v\d$", "", name))


def arguments(function: Function, words: Sequence[int]) -> list[Any]:
    rest = iter(words)
    return [read(rest) for read in _readers(function)]


def _int(words: Iterator[int]) -> int:
    return (next(words) + (1 << 31)) % (1 << 32) - (1 << 31)


def _dim3(words: Iterator[int]) -> Dim3:
    y, x = divmod(next(words), 1 << 32)
    return x, y, next(words) % (1 << 32)


@functools.cache
def _readers(function: Function) -> list[Callable[[Iterator[int]], object]]:
    readers: dict[str, Callable[[Iterator[int]], object]] = {"Int": _int, "Dim3": _dim3}
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return [readers.get(parameter.annotation, next) for parameter in parameters]


def check_device(device: int) -> None:
    if device:
        raise Failure(Code.INVALID_DEVICE)
