"""Launches the calls of one geometry on one GPU, reusing all that earlier ones prepared."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeVar

from tilewright.runtime import driver
from tilewright.runtime.binding import Bound, passed_params, require_given, used_names
from tilewright.runtime.driver import Device
from tilewright.runtime.frameworks import NUMPY
from tilewright.runtime.gpu import Packed, Packer
from tilewright.runtime.launches import launches
from tilewright.runtime.selection import Selector

_Value = TypeVar("_Value")
_REMEMBERED = 1024


def remember(table: dict[Any, _Value], key: Hashable, value: _Value) -> _Value:
    """Adds to a table that is emptied when full, which needs no lock and no work on a hit."""
    if len(table) >= _REMEMBERED:
        table.clear()
    table[key] = value
    return value


class Plan:
    def __init__(self, selector: Selector, bound: Bound, device: Device) -> None:
        """The device's context must be current."""
        self.names = [*(param.name for param in passed_params(bound.program)), *bound.allocators]
        """Whose words a launch needs: the arguments', then those of the tensors allocated."""
        self.bound = bound
        self.written = selector.written
        self._device = device
        self._selector = selector
        self._inspector = selector.inspector(bound)
        self._packers: dict[Hashable, list[Packer]] = {}
        self._packed: dict[tuple[Any, ...], list[Packed]] = {}
        self._current_context = driver.api().cuCtxGetCurrent
        self._context = self._current_context()
        self._ordinal = device.ordinal
        # A framework built without CUDA has host arrays, and no streams to ask for.
        self._stream = (NUMPY if bound.device is None else bound.framework).stream_reader()
        sizes = ((name, bound.geometries[name].reach_bytes[1]) for name in bound.program.cleared)
        self._cleared = [(name, size) for name, size in sizes if size]

    def launch(self, words: tuple[Any, ...], stream: int | None = None) -> None:
        """Starts the kernels on the stream given, or else the current one.

        Every launch runs this, so it calls as little as it can.
        """
        if stream is None:
            stream = self._stream(self._ordinal)
        if is_pushed := self._current_context() != self._context:
            driver.call("cuCtxPushCurrent", self._device.context)
        try:
            for start, parameters, _ in self._packed.get(words) or self._pack(words):
                if status := start(stream, parameters, 0)[0]:
                    raise driver.failure(f"the launch of {self.bound.program.name}", status)
        finally:
            if is_pushed:
                driver.call("cuCtxPopCurrent")

    def _pack(self, key: tuple[Any, ...]) -> list[Packed]:
        words = dict(zip(self.names, key, strict=True))
        verdict = self._inspector.judge(words)
        if verdict not in self._packers:
            bound = self.bound
            variant = self._selector.select(bound, self._device, words)
            require_given(bound.program, bound.absent, used_names(bound.program, variant.kernels))
            self._packers[verdict] = [
                Packer(launch, variant.assembly.cubin, bound, self._device, words)
                for launch in launches(bound, variant)
            ]
        steps = [_clearing(words[name], size) for name, size in self._cleared]
        steps += [each.pack(words) for each in self._packers[verdict]]
        return remember(self._packed, key, steps)


def _clearing(address: int, size_bytes: int) -> Packed:
    clear = driver.api().cuMemsetD8Async
    return Packed(lambda stream, *_: clear(address, 0, size_bytes, stream), 0, None)


def as_result(outputs: list[Any]) -> Any:
    """As in TileLang: nothing, the one output, or a list of several."""
    return outputs[0] if len(outputs) == 1 else outputs or None
