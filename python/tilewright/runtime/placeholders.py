"""Arrays with no memory, on which a call only notes what it would launch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.program import TensorParam
from tilewright.runtime.frameworks import Allocator, Framework, framework_of, numpy_dtype
from tilewright.runtime.launches import Launch
from tilewright.runtime.variant import Variant
from tilewright.runtime.views import Fresh, Geometry, Shape, View, row_major, spare_address
from tilewright.symbolic import Symbols, integer


class Clearing(NamedTuple):
    address: int
    size_bytes: int


class Launching(NamedTuple):
    launch: Launch
    variant: Variant
    geometries: dict[str, Geometry]
    words: dict[str, Any]
    """The address of each tensor, and the bits of each scalar argument."""


@dataclass
class Recording:
    """What a call does, for all calls that pass its guards."""

    device: int | None = None
    symbols: Symbols = field(default_factory=Symbols)
    arguments: list[Placeholder] = field(default_factory=list)
    """Its distinct arrays."""
    allocations: list[Placeholder] = field(default_factory=list)
    steps: list[Clearing | Launching] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
    """Addresses."""
    result: Any = None
    obstacle: str | None = None
    """What the call does besides, which only Python can repeat."""
    assumes_nothing: bool = False
    """Whether its kernels must suit any alignment and overlap."""

    def hinder(self, obstacle: str | None) -> None:
        self.obstacle = self.obstacle or obstacle

    def allocate(self, shape: Shape, dtype: str, obstacle: str | None = None) -> Placeholder:
        self.hinder(obstacle)
        geometry = Geometry(numpy_dtype(dtype), shape, row_major(shape))
        self.allocations.append(Placeholder(geometry, dtype, Fresh(len(self.allocations)), self))
        return self.allocations[-1]

    @property
    def results(self) -> list[Any]:
        result = self.result
        return [] if result is None else list(result) if type(result) in (list, tuple) else [result]

    def check_result(self) -> None:
        """A route returns only its arguments, and new row-major arrays."""
        made: dict[int, Placeholder] = {}
        for item in self.results:
            if not isinstance(item, Placeholder):
                self.hinder(f"it returns a {type(item).__name__}, which is no array")
            elif not isinstance(item.address, Fresh):
                self.hinder(None if item in self.arguments else "it returns a view of an argument")
            elif item.is_reordered or made.setdefault(item.address.number, item) is not item:
                self.hinder("it returns a view of an output")

    def adopted(self, value: Any) -> Any:
        """A placeholder for an array that the call did not get as an argument."""
        if isinstance(value, Placeholder) or not hasattr(value, "__dlpack__"):
            return value
        self.hinder("it uses an array that is not one of its arguments")
        return dataclasses.replace(outline_of(value), recording=self)


class _Recorded(Framework):
    def device(self, array: Placeholder) -> int | None:
        return array.recording.device

    def view(self, array: Placeholder, stream: int) -> View:
        return View(array.address, array.geometry, array.recording.device)

    def type_name(self, array: Placeholder, geometry: Geometry) -> str:
        return array.dtype

    def allocator(self, like: Placeholder, shape: Shape, param: TensorParam) -> Allocator:
        return lambda: like.recording.allocate(shape, param.stored_type)

    def write_recorder(self) -> Callable[[Sequence[Placeholder]], object]:
        return lambda arrays: arrays[0].recording.written.extend(x.address for x in arrays)

    def copy(self, array: Placeholder) -> Placeholder:
        return array.recording.allocate(array.shape, array.dtype, "it copies an array")

    def vector(self, like: Placeholder, numbers: Sequence[int]) -> Placeholder:
        return like.recording.allocate((len(numbers),), "int32", "it sends numbers to the GPU")


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Its address, sizes and strides may be symbolic."""

    geometry: Geometry
    dtype: str
    address: int
    recording: Recording
    is_reordered: bool = False

    framework = _Recorded()
    __dlpack__ = None

    @property
    def shape(self) -> Shape:
        return self.geometry.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def stride(self) -> Shape:
        return self.geometry.strides

    def swapaxes(self, first: int, second: int) -> Placeholder:
        shape, strides = list(self.shape), list(self.stride())
        for each in (shape, strides):
            each[first], each[second] = each[second], each[first]
        return dataclasses.replace(self._viewed(shape, strides), is_reordered=True)

    def reshape(self, *sizes: Any) -> Placeholder:
        """A view if the strides allow one, and otherwise a copy."""
        shape = list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)
        for dim in (dim for dim, size in enumerate(shape) if type(size) is int and size == -1):
            shape[dim] = self.geometry.size // -math.prod(shape)
        if math.prod(shape) != self.geometry.size:
            raise ValueError(f"an array of the shape {self.shape} cannot become {tuple(shape)}")
        is_dense = isinstance(self.address, Fresh) and not self.is_reordered
        strides = row_major(tuple(shape)) if is_dense else _view_strides(self.geometry, shape)
        return self.copy().reshape(shape) if strides is None else self._viewed(shape, strides)

    def copy(self) -> Placeholder:
        return self.framework.copy(self)

    def contiguous(self) -> Placeholder:
        dims = zip(self.shape, self.stride(), row_major(self.shape), strict=True)
        return self if all((n == 1) | (step == dense) for n, step, dense in dims) else self.copy()

    def _viewed(self, shape: Sequence[int], strides: Sequence[int]) -> Placeholder:
        geometry = Geometry(self.geometry.dtype, tuple(map(integer, shape)), tuple(strides))
        return dataclasses.replace(self, geometry=geometry)


def outline_of(array: Any, device: int | None = None) -> Placeholder:
    """A placeholder with the numbers of an array."""
    if isinstance(array, Placeholder):
        is_fresh = isinstance(array.address, Fresh)
        return dataclasses.replace(array, address=spare_address()) if is_fresh else array
    framework = framework_of(array)
    view = framework.view(array, 0)
    name = framework.type_name(array, view.geometry)
    return Placeholder(view.geometry, name, view.address, Recording(device))


def recording_of(values: Sequence[Any]) -> Recording | None:
    return next((x.recording for x in values if isinstance(x, Placeholder)), None)


def _view_strides(old: Geometry, shape: Sequence[int]) -> Shape | None:
    """Each run of dimensions that acts as one must be cut into whole new dimensions."""
    if old.size <= 1:
        return row_major(tuple(shape))
    runs: list[tuple[int, int]] = []  # The size and stride of each, from the innermost.
    for size, stride in zip(reversed(old.shape), reversed(old.strides), strict=True):
        if size == 1:
            continue
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        else:
            runs.append((size, stride))
    left, strides = list(shape), list[int]()
    for size, stride in runs:
        covered = 1
        while left and (covered < size or left[-1] == 1):
            strides.insert(0, covered * stride)
            covered *= left.pop()
        if covered != size:
            return None
    return tuple(strides)
