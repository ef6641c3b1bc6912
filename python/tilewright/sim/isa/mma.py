"""mma.sync: dense and sparse, with and without block scales."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilewright.sim import _core
from tilewright.sim.isa.converge import whole_groups
from tilewright.sim.isa.decoder import Decoder, Unsupported, rule
from tilewright.sim.isa.matrix import Spread, check_registers, fragment, register_type, take_shape
from tilewright.sim.isa.product import (
    ELEMENT_BITS,
    Matrix,
    as_a_operand,
    as_fragments,
    has_native_product,
    narrow_floats,
)
from tilewright.sim.isa.sparse import Metadata
from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand, Vector
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.types import Array

_KINDS = ("kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4")
_SCALE_COUNTS = ("scale_vec::1X", "scale_vec::2X", "scale_vec::4X")
_NARROW_FLOATS = ("e2m1", "e2m3", "e3m2")


def take_bit_operation(d: Decoder, type_name: str) -> bool:
    """Whether a product of single bits counts those that differ. `and` is a plain product."""
    if type_name != "b1":
        return False
    d.choice(("popc",))
    return d.choice(("and", "xor")) == "xor"


@dataclass(frozen=True)
class _Scales:
    """The block scales of A or B, and the operands that choose among their bytes and threads."""

    register: Vector
    byte: Operand
    thread: Operand
    type: str
    count: int

    @staticmethod
    def of(d: Decoder, type_name: str, count: int) -> _Scales:
        register, selectors = d.source_vector("b32"), d.items()
        if len(selectors) != 2:
            raise d.malformed("expected {byte-id, thread-id}")
        byte, thread = (d.source("u16", item) for item in selectors)
        return _Scales(register, byte, thread, type_name, count)

    def applied(self, block: Block, warp: Threads, matrix: Matrix) -> Matrix:
        """`matrix` is shaped (1, rows, k)."""
        byte, thread = block.uniform(self.byte, warp), block.uniform(self.thread, warp)
        _, rows, k = matrix.values.shape
        if byte % self.count or byte > 3 or thread >= WARP_THREADS // rows:
            block.halt("invalid-operand", f"{{{byte}, {thread}}} selects no block scales", warp)

        def by_row(scales: Array) -> Array:
            held = scales.reshape(8, -1, rows // 8, 4)[:, thread, :, byte : byte + self.count]
            return np.repeat(held.swapaxes(0, 1).reshape(1, rows, -1), k // self.count, axis=2)

        scales = fragment(block, warp, self.register, self.type.replace("ue4", "e4"), by_row)
        unsigned = Matrix(np.abs(scales.values), scales.undefined, scales.origin)
        return unsigned.widened().combined(np.multiply, matrix)


@rule("mma.sync.aligned")
def _mma(d: Decoder) -> Step:
    (m, n, k), saturates = take_shape(d), d.flag("satfinite")
    sparsity, kind = d.option(("sp", "sp::ordered_metadata")), d.option(_KINDS)
    types = d_type, a_type, b_type, c_type = [d.choice(ELEMENT_BITS) for _ in range(4)]
    layouts, differs = [d.choice(("row", "col")) for _ in range(2)], take_bit_operation(d, a_type)
    d.ignore("rn")
    results = d.result_vector(register_type(d_type))
    a, b, c = (d.source_vector(register_type(t)) for t in types[1:])
    if (m, n, k, a_type) == (8, 8, 4, "f16"):
        return _by_quad_pairs(d, layouts, types, [results, a, b, c])
    if m not in (8, 16) or n != 8 or layouts != ["row", "col"]:
        raise Unsupported("it does not know this shape or layout")
    is_packed = kind.startswith("kind::mxf4")
    bits = 4 if is_packed else ELEMENT_BITS[a_type]
    per_register = max(32 // bits, 1)
    if k % (4 * per_register << bool(sparsity)):
        raise d.malformed(f"m{m}n{n}k{k} is no shape of mma on .{a_type}")
    check_registers(d, "D", results, m * n * ELEMENT_BITS[d_type] // 256)
    check_registers(d, "A", a, m * k * bits // 256 >> bool(sparsity))
    check_registers(d, "B", b, n * k * bits // 256)
    check_registers(d, "C", c, m * n * ELEMENT_BITS[c_type] // 256)
    metadata = Metadata.of(d, k, bits, "ordered" in sparsity) if sparsity else None
    scales = []
    if d.flag("block_scale"):
        count = int(d.option(_SCALE_COUNTS, _SCALE_COUNTS[is_packed])[-2])
        scale_type = d.choice(("ue8m0", "ue4m3"))
        scales = [_Scales.of(d, scale_type, count) for _ in range(2)]

    is_native = m == 16 and k <= 16 and not (sparsity or scales) and has_native_product(*types)

    def operand(block: Block, threads: Threads, vector: Vector, t: str, rows: int) -> Matrix:
        def arrange(elements: Array) -> Array:
            return as_a_operand(elements, per_register, rows)

        if t not in _NARROW_FLOATS:
            return fragment(block, threads, vector, t, arrange)
        data = block.registers.gather_bytes(vector, threads)
        undefined = block.registers.undefined_in(vector, threads)
        return Matrix.of(*narrow_floats(data, undefined, t, is_packed), t, arrange)

    def multiply(block: Block, threads: Threads) -> None:
        if is_native and _core.multiply_halves(
            block.registers, threads, results, a, b, c, k, a_type == "bf16", 1
        ):
            return
        left, right = operand(block, threads, a, a_type, m), operand(block, threads, b, b_type, n)
        if scales:
            left, right = (
                scales[0].applied(block, threads, left),
                scales[1].applied(block, threads, right),
            )
        right = right.arranged(lambda x: x.mT)
        if metadata:
            product = metadata.times(block, threads, left, right)
        else:
            product = left.differences(right) if differs else left.times(right)
        addend = fragment(block, threads, c, c_type, lambda x: x)
        total = product.arranged(as_fragments).combined(np.add, addend)
        values, undefined = total.encode(d_type, saturates)
        block.registers.scatter(results, values, threads, undefined)

    def by_warp(block: Block, threads: Threads) -> None:
        for warp in threads.groups(WARP_THREADS):
            multiply(block, warp)

    return whole_groups(WARP_THREADS, by_warp if scales else multiply)


def _by_quad_pairs(d: Decoder, layouts: list[str], types: list[str], vectors: list[Vector]) -> Step:
    """Volta's shape. Lanes 0-3 and 16-19 multiply one pair of matrices, and so on for four."""
    # The steps of each bit of the lane and of the element, in 4 matrices of 8 x 4 or of 8 x 8.
    along_k = Spread.of((4, 8, 4), (4, 8, 32, 64, 16), (1, 2))
    across_k = Spread.of((4, 8, 4), (1, 2, 32, 64, 16), (4, 8))
    sums = {
        "f16": Spread.of((4, 8, 8), (8, 16, 64, 128, 32), (1, 2, 4)),
        "f32": Spread.of((4, 8, 8), (8, 2, 64, 128, 32), (1, 16, 4)),
    }
    if not {types[0], types[3]} <= sums.keys():
        raise d.malformed("the accumulator must be .f16 or .f32")
    spreads = [sums[types[0]], across_k, across_k, sums[types[3]]]
    spreads[1:3] = [
        along_k if x == y else across_k for x, y in zip(layouts, ("row", "col"), strict=True)
    ]
    for name, vector, spread, t in zip("DABC", vectors, spreads, types, strict=True):
        check_registers(d, name, vector, spread.count * ELEMENT_BITS[t] // 8)

    def multiply(block: Block, threads: Threads) -> None:
        a, b, c = (
            fragment(block, threads, vectors[i], types[i], spreads[i].to_matrices)
            for i in (1, 2, 3)
        )
        total = a.times(b.arranged(lambda x: x.mT)).combined(np.add, c)
        values, undefined = total.arranged(spreads[0].to_threads).encode(types[0])
        block.registers.scatter(vectors[0], values, threads, undefined)

    return whole_groups(WARP_THREADS, multiply)
