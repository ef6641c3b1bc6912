"""wmma. The PTX ISA leaves its fragments open, and programs rely on them, so these are Hopper's."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from tilewright.sim.isa.converge import whole_groups
from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.isa.matrix import Spread, check_registers, fragment, register_type, take_shape
from tilewright.sim.isa.mma import take_bit_operation
from tilewright.sim.isa.product import ELEMENT_BITS
from tilewright.sim.isa.swizzle import CHUNK_BYTES
from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Undefined, Vector
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.syntax import Number
from tilewright.sim.ptx.types import Array

Shape = tuple[int, int, int]

_WIDE_SHAPES = ((16, 16, 16), (8, 32, 16), (32, 8, 16))
# By the bits of an element of A and B.
_SHAPES = {
    1: ((8, 8, 128),),
    4: ((8, 8, 32),),
    8: _WIDE_SHAPES,
    16: _WIDE_SHAPES,
    32: ((16, 16, 8),),
    64: ((8, 8, 4),),
}


@functools.cache
def _spread(matrix: str, shape: Shape, bits: int, repeats: bool, is_row_major: bool) -> Spread:
    """Where a matrix's elements are held, with the matrix as it lies in memory."""
    m, n, k = shape
    rows, columns = {"a": (m, k), "b": (k, n)}.get(matrix, (m, n))
    steps = (columns, 1) if is_row_major else (1, rows)
    # With N = 32 the hardware computes the transposed product, so B takes the place of A.
    is_turned = matrix == "b" or (n == 32 and matrix != "a")
    (lines, length), (down, along) = (
        ((columns, rows), steps[::-1]) if is_turned else ((rows, columns), steps)
    )
    run = max(32 // bits, 1) if matrix in "ab" else 2
    lower = [8 * down] * (lines > 8)
    further = [4 * run * along] * (length > 4 * run)
    elements = [along << bit for bit in range(run.bit_length() - 1)]
    elements += further + lower if matrix == "b" and n != 32 else lower + further
    elements += [16 * down] * (lines > 16)
    elements += [0] * (4 - len(elements)) * repeats
    extents = (rows, columns) if is_row_major else (columns, rows)
    return Spread.of(extents, (run * along, 2 * run * along, down, 2 * down, 4 * down), elements)


def _fragment(
    d: Decoder, matrix: str, shape: Shape, t: str, vector: Vector, is_row_major: bool = True
) -> Spread:
    bits, is_input = ELEMENT_BITS[t], matrix in "ab"
    if not any(shape in shapes for size, shapes in _SHAPES.items() if size == bits or not is_input):
        raise d.malformed("m{}n{}k{} is no shape of wmma on .{}".format(*shape, t))
    # A or B in f16 always takes 8 registers, as on Volta. Those that are spare repeat the others.
    spread = _spread(matrix, shape, bits, is_input and t == "f16", is_row_major)
    check_registers(d, matrix.upper(), vector, spread.count * bits // 8)
    return spread


def _transfer(
    d: Decoder, matrix: str, t: str, vector: Vector
) -> tuple[Spread, Callable[[Block, Threads], access.Rows]]:
    """The fragment as a spread of bytes, and the lines of memory that hold it."""
    shape, is_row_major, bits = take_shape(d), d.choice(("row", "col")) == "row", ELEMENT_BITS[t]
    if bits < 8 and is_row_major != (matrix == "a"):
        raise d.malformed(f"elements of .{t} must be contiguous along K")
    spread, pointer = _fragment(d, matrix, shape, t, vector, is_row_major), d.pointer(d.space())
    lines, length = spread.shape
    stride = d.source("u32", None if d.terms else Number(length))
    width = length * bits // 8

    def find(block: Block, threads: Threads) -> access.Rows:
        warps = threads.groups(WARP_THREADS)
        starts = np.array([pointer.uniform(block, warp) for warp in warps])
        strides = np.array([block.uniform(stride, warp) for warp in warps])
        addresses = starts[:, None] + strides[:, None] * np.arange(lines) * bits // 8
        lanes = np.repeat(threads.leaders, lines)[:, None]
        return access.Rows(pointer.space, addresses.ravel(), width, lanes, min(width, CHUNK_BYTES))

    return spread.as_bytes(bits), find


@rule("wmma.load.sync")
def _load(d: Decoder) -> Step:
    d.ignore("aligned")
    matrix, t = d.choice(("a", "b", "c")), d.choice(ELEMENT_BITS)
    results = d.result_vector("b64" if t == "f64" else "b32")
    spread, find = _transfer(d, matrix, t, results)

    def load(block: Block, threads: Threads) -> None:
        actor = block.actor(threads, collective=True)
        data, found = access.load(block, actor, find(block, threads))
        values: Array = spread.to_threads(data).view(results.operands[0].dtype)
        undefined = found and Undefined(spread.to_threads(found.bytes), found.origin)
        block.registers.scatter(results, values, threads, undefined)

    return whole_groups(WARP_THREADS, load)


@rule("wmma.store.d.sync")
def _store(d: Decoder) -> Step:
    d.ignore("aligned")
    t = d.choice(ELEMENT_BITS)
    if len(d.terms) < 2:
        raise d.malformed("an operand is missing")
    values = d.source_vector("b64" if t == "f64" else "b32", d.terms.pop(1))
    spread, find = _transfer(d, "c", t, values)

    def store(block: Block, threads: Threads) -> None:
        actor, rows = block.actor(threads, collective=True), find(block, threads)

        def lines(data: Array) -> Array:
            return spread.to_matrices(data).reshape(-1, rows.width)

        found = block.registers.undefined_in(values, threads)
        undefined = found and Undefined(lines(found.bytes), found.origin)
        access.store(
            block, actor, rows, lines(block.registers.gather_bytes(values, threads)), undefined
        )

    return whole_groups(WARP_THREADS, store)


@rule("wmma.mma.sync")
def _mma(d: Decoder) -> Step:
    # A fragment is the same whichever layout it was loaded from.
    d.ignore("aligned", "row", "col", "rn")
    shape, saturates = take_shape(d), d.flag("satfinite")
    types = [d.choice(ELEMENT_BITS), d.choice(ELEMENT_BITS)]
    if third := d.option(ELEMENT_BITS):
        types += [third, d.choice(ELEMENT_BITS)]
    else:
        types[1:1] = ["f16", "f16"]
    differs = take_bit_operation(d, types[1])
    vectors = [d.result_vector(register_type(types[0]))]
    vectors += [d.source_vector(register_type(t)) for t in types[1:]]
    spreads = [_fragment(d, x, shape, t, v) for x, t, v in zip("dabc", types, vectors, strict=True)]

    def multiply(block: Block, threads: Threads) -> None:
        a, b, c = (
            fragment(block, threads, vectors[i], types[i], spreads[i].to_matrices)
            for i in (1, 2, 3)
        )
        total = (a.differences(b) if differs else a.times(b)).combined(np.add, c)
        values, undefined = total.arranged(spreads[0].to_threads).encode(types[0], saturates)
        block.registers.scatter(vectors[0], values, threads, undefined)

    return whole_groups(WARP_THREADS, multiply)
