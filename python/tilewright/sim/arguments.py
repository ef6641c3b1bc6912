"""Maps a launch's arguments and the module's variables into the simulated address space."""

from __future__ import annotations

import ctypes
import functools
import numbers
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.errors import LaunchError
from tilewright.sim.check.shadow import Shadow
from tilewright.sim.fresh import Fresh
from tilewright.sim.machine.memory import (
    SLOT_BITS,
    SPACE_BASE,
    Pager,
    Region,
    Window,
    global_address,
)
from tilewright.sim.ptx.literals import literal_bits
from tilewright.sim.ptx.syntax import Name, Variable
from tilewright.sim.ptx.types import Array
from tilewright.sim.report import Label
from tilewright.sim.symbols import Symbol, Symbols
from tilewright.sim.tensormap import MAP_BYTES, TensorMap

# Simulated addresses agree with the host's modulo this, so that alignment faults are the same.
_KEPT_ALIGNMENT = 256


@dataclass(frozen=True)
class _View:
    """An array argument, and the host addresses of its first byte and of the one past its last."""

    index: int
    array: Array
    low: int
    high: int
    label: Label | None

    @staticmethod
    def of(index: int, array: Array, label: Label | None) -> _View:
        if array.dtype.hasobject or not array.dtype.isnative:
            raise LaunchError(f"argument {index} holds {array.dtype}, which a GPU cannot read")
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        low = array.ctypes.data + sum(min(reach, 0) for reach in reaches)
        high = low + sum(map(abs, reaches)) + array.itemsize if array.size else low
        return _View(index, array, low, high, label)

    @property
    def name(self) -> str:
        return self.label.name if self.label else f"argument {self.index}"

    def elements(self) -> Array | None:
        """A flag for each byte that is in an element, or None if all are."""
        array, covered = self.array, self.array.itemsize
        for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
            if extent > 1 and stride > covered and array.size:
                flags = np.zeros(self.high - self.low, np.bool_)
                shape, first = (*array.shape, array.itemsize), array.ctypes.data - self.low
                np.ndarray(shape, np.bool_, flags.data, first, (*array.strides, 1))[...] = True
                return flags
            covered += (extent - 1) * stride
        return None

    def describe(self, host_address: int) -> str:
        array, offset = self.array, host_address - self.array.ctypes.data
        if self.label and self.label.element:
            return self.name + self.label.element(offset)
        index, rest = [0] * array.ndim, host_address - self.low
        for axis in sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])):
            extent, stride = array.shape[axis], array.strides[axis]
            step = min(rest // abs(stride), extent - 1) if stride else 0
            index[axis], rest = extent - 1 - step if stride < 0 else step, rest - step * abs(stride)
        if rest >= array.itemsize:
            return f"byte {offset:,} of {self.name}, between its elements"
        return f"{self.name}{index}"


def bind(
    symbols: Symbols,
    args: Sequence[object],
    labels: Sequence[Label],
    fresh: Sequence[Fresh],
    pager: Pager | None,
) -> dict[int, Window]:
    """The windows of global, constant and parameter memory, by slot."""
    parameters = symbols.parameters
    if len(args) != len(parameters):
        types = ", ".join(_spelling(parameter.variable) for parameter in parameters)
        takes = f"{symbols.kernel.name} takes {len(parameters)} arguments ({types})"
        raise LaunchError(f"{takes}, and was given {len(args)}")
    named = {label.start: label for label in labels if label.space == "global"}
    arrays = [arg.array if isinstance(arg, TensorMap) else arg for arg in args]
    views = [
        _View.of(i, a, named.get(i)) for i, a in enumerate(arrays) if isinstance(a, np.ndarray)
    ]
    windows, pointers = _map_views(views, fresh, first_slot=len(symbols.globals))
    for window in windows:
        window.region.pager = pager
    block = np.zeros(symbols.sizes["param"], np.uint8)
    for index, (arg, parameter) in enumerate(zip(args, parameters, strict=True)):
        size = parameter.variable.size_bytes
        if isinstance(arg, TensorMap):
            data = arg.encode(pointers[index])
            if size == 8:  # The kernel wants a pointer to a map in global memory.
                address = global_address(len(symbols.globals) + len(args) + index)
                windows.append(_plain(f"tensor map {index}", "global", address, _array(data)))
                data = address.to_bytes(8, "little")
        elif index in pointers:
            data = pointers[index].to_bytes(8, "little")
        else:
            data = _scalar(index, arg, parameter.variable)
        if len(data) != size:
            raise LaunchError(
                f"argument {index} ({type(arg).__name__}) has {len(data)} bytes, but its "
                f"parameter {parameter.variable.name} is {_spelling(parameter.variable)}"
            )
        block[parameter.address : parameter.address + size] = _array(data)
    windows.append(_plain("the parameters", "param", SPACE_BASE["param"], block))
    return {window.low >> SLOT_BITS: window for window in [*windows, *_map_variables(symbols)]}


def _map_views(
    views: list[_View], fresh: Sequence[Fresh], first_slot: int
) -> tuple[list[Window], dict[int, int]]:
    groups: list[list[_View]] = []
    for view in sorted(views, key=lambda view: view.low):
        if groups and view.low < max(other.high for other in groups[-1]):
            groups[-1].append(view)
        else:
            groups.append([view])
    windows, pointers = [], {}
    for group in groups:
        # The region starts aligned, to keep its shadow coarse. No window admits the extra bytes.
        base = group[0].low // _KEPT_ALIGNMENT * _KEPT_ALIGNMENT
        size = max(view.high for view in group) - base
        data = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(base)), np.uint8)
        region = Region("global", data, functools.partial(_describe, group, base), Shadow(size))
        for view in group:
            for each in fresh:
                if each.array is view.array:
                    if any((other.low, other.high) != (view.low, view.high) for other in group):
                        raise LaunchError(f"the fresh array {each.name} overlaps another argument")
                    region.fresh, region.fresh_start = each, view.low - base
            shift = global_address(first_slot + view.index) - base
            bounds = base + shift, view.low + shift, view.high + shift
            is_writable = view.array.flags.writeable
            windows.append(Window(view.name, region, *bounds, is_writable, view.elements()))
            pointers[view.index] = view.array.ctypes.data + shift
    return windows, pointers


def _describe(views: list[_View], base: int, offset: int) -> str:
    address = base + offset
    names = (view.describe(address) for view in views if view.low <= address < view.high)
    return " or ".join(dict.fromkeys(names))


def _scalar(index: int, value: object, parameter: Variable) -> bytes:
    size, kind = parameter.size_bytes, parameter.type[0]
    if isinstance(value, bytes):
        return value
    needs_conversion = isinstance(value, np.integer) and kind == "f"
    if isinstance(value, np.generic) and value.itemsize == size and not needs_conversion:
        return value.tobytes()
    if isinstance(value, numbers.Integral | np.bool_) and kind != "f" and size < MAP_BYTES:
        if not -(1 << 8 * size - 1) <= int(value) < 1 << 8 * size:
            raise LaunchError(f"argument {index} is {value}, which does not fit {8 * size} bits")
        return (int(value) % (1 << 8 * size)).to_bytes(size, "little")
    if isinstance(value, numbers.Real) and kind in "fb" and size in (2, 4, 8):
        try:
            return struct.pack(f"<{np.dtype(f'f{size}').char}", value)
        except (OverflowError, struct.error):
            raise LaunchError(f"argument {index} does not fit a float of {8 * size} bits") from None
    raise LaunchError(
        f"argument {index} ({type(value).__name__}) cannot fill the parameter {parameter.name}, "
        f"which is {_spelling(parameter)}"
    )


def _map_variables(symbols: Symbols) -> list[Window]:
    constants = np.zeros(symbols.sizes["const"], np.uint8)
    windows = [_plain("constant memory", "const", SPACE_BASE["const"], constants)]
    for (scope, _), symbol in symbols.placed.items():
        variable = symbol.variable
        if symbol.space not in ("global", "const"):
            continue
        contents, size = np.zeros(variable.size_bytes, np.uint8), variable.element_bytes
        for element, initial in variable.initial:
            value = initial.value
            if isinstance(value, Name):
                target = symbols.lookup(scope, value.text)
                bits = 0  # The address of a function, which cannot be called through it.
                if isinstance(target, Symbol):
                    bits = SPACE_BASE[target.space] + target.address + value.offset
            else:
                bits = literal_bits(value, variable.type)
            if initial.byte_shift is not None:
                bits = bits >> initial.byte_shift & 0xFF
            data = (bits % (1 << 8 * size)).to_bytes(size, "little")
            contents.data[element * size : (element + 1) * size] = data
        if symbol.space == "const":
            constants[symbol.address : symbol.address + len(contents)] = contents
        else:
            windows.append(_plain(variable.name, "global", symbol.address, contents))
    return windows


def _plain(name: str, space: str, address: int, data: Array) -> Window:
    shadow = Shadow(len(data)) if space == "global" else None
    region = Region(space, data, lambda offset: f"byte {offset:,} of {name}", shadow)
    return Window(name, region, address, address, address + len(data), space == "global")


def _array(data: bytes) -> Array:
    return np.frombuffer(data, np.uint8).copy()


def _spelling(variable: Variable) -> str:
    return f".{variable.type}" + (f"[{variable.count}]" if variable.count != 1 else "")
