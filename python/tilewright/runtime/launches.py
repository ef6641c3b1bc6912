"""Turns a bound call into launches, in terms that the GPU and the simulator share."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilewright.errors import LaunchError
from tilewright.program import KernelCall, ScalarParam
from tilewright.runtime.binding import Bound, Grid
from tilewright.runtime.magnitudes import fits
from tilewright.runtime.variant import Variant
from tilewright.runtime.views import Geometry
from tilewright.symbolic import maximum, minimum, select
from tilewright_ir.targets import MAX_GRID, RESERVED_SHARED_BYTES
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


@dataclass(frozen=True)
class Number:
    value: int
    size_bytes: int


Value = Pointer | Map | Scalar | Workspace | Number
"""What fills one parameter of a PTX entry."""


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
            clusters = minimum(self.info.workers, x * y * z * self.info.workers_per_block)
        else:
            clusters = minimum(maximum(resident_clusters, 1), -(-x // cluster) * y * z)
        return clusters * cluster, 1, 1

    def blocks_per_sm(self, most: int, sm_count: int) -> int:
        """How many to let share an SM that holds `most`.

        Blocks that stream at the speed of memory gain nothing from company, and a thin last wave
        cannot keep that speed. So the waves are evened out, if that takes no more of them.
        """
        is_fixed = self.info.persistent or self.info.cluster > 1 or self.is_cooperative
        if is_fixed or not self.info.streaming_bytes:
            return most
        each = -(-math.prod(self.logical_grid) // sm_count)
        waves, enough = (
            maximum(-(-each // most), 1),
            -(-_STREAMING_BYTES // self.info.streaming_bytes),
        )
        return select(waves == 1, most, minimum(most, maximum(-(-each // waves), enough, 2)))

    def shared_bytes(self, resident_clusters: int, sm_count: int, block_bytes: int) -> int:
        """What to ask for, where a block can have `block_bytes`.

        Only by asking for more than it uses can a launch keep blocks off an SM.
        """
        most = maximum(resident_clusters // sm_count, 1)
        sharers = self.blocks_per_sm(most, sm_count)
        padded = block_bytes // (sharers + 1) + RESERVED_SHARED_BYTES
        return select(sharers < most, padded, self.info.shared_bytes)


def launches(bound: Bound, variant: Variant) -> Iterator[Launch]:
    """One whose grid is empty does nothing."""
    for call, grid in zip(bound.program.calls, bound.grids, strict=True):
        info = variant.kernels[call.symbol]
        if info.persistent and math.prod(grid) > MAX_GRID[0]:
            raise _refusal(bound, f"its grid {grid} has more than {MAX_GRID[0]} blocks")
        if not info.persistent and grid[0] % info.cluster:
            raise _refusal(
                bound, f"its grid {grid} is not whole clusters of {info.cluster} along x"
            )
        values = (_value(param, bound, variant, call, grid) for param in info.params)
        yield Launch(info, grid, tuple(values), call.is_cooperative)


def _value(param: Param, bound: Bound, variant: Variant, call: KernelCall, grid: Grid) -> Value:
    if param.kind == "grid":
        return Number(grid[param.dim], 4)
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
        return Number(numbers[param.dim], 8)
    if any(isinstance(each, ScalarParam) and each.name == name for each in bound.program.params):
        return Scalar(name)
    if name not in bound.sizes:
        raise _refusal(bound, f"no size or stride of an argument gives {name}")
    size, width = bound.sizes[name], variant.scalar_bytes[call.symbol][param.argument]
    if not fits(size, 8 * width):
        raise _refusal(bound, f"the size {name} is {size}, beyond {8 * width} bits")
    return Number(size, width)


def _refusal(bound: Bound, reason: str) -> LaunchError:
    return LaunchError(f"{bound.program.name} cannot be launched: {reason}")
