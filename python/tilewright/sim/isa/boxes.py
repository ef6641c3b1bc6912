"""Which bytes of a tensor one copy takes: a tile, four rows, or a column of im2col."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.sim.isa.swizzle import CHUNK_BYTES
from tilewright.sim.ptx.types import Array
from tilewright.sim.tma.descriptor import Descriptor, corner_bits


class Refused(Exception):
    """The hardware faults on this copy."""

    def __init__(self, message: str, rule: str = "invalid-operand") -> None:
        super().__init__(message)
        self.rule = rule


@dataclass(slots=True)
class Box:
    """What a copy takes, as rows of bytes that are contiguous in global memory."""

    map: Descriptor
    rows: int
    row_bytes: int
    # The rows that lie in the tensor, their addresses, and the bytes of each that lie in it.
    inside: Array
    addresses: Array
    first: int
    last: int

    @property
    def size_bytes(self) -> int:
        """What an mbarrier counts, which leaves out the padding of packed elements."""
        return self.rows * self.row_bytes


def place(map: Descriptor, mode: str, at: Sequence[int], offsets: Sequence[int]) -> Box:
    """The box at some coordinates. `mode` is the instruction's, such as "tile::gather4"."""
    if mode.startswith("im2col") != bool(map.corners):
        kind = "an im2col" if map.corners else "a tiled"
        raise Refused(f"a .{mode} copy is given {kind} tensor map")
    rank = 2 if mode.endswith("4") else len(at)
    if rank != map.rank:
        raise Refused(f"a {rank}-dimensional copy is given a tensor map of rank {map.rank}")
    if map.corners:
        return _column(map, at, offsets, *map.corners)
    return _four_rows(map, at) if mode.endswith("4") else _tile(map, at)


def check_store(map: Descriptor, at: Sequence[int], reduces: bool) -> None:
    if min(at) < 0:
        message = f"a tensor store starts at {at}; only loads may start below zero"
        raise Refused(message, "out-of-bounds")
    if map.element.name == "b4x16_p64" or (reduces and map.element.bits < 8):
        raise Refused(
            f"elements of .{map.element.name} cannot be {'reduced' if reduces else 'stored'}"
        )
    if map.corners and (min(map.corners[0]) < 0 or max(map.corners[1]) > 0):
        raise Refused(
            f"an im2col store has the corners {map.corners}, which reach outside the tensor"
        )


def _strides(map: Descriptor) -> tuple[int, ...]:
    """The first counts only if the map is interleaved: its elements are then slices of channels."""
    return (map.interleave_bytes, *map.strides_bytes)


def _rows(
    map: Descriptor, start: int, rows: int, inside: Array, offsets: Array, corner: int = 0
) -> Box:
    """Rows at `offsets` from `corner`, that begin at element `start` of the innermost dimension."""
    corner = map.address + (corner if len(offsets) else 0)
    if size := map.interleave_bytes:
        return Box(map, rows, size, inside, offsets + corner, 0, size)
    bits = map.element.bits
    align = 128 * bits // 8 if map.element.padded_bytes else CHUNK_BYTES
    if start * bits % (8 * align):
        message = (
            f"the box is misaligned: its innermost coordinate {start} is at byte "
            f"{start * bits / 8:.12g}, which is no multiple of {align}"
        )
        raise Refused(message, "misaligned")
    first, last = max(-start, 0) * bits // 8, min(map.box[0], map.shape[0] - start) * bits // 8
    addresses = offsets + (corner + start * bits // 8)
    return Box(map, rows, map.box[0] * bits // 8, inside, addresses, first, last)


def _tile(map: Descriptor, at: Sequence[int]) -> Box:
    corner, axes = 0, []
    for axis, count, step, stride, size in _axes(map):
        start = at[axis]
        first, last = -(start // step), -((start - size) // step)
        axes.append(
            (count, first if first > 0 else 0, last if last < count else count, step * stride)
        )
        corner += start * stride
    rows, inside, offsets = _lattice(*axes)
    return _rows(map, at[0], rows, inside, offsets, corner)


@functools.lru_cache(maxsize=64)
def _axes(map: Descriptor) -> list[tuple[int, int, int, int, int]]:
    """For each axis of a tile's rows: its number, rows, step, stride and size in the tensor."""
    axes = []
    for axis in reversed(range(0 if map.interleave_bytes else 1, map.rank)):
        step = map.element_strides[axis]
        count = 1 if map.interleave_bytes and axis == map.rank - 2 else -(-map.box[axis] // step)
        axes.append((axis, count, step, _strides(map)[axis], map.shape[axis]))
    return axes


@functools.lru_cache(maxsize=256)
def _lattice(*axes: tuple[int, int, int, int]) -> tuple[int, Array, Array]:
    """Each axis has its rows, the range of those that are inside, and the bytes between two."""
    rows, inside = 1, np.zeros(1, np.int64)
    offsets = inside
    for count, first, last, stride in axes:
        taken = np.arange(first, last)
        inside = (inside[:, None] * count + taken).ravel()
        offsets = (offsets[:, None] + taken * stride).ravel()
        rows *= count
    return rows, inside, offsets


def _listed(map: Descriptor, start: int, coordinates: dict[int, Array]) -> Box:
    """Rows with a coordinate each in some dimensions."""
    fits = np.all([(x >= 0) & (x < map.shape[axis]) for axis, x in coordinates.items()], axis=0)
    offsets = np.sum([x[fits] * _strides(map)[axis] for axis, x in coordinates.items()], axis=0)
    return _rows(map, start, len(fits), np.flatnonzero(fits), offsets)


def _four_rows(map: Descriptor, at: Sequence[int]) -> Box:
    if map.box[1] != 1:
        raise Refused(f"a copy of four rows needs a box of one row, and is given {map.box[1]}")
    return _listed(map, at[0], {1: np.array(at[1:])})


def _column(
    map: Descriptor,
    at: Sequence[int],
    offsets: Sequence[int],
    lower: Sequence[int],
    upper: Sequence[int],
) -> Box:
    """The filter's base walks from `at` between the corners, and on into the next image."""
    moves, coordinates = np.arange(map.box[1]), {}
    for axis, offset, low, high in zip(map.spatial_axes, offsets, lower, upper, strict=True):
        start, step, end = at[axis], map.element_strides[axis], map.shape[axis] + high
        if not low <= start < end:
            message = f"coordinate {axis} of an im2col copy is {start}, outside its corners"
            raise Refused(f"{message} at {low} and {end - 1}", "out-of-bounds")
        if offset >> (bits := corner_bits(map.rank)):
            raise Refused(f"an im2col offset is {offset}, and must be less than {2**bits}")
        wraps, place = np.divmod(moves + (start - end) // step, -((low - end) // step))
        is_first_pass = wraps < 0
        coordinates[axis] = (
            np.where(is_first_pass, start + moves * step, low + place * step) + offset
        )
        moves = np.where(is_first_pass, 0, wraps + 1)
    coordinates[map.rank - 1] = at[-1] + moves * map.element_strides[-1]
    if map.interleave_bytes:
        coordinates[map.rank - 2] = np.full(len(moves), at[-2])
    return _listed(map, at[0], coordinates)
