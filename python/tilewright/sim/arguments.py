"""Maps a launch's arguments and the module's variables into the simulated address space."""

from __future__ import annotations

import ctypes
import functools
import itertools
import numbers
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.errors import LaunchError
from tilewright.sim.allocations import Allocations
from tilewright.sim.check.shadow import Shadow
from tilewright.sim.fresh import Fresh
from tilewright.sim.machine.memory import (
    GRID_WORKSPACE,
    SLOT_BITS,
    SPACE_BASE,
    Pager,
    Region,
    Window,
    global_address,
)
from tilewright.sim.machine.windows import Windows
from tilewright.sim.ptx.syntax import Scope, Variable
from tilewright.sim.ptx.types import Array
from tilewright.sim.report import Label
from tilewright.sim.symbols import Symbol, Symbols, function_address
from tilewright.sim.tensormap import MAP_BYTES, TensorMap
from tilewright.sim.variables import initialize

# Simulated addresses agree with the host's modulo this, so that alignment faults are the same.
_KEPT_ALIGNMENT = 256


@dataclass(frozen=True)
class _View:
    """An array argument, and the host addresses of its first byte and of the one past its last."""

    path: str
    array: Array
    low: int
    high: int
    label: Label | None

    @staticmethod
    def of(path: str, array: Array, label: Label | None) -> _View:
        if array.dtype.hasobject or not array.dtype.isnative:
            raise LaunchError(f"argument {path} holds {array.dtype}, which a GPU cannot read")
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        low = array.ctypes.data + sum(min(reach, 0) for reach in reaches)
        high = low + sum(map(abs, reaches)) + array.itemsize if array.size else low
        return _View(path, array, low, high, label)

    @property
    def name(self) -> str:
        return self.label.name if self.label else f"argument {self.path}"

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
    args: Sequence[object] | bytes,
    labels: Sequence[Label],
    fresh: Sequence[Fresh],
    pager: Pager | None,
    allocations: Allocations | None,
) -> Windows:
    """The windows of global, constant and parameter memory."""
    parameters = symbols.parameters
    if isinstance(args, bytes):
        args = _split(symbols, args)
    elif len(args) > len(parameters) == 1 and parameters[0].variable.count != 1:
        args = [tuple(args)]  # The fields of the kernel's one struct.
    if len(args) != len(parameters):
        types = ", ".join(_spelling(parameter.variable) for parameter in parameters)
        takes = f"{symbols.kernel.name} takes {len(parameters)} arguments ({types})"
        raise LaunchError(f"{takes}, and was given {len(args)}")
    named = {str(label.start): label for label in labels if label.space == "global"}
    arrays = dict(each for i, arg in enumerate(args) for each in _arrays(str(i), arg))
    views = [_View.of(path, array, named.get(path)) for path, array in arrays.items()]
    windows = Windows(allocations)
    slots = itertools.count(len(symbols.globals))
    mapped, pointers = _map_views(views, fresh, slots, windows)
    for window in mapped:
        window.region.pager = pager
    block = np.zeros(symbols.sizes["param"], np.uint8)
    for index, (arg, parameter) in enumerate(zip(args, parameters, strict=True)):
        path, variable, size = str(index), parameter.variable, parameter.variable.size_bytes
        if isinstance(arg, TensorMap):
            data = arg.encode(pointers[path])
            if size == 8:  # The kernel wants a pointer to a map in global memory.
                address = global_address(next(slots))
                mapped.append(_plain(f"tensor map {index}", "global", address, _array(data)))
                data = address.to_bytes(8, "little")
        elif isinstance(arg, tuple):
            data = _field(path, arg, pointers, variable.align_bytes)[0]
            data += bytes(-len(data) % variable.align_bytes)
        elif path in pointers:
            data = pointers[path].to_bytes(8, "little")
        else:
            data = _scalar(index, arg, variable)
        if len(data) != size:
            raise LaunchError(
                f"argument {index} ({type(arg).__name__}) has {len(data)} bytes, but its "
                f"parameter {variable.name} is {_spelling(variable)}"
            )
        block[parameter.address : parameter.address + size] = _array(data)
    mapped.append(_plain("the parameters", "param", SPACE_BASE["param"], block))
    mapped.append(_plain("the grid's barrier", "global", GRID_WORKSPACE, _array(bytes(8))))
    windows.update({each.low >> SLOT_BITS: each for each in [*mapped, *_map_variables(symbols)]})
    return windows


def _split(symbols: Symbols, block: bytes) -> list[bytes]:
    """The block may have the tail padding of a struct."""
    size = symbols.sizes["param"]
    align = max([8, *(each.variable.align_bytes for each in symbols.parameters)])
    if not size <= len(block) <= size + -size % align:
        raise LaunchError(
            f"{symbols.kernel.name} takes {size} bytes of parameters, and was given {len(block)}"
        )
    return [block[p.address : p.address + p.variable.size_bytes] for p in symbols.parameters]


def _arrays(path: str, value: object) -> Iterator[tuple[str, Array]]:
    if isinstance(value, tuple):
        for index, field in enumerate(value):
            yield from _arrays(f"{path}.{index}", field)
    elif isinstance(value, TensorMap | np.ndarray):
        yield path, value.array if isinstance(value, TensorMap) else value


def _field(path: str, value: object, pointers: dict[str, int], outer: int) -> tuple[bytes, int]:
    """The bytes and alignment that C gives a field, in a parameter that is aligned to `outer`."""
    if isinstance(value, tuple):
        data, most = b"", 1
        for index, each in enumerate(value):
            field, align = _field(f"{path}.{index}", each, pointers, outer)
            data, most = data + bytes(-len(data) % align) + field, max(most, align)
        return data + bytes(-len(data) % most), most
    if isinstance(value, TensorMap):
        # CUtensorMap is aligned to 64 bytes or to 128, by the version of CUDA.
        return value.encode(pointers[path]), min(outer, MAP_BYTES)
    if isinstance(value, bytes):
        return value, 1
    if path in pointers:
        data = pointers[path].to_bytes(8, "little")
    elif isinstance(value, np.generic | bool):
        data = np.asarray(value).tobytes()
    elif isinstance(value, int) and -(1 << 31) <= value < 1 << 32:
        data = (value % (1 << 32)).to_bytes(4, "little")
    elif isinstance(value, float):
        data = np.float32(value).tobytes()
    else:
        raise LaunchError(
            f"argument {path} is {value!r:.60}, and a field must be an array, a TensorMap, a "
            "tuple, bytes, a number of 32 bits or a NumPy scalar"
        )
    return data, len(data)


def _map_views(
    views: list[_View], fresh: Sequence[Fresh], slots: Iterator[int], space: Windows
) -> tuple[list[Window], dict[str, int]]:
    groups: list[list[_View]] = []
    for view in sorted(views, key=lambda view: view.low):
        if groups and view.low < max(other.high for other in groups[-1]):
            groups[-1].append(view)
        else:
            groups.append([view])
    starts = {view.path: global_address(next(slots)) for view in views}
    windows, pointers = [], {}
    for group in groups:
        region, base = _region(group, space)
        for view in group:
            for each in fresh:
                if each.array is view.array:
                    if any((other.low, other.high) != (view.low, view.high) for other in group):
                        raise LaunchError(f"the fresh array {each.name} overlaps another argument")
                    region.fresh, region.fresh_start = each, view.low - base
            shift = starts[view.path] - group[0].low // _KEPT_ALIGNMENT * _KEPT_ALIGNMENT
            bounds = base + shift, view.low + shift, view.high + shift
            is_writable = view.array.flags.writeable
            windows.append(Window(view.name, region, *bounds, is_writable, view.elements()))
            pointers[view.path] = view.array.ctypes.data + shift
    return windows, pointers


def _region(group: list[_View], space: Windows) -> tuple[Region, int]:
    """The memory of views that overlap, and the host address of its first byte."""
    low, high = group[0].low, max(view.high for view in group)
    holder = None if space.allocations is None else space.allocations.find(low)
    if holder and holder.address == holder.array.ctypes.data and high <= holder.end:
        # The kernel may reach these bytes by the allocation's address too.
        region, base = space.of(holder).region, holder.address
        whole = region.describe
        region.describe = lambda offset: _describe(group, base, offset) or whole(offset)
        return region, base
    # The region starts aligned, to keep its shadow coarse. No window admits the extra bytes.
    base = low // _KEPT_ALIGNMENT * _KEPT_ALIGNMENT
    data = np.frombuffer(memoryview((ctypes.c_uint8 * (high - base)).from_address(base)), np.uint8)
    describe = functools.partial(_describe, group, base)
    return Region("global", data, describe, Shadow(len(data))), base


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
        if kept := symbols.kept(scope, variable):
            if symbol.space == "global":
                continue
            contents = kept.bytes
        else:
            contents = np.zeros(variable.size_bytes, np.uint8)
            initialize(contents, variable, functools.partial(_address, symbols, scope))
        if symbol.space == "const":
            constants[symbol.address : symbol.address + len(contents)] = contents
        else:
            windows.append(_plain(variable.name, "global", symbol.address, contents))
    return windows


def _address(symbols: Symbols, scope: Scope, name: str) -> int:
    target = symbols.lookup(scope, name)
    if isinstance(target, Symbol):
        return SPACE_BASE[target.space] + target.address
    return function_address(symbols.module, name) if name in symbols.module.functions else 0


def _plain(name: str, space: str, address: int, data: Array) -> Window:
    shadow = Shadow(len(data)) if space == "global" else None
    region = Region(space, data, lambda offset: f"byte {offset:,} of {name}", shadow)
    return Window(name, region, address, address, address + len(data), space == "global")


def _array(data: bytes) -> Array:
    return np.frombuffer(data, np.uint8).copy()


def _spelling(variable: Variable) -> str:
    return f".{variable.type}" + (f"[{variable.count}]" if variable.count != 1 else "")
