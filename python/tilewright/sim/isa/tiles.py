"""Moves one box of a tensor map between global and shared memory."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from tilewright.sim import _core
from tilewright.sim.check.events import Actor, Effect, Unit
from tilewright.sim.check.findings import Halt
from tilewright.sim.isa.boxes import Box
from tilewright.sim.isa.formats import TF32
from tilewright.sim.isa.swizzle import CHUNK_BYTES, swizzled
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.memory import UNWRITTEN_BYTE
from tilewright.sim.machine.registers import Origin, Undefined
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.types import Array
from tilewright.sim.tma.descriptor import Descriptor, UnusableMap, decode
from tilewright.sim.tma.fields import FILL_NAN, MAP_BYTES

_MAP_ALIGN_BYTES = 64
_SHARED_ALIGN_BYTES = 128
_SWIZZLE_PERIOD_BYTES = 1024

_TF32_NAN = 0x7FFFE000

# Where each chunk, or half of one, starts in the box, and how many bytes it has.
_Order = tuple[Array, int]
Writer = Callable[[access.Rows, Array, Undefined | None], object]


class _ConstantMaps(dict[int, Descriptor]):
    """The maps that a block has read where no kernel can write, by address."""

    def __init__(self, block: Block) -> None:
        super().__init__()


def read_map(block: Block, thread: Threads, map_address: int) -> Descriptor:
    """Reads the tensor map at a generic address."""
    known = block.state(_ConstantMaps)
    if map_address in known:
        return known[map_address]
    rows = access.Rows.shared_by(
        "generic", np.array([map_address]), MAP_BYTES, thread.index, _MAP_ALIGN_BYTES
    )
    actor = block.actor(thread, Unit.TENSOR_MAP)
    pieces = access.locate(block, actor, rows, Effect.READ)
    if not pieces:
        raise Halt
    try:
        found = decode(access.read(block, actor, pieces[0])[0].tobytes())
    except UnusableMap as reason:
        block.halt("unsupported" if reason.is_valid else "invalid-operand", str(reason), thread)
    if pieces[0].region.space in ("param", "const"):
        known[map_address] = found
    return found


def _in_global(box: Box, thread: Threads, first: int, last: int) -> access.Rows:
    addresses = box.addresses if last > first else box.addresses[:0]
    addresses = addresses + first if first else addresses
    return access.Rows.shared_by("global", addresses, max(last - first, 1), thread.index, 1)


def _in_shared(box: Box, space: str, address: int, thread: Threads) -> tuple[access.Rows, _Order]:
    """The box's bytes in shared memory, and where in the box they are from."""
    map = box.map
    row_bytes = box.row_bytes * map.element.shared_bits // map.element.bits
    # A row that is shorter than the swizzle's span still takes up a whole span.
    pitch = map.interleave_bytes or map.swizzle_bytes or row_bytes
    swizzle = map.swizzle_bytes, map.atom_bytes, map.flips_halves
    return _shared_rows(space, address, thread, (box.rows, row_bytes, pitch, *swizzle))


@functools.lru_cache(maxsize=1024)
def _shared_rows(
    space: str, address: int, thread: Threads, shape: tuple[int, int, int, int, int, bool]
) -> tuple[access.Rows, _Order]:
    starts, width, order = _arrangement(address % _SWIZZLE_PERIOD_BYTES, *shape)
    align = _SHARED_ALIGN_BYTES if len(starts) == 1 or address % _SHARED_ALIGN_BYTES else width
    rows = access.Rows.shared_by(space, starts + address, width, thread.index, align)
    return rows.with_runs(), order


@functools.lru_cache(maxsize=256)
def _arrangement(
    phase: int, rows: int, row_bytes: int, pitch: int, span: int, atom: int, flips: bool
) -> tuple[Array, int, _Order]:
    plain = (np.arange(rows)[:, None] * pitch + np.arange(0, row_bytes, CHUNK_BYTES)).ravel()
    offsets = swizzled(phase + plain, span, atom_bytes=atom) - phase
    size = CHUNK_BYTES >> flips
    parts = np.arange(0, CHUNK_BYTES * len(plain), size).reshape(len(plain), -1)
    parts ^= ((phase + plain[:, None]) >> 7 & flips) * size
    if offsets.min() == 0 and offsets.max() + CHUNK_BYTES == rows * row_bytes:
        return np.zeros(1, np.int64), rows * row_bytes, (parts[np.argsort(offsets)].ravel(), size)
    return offsets, CHUNK_BYTES, (parts.ravel(), size)


def read_global(block: Block, actor: Actor, box: Box) -> tuple[Array, Undefined | None]:
    """The box as it will be in shared memory, before the swizzle."""
    rows, element = _in_global(box, actor.threads, box.first, box.last), box.map.element
    data, undefined = access.load(block, actor, rows)
    data = _to_tf32(data) if element.is_tf32 and len(data) else data
    if data.shape != (box.rows, box.row_bytes):
        found, data = data, np.zeros((box.rows, box.row_bytes), np.uint8)
        if box.map.fills_nan:
            data.view(np.uint16)[...] = FILL_NAN
        if len(found):
            data[box.inside, box.first : box.last] = found
    if undefined is not None:
        flags = np.zeros(data.shape, np.bool_)
        flags[box.inside, box.first : box.last] = undefined.bytes
        undefined = Undefined(flags, undefined.origin)
    return (
        _padded(actor, data, undefined, element.bits) if element.padded_bytes else (data, undefined)
    )


def _to_tf32(data: Array) -> Array:
    values = data.view(np.float32)
    return np.where(np.isnan(values), np.uint32(_TF32_NAN), TF32.encode(values)).view(np.uint8)


def _padded(
    actor: Actor, data: Array, undefined: Undefined | None, bits: int
) -> tuple[Array, Undefined]:
    """Gives each 16 packed elements a chunk, the rest of which holds nothing."""
    size = 2 * bits
    chunks = np.full((data.size // size, CHUNK_BYTES), UNWRITTEN_BYTE, np.uint8)
    flags = np.ones(chunks.shape, np.bool_)
    chunks[:, :size] = data.reshape(-1, size)
    flags[:, :size] = undefined.bytes.reshape(-1, size) if undefined else False
    padding = Origin("the padding after 16 packed elements", actor.witness("copy"))
    return chunks, Undefined(flags, undefined.origin if undefined else padding)


def write_shared(
    block: Block,
    actor: Actor,
    box: Box,
    place: tuple[str, int],
    data: Array,
    undefined: Undefined | None,
) -> None:
    """Stores what `read_global` gave at an address in a state space."""
    rows, order = _in_shared(box, *place, actor.threads)

    def arranged(part: Array) -> Array:
        return _core.take_rows(part.reshape(-1), *order).reshape(-1, rows.width)

    flags = undefined and Undefined(arranged(undefined.bytes), undefined.origin)
    access.store(block, actor, rows, arranged(data), flags)


def read_shared(
    block: Block, actor: Actor, box: Box, address: int
) -> tuple[Array, Undefined | None]:
    """The box as the rows that global memory will hold."""
    rows, order = _in_shared(box, "shared", address, actor.threads)

    def arranged(part: Array) -> Array:
        result = np.empty((box.rows, part.size // box.rows), np.uint8)
        _core.put_rows(result.reshape(-1), order[0], part.reshape(-1, order[1]))
        if not box.map.element.padded_bytes:
            return result
        # Unlike a load, a store of 6-bit elements has a byte for each.
        bits = np.unpackbits(result[..., None], axis=2, count=6, bitorder="little")
        return np.packbits(bits.reshape(box.rows, -1), axis=1, bitorder="little")

    data, undefined = access.load(block, actor, rows)
    if undefined is None:
        return arranged(data), None
    flags = arranged(undefined.bytes * np.uint8(255)) != 0
    return arranged(data), Undefined(flags, undefined.origin)


def write_global(
    block: Block, thread: Threads, box: Box, data: Array, undefined: Undefined | None, write: Writer
) -> None:
    """Stores the rows that lie in the tensor, each up to the next 16 bytes as the hardware does."""
    rows = _in_global(box, thread, 0, box.last)
    if not len(rows.addresses):
        return
    part = (box.inside, slice(box.last))
    is_whole = data.shape == (len(rows.addresses), box.last)
    write(rows, data if is_whole else data[part], undefined and undefined.rows(part))
    excess = -box.last % CHUNK_BYTES
    if not excess:
        return
    window = access.find_window(block, "global", box.map.address)
    if window is None:
        return
    block.report(
        "tma-store-overrun",
        f"this store overwrites the {excess} bytes after each row of {window.name}: the hardware "
        f"clips only to multiples of {CHUNK_BYTES} bytes",
        thread,
        role="write",
        help=f"make a row a multiple of {CHUNK_BYTES} bytes, or store the last columns with st",
    )
    # Host memory past the last element is not ours to damage.
    tails = box.addresses + box.last
    fits = (tails >= window.low) & (tails + excess <= window.high)
    if window.is_writable:
        spill = data[box.inside[fits], box.last : box.last + excess]
        window.region.rows(excess)[tails[fits] - window.origin] = spill
