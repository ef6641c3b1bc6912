"""Launches the calls of one geometry on one GPU, reusing all that earlier ones prepared."""

from __future__ import annotations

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
        self.bound = bound
        self.written = selector.written
        self._device = device
        self._selector = selector
        self._inspector = selector.inspector(bound)
        self._packers: dict[Hashable, list[Packer]] = {}
        self.packed: dict[tuple[Any, ...], list[Packed]] = {}
        """By the words of a launch, which a caller may follow with others of its own."""
        self.context = driver.api().cuCtxGetCurrent()
        """What that query gives when a launch needs no change of context."""
        sizes = ((name, bound.geometries[name].reach_bytes[1]) for name in bound.program.cleared)
        self._cleared = [(name, size) for name, size in sizes if size]

    def launch(self, words: tuple[Any, ...], stream: Any) -> None:
        if is_pushed := driver.api().cuCtxGetCurrent() != self.context:
            driver.call("cuCtxPushCurrent", self._device.context)
        try:
            for start, parameters, _ in self.packed.get(words) or self._pack(words):
                if status := start(stream, parameters, 0)[0]:
                    raise self.failure(status)
        finally:
            if is_pushed:
                driver.call("cuCtxPopCurrent")

    def failure(self, status: Any) -> LaunchError:
        return driver.failure(f"the launch of {self.bound.program.name}", status)

    def _pack(self, key: tuple[Any, ...]) -> list[Packed]:
        words = dict(zip(self.names, key, strict=False))
        verdict = self._inspector.judge(words)
        if verdict not in self._packers:
            bound = self.bound
            variant = self._selector.select(bound, self._device, words)
            require_given(bound.program, bound.absent, used_names(bound.program, variant.kernels))
            self._packers[verdict] = [
                Packer(launch, variant.assembly.cubin, bound, self._device, words)
                for launch in launches(bound, variant)
            ]
        steps = [each.pack(words) for each in self._packers[verdict]]
        for name, size_bytes in self._cleared:
            steps.insert(0, _clearing(words[name], size_bytes))
        return remember(self.packed, key, steps)


def _clearing(address: int, size_bytes: int) -> Packed:
    clear = driver.api().cuMemsetD8Async
    return Packed(lambda stream, *_: clear(address, 0, size_bytes, stream), 0, None)


def as_result(outputs: list[Any]) -> Any:
    """As in TileLang: nothing, the one output, or a list of several."""
    return outputs[0] if len(outputs) == 1 else outputs or None
