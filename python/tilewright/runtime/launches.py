"""Turns a bound call into launches, in terms that the GPU and the simulator share."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilewright.errors import LaunchError
from tilewright.program import KernelCall, ScalarParam
from tilewright.runtime.binding import Bound, Grid
from tilewright.runtime.variant import Variant
from tilewright.runtime.views import Geometry
from tilewright_ir.targets import MAX_GRID
from tilewright_passes.launch import KernelInfo, Param

_STREAMING_BYTES = 96 * 1024
"""Rings of this size keep enough of an SM's loads in flight to hide the latency of memory."""


@dataclass(frozen=True)
class Pointer:
    name: str


@dataclass(frozen=True)
class Map:
    name: str
    box: tuple[int, ...]
    swizzle_bytes: int
    unit: int = 1
    """It takes that many elements of a row as one unsigned integer."""
    dims: tuple[int, ...] = ()

    def describes(self, tensor: Geometry) -> Geometry:
        """The array that the map sees at the tensor's address."""
        own = [*zip(tensor.shape, tensor.strides, strict=True), (1, 0)]
        *outer, (row, step) = (own[dim] for dim in self.dims or range(len(tensor.shape)))
        shape = *(size for size, _ in outer), row // self.unit
        strides = *(stride // self.unit for _, stride in outer), step
        wide = np.dtype(f"u{self.unit * tensor.dtype.itemsize}") if self.unit > 1 else tensor.dtype
        return Geometry(wide, shape, strides)


@dataclass(frozen=True)
class Scalar:
    name: str


@dataclass(frozen=True)
class Workspace:
    name: str
    size_bytes: int
    is_zeroed: bool


Value = Pointer | Map | Scalar | Workspace | bytes
"""What fills one parameter of a PTX entry. Bytes are the same in every call of a geometry."""


@dataclass(frozen=True)
class Launch:
    info: KernelInfo
    logical_grid: Grid
    values: tuple[Value, ...]
    is_cooperative: bool = False

    def grid(self, resident_clusters: int) -> Grid:
        """The grid to launch, on a device that holds that many clusters at once."""
        if not self.info.persistent:
            return self.logical_grid
        (x, y, z), cluster = self.logical_grid, self.info.cluster
        if self.info.workers:
            return min(self.info.workers, x * y * z * self.info.workers_per_block) * cluster, 1, 1
        return max(min(resident_clusters, -(-x // cluster) * y * z), 1) * cluster, 1, 1

    def blocks_per_sm(self, most: int, sm_count: int) -> int:
        """How many to let share an SM that holds `most`.

        Blocks that stream at the speed of memory gain nothing from company, and a thin last wave
        cannot keep that speed. So the waves are evened out, if that takes no more of them.
        """
        is_fixed = self.info.persistent or self.info.cluster > 1 or self.is_cooperative
        if is_fixed or not self.info.streaming_bytes:
            return most
        each = -(-math.prod(self.logical_grid) // sm_count)
        waves, enough = -(-each // most), -(-_STREAMING_BYTES // self.info.streaming_bytes)
        return most if waves == 1 else min(most, max(-(-each // waves), enough, 2))


def launches(bound: Bound, variant: Variant) -> Iterator[Launch]:
    """A kernel with an empty grid has none."""
    for call, grid in zip(bound.program.calls, bound.grids, strict=True):
        info = variant.kernels[call.symbol]
        if info.persistent and math.prod(grid) > MAX_GRID[0]:
            raise _refusal(bound, f"its grid {grid} has more than {MAX_GRID[0]} blocks")
        if not info.persistent and grid[0] % info.cluster:
            raise _refusal(
                bound, f"its grid {grid} is not whole clusters of {info.cluster} along x"
            )
        if all(grid):
            values = (_value(param, bound, variant, call, grid) for param in info.params)
            yield Launch(info, grid, tuple(values), call.is_cooperative)


def _value(param: Param, bound: Bound, variant: Variant, call: KernelCall, grid: Grid) -> Value:
    if param.kind == "grid":
        return grid[param.dim].to_bytes(4, "little")
    if not param.is_from_call:
        return Workspace(f"workspace {param.argument}", param.size_bytes, param.kind == "zeroed")
    name = call.arguments[param.argument]
    if param.kind == "pointer":
        return Pointer(name)
    if param.kind == "tensor_map":
        return Map(name, param.box, param.swizzle_bytes, param.unit, param.dims)
    if param.kind != "scalar":
        geometry = bound.geometries[name]
        numbers = geometry.shape if param.kind == "size" else geometry.strides
        return numbers[param.dim].to_bytes(8, "little", signed=True)
    if any(isinstance(each, ScalarParam) and each.name == name for each in bound.program.params):
        return Scalar(name)
    if name not in bound.sizes:
        raise _refusal(bound, f"no size or stride of an argument gives {name}")
    size, width = bound.sizes[name], variant.scalar_bytes[call.symbol][param.argument]
    try:
        return size.to_bytes(width, "little", signed=True)
    except OverflowError:
        raise _refusal(bound, f"the size {name} is {size}, beyond {8 * width} bits") from None


def _refusal(bound: Bound, reason: str) -> LaunchError:
    return LaunchError(f"{bound.program.name} cannot be launched: {reason}")
