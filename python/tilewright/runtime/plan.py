"""Launches the calls of one geometry on one GPU, reusing all that earlier ones prepared."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from tilewright.errors import LaunchError
from tilewright.runtime import driver
from tilewright.runtime.binding import Bound, passed_params, require_given, used_names
from tilewright.runtime.driver import Device
from tilewright.runtime.gpu import Packed, Packer
from tilewright.runtime.launches import launches
from tilewright.runtime.selection import Selector
from tilewright.tables import remember


class Plan:
    def __init__(self, selector: Selector, bound: Bound, device: Device) -> None:
        """The device's context must be current."""
        self.names = [*(param.name for param in passed_params(bound.program)), *bound.allocators]
        """Whose words a launch needs: the arguments', then those of the tensors allocated."""
        self._places = list(enumerate(self.names))
        self.bound = bound
        self.written = selector.written
        self._device = device
        self._selector = selector
        self._inspector = selector.inspector(bound)
        self._packers: dict[Hashable, list[Packer]] = {}
        self.packed: dict[tuple[Any, ...], list[Packed]] = {}
        """By the words of a launch, then any others of the caller's, and last the stream."""
        self.context = driver.api().cuCtxGetCurrent()
        """What that query gives when a launch needs no change of context."""
        sizes = ((name, bound.geometries[name].reach_bytes[1]) for name in bound.program.cleared)
        self._cleared = [(name, size) for name, size in sizes if size]

    def launch(self, key: tuple[Any, ...]) -> None:
        if is_pushed := driver.api().cuCtxGetCurrent() != self.context:
            driver.call("cuCtxPushCurrent", self._device.context)
        try:
            for start, _ in self.packed.get(key) or self._pack(key):
                if status := start()[0]:
                    raise self.failure(status)
        finally:
            if is_pushed:
                driver.call("cuCtxPopCurrent")

    def failure(self, status: Any) -> LaunchError:
        return driver.failure(f"the launch of {self.bound.program.name}", status)

    def _pack(self, key: tuple[Any, ...]) -> list[Packed]:
        words, stream = {name: key[at] for at, name in self._places}, key[-1]
        verdict = self._inspector.judge(words)
        if (packers := self._packers.get(verdict)) is None:
            bound = self.bound
            variant = self._selector.select(bound, self._device, words)
            require_given(bound.program, bound.absent, used_names(bound.program, variant.kernels))
            packers = self._packers[verdict] = [
                Packer(launch, variant.assembly.cubin, bound, self._device, words)
                for launch in launches(bound, variant)
            ]
        steps = [each.pack(words, stream) for each in packers]
        for name, size_bytes in self._cleared:
            operands = words[name], 0, size_bytes, stream
            steps.insert(0, (functools.partial(driver.api().cuMemsetD8Async, *operands), None))
        return remember(self.packed, key, steps)


def as_result(outputs: list[Any]) -> Any:
    """As in TileLang: nothing, the one output, or a list of several."""
    return outputs[0] if len(outputs) == 1 else outputs or None
