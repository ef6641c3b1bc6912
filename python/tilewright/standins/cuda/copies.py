"""The functions that allocate, copy and fill memory."""

from __future__ import annotations

import numpy as np

from tilewright.sim import synchronize
from tilewright.standins.cuda.errors import Code, Failure, invalid, unsupported
from tilewright.standins.cuda.heap import DEVICE_ADDRESSES, Block, Kind
from tilewright.standins.cuda.modules import variable_at
from tilewright.standins.cuda.session import Int, Session, answers, api, has_no_effect
from tilewright.standins.cuda.streams import CONTEXT, enqueue, stream_of

_PITCH_BYTES = 512
_HOST_TO_HOST, _TO_DEVICE, _TO_HOST, _ON_DEVICE, _BY_ADDRESS = range(5)
# cudaMemoryType and CUmemorytype.
_UNREGISTERED, _HOST, _DEVICE, _MANAGED = range(4)
_POOL = 0x10

has_no_effect("""
    cudaMemAdvise cudaMemPrefetchAsync cuMemAdvise cuMemPrefetchAsync cudaStreamAttachMemAsync
    cuStreamAttachMemAsync cudaMemPoolSetAttribute cuMemPoolSetAttribute cudaMemPoolTrimTo
    cuMemPoolTrimTo cudaMemPoolDestroy cuMemPoolDestroy cudaDeviceSetMemPool cuDeviceSetMemPool
""")
answers(
    """cudaDeviceGetDefaultMemPool cudaDeviceGetMemPool cudaMemPoolCreate cuDeviceGetDefaultMemPool
    cuDeviceGetMemPool cuMemPoolCreate""",
    "P",
    _POOL,
)


def _allocate(session: Session, size: int, kind: Kind, origin: str) -> int:
    heap = session.heap
    if heap.used_bytes + size > session.card.memory_bytes:
        raise Failure(Code.OUT_OF_MEMORY)
    if not size:
        return 0
    name = heap.numbered(origin)
    block = heap.on_device(size, name) if kind == "device" else heap.on_host(size, name, kind)
    return block.address


def _allocator(kind: Kind, name: str) -> None:
    @api(name)
    def allocate(session: Session, out: int, size: int) -> None:
        session.process.put(out, "P", _allocate(session, size, kind, name))


_ALLOCATORS: dict[Kind, str] = {
    "device": """cudaMalloc cudaMallocAsync cudaMallocFromPoolAsync cuMemAlloc cuMemAllocAsync
        cuMemAllocFromPoolAsync""",
    "pinned": "cudaMallocHost cudaHostAlloc cuMemAllocHost cuMemHostAlloc",
    "managed": "cudaMallocManaged cuMemAllocManaged",
}
for _kind, _names in _ALLOCATORS.items():
    for _name in _names.split():
        _allocator(_kind, _name)


@api("cudaMallocPitch", "cuMemAllocPitch")
def _allocate_pitched(session: Session, out: int, out_pitch: int, width: int, height: int) -> None:
    pitch = width + -width % _PITCH_BYTES
    session.process.put(out, "P", _allocate(session, pitch * height, "device", "cudaMallocPitch"))
    session.process.put(out_pitch, "N", pitch)


def _release(session: Session, address: int, *kinds: Kind) -> None:
    block = session.heap.blocks.get(address)
    if block and block.kind in kinds:
        synchronize()
        session.heap.free(block)
    elif address:
        raise invalid(f"no {kinds[0]} allocation starts at {address:#x}, or it was freed already")


@api("cudaFree", "cuMemFree")
def _free(session: Session, address: int) -> None:
    _release(session, address, "device", "managed")


@api("cudaFreeAsync", "cuMemFreeAsync")
def _free_later(session: Session, address: int, stream: int) -> None:
    # A graph may run again, so what is freed during its capture has to stay.
    if not stream_of(session, stream).capture:
        _free(session, address)


@api("cudaFreeHost", "cuMemFreeHost")
def _free_host(session: Session, address: int) -> None:
    _release(session, address, "pinned")


@api("cudaHostRegister", "cuMemHostRegister")
def _register(session: Session, address: int, size: int) -> None:
    heap = session.heap
    above = heap.table.around(address)[1]
    other = heap.holder(address) or (above if above and above.address < address + size else None)
    if isinstance(other, Block):
        raise Failure(Code.HOST_MEMORY_ALREADY_REGISTERED)
    if other is None:  # Kernels reach a tensor's memory already.
        heap.register(address, size, heap.numbered("cudaHostRegister"), "registered")


@api("cudaHostUnregister", "cuMemHostUnregister")
def _unregister(session: Session, address: int) -> None:
    if session.heap.holder(address) is None:
        raise Failure(Code.HOST_MEMORY_NOT_REGISTERED)
    if address in session.heap.blocks:
        _release(session, address, "registered")


@api("cudaHostGetDevicePointer", "cuMemHostGetDevicePointer")
def _device_pointer(session: Session, out: int, address: int) -> None:
    if session.heap.holder(address) is None:
        raise Failure(Code.INVALID_VALUE)
    session.process.put(out, "P", address)


@api("cudaMemGetInfo", "cuMemGetInfo")
def _info(session: Session, free: int, total: int) -> None:
    session.process.put_optional(free, "N", session.card.memory_bytes - session.heap.used_bytes)
    session.process.put_optional(total, "N", session.card.memory_bytes)


def _memory_type(session: Session, address: int) -> int:
    if (holder := session.heap.holder(address)) is None:
        return _UNREGISTERED
    kind = holder.kind if isinstance(holder, Block) else "device"
    return {"device": _DEVICE, "managed": _MANAGED}.get(kind, _HOST)


@api("cudaPointerGetAttributes")
def _pointer_attributes(session: Session, out: int, address: int) -> None:
    kind = _memory_type(session, address)
    pointers = address * (kind != _UNREGISTERED), address * (kind != _DEVICE)
    session.process.put(out, "iiPP", kind, -2 * (kind == _UNREGISTERED), *pointers)


@api("cuPointerGetAttribute")
def _pointer_attribute(session: Session, out: int, attribute: Int, address: int) -> None:
    holder, kind = session.heap.holder(address), _memory_type(session, address)
    if holder is None or (attribute, kind) == (4, _DEVICE):
        raise Failure(Code.INVALID_VALUE)
    # By CUpointer_attribute.
    values = {1: ("P", CONTEXT), 2: ("i", min(kind, _DEVICE)), 3: ("P", address), 4: ("P", address)}
    values |= {7: ("Q", holder.address), 8: ("i", kind == _MANAGED), 9: ("i", 0)}
    values |= {11: ("P", holder.address), 12: ("N", holder.end - holder.address), 13: ("i", 1)}
    if attribute not in values:
        raise unsupported(f"attribute {attribute} of a pointer is not simulated")
    session.process.put(out, *values[attribute])


@api("cuPointerGetAttributes")
def _several_attributes(session: Session, count: Int, names: int, outs: int, address: int) -> None:
    get = session.process.get
    for attribute, out in zip(get(names, f"{count}i"), get(outs, f"{count}P"), strict=True):
        try:
            _pointer_attribute(session, out, attribute, address)
        except Failure as failure:
            if failure.rule:
                raise
            session.process.put(out, "i" if attribute in (2, 8, 9, 13) else "P", 0)


@api("cuMemGetAddressRange")
def _address_range(session: Session, base: int, size: int, address: int) -> None:
    if (holder := session.heap.holder(address)) is None:
        raise Failure(Code.NOT_FOUND)
    session.process.put_optional(base, "P", holder.address)
    session.process.put_optional(size, "N", holder.end - holder.address)


def _rows(width: int, height: int, *pitches: int) -> tuple[int, int]:
    """Rows with no gaps between them are one."""
    if height > 1 and width > min(pitches):
        raise invalid(f"a row of {width:,} bytes is longer than the pitch of {min(pitches):,}")
    is_dense = all(pitch == width for pitch in pitches)
    return (width * height, int(width * height > 0)) if is_dense else (width, height * (width > 0))


@api("cudaMemcpy2DAsync")
def _copy_rows(
    session: Session,
    target: int,
    target_pitch: int,
    source: int,
    source_pitch: int,
    width: int,
    height: int,
    direction: Int,
    stream: int,
) -> None:
    width, height = _rows(width, height, target_pitch, source_pitch)
    if not _HOST_TO_HOST <= direction <= _BY_ADDRESS:
        raise Failure(Code.INVALID_MEMCPY_DIRECTION)
    for role, address, on_device in (
        ("target", target, direction in (_TO_DEVICE, _ON_DEVICE)),
        ("source", source, direction in (_TO_HOST, _ON_DEVICE)),
    ):
        if height and not address:
            raise invalid(f"the {role} is null")
        is_known = address in DEVICE_ADDRESSES or session.heap.holder(address)
        if height and on_device and not is_known:
            raise invalid(f"the {role} {address:#x} is not device memory, as the direction says")

    def copy() -> None:
        for row in range(height):
            rows = target + row * target_pitch, source + row * source_pitch
            to, start = (session.heap.span(address, width) for address in rows)
            to.copy_from(start)

    enqueue(session, stream, copy)


@api("cudaMemcpy2D")
def _copy_rows_now(
    session: Session, to: int, a: int, start: int, b: int, width: int, height: int, direction: Int
) -> None:
    _copy_rows(session, to, a, start, b, width, height, direction, 0)


@api("cudaMemcpyAsync")
def _copy(session: Session, to: int, start: int, size: int, direction: Int, stream: int) -> None:
    _copy_rows(session, to, size, start, size, size, 1, direction, stream)


@api("cudaMemcpy")
def _copy_now(session: Session, to: int, start: int, size: int, direction: Int) -> None:
    _copy(session, to, start, size, direction, 0)


def _driver_copy(name: str, direction: int) -> None:
    @api(f"{name}Async")
    def copy(session: Session, to: int, start: int, size: int, stream: int) -> None:
        _copy(session, to, start, size, direction, stream)

    @api(name)
    def copy_now(session: Session, to: int, start: int, size: int) -> None:
        _copy(session, to, start, size, direction, 0)


_driver_copy("cuMemcpy", _BY_ADDRESS)
_driver_copy("cuMemcpyHtoD", _TO_DEVICE)
_driver_copy("cuMemcpyDtoH", _TO_HOST)
_driver_copy("cuMemcpyDtoD", _ON_DEVICE)


@api("cudaMemcpyToSymbolAsync")
def _to_symbol(
    session: Session, symbol: int, start: int, size: int, offset: int, direction: Int, stream: int
) -> None:
    _copy(session, variable_at(session, symbol).address + offset, start, size, direction, stream)


@api("cudaMemcpyToSymbol")
def _to_symbol_now(
    session: Session, symbol: int, start: int, size: int, offset: int, direction: Int
) -> None:
    _to_symbol(session, symbol, start, size, offset, direction, 0)


@api("cudaMemcpyFromSymbolAsync")
def _from_symbol(
    session: Session, to: int, symbol: int, size: int, offset: int, direction: Int, stream: int
) -> None:
    _copy(session, to, variable_at(session, symbol).address + offset, size, direction, stream)


@api("cudaMemcpyFromSymbol")
def _from_symbol_now(
    session: Session, to: int, symbol: int, size: int, offset: int, direction: Int
) -> None:
    _from_symbol(session, to, symbol, size, offset, direction, 0)


def _fill(
    session: Session, to: int, pitch: int, pattern: bytes, width: int, height: int, stream: int
) -> None:
    width, height = _rows(width, height, pitch)
    if height and to not in DEVICE_ADDRESSES and not session.heap.holder(to):
        raise invalid(f"{to:#x} is not device memory")

    def fill() -> None:
        for row in range(height):
            span = session.heap.span(to + row * pitch, width)
            span.write(np.frombuffer(pattern * (width // len(pattern)), np.uint8))

    enqueue(session, stream, fill)


def _filler(line: str, rows: str, item_bytes: int) -> None:
    @api(f"{rows}Async")
    def fill_rows(
        session: Session, to: int, pitch: int, value: int, count: int, height: int, stream: int
    ) -> None:
        pattern = value.to_bytes(8, "little")[:item_bytes]
        _fill(session, to, pitch, pattern, count * item_bytes, height, stream)

    @api(rows)
    def fill_rows_now(
        session: Session, to: int, pitch: int, value: int, count: int, height: int
    ) -> None:
        fill_rows(session, to, pitch, value, count, height, 0)

    @api(f"{line}Async")
    def fill(session: Session, to: int, value: int, count: int, stream: int) -> None:
        fill_rows(session, to, count * item_bytes, value, count, 1, stream)

    @api(line)
    def fill_now(session: Session, to: int, value: int, count: int) -> None:
        fill(session, to, value, count, 0)


_filler("cudaMemset", "cudaMemset2D", 1)
for _bits in (8, 16, 32):
    _filler(f"cuMemsetD{_bits}", f"cuMemsetD2D{_bits}", _bits // 8)
