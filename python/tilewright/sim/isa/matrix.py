"""Warp-wide matrix instructions: ldmatrix, stmatrix and movmatrix, and what the products share."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.sim.isa.converge import whole_groups
from tilewright.sim.isa.decoder import Decoder, Pointer, Unsupported, rule
from tilewright.sim.isa.product import PADDED_BITS, Arrange, Matrix, unpack
from tilewright.sim.isa.swizzle import CHUNK_BYTES
from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Undefined, Vector
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.types import Array, DType, unsigned

_SHAPE = re.compile(r"m(\d{1,3})n(\d{1,3})k(\d{1,3})")


@dataclass(frozen=True, eq=False)
class Spread:
    """How the lanes of a warp hold a matrix: `places[lane, element]` is a flat index in it."""

    shape: tuple[int, ...]
    places: Array

    @staticmethod
    def of(shape: tuple[int, ...], lanes: Sequence[int], elements: Sequence[int]) -> Spread:
        """Takes what each bit of the lane's number, and of the element's, adds to the index."""
        places = np.zeros(1, np.int64)
        for step in (*elements, *lanes):
            places = np.concatenate([places, places + step])
        return Spread(shape, places.reshape(WARP_THREADS, -1))

    @functools.cached_property
    def count(self) -> int:
        return int(self.places.shape[1])

    @functools.cached_property
    def _first_holders(self) -> Array:
        return np.unique(self.places, return_index=True)[1]

    @functools.cached_property
    def _runs(self) -> tuple[DType, Array]:
        """Bytes that stay together are quicker to move as one: their type, and their places."""
        for size in (4, 2):
            if self.count % size == 0:
                runs = self.places.reshape(-1, size)
                if np.array_equal(runs, runs[:, :1] // size * size + np.arange(size)):
                    return unsigned(size), runs[:, 0] // size
        return unsigned(1), self.places.ravel()

    def as_bytes(self, bits: int) -> Spread:
        """The same for the bytes of elements that have this many bits."""
        starts = self.places[:, :: max(8 // bits, 1), None] * bits // 8
        places = (starts + np.arange(max(bits // 8, 1))).reshape(WARP_THREADS, -1)
        return Spread((*self.shape[:-1], self.shape[-1] * bits // 8), places)

    def to_threads(self, matrices: Array) -> Array:
        """From a matrix for each warp to (threads, elements)."""
        flat = matrices.reshape(-1, len(self._first_holders))
        if flat.itemsize > 1 or not flat.flags.c_contiguous:
            return flat.take(self.places, axis=1).reshape(-1, self.count)
        dtype, places = self._runs
        return flat.view(dtype).take(places, axis=1).view(flat.dtype).reshape(-1, self.count)

    def to_matrices(self, elements: Array) -> Array:
        flat = elements.reshape(-1, self.places.size)
        return flat.take(self._first_holders, axis=1).reshape(-1, *self.shape)


def take_shape(d: Decoder) -> tuple[int, int, int]:
    """Takes the .mMnNkK modifier."""
    for modifier in d.modifiers:
        if match := _SHAPE.fullmatch(modifier):
            d.flag(modifier)
            return int(match[1]), int(match[2]), int(match[3])
    raise Unsupported("it has no shape")


def fragment(block: Block, threads: Threads, vector: Vector, t: str, arrange: Arrange) -> Matrix:
    registers = block.registers
    data, undefined = registers.gather(vector, threads), registers.undefined_in(vector, threads)
    return Matrix.of(data, undefined, t, arrange)


def check_registers(d: Decoder, name: str, vector: Vector, size_bytes: int) -> None:
    """Checks that an operand has as many bytes in each thread as the shape needs."""
    size = vector.operands[0].dtype.itemsize
    if len(vector) * size != size_bytes:
        raise d.malformed(f"{name} needs {size_bytes // size} registers, and has {len(vector)}")


def register_type(type_name: str) -> str:
    """The type of the registers that hold matrix elements."""
    return type_name if type_name in ("f32", "f64", "s32") else "b32"


@functools.lru_cache(maxsize=256)
def _row_holders(threads: Threads, count: int) -> Threads:
    return threads.pick(threads.index[threads.index % WARP_THREADS < count])


def _rows(block: Block, threads: Threads, pointer: Pointer, count: int) -> access.Rows:
    holders = _row_holders(threads, count)
    return access.Rows.per_thread(pointer.space, pointer.each(block, holders), CHUNK_BYTES, holders)


# For each shape and type, and whether it is transposed: the rows of 16 bytes in a matrix, and
# what each bit of a lane's number and of its byte's adds to the place in them.
_SPREADS = {
    ("m8n8", "b16", False): (8, (4, 8, 16, 32, 64), (1, 2)),
    ("m8n8", "b16", True): (8, (32, 64, 2, 4, 8), (1, 16)),
    ("m8n16", "b8", False): (8, (4, 8, 16, 32, 64), (1, 2)),
    ("m16n8", "b8", True): (8, (32, 64, 1, 2, 4), (16, 8)),
    ("m16n16", "b8", True): (16, (64, 128, 1, 2, 4), (16, 32, 8)),
}


@functools.cache
def _matrices(shape: str, type_name: str, transposes: bool, count: int) -> Spread:
    rows, lanes, within = _SPREADS[shape, type_name, transposes]
    others = [rows * CHUNK_BYTES << bit for bit in range(count.bit_length() - 1)]
    return Spread.of((count * rows, CHUNK_BYTES), lanes, [*within, *others])


def _take_spread(d: Decoder) -> Spread:
    d.ignore("sync", "aligned")
    shape, t = d.choice([form[0] for form in _SPREADS]), d.choice(("b16", "b8", "b8x16"))
    form = shape, t.removesuffix("x16"), d.flag("trans")
    count = int(d.choice(("x1", "x2", "x4"))[1])
    if form not in _SPREADS or _SPREADS[form][0] * count > WARP_THREADS:
        raise Unsupported("it does not know this shape with this type, count or layout")
    return _matrices(*form, count)


@rule("ldmatrix")
def _ldmatrix(d: Decoder) -> Step:
    spread, bits = _take_spread(d), PADDED_BITS.get(d.option(PADDED_BITS))
    results, pointer = d.result_vector("b32"), d.pointer(d.space())
    check_registers(d, "the result", results, spread.count)

    def load(block: Block, threads: Threads) -> None:
        actor = block.actor(threads, collective=True)
        data, found = access.load(block, actor, _rows(block, threads, pointer, spread.shape[0]))
        if bits:
            data, found = unpack(data, found, bits, CHUNK_BYTES)
        undefined = found and Undefined(spread.to_threads(found.bytes), found.origin)
        block.registers.scatter(
            results, spread.to_threads(data).view(np.uint32), threads, undefined
        )

    return whole_groups(WARP_THREADS, load)


@rule("stmatrix")
def _stmatrix(d: Decoder) -> Step:
    spread = _take_spread(d)
    pointer, values = d.pointer(d.space()), d.source_vector("b32")
    check_registers(d, "the source", values, spread.count)

    def to_rows(data: Array) -> Array:
        return spread.to_matrices(data).reshape(-1, CHUNK_BYTES)

    def store(block: Block, threads: Threads) -> None:
        actor, undefined = block.actor(threads, collective=True), None
        data = to_rows(block.registers.gather_bytes(values, threads))
        if found := block.registers.undefined_in(values, threads):
            undefined = Undefined(to_rows(found.bytes), found.origin)
        access.store(block, actor, _rows(block, threads, pointer, spread.shape[0]), data, undefined)

    return whole_groups(WARP_THREADS, store)


@rule("movmatrix.sync.aligned.m8n8.trans.b16")
def _movmatrix(d: Decoder) -> Step:
    result, source = d.result_vector("b32"), d.source_vector("b32")

    def transposed(data: Array) -> Array:
        halves = data.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2)
        return np.ascontiguousarray(halves).reshape(-1, 2).view(data.dtype)

    def move(block: Block, threads: Threads) -> None:
        data = transposed(block.registers.gather_bytes(source, threads))
        found = block.registers.undefined_in(source, threads)
        undefined = found and Undefined(transposed(found.bytes), found.origin)
        block.registers.scatter(result, data.view(np.uint32), threads, undefined)

    return whole_groups(WARP_THREADS, move)
