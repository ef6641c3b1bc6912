"""Checks a call's arguments against a program, and solves its sizes and grids."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import LaunchError
from tilewright.language.sizes import symbols_in
from tilewright.program import KernelCall, Program, ScalarParam, Size, TensorParam, implied_sizes
from tilewright.runtime.frameworks import NUMPY, Allocator, Framework, framework_of
from tilewright.runtime.views import Geometry, Shape, View, row_major
from tilewright.symbolic import (
    SymFloat,
    SymInt,
    any_of,
    because,
    concrete,
    hint_of,
    integer,
    minimum,
    select,
)
from tilewright_ir.targets import MAX_GRID
from tilewright_passes.launch import KernelInfo

Grid = tuple[int, ...]
_NARROWED = ("float32", "float16", "bfloat16")
"""The types to which the launcher rounds a float itself."""
_ARGUMENT_ERRORS = (TypeError, ValueError, BufferError, OverflowError, MemoryError)


@dataclass(frozen=True)
class Bound:
    """All that a call needs, except where its arrays lie. It keeps no array alive."""

    program: Program
    geometries: dict[str, Geometry]
    """Of every tensor, with the strides that the kernel will compute with."""
    sizes: dict[str, int]
    """The dynamic sizes, and the scalar arguments that sizes use."""
    grids: tuple[Grid, ...]
    """The logical grid of each of the program's calls, with three axes."""
    framework: Framework
    device: int | None
    allocators: dict[str, Allocator]
    """For the outputs and the scratch tensors."""
    absent: frozenset[str]
    """The tensors for which None was passed. They count as empty, and have no view."""


@dataclass(frozen=True)
class Arguments:
    bound: Bound
    arrays: dict[str, Any]
    """The caller's own."""
    views: dict[str, View]
    scalars: dict[str, Any]
    """The bytes of each, or its bits if it is symbolic."""
    stream: int
    mixed: bool
    """Whether some array is of another framework than the one whose stream is used."""

    def allocate(self) -> dict[str, Any]:
        """Makes the outputs and scratch tensors, and adds their views."""
        bound, made = self.bound, {}
        for name, allocator in bound.allocators.items():
            with _Blaming(bound.program, name):
                made[name] = allocator()
                view = bound.framework.view(made[name], self.stream)
                found, wanted = view.geometry.dtype, bound.geometries[name].dtype
                # A framework may have a type of its own for bytes that hold two elements.
                if found != wanted and not (wanted == "uint8" and found.itemsize == 1):
                    raise TypeError(f"its framework made {found}, not {wanted}")
            self.views[name] = View(view.address, bound.geometries[name], view.device, True, view)
        return made

    def addresses(self, views: Mapping[str, View]) -> dict[str, int]:
        return dict.fromkeys(self.bound.absent, 0) | {n: view.address for n, view in views.items()}


def passed_params(program: Program) -> list[TensorParam | ScalarParam]:
    return [p for p in program.params if isinstance(p, ScalarParam) or p.source == "argument"]


def named(program: Program, args: Sequence[Any]) -> dict[str, Any]:
    names = [param.name for param in passed_params(program)]
    if len(args) != len(names):
        takes = f"{len(names)} argument{'s' * (len(names) != 1)} ({', '.join(names)})"
        raise LaunchError(f"{program.name} takes {takes}, and was given {len(args)}")
    return dict(zip(names, args, strict=True))


def used_names(program: Program, kernels: Mapping[str, KernelInfo]) -> frozenset[str]:
    """The tensors, scalars and dynamic sizes that the compiled kernels take."""
    return frozenset(
        call.arguments[param.argument]
        for call in program.calls
        for param in kernels[call.symbol].params
        if param.is_from_call
    )


def require_given(program: Program, absent: Collection[str], used: Collection[str]) -> None:
    for param in program.params:
        if param.name in absent and param.name in used:
            raise refusal(program, param.name, "it is None, and the kernel uses it; pass an array")


def bind(
    program: Program, args: Sequence[Any], used: Collection[str], like: Any = None
) -> Arguments:
    """`like` is an array that stands for the framework and device if no argument does."""
    params, given = passed_params(program), named(program, args)
    absent = frozenset(
        p.name for p in params if isinstance(p, TensorParam) and given[p.name] is None
    )
    require_given(program, absent, used)
    arrays, scalars, solver = {}, {}, _Solver(program, absent)
    sizing = set(symbols_in(program.sizes))
    for param, arg in zip(params, args, strict=True):
        if param.name in absent:
            continue
        if isinstance(param, TensorParam):
            arrays[param.name] = arg
            continue
        with _Blaming(program, param.name), because(f"`{param.name}` must fit {param.dtype}"):
            scalars[param.name] = scalar_bytes(param, arg)
        if param.name in sizing:
            value: Any = integer(arg) if param.dtype.kind in "biu" else float(arg)
            solver.give(param.name, value, f"the argument `{param.name}`")
    like = next(iter(arrays.values()), like)
    device = _common_device(program, arrays or {"": like}) if arrays or like is not None else None
    lead = NUMPY if like is None else framework_of(like)
    stream = 0 if device is None else lead.stream_reader()(device)
    views, mixed = {}, False
    for name, array in arrays.items():
        framework = framework_of(array)
        foreign = framework is not lead and device is not None
        mixed |= foreign
        with _Blaming(program, name):
            views[name] = (framework.exported if foreign else framework.view)(array, stream)
    geometries = solver.solve({name: view.geometry for name, view in views.items()})
    solver.require(used)
    allocators, tensors = {}, {p.name: p for p in program.params if isinstance(p, TensorParam)}
    for name, geometry in geometries.items():
        if name not in given:
            with _Blaming(program, name):
                allocators[name] = lead.allocator(like, geometry.shape, tensors[name])
        elif name in views:
            reason = f"its address is not a multiple of {geometry.dtype.itemsize} bytes"
            with because(f"for `{name}`, {reason}"):
                if views[name].address % geometry.dtype.itemsize and geometry.size:
                    raise refusal(program, name, reason)
    grids = tuple(map(solver.grid, program.calls))
    bound = Bound(program, geometries, solver.values, grids, lead, device, allocators, absent)
    return Arguments(bound, arrays, views, scalars, stream, mixed)


def scalar_bytes(param: ScalarParam, value: Any) -> Any:
    """For a symbolic value, it gives its bits."""
    dtype = param.dtype
    if dtype.kind not in "biu":
        if isinstance(value, SymInt | SymFloat) and dtype.name in ("float64", *_NARROWED):
            bits = value.bits if isinstance(value, SymFloat) else _converted(value, "float64")
            return _converted(bits, dtype.name) if dtype.name in _NARROWED else bits
        if not isinstance(value, numbers.Real | SymFloat | dtype.type):
            raise TypeError(f"it must be a number, and is of type {type(value).__name__}")
        with np.errstate(over="ignore"):
            return np.array(concrete(value), dtype).tobytes()
    if not isinstance(value, numbers.Integral | np.bool_):
        raise TypeError(f"it must be an integer, and is of type {type(hint_of(value)).__name__}")
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= integer(value) <= high:
        raise TypeError(f"it is {value}, which does not fit {dtype}")
    return value if isinstance(value, SymInt) else np.array(value, dtype).tobytes()


def _converted(value: SymInt, dtype: str) -> SymInt:
    return value.symbols.node(dtype, (value,))


def as_result(outputs: list[Any]) -> Any:
    """As in TileLang: nothing, the one output, or a list of several."""
    return outputs[0] if len(outputs) == 1 else outputs or None


def refusal(program: Program, name: str, reason: str) -> LaunchError:
    return LaunchError(f"{program.name} cannot take `{name}`: {reason}")


class _Blaming:
    """Turns what a framework raises about an argument into an error that names it."""

    def __init__(self, program: Program, name: str) -> None:
        self.program, self.name = program, name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and isinstance(error, _ARGUMENT_ERRORS):
            raise refusal(self.program, self.name, str(error)) from None


def _common_device(program: Program, arrays: Mapping[str, Any]) -> int | None:
    def place(device: int | None) -> str:
        return "the host" if device is None else f"GPU {device}"

    devices: dict[str, int | None] = {}
    for name, array in arrays.items():
        with _Blaming(program, name):
            devices[name] = framework_of(array).device(array)
            first, device = next(iter(devices.items()))
            if devices[name] != device:
                raise TypeError(
                    f"it is on {place(devices[name])}, and `{first}` on {place(device)}"
                )
    return device


class _Solver:
    """Gives each dynamic size its value where it first stands alone, or else is implied."""

    def __init__(self, program: Program, absent: Collection[str]) -> None:
        self.program = program
        self.absent = [p for p in program.params if isinstance(p, TensorParam) and p.name in absent]
        self.values: dict[str, int] = {}
        self.origins: dict[str, str] = {}

    def give(self, symbol: str, value: int, origin: str) -> None:
        if symbol not in self.values:
            self.values[symbol], self.origins[symbol] = value, origin

    def solve(self, given: Mapping[str, Geometry]) -> dict[str, Geometry]:
        tensors = [param for param in self.program.params if isinstance(param, TensorParam)]
        passed = [(param, given[param.name]) for param in tensors if param.name in given]
        for param, geometry in passed:
            self._learn_shape(param, geometry)
        self._learn_strides(passed)
        dims = [(param, dim) for param, _ in passed for dim in range(len(param.shape))]
        equations = [(param.shape[dim], given[param.name].shape[dim]) for param, dim in dims]
        for number, symbol, value in implied_sizes(equations, self.values):
            param, dim = dims[number]
            self.give(symbol, value, f"solved from dimension {dim} of `{param.name}`")
        for param, geometry in (pair for pair in passed if pair[0].packs):
            steps = list(zip(param.strides or (), geometry.strides, strict=False))
            for dim, symbol, value in implied_sizes(steps, self.values):
                self.give(symbol, value, f"twice stride {dim} of `{param.name}`")
        return {param.name: self._checked(param, given.get(param.name)) for param in tensors}

    def require(self, needed: Collection[str]) -> None:
        """Refuses None for a tensor that alone gives one of these sizes."""
        for param in self.absent:
            for symbol in symbols_in((*param.shape, *(param.strides or ()))):
                if symbol in needed and symbol not in self.values:
                    reason = f"it is None, and no other argument gives the size {symbol}"
                    raise refusal(self.program, param.name, reason)

    def grid(self, call: KernelCall) -> Grid:
        grid = (*map(self._value, call.grid), 1, 1, 1)[:3]
        for axis, (size, limit) in enumerate(zip(grid, MAX_GRID, strict=True)):
            with because(f"axis {axis} of the grid must be 0 to {limit}"):
                fits = bool(0 <= size <= limit)
            if not fits:
                raise LaunchError(
                    f"{self.program.name} cannot be launched: axis {axis} of its grid is "
                    f"{self._spelled(call.grid[axis])}, and must be 0 to {limit}"
                )
        return grid

    def _learn_shape(self, param: TensorParam, geometry: Geometry) -> None:
        if geometry.dtype != param.dtype and not (param.packs and geometry.dtype.itemsize == 1):
            reason = f"its elements are {geometry.dtype}, and must be {param.dtype}"
            raise refusal(self.program, param.name, reason)
        if len(geometry.shape) != len(param.shape):
            reason = f"its shape is {geometry.shape}, and must be {_tuple(param.shape)}"
            raise refusal(self.program, param.name, reason)
        for dim, (size, actual) in enumerate(zip(param.shape, geometry.shape, strict=True)):
            if not isinstance(size, int) and size.symbol:
                self.give(size.symbol, actual, f"dimension {dim} of `{param.name}`")

    def _learn_strides(self, passed: Sequence[tuple[TensorParam, Geometry]]) -> None:
        """The stride of a dimension with one entry is never used, so it only fills a gap."""
        places: dict[str, list[tuple[Any, int, str]]] = {}
        for param, geometry in passed:
            for dim, stride in enumerate(param.strides or ()):
                if not isinstance(stride, int) and stride.symbol:
                    origin = f"stride {dim} of `{param.name}`"
                    place = _steps(geometry, dim), geometry.strides[dim], origin
                    places.setdefault(stride.symbol, []).append(place)
        for symbol, found in places.items():
            _, value, origin = found[0]
            for is_used, step, other in reversed(found):
                value, origin = select(is_used, step, value), other if hint_of(is_used) else origin
            self.give(symbol, value, origin)

    def _checked(self, param: TensorParam, given: Geometry | None) -> Geometry:
        if given is None and param.source == "argument":
            return Geometry(param.dtype, (0,) * len(param.shape), (1,) * len(param.shape))
        shape = tuple(map(self._value, param.shape))
        if given is None:
            with because(f"the shape {_tuple(param.shape)} of `{param.name}` must not be negative"):
                if minimum(0, *shape) < 0:
                    raise refusal(self.program, param.name, f"its shape would be {shape}")
            given = Geometry(param.dtype, shape, row_major(shape))
            self._learn_strides([(param, given)])
        with because(f"`{param.name}` must have the shape {_tuple(param.shape)}"):
            if given.shape != shape:
                reason = f"its shape is {given.shape}, and must be {self._explained(param.shape)}"
                raise refusal(self.program, param.name, reason)
        declared = row_major(shape) if param.strides is None else param.strides
        strides = tuple(map(self._value, declared))
        rule = "be contiguous" if param.strides is None else f"have the strides {_tuple(declared)}"
        with because(f"`{param.name}` must {rule}"):
            if any_of((given.strides[d] != n) & _steps(given, d) for d, n in enumerate(strides)):
                reason = f"its strides are {given.strides}, and must be {self._explained(declared)}"
                if param.strides is None:
                    reason += "; pass a contiguous copy, or declare it with T.StridedTensor"
                raise refusal(self.program, param.name, reason)
        return Geometry(param.dtype, shape, strides)

    def _value(self, size: Size) -> int:
        try:
            return size if isinstance(size, int | SymInt) else integer(size.evaluate(self.values))
        except KeyError as error:
            self.require(error.args)
            reason = f"no size or stride of an argument gives {error.args[0]}"
        except ZeroDivisionError:
            reason = "it divides by zero"
        except (OverflowError, ValueError) as error:
            reason = str(error)
        raise LaunchError(f"{self.program.name} cannot compute the size {size}: {reason}")

    def _spelled(self, size: Size) -> str:
        return str(size) if isinstance(size, int) else f"{size} = {self._value(size)}"

    def _explained(self, sizes: Sequence[Size]) -> str:
        values = tuple(map(self._value, sizes))
        symbols = [size.symbol for size in sizes if not isinstance(size, int | SymInt)]
        origins = [f"{name} is {self.origins[name]}" for name in dict.fromkeys(symbols) if name]
        text = f"{_tuple(sizes)} = {values}" if symbols else str(values)
        return f"{text}, since {' and '.join(origins)}" if origins else text


def _steps(geometry: Geometry, dim: int) -> bool:
    return (geometry.size > 0) & (geometry.shape[dim] > 1)


def _tuple(sizes: Sequence[Size] | Shape) -> str:
    return f"({', '.join(map(str, sizes))}{',' * (len(sizes) == 1)})"
