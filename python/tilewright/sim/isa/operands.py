"""Reads the operands of wgmma and tcgen05.mma from shared memory."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tilewright.sim.check.events import Actor
from tilewright.sim.isa.product import ELEMENT_BITS, Matrix, unpack
from tilewright.sim.isa.swizzle import CHUNK_BYTES, MatrixDescriptor, chunks
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.memory import with_rank
from tilewright.sim.machine.registers import Undefined
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.types import Array

# What one instruction takes of each row of A, whatever the type. A sparse one takes twice of B.
K_BYTES = 32
NARROW_BITS = {"e2m1": 4, "e2m3": 6, "e3m2": 6}


def read_chunks(
    block: Block, actor: Actor, rank: int, addresses: Array
) -> tuple[Array, Undefined | None]:
    """Reads 16 bytes at each address in the shared memory of a block of the cluster."""
    return access.load(block, actor, _chunk_rows(addresses, rank, actor.threads))


def _chunk_rows(addresses: Array, rank: int, threads: Threads) -> access.Rows:
    addresses, lanes = addresses + with_rank(0, rank), threads.leaders
    return access.Rows.shared_by("shared::cluster", addresses, CHUNK_BYTES, lanes, CHUNK_BYTES)


@dataclass(frozen=True, eq=False)
class Layout:
    """How an operand shaped (extent, k) is stored. Narrow elements may be padded, 16 to a chunk."""

    type: str
    extent: int
    is_k_major: bool
    is_padded: bool
    lines: int
    line_bytes: int

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(t: str, extent: int, is_k_major: bool, is_padded: bool, k_bytes: int) -> Layout:
        size = -(-ELEMENT_BITS[t] // 8)
        shape = (extent, k_bytes) if is_k_major else (k_bytes // size, extent * size)
        return Layout(t, extent, is_k_major, is_padded, *shape)

    def read(
        self, block: Block, actor: Actor, rank: int, matrix: MatrixDescriptor
    ) -> tuple[Array, Undefined | None]:
        """The chunks, line by line."""
        return access.load(block, actor, _operand_rows(self, matrix, rank, actor.threads))

    def decode(self, data: Array, undefined: Undefined | None) -> Matrix:
        if bits := NARROW_BITS.get(self.type):
            count = CHUNK_BYTES if self.is_padded else 8 * CHUNK_BYTES // bits
            data, undefined = unpack(data, undefined, bits, count)
        return Matrix.of(data, undefined, self.type, self._arrange)

    def _arrange(self, elements: Array) -> Array:
        by_line = elements.reshape(self.lines, -1)
        return by_line if self.is_k_major else by_line[:, : self.extent].T


@functools.lru_cache(maxsize=1024)
def _operand_rows(
    layout: Layout, matrix: MatrixDescriptor, rank: int, threads: Threads
) -> access.Rows:
    addresses = chunks(matrix, layout.lines, layout.line_bytes, layout.is_k_major)
    return _chunk_rows(addresses, rank, threads).with_runs()
