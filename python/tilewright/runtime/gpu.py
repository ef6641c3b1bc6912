"""Loads kernels onto a GPU, and packs their parameters for the driver."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilewright.errors import LaunchError
from tilewright.runtime import driver, tensor_maps, workspaces
from tilewright.runtime.binding import Bound
from tilewright.runtime.driver import Device
from tilewright.runtime.launches import Launch, Map, Pointer, Scalar, Workspace
from tilewright.runtime.tensor_maps import MAP_BYTES
from tilewright_ir.targets import PORTABLE_CLUSTER_BLOCKS, RESERVED_SHARED_BYTES
from tilewright_passes.launch import KernelInfo

Words = Mapping[str, Any]
"""The address of each tensor, and the bytes of each scalar argument."""

_SLOT_BYTES = 8
_COOPERATIVE = "COOPERATIVE", "cooperative"
_STARTS_EARLY = "PROGRAMMATIC_STREAM_SERIALIZATION", "programmaticStreamSerializationAllowed"
"""It may start before the kernel ahead of it in the stream has ended."""


@dataclass(frozen=True)
class Function:
    handle: Any
    resident_clusters: int
    """How many of its clusters the device holds at once."""


Packed = tuple[Callable[[], tuple[Any]], object]
"""A launch on one stream, which gives the driver's status, and the memory that it reads.

Any number of threads may start it at once.
"""


@functools.cache
def _module(device: Device, cubin: bytes) -> Any:
    """A module is never unloaded, since a CUDA graph may outlive the kernel that it captured."""
    return driver.call("cuModuleLoadData", cubin)


@functools.cache
def load(device: Device, cubin: bytes, info: KernelInfo) -> Function:
    """The device's context must be current."""
    api = driver.api()
    handle = driver.call("cuModuleGetFunction", _module(device, cubin), info.symbol.encode())
    keys = api.CUfunction_attribute
    limit = keys.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    most_bytes = device.shared_bytes if info.streaming_bytes else info.shared_bytes
    driver.call("cuFuncSetAttribute", handle, limit, most_bytes)
    if info.cluster > PORTABLE_CLUSTER_BLOCKS:
        allowed = keys.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        driver.call("cuFuncSetAttribute", handle, allowed, 1)
    if info.cluster > 1:
        config = _config((info.cluster, 1, 1), info)
        if not (resident := driver.call("cuOccupancyMaxActiveClusters", handle, config)):
            raise LaunchError(
                f"{device} cannot hold a cluster of {info.symbol}: {info.cluster} blocks, each of "
                f"{info.threads} threads and {info.shared_bytes} bytes of shared memory; "
                "use smaller clusters or blocks"
            )
        return Function(handle, resident)
    query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
    per_sm = driver.call(query, handle, info.threads, info.shared_bytes)
    return Function(handle, per_sm * device.sm_count)


class Packer:
    """Packs one launch for any addresses. What does not depend on them is prepared once.

    The memory holds the tensor maps, then a slot for each other parameter, then the table of
    pointers to them all that the driver reads.
    """

    def __init__(
        self, launch: Launch, cubin: bytes, bound: Bound, device: Device, words: Words
    ) -> None:
        """`words` are those of any call. The device's context must be current."""
        info, values = launch.info, launch.values
        function = load(device, cubin, info)
        self._handle, grid = function.handle, launch.grid(function.resident_clusters)
        if launch.is_cooperative and math.prod(grid) > (
            room := function.resident_clusters * info.cluster
        ):
            raise LaunchError(
                f"{info.symbol} has a barrier for all its {math.prod(grid)} blocks, but {device} "
                f"holds only {room} at once; use a smaller grid, and loop over the work"
            )
        most = max(function.resident_clusters // device.sm_count, 1)
        if (sharers := launch.blocks_per_sm(most, device.sm_count)) < most:
            # Only by asking for more shared memory can a launch keep blocks off an SM.
            info = replace(
                info, shared_bytes=device.shared_bytes // (sharers + 1) + RESERVED_SHARED_BYTES
            )
        starts_early = info.dependent_launch and device.capability[0] >= 9
        flag = _COOPERATIVE if launch.is_cooperative else _STARTS_EARLY if starts_early else None
        self._config = functools.lru_cache(functools.partial(_config, grid, info, flag))
        self._launch = driver.api().cuLaunchKernelEx
        self._offsets, self._table = [0] * len(values), 0
        for index in sorted(range(len(values)), key=lambda i: not isinstance(values[i], Map)):
            self._offsets[index] = self._table
            self._table += MAP_BYTES if isinstance(values[index], Map) else _SLOT_BYTES
        slots = list(zip(self._offsets, values, strict=True))
        self._maps, self._pointers, self._scalars = (
            [(offset, value.name) for offset, value in slots if isinstance(value, kind)]
            for kind in (Map, Pointer | Workspace, Scalar)
        )
        self._needs = [value for value in values if isinstance(value, Workspace)]
        self._place = bound.framework, device
        self.pack = self._pack_later if self._needs else self._pack
        self._memory_type = ctypes.c_char * (self._table + _SLOT_BYTES * len(values) + MAP_BYTES)
        self._format = struct.Struct(f"{self._table}s{len(values)}Q")
        memory, base, skip = self._allocate()
        for offset, value in slots:
            if isinstance(value, Map):
                geometry = bound.geometries[value.name]
                tensor_maps.encode(base + offset, value, geometry, words[value.name], device)
            elif isinstance(value, bytes):
                struct.pack_into("8s", memory, skip + offset, value)
        self._template = memory.raw[skip : skip + self._table]
        self._encoded_at = {name: words[name] for _, name in self._maps}

    def _pack_later(self, words: Words, stream: int) -> Packed:
        """Only when it starts is it known whether the stream is being captured."""

        def pack(addresses: Words) -> Packed:
            return self._pack({**words, **addresses}, stream)

        return workspaces.starter(self._needs, pack, *self._place, stream), None

    def _pack(self, words: Words, stream: int) -> Packed:
        memory, base, skip = self._allocate()
        self._format.pack_into(memory, skip, self._template, *[base + at for at in self._offsets])
        for offset, name in self._maps:
            if words[name] != self._encoded_at[name]:
                tensor_maps.move(base + offset, words[name])
        for offset, name in self._pointers:
            struct.pack_into("Q", memory, skip + offset, words[name])
        for offset, name in self._scalars:
            struct.pack_into("8s", memory, skip + offset, words[name])
        operands = self._config(stream), self._handle, base + self._table, 0
        return functools.partial(self._launch, *operands), memory

    def _allocate(self) -> tuple[Any, int, int]:
        """New memory, its first address that suits a tensor map, and that one's offset."""
        memory = self._memory_type()
        address = ctypes.addressof(memory)
        skip = -address % MAP_BYTES
        return memory, address + skip, skip


def _config(
    grid: tuple[int, ...], info: KernelInfo, flag: tuple[str, str] | None = None, stream: int = 0
) -> Any:
    """`flag` is a launch attribute to set, and its field."""
    api = driver.api()
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = info.threads, 1, 1
    config.sharedMemBytes, config.hStream = info.shared_bytes, stream
    if flag:
        attribute = api.CUlaunchAttribute()
        attribute.id = getattr(api.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{flag[0]}")
        setattr(attribute.value, flag[1], 1)
        config.attrs, config.numAttrs = [attribute], 1
    return config
