"""Launches kernels, and tells what they need and how many of their blocks fit."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.errors import LaunchError
from tilewright.sim import checked, limits
from tilewright.sim.machine.shape import dim3
from tilewright.sim.ptx.syntax import PtxError
from tilewright.sim.report import Dim3
from tilewright.standins.cuda.errors import Code, Failure, invalid, unsupported
from tilewright.standins.cuda.modules import Kernel, kernel_at
from tilewright.standins.cuda.session import Int, Session, api, has_no_effect
from tilewright.standins.cuda.streams import enqueue
from tilewright_ir.targets import PORTABLE_CLUSTER_BLOCKS

# CUfunction_attribute.
_MAX_THREADS, _STATIC_SHARED, _CONSTANT, _LOCAL, _REGISTERS, _PTX_VERSION = range(6)
_BINARY_VERSION, _CACHE_MODE, _MAX_DYNAMIC_SHARED, _CARVEOUT, _NEEDS_CLUSTER = range(6, 11)
_CLUSTER_SIZE, _LARGE_CLUSTERS, _SCHEDULING = (11, 12, 13), 14, 15
# CUlaunchAttributeID. The others are hints.
_COOPERATIVE, _CLUSTER, _DEPENDENT = 2, 4, 6
_ATTRIBUTE_BYTES = 72
# The keys in the `extra` of cuLaunchKernel.
_END, _BUFFER, _BUFFER_SIZE = range(3)
_ASSUMED_REGISTERS = 32
"""`ptxas` decides the real number. This one never limits how many blocks fit."""

has_no_effect("""
    cudaFuncSetCacheConfig cudaFuncSetSharedMemConfig cuFuncSetCacheConfig cuFuncSetSharedMemConfig
    cuKernelSetCacheConfig cuFuncLoad
""")


@dataclass
class _Config:
    grid: Dim3
    block: Dim3
    shared_bytes: int
    stream: int
    cluster: Dim3 | None = None
    is_cooperative: bool = False
    is_dependent: bool = False


def _attributes(session: Session, kernel: Kernel) -> dict[int, int]:
    directives, sizes = kernel.program.entry.directives, kernel.program.symbols.sizes
    threads = directives.get("reqntid") or directives.get("maxntid") or (limits.MAX_BLOCK_THREADS,)
    static, (major, minor) = sizes["shared"] - limits.RESERVED_SHARED_BYTES, session.card.capability
    cluster = directives.get("reqnctapercluster")
    return {
        _MAX_THREADS: math.prod(threads),
        _STATIC_SHARED: static,
        _CONSTANT: sizes["const"],
        _LOCAL: sizes["local"],
        _REGISTERS: _ASSUMED_REGISTERS,
        _PTX_VERSION: kernel.architecture,
        _BINARY_VERSION: 10 * major + minor,
        _CACHE_MODE: 0,
        _MAX_DYNAMIC_SHARED: max(session.card.default_shared_bytes - static, 0),
        _CARVEOUT: -1,
        _NEEDS_CLUSTER: "explicitcluster" in directives,
        **dict(zip(_CLUSTER_SIZE, dim3("cluster", cluster) if cluster else (0, 0, 0), strict=True)),
        _LARGE_CLUSTERS: 0,
        _SCHEDULING: 0,
        **kernel.attributes,
    }


@api("cudaFuncGetAttributes")
def _get_attributes(session: Session, out: int, function: int) -> None:
    values = _attributes(session, kernel_at(session, function))
    order = (_STATIC_SHARED, _CONSTANT, _LOCAL, _MAX_THREADS, *range(_REGISTERS, _LARGE_CLUSTERS))
    session.process.put(out, "3N13i", *map(values.get, (*order, _SCHEDULING, _LARGE_CLUSTERS)))


@api("cuFuncGetAttribute", "cuKernelGetAttribute")
def _get_attribute(session: Session, out: int, attribute: Int, function: int) -> None:
    if (value := _attributes(session, kernel_at(session, function)).get(attribute)) is None:
        raise unsupported(f"attribute {attribute} of a kernel is not simulated")
    session.process.put(out, "i", value)


@api("cudaFuncSetAttribute", "cudaKernelSetAttributeForDevice", "cuFuncSetAttribute")
def _set_attribute(session: Session, function: int, attribute: Int, value: Int) -> None:
    kernel = kernel_at(session, function)
    room = session.card.block_shared_bytes - _attributes(session, kernel)[_STATIC_SHARED]
    if attribute < _MAX_DYNAMIC_SHARED or (attribute == _MAX_DYNAMIC_SHARED and value > room):
        raise Failure(Code.INVALID_VALUE)
    kernel.attributes[attribute] = value


@api("cuKernelSetAttribute")
def _set_kernel_attribute(session: Session, attribute: Int, value: Int, kernel: int) -> None:
    _set_attribute(session, kernel, attribute, value)


@api("cudaFuncGetParamInfo", "cuFuncGetParamInfo", "cuKernelGetParamInfo")
def _parameter(session: Session, function: int, index: int, offset: int, size: int) -> None:
    parameters = kernel_at(session, function).program.symbols.parameters
    if index >= len(parameters):
        raise Failure(Code.INVALID_VALUE)
    session.process.put(offset, "N", parameters[index].address)
    session.process.put_optional(size, "N", parameters[index].variable.size_bytes)


def _blocks_per_sm(session: Session, kernel: Kernel, threads: int, shared_bytes: int) -> int:
    card, values = session.card, _attributes(session, kernel)
    if threads < 1:
        raise Failure(Code.INVALID_VALUE)
    if threads > values[_MAX_THREADS] or shared_bytes > values[_MAX_DYNAMIC_SHARED]:
        return 0
    by_threads = card.sm_threads // (threads + -threads % limits.WARP_THREADS)
    by_memory = card.sm_shared_bytes // (kernel.program.dynamic_offset + shared_bytes)
    return min(card.sm_blocks, by_threads, by_memory)


@api("cudaOccupancyMaxActiveBlocksPerMultiprocessor", "cuOccupancyMaxActiveBlocksPerMultiprocessor")
@api("cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")
@api("cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")
def _active_blocks(session: Session, out: int, function: int, threads: Int, shared: int) -> None:
    count = _blocks_per_sm(session, kernel_at(session, function), threads, shared)
    session.process.put(out, "i", count)


@api("cuOccupancyMaxPotentialBlockSize", "cuOccupancyMaxPotentialBlockSizeWithFlags")
def _best_block(
    session: Session, grid: int, block: int, function: int, sizer: int, shared: int, limit: Int
) -> None:
    if sizer:
        raise unsupported("a function that gives the shared memory of a block is not simulated")
    kernel = kernel_at(session, function)
    most = min(_attributes(session, kernel)[_MAX_THREADS], limit or limits.MAX_BLOCK_THREADS)
    sizes = (most, *range(limits.WARP_THREADS, most, limits.WARP_THREADS))
    resident, threads = max((_blocks_per_sm(session, kernel, n, shared) * n, n) for n in sizes)
    session.process.put(grid, "i", resident // threads * session.card.sm_count)
    session.process.put(block, "i", threads)


@api("cudaOccupancyAvailableDynamicSMemPerBlock", "cuOccupancyAvailableDynamicSMemPerBlock")
def _available_shared(session: Session, out: int, function: int, blocks: Int) -> None:
    kernel = kernel_at(session, function)
    room = session.card.sm_shared_bytes // max(blocks, 1) - kernel.program.dynamic_offset
    allowed = _attributes(session, kernel)[_MAX_DYNAMIC_SHARED]
    session.process.put(out, "N", max(min(room, allowed), 0))


def _cluster(session: Session, kernel: Kernel, config: _Config) -> Dim3:
    values = _attributes(session, kernel)
    x, y, z = (max(values[key], 1) for key in _CLUSTER_SIZE)
    return config.cluster or (x, y, z)


def _occupancy_of_clusters(family: str, layout: str) -> None:
    @api(f"{family}OccupancyMaxActiveClusters")
    def active(session: Session, out: int, function: int, address: int) -> None:
        kernel, config = kernel_at(session, function), _read_config(session, address, layout)
        # Here the driver does not refuse a block that is larger than the kernel allows.
        threads = min(math.prod(config.block), _attributes(session, kernel)[_MAX_THREADS])
        per_sm = _blocks_per_sm(session, kernel, threads, config.shared_bytes)
        size = max(math.prod(_cluster(session, kernel, config)), 1)
        # A simulated card may have fewer SMs than one cluster needs, and still runs it.
        session.process.put(out, "i", per_sm * max(session.card.sm_count, size) // size)

    @api(f"{family}OccupancyMaxPotentialClusterSize")
    def largest(session: Session, out: int, function: int) -> None:
        session.process.put(out, "i", _largest_cluster(kernel_at(session, function)))


def _largest_cluster(kernel: Kernel) -> int:
    is_allowed = kernel.attributes.get(_LARGE_CLUSTERS)
    return limits.MAX_CLUSTER_BLOCKS if is_allowed else PORTABLE_CLUSTER_BLOCKS


# cudaLaunchConfig_t and CUlaunchConfig.
_RUNTIME_CONFIG, _DRIVER_CONFIG = "6INPPI", "7IPPI"
_occupancy_of_clusters("cuda", _RUNTIME_CONFIG)
_occupancy_of_clusters("cu", _DRIVER_CONFIG)


def _read_config(session: Session, address: int, layout: str) -> _Config:
    gx, gy, gz, bx, by, bz, shared, stream, attributes, count = session.process.get(address, layout)
    config = _Config((gx, gy, gz), (bx, by, bz), shared, stream)
    for index in range(count):
        key, x, y, z = session.process.get(attributes + index * _ATTRIBUTE_BYTES, "i4x3I")
        config.is_cooperative |= key == _COOPERATIVE and x != 0
        config.is_dependent |= key == _DEPENDENT and x != 0
        if key == _CLUSTER and any((x, y, z)):
            config.cluster = x, y, z
    return config


def _read_arguments(
    session: Session, kernel: Kernel, pointers: int, extra: int
) -> list[bytes] | bytes:
    process, parameters = session.process, kernel.program.symbols.parameters
    if not parameters:
        return []
    if pointers:
        addresses = process.get(pointers, f"{len(parameters)}P")
        sizes = (each.variable.size_bytes for each in parameters)
        return [process.read(*span).tobytes() for span in zip(addresses, sizes, strict=True)]
    given = {}
    while extra and (key := process.get(extra, "P")[0]) != _END:
        given[key], extra = process.get(extra + 8, "P")[0], extra + 16
    if _BUFFER not in given or _BUFFER_SIZE not in given:
        raise invalid(f"{kernel.title} has parameters, and was given none")
    return process.read(given[_BUFFER], process.get(given[_BUFFER_SIZE], "N")[0]).tobytes()


def _check_config(session: Session, kernel: Kernel, config: _Config, cluster: Dim3) -> None:
    """The rules that depend on earlier calls. The simulator knows the others."""
    allowed = _attributes(session, kernel)[_MAX_DYNAMIC_SHARED]
    if config.shared_bytes > allowed:
        raise invalid(
            f"{kernel.title} asks for {config.shared_bytes:,} bytes of dynamic shared memory, and "
            f"is allowed {allowed:,}",
            help="raise cudaFuncAttributeMaxDynamicSharedMemorySize with cudaFuncSetAttribute, "
            f"to at most {session.card.block_shared_bytes:,} less the static bytes",
        )
    if PORTABLE_CLUSTER_BLOCKS == _largest_cluster(kernel) < math.prod(cluster):
        raise invalid(
            f"{kernel.title} has clusters of more than {PORTABLE_CLUSTER_BLOCKS} blocks",
            help="set cudaFuncAttributeNonPortableClusterSizeAllowed",
        )


def _launch(
    session: Session, function: int, config: _Config, pointers: int, extra: int = 0
) -> None:
    kernel = kernel_at(session, function)
    cluster = _cluster(session, kernel, config)
    _check_config(session, kernel, config, cluster)
    args = _read_arguments(session, kernel, pointers, extra)

    def run() -> None:
        is_computed = False
        try:
            with session.heap.table.launch():
                is_computed = checked.launch(
                    kernel.unit.ptx,
                    args,
                    grid=config.grid,
                    block=config.block,
                    shared_bytes=config.shared_bytes,
                    entry=kernel.name,
                    cluster=cluster,
                    sm_count=max(session.card.sm_count, math.prod(cluster)),
                    cooperative=config.is_cooperative,
                    dependent=config.is_dependent,
                    variables=kernel.unit,
                ).is_computed
        except (checked.FindingsError, PtxError) as error:
            session.has_failed_launch = True
            raise Failure(Code.LAUNCH_FAILED) from error
        except Failure:
            raise
        except LaunchError as error:
            raise invalid(str(error).replace(kernel.name, kernel.title)) from error
        finally:
            # The blocks that did not run might have written anything.
            for allocation in () if is_computed else session.heap.table:
                allocation.fresh = None

    enqueue(session, config.stream, run, is_launch=True)


@api("cudaLaunchKernel", "__cudaLaunchKernel")
def _launch_plain(
    session: Session, function: int, grid: Dim3, block: Dim3, args: int, shared: int, stream: int
) -> None:
    _launch(session, function, _Config(grid, block, shared, stream), args)


@api("cudaLaunchCooperativeKernel")
def _launch_cooperative(
    session: Session, function: int, grid: Dim3, block: Dim3, args: int, shared: int, stream: int
) -> None:
    _launch(session, function, _Config(grid, block, shared, stream, is_cooperative=True), args)


@api("cudaLaunchKernelExC")
def _launch_configured(session: Session, config: int, function: int, args: int) -> None:
    _launch(session, function, _read_config(session, config, _RUNTIME_CONFIG), args)


@api("cuLaunchKernelEx")
def _driver_configured(session: Session, config: int, function: int, args: int, extra: int) -> None:
    _launch(session, function, _read_config(session, config, _DRIVER_CONFIG), args, extra)


def _driver_launch(name: str, is_cooperative: bool) -> None:
    @api(name)
    def launch(
        session: Session,
        function: int,
        gx: Int, gy: Int, gz: Int, bx: Int, by: Int, bz: Int,
        shared: Int, stream: int, args: int, extra: int,
    ) -> None:  # fmt: skip
        config = _Config((gx, gy, gz), (bx, by, bz), shared, stream, None, is_cooperative)
        _launch(session, function, config, args, 0 if is_cooperative else extra)


_driver_launch("cuLaunchKernel", is_cooperative=False)
_driver_launch("cuLaunchCooperativeKernel", is_cooperative=True)
