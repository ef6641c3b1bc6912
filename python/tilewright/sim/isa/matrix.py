"""Warp-wide matrix instructions: ldmatrix, stmatrix, movmatrix and mma.sync."""

from __future__ import annotations

import functools
import re

import numpy as np

from tilewright.sim.isa.converge import whole_groups
from tilewright.sim.isa.decoder import Decoder, Pointer, Unsupported, rule
from tilewright.sim.isa.product import ELEMENT_BYTES, Arrange, Matrix, as_a_operand, as_fragments
from tilewright.sim.isa.swizzle import CHUNK_BYTES
from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Undefined, Vector
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.types import Array

_SHAPE = re.compile(r"m(\d{1,3})n(\d{1,3})k(\d{1,3})")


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
    return threads.pick(threads.index[threads.index % WARP_THREADS < 8 * count])


def _rows(block: Block, threads: Threads, pointer: Pointer, count: int) -> access.Rows:
    holders = _row_holders(threads, count)
    return access.Rows.per_thread(pointer.space, pointer.each(block, holders), CHUNK_BYTES, holders)


def _matrix_modifiers(d: Decoder) -> tuple[int, bool, str]:
    d.ignore("sync", "aligned")
    d.choice(("m8n8",))
    d.choice(("b16",))
    return int(d.choice(("x1", "x2", "x4"))[1]), d.flag("trans"), d.space()


@rule("ldmatrix")
def _ldmatrix(d: Decoder) -> Step:
    count, transposes, space = _matrix_modifiers(d)
    results, pointer = d.result_vector("b32"), d.pointer(space)
    check_registers(d, "the result", results, 4 * count)

    def to_threads(rows: Array) -> Array:
        halves = rows.view(np.uint16).reshape(-1, count, 8, 8)
        halves = halves.swapaxes(2, 3) if transposes else halves
        words = np.ascontiguousarray(halves).view(np.uint32).reshape(-1, count, WARP_THREADS)
        return words.swapaxes(1, 2).reshape(-1, count)

    def load(block: Block, threads: Threads) -> None:
        actor = block.actor(threads, collective=True)
        data, undefined = access.load(block, actor, _rows(block, threads, pointer, count))
        if undefined is not None:
            flags = np.ascontiguousarray(to_threads(undefined.bytes)).view(np.bool_)
            undefined = Undefined(flags, undefined.origin)
        block.registers.scatter(results, to_threads(data), threads, undefined)

    return whole_groups(WARP_THREADS, load)


@rule("stmatrix")
def _stmatrix(d: Decoder) -> Step:
    count, transposes, space = _matrix_modifiers(d)
    pointer, values = d.pointer(space), d.source_vector("b32")
    check_registers(d, "the source", values, 4 * count)

    def to_rows(data: Array) -> Array:
        words = data.view(np.uint32).reshape(-1, WARP_THREADS, count).swapaxes(1, 2)
        halves = np.ascontiguousarray(words).view(np.uint16).reshape(-1, 8, 8)
        halves = np.ascontiguousarray(halves.swapaxes(1, 2)) if transposes else halves
        return halves.reshape(-1, 8).view(data.dtype)

    def store(block: Block, threads: Threads) -> None:
        actor, undefined = block.actor(threads, collective=True), None
        data = to_rows(block.registers.gather_bytes(values, threads))
        if found := block.registers.undefined_in(values, threads):
            undefined = Undefined(to_rows(found.bytes), found.origin)
        access.store(block, actor, _rows(block, threads, pointer, count), data, undefined)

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


@rule("mma.sync.aligned")
def _mma(d: Decoder) -> Step:
    (m, n, k), saturates = take_shape(d), d.flag("satfinite")
    d_type, a_type, b_type, c_type = (d.choice(ELEMENT_BYTES) for _ in range(4))
    size = ELEMENT_BYTES[a_type]
    is_known = m in (8, 16) and n == 8 and not (m == 8 and a_type == "f16")
    if not (is_known and d.flag("row") and d.flag("col")):
        raise Unsupported("it does not know this shape or layout")
    d.ignore("rn")
    results = d.result_vector(register_type(d_type))
    a, b, c = (d.source_vector(register_type(t)) for t in (a_type, b_type, c_type))
    check_registers(d, "D", results, m * n * ELEMENT_BYTES[d_type] // WARP_THREADS)
    check_registers(d, "A", a, m * k * size // WARP_THREADS)
    check_registers(d, "B", b, n * k * ELEMENT_BYTES[b_type] // WARP_THREADS)
    check_registers(d, "C", c, m * n * ELEMENT_BYTES[c_type] // WARP_THREADS)
    per_register = max(4 // size, 1)

    def multiply(block: Block, threads: Threads) -> None:
        left = fragment(block, threads, a, a_type, lambda x: as_a_operand(x, per_register, m))
        right = fragment(block, threads, b, b_type, lambda x: as_a_operand(x, per_register, n).mT)
        addend = fragment(block, threads, c, c_type, lambda x: x)
        total = left.times(right).arranged(as_fragments).combined(np.add, addend)
        values, undefined = total.encode(d_type, saturates)
        block.registers.scatter(results, values, threads, undefined)

    return whole_groups(WARP_THREADS, multiply)
