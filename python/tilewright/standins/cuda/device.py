"""What the program is told of its one GPU, and of errors."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np

from tilewright.sim import limits
from tilewright.standins.card import Card
from tilewright.standins.cuda.errors import Code, Failure
from tilewright.standins.cuda.session import Int, Session, answers, api, check_device, has_no_effect

_VERSION = 13000
_UUID = b"Tilewright's GPU"
_NAME_BYTES = 256
# By CUlimit: a thread's stack, the buffer of printf and the heap of malloc.
_LIMITS = {0: 1 << 10, 1: 1 << 20, 2: 8 << 20}

# The fields of cudaDeviceProp after the name and the identifiers, up to the last that is not zero.
# Each is a number of CUdevice_attribute, with a "z" if it is a size_t and a "-" if CUDA 13 dropped
# it. "0*n" stands for n fields about textures and surfaces.
_PROPERTIES = """
    8z 12 10 11z 1 2 3 4 5 6 7 13- 9z 75 76 14z 51z 15- 16 17- 18 19 20- 0*2 0- 0*37 30z 31 32 33 34
    50 35 40 41 36- 37 38 108 39 78 79 80 81z 82 83 84 85 86 87- 88 89 90 91 95 96- 97z 100 101 106
    109 111z 99 112 113 114 115 116 117 118 119 121 125 120
"""

has_no_effect("""
    cudaSetDeviceFlags cudaDeviceSetCacheConfig cudaDeviceSetSharedMemConfig cuCtxSetCacheConfig
    cudaCtxResetPersistingL2Cache cuCtxResetPersistingL2Cache cudaProfilerStart cudaProfilerStop
    cuProfilerStart cuProfilerStop
""")
answers("cudaGetDeviceCount cuDeviceGetCount", "i", 1)
answers("cudaGetDevice cudaChooseDevice cudaGetDeviceFlags cudaDeviceGetCacheConfig", "i", 0)
answers("cudaDeviceCanAccessPeer cuDeviceCanAccessPeer", "i", 0)
answers("cudaDriverGetVersion cudaRuntimeGetVersion cuDriverGetVersion", "i", _VERSION)


def _attributes(card: Card) -> dict[int, int]:
    """By CUdevice_attribute. What is left out is 0, which denies a feature."""
    features = (15, 19, 31, 41, 78, 79, 80, 83, 89, 90, 91, 95, 99, 115)
    return {
        1: card.block_threads,
        **dict(enumerate((*limits.MAX_BLOCK, *limits.MAX_GRID), 2)),
        8: card.default_shared_bytes,
        9: limits.MAX_CONSTANT_BYTES,
        10: card.warp_threads,
        11: 2**31 - 1,  # The largest pitch.
        12: card.sm_registers,
        13: card.clock_khz,
        14: 512,  # The alignment of a texture, which some allocators use.
        16: card.sm_count,
        36: card.memory_clock_khz,
        37: card.memory_bus_bits,
        38: card.l2_bytes,
        39: card.sm_threads,
        40: 1,  # Copy engines.
        51: 32,  # The alignment of a pitch.
        75: card.capability[0],
        76: card.capability[1],
        81: card.sm_shared_bytes,
        82: card.sm_registers,
        97: card.block_shared_bytes,
        106: card.sm_blocks,
        111: card.reserved_shared_bytes,
        **dict.fromkeys((120, 127), card.capability >= (9, 0)),  # Clusters and tensor maps.
        **dict.fromkeys(features, 1),
    }


def properties(card: Card, is_cuda_12: bool) -> bytes:
    values = _attributes(card)
    data = card.name.encode().ljust(_NAME_BYTES, b"\0") + _UUID + bytes(16)
    data += card.memory_bytes.to_bytes(8, "little")
    for field in _PROPERTIES.split():
        if is_cuda_12 or not field.endswith("-"):
            number, _, count = field.rstrip("z-").partition("*")
            size = ctypes.sizeof(ctypes.c_size_t if field.endswith("z") else ctypes.c_int)
            value = values.get(int(number), 0).to_bytes(size, "little")
            data += bytes(-len(data) % size) + value * int(count or 1)
    # The struct goes on for at least this many bytes in both versions.
    return data + bytes(256)


def _properties(name: str, is_cuda_12: bool) -> None:
    @api(name)
    def get(session: Session, out: int, device: Int) -> None:
        check_device(device)
        session.process.write(out, np.frombuffer(properties(session.card, is_cuda_12), np.uint8))


_properties("cudaGetDeviceProperties", is_cuda_12=False)
_properties("cudaGetDeviceProperties_v2", is_cuda_12=True)


@api("cudaDeviceGetAttribute", "cuDeviceGetAttribute")
def _attribute(session: Session, out: int, attribute: Int, device: Int) -> None:
    check_device(device)
    if attribute < 1:
        raise Failure(Code.INVALID_VALUE)
    session.process.put(out, "i", _attributes(session.card).get(attribute, 0))


@api("cudaSetDevice", "cudaInitDevice")
def _set_device(session: Session, device: Int) -> None:
    check_device(device)


@api("cuDeviceGet")
def _device(session: Session, out: int, device: Int) -> None:
    check_device(device)
    session.process.put(out, "i", 0)


@api("cuDeviceGetName")
def _name(session: Session, out: int, room: Int, device: Int) -> None:
    check_device(device)
    name = session.card.name.encode()[: max(room - 1, 0)]
    session.process.put(out, f"{len(name) + 1}s", name)


@api("cudaDeviceGetPCIBusId", "cuDeviceGetPCIBusId")
def _bus(session: Session, out: int, room: Int) -> None:
    text = b"0000:00:00.0"[: max(room - 1, 0)]
    session.process.put(out, f"{len(text) + 1}s", text)


@api("cudaDeviceSetLimit", "cuCtxSetLimit")
def _set_limit(session: Session, limit: Int, value: int) -> None:
    session.limits[limit] = value


@api("cudaDeviceGetLimit", "cuCtxGetLimit")
def _get_limit(session: Session, out: int, limit: Int) -> None:
    session.process.put(out, "N", (_LIMITS | session.limits).get(limit, 0))


@api("cuDeviceGetUuid")
def _uuid(session: Session, out: int) -> None:
    session.process.put(out, "16s", _UUID)


@api("cuDeviceTotalMem")
def _total_memory(session: Session, out: int) -> None:
    session.process.put(out, "N", session.card.memory_bytes)


@api("cuDeviceComputeCapability")
def _capability(session: Session, major: int, minor: int) -> None:
    for out, value in zip((major, minor), session.card.capability, strict=True):
        session.process.put(out, "i", value)


@api("cudaDeviceReset", "cudaThreadExit", "cuDevicePrimaryCtxReset")
def _reset(session: Session) -> None:
    for block in list(session.heap.blocks.values()):
        if not block.is_variable:
            session.heap.free(block)
    for module in session.binaries.values():
        module.reset_variables()


def _describer(runtime: str, driver: str, describe: Callable[[Code, bool], str]) -> None:
    codes = {int(code): code for code in Code}

    @api(runtime)
    def returned(session: Session, code: Int) -> int:
        return session.string(describe(codes[code], True) if code in codes else f"error {code}")

    @api(driver)
    def stored(session: Session, code: Int, out: int) -> None:
        text = describe(codes[code], False) if code in codes else f"error {code}"
        session.process.put(out, "P", session.string(text))


_describer(
    "cudaGetErrorName",
    "cuGetErrorName",
    lambda code, is_runtime: code.runtime_name if is_runtime else code.driver_name,
)
_describer("cudaGetErrorString", "cuGetErrorString", lambda code, _: code.text)
