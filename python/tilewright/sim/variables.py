"""The `.global` and `.const` variables of a module, kept from one launch to the next."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright.errors import LaunchError
from tilewright.sim import limits, program
from tilewright.sim.allocations import Allocation, Allocations
from tilewright.sim.ptx.literals import literal_bits
from tilewright.sim.ptx.syntax import Name, Variable
from tilewright.sim.ptx.types import Array
from tilewright.sim.symbols import function_address

_LEAST_ALIGNMENT = 256


class Variables:
    """A loaded module's variables. Each becomes one of `allocations` when it is first used.

    `variables[name]` is that allocation, whose `bytes` the host may read and write.
    """

    def __init__(self, ptx: str, allocations: Allocations | None = None) -> None:
        self.ptx = ptx
        self.allocations = Allocations() if allocations is None else allocations
        self._declared = {
            name: variable
            for name, variable in program.module(ptx).scope.variables.items()
            if variable.space in ("global", "const")
        }
        self._made: dict[str, Allocation] = {}
        self._total_bytes = 0

    def __contains__(self, name: str) -> bool:
        return name in self._declared

    def __getitem__(self, name: str) -> Allocation:
        if name not in self._declared:
            raise LaunchError(f"the module has no .global or .const variable named {name}")
        pending = [] if name in self._made else [name]
        made = self._made.get(name) or self._make(name)

        def address_of(pointee: str) -> int:
            if pointee in self._declared and pointee not in self._made:
                pending.append(pointee)
                self._make(pointee)
            return self._address_of(pointee)

        while pending:
            each = pending.pop()
            initialize(self._made[each].bytes, self._declared[each], address_of)
        return made

    def in_use(self) -> list[tuple[str, Allocation]]:
        return list(self._made.items())

    def reset(self) -> None:
        """Gives them their first values again."""
        for name, allocation in self._made.items():
            allocation.bytes[:] = 0
            initialize(allocation.bytes, self._declared[name], self._address_of)

    def _address_of(self, name: str) -> int:
        if name in self._made:
            return self._made[name].address
        module = program.module(self.ptx)
        return function_address(module, name) if name in module.functions else 0

    def place(self, name: str, size_bytes: int, align_bytes: int) -> Allocation:
        """Makes room for a variable, with a gap on each side that catches overruns."""
        gap = max(align_bytes, _LEAST_ALIGNMENT)
        room = np.zeros(size_bytes + 3 * gap, np.uint8)
        start = gap + -room.ctypes.data % gap
        return self.allocations.add(Allocation(room[start : start + size_bytes], name=name))

    def _make(self, name: str) -> Allocation:
        variable = self._declared[name]
        self._total_bytes += variable.size_bytes
        if self._total_bytes > limits.MAX_GLOBAL_VARIABLE_BYTES:
            raise LaunchError(
                f"the module needs {self._total_bytes:,} bytes for its variables with `{name}`, "
                f"and may have {limits.MAX_GLOBAL_VARIABLE_BYTES:,}"
            )
        self._made[name] = self.place(name, variable.size_bytes, variable.align_bytes)
        return self._made[name]


def initialize(contents: Array, variable: Variable, address_of: Callable[[str], int]) -> None:
    size = variable.element_bytes
    for element, initial in variable.initial:
        value = initial.value
        if isinstance(value, tuple):
            dtype = f"f{size}" if variable.type in ("f32", "f64") else f"u{min(size, 8)}"
            rows = contents[element * size :][: len(value) * size].reshape(-1, size)
            rows[:, :8] = np.array(value).astype(dtype)[:, None].view(np.uint8)
            continue
        if isinstance(value, Name):
            address = address_of(value.text)
            bits = address and address + value.offset
        else:
            bits = literal_bits(value, variable.type)
        if initial.byte_shift is not None:
            bits = bits >> initial.byte_shift & 0xFF
        data = (bits % (1 << 8 * size)).to_bytes(size, "little")
        contents.data[element * size : (element + 1) * size] = data
