"""Moves one box of a tensor map between global and shared memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.sim.check.events import Actor, Effect
from tilewright.sim.check.findings import Halt
from tilewright.sim.isa.swizzle import CHUNK_BYTES, swizzled
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.registers import Undefined
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.types import Array
from tilewright.sim.tma.descriptor import Descriptor, UnusableMap, decode
from tilewright.sim.tma.fields import MAP_BYTES

_MAP_ALIGN_BYTES = 64
_SHARED_ALIGN_BYTES = 128
_SWIZZLE_PERIOD_BYTES = 1024

Writer = Callable[[access.Rows, Array, Undefined | None], object]


@dataclass(frozen=True)
class Box:
    """A box at some coordinates, as rows along the innermost dimension."""

    map: Descriptor
    start: Sequence[int]
    rows: int
    row_bytes: int
    # The rows that lie in the tensor, their addresses, and the bytes of each that lie in it.
    inside: Array
    addresses: Array
    first: int
    last: int

    @property
    def size_bytes(self) -> int:
        return self.rows * self.row_bytes

    def in_global(self, thread: Threads, first: int, last: int) -> access.Rows:
        addresses = self.addresses + first if last > first else self.addresses[:0]
        return access.Rows.shared_by("global", addresses, max(last - first, 1), thread.index, 1)

    def in_shared(self, space: str, address: int, thread: Threads) -> tuple[access.Rows, Array]:
        """The box's bytes in shared memory, and which chunk of the box each chunk of them is."""
        phase, span = address % _SWIZZLE_PERIOD_BYTES, self.map.swizzle_bytes
        starts, width, order = _arrangement(phase, self.rows, self.row_bytes, span)
        align = _SHARED_ALIGN_BYTES if len(starts) == 1 or address % _SHARED_ALIGN_BYTES else width
        return access.Rows.shared_by(space, starts + address, width, thread.index, align), order


@functools.lru_cache(maxsize=256)
def _arrangement(phase: int, rows: int, row_bytes: int, span: int) -> tuple[Array, int, Array]:
    # A row that is shorter than the swizzle's span still takes up a whole span.
    plain = np.arange(rows)[:, None] * (span or row_bytes) + np.arange(0, row_bytes, CHUNK_BYTES)
    offsets = swizzled(phase + plain.ravel(), span) - phase
    if span in (0, row_bytes):
        return np.zeros(1, np.int64), rows * row_bytes, np.argsort(offsets)
    return offsets, CHUNK_BYTES, np.arange(len(offsets))


def find_box(block: Block, thread: Threads, map_address: int, at: Sequence[int]) -> Box:
    """Reads the tensor map at a generic address, and places its box at the coordinates."""
    rows = access.Rows.shared_by(
        "generic", np.array([map_address]), MAP_BYTES, thread.index, _MAP_ALIGN_BYTES
    )
    actor = block.actor(thread)
    pieces = access.locate(block, actor, rows, Effect.READ)
    if not pieces:
        raise Halt
    try:
        found = decode(access.read(block, actor, pieces[0])[0].tobytes())
    except UnusableMap as reason:
        block.halt("unsupported" if reason.is_valid else "invalid-operand", str(reason), thread)
    if len(found.box) != len(at):
        message = f"a {len(at)}-dimensional copy is given a tensor map of rank {len(found.box)}"
        block.halt("invalid-operand", message, thread)
    if (
        found.element.bits < 8
        or found.element.is_tf32
        or max(found.element_strides) > 1
        or found.atom_bytes > CHUNK_BYTES
        or any((found.corners, found.interleave_bytes, found.fills_nan))
    ):
        block.halt("unsupported", "the simulator does not know this kind of map", thread)
    size = found.element.bits // 8
    if at[0] * size % CHUNK_BYTES:
        message = (
            f"the box is misaligned: its innermost coordinate {at[0]} is at byte {at[0] * size}, "
            f"which is no multiple of {CHUNK_BYTES}"
        )
        block.halt("misaligned", message, thread)
    numbers, addresses = np.zeros(1, np.int64), np.array([found.address + at[0] * size])
    for axis in range(len(at) - 1, 0, -1):
        steps = np.arange(max(-at[axis], 0), min(found.box[axis], found.shape[axis] - at[axis]))
        numbers = (numbers[:, None] * found.box[axis] + steps).ravel()
        addresses = (
            addresses[:, None] + (at[axis] + steps) * found.strides_bytes[axis - 1]
        ).ravel()
    first, last = max(-at[0], 0) * size, min(found.box[0], found.shape[0] - at[0]) * size
    return Box(
        found, at, math.prod(found.box[1:]), found.box[0] * size, numbers, addresses, first, last
    )


def read_global(block: Block, actor: Actor, box: Box) -> tuple[Array, Undefined | None]:
    """The box as 16-byte chunks, with zeros outside the tensor."""
    data = np.zeros((box.rows, box.row_bytes), np.uint8)
    rows = box.in_global(actor.threads, box.first, box.last)
    undefined = None
    if len(rows.addresses):
        data[box.inside, box.first : box.last], undefined = access.load(block, actor, rows)
    if undefined is not None:
        flags = np.zeros(data.shape, np.bool_)
        flags[box.inside, box.first : box.last] = undefined.bytes
        undefined = Undefined(flags.reshape(-1, CHUNK_BYTES), undefined.origin)
    return data.reshape(-1, CHUNK_BYTES), undefined


def read_shared(
    block: Block, actor: Actor, box: Box, address: int
) -> tuple[Array, Undefined | None]:
    """The box as rows."""
    rows, order = box.in_shared("shared", address, actor.threads)

    def arranged(data: Array) -> Array:
        result = np.empty((len(order), CHUNK_BYTES), data.dtype)
        result[order] = data.reshape(-1, CHUNK_BYTES)
        return result.reshape(box.rows, box.row_bytes)

    data, undefined = access.load(block, actor, rows)
    return arranged(data), undefined and Undefined(arranged(undefined.bytes), undefined.origin)


def write_global(
    block: Block, thread: Threads, box: Box, data: Array, undefined: Undefined | None, write: Writer
) -> None:
    """Stores the rows that lie in the tensor, each up to the next 16 bytes as the hardware does."""
    rows = box.in_global(thread, 0, box.last)
    if not len(rows.addresses):
        return
    part = (box.inside, slice(box.last))
    write(rows, data[part], undefined and undefined.rows(part))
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
