"""Reads the operands of wgmma and tcgen05.mma from shared memory."""

from __future__ import annotations

from tilewright.sim.check.events import Actor
from tilewright.sim.isa.product import ELEMENT_BITS, Matrix, unpack
from tilewright.sim.isa.swizzle import CHUNK_BYTES, MatrixDescriptor, chunks
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.memory import with_rank
from tilewright.sim.machine.registers import Undefined
from tilewright.sim.ptx.types import Array

# What one instruction takes of each row of A, whatever the type. A sparse one takes twice of B.
K_BYTES = 32
NARROW_BITS = {"e2m1": 4, "e2m3": 6, "e3m2": 6}


def read_chunks(
    block: Block, actor: Actor, rank: int, addresses: Array
) -> tuple[Array, Undefined | None]:
    """Reads 16 bytes at each address in the shared memory of a block of the cluster."""
    addresses, lanes = addresses + with_rank(0, rank), actor.threads.leaders
    rows = access.Rows.shared_by("shared::cluster", addresses, CHUNK_BYTES, lanes, CHUNK_BYTES)
    return access.load(block, actor, rows)


def shared_operand(
    block: Block,
    actor: Actor,
    rank: int,
    matrix: MatrixDescriptor,
    type_name: str,
    extent: int,
    is_k_major: bool,
    is_padded: bool = True,
    k_bytes: int = K_BYTES,
) -> Matrix:
    """An operand shaped (extent, k). Narrow elements come 16 to a chunk if they are padded."""
    size = -(-ELEMENT_BITS[type_name] // 8)
    lines, line_bytes = (extent, k_bytes) if is_k_major else (k_bytes // size, extent * size)
    addresses = chunks(matrix, lines, line_bytes, is_k_major)
    data, undefined = read_chunks(block, actor, rank, addresses)
    if bits := NARROW_BITS.get(type_name):
        count = CHUNK_BYTES if is_padded else 8 * CHUNK_BYTES // bits
        data, undefined = unpack(data, undefined, bits, count)

    def arrange(elements: Array) -> Array:
        by_line = elements.reshape(lines, -1)
        return by_line if is_k_major else by_line[:, :extent].T

    return Matrix.of(data, undefined, type_name, arrange)
