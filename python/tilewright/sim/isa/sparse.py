"""Products whose A has half its elements left out. Metadata says where the others belong.

Four bits of metadata hold two positions among four. What they place is an element of 8 or 16 bits,
a pair of 4-bit elements, or half of a tf32.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilewright.sim.isa.decoder import Decoder
from tilewright.sim.isa.matrix import fragment
from tilewright.sim.isa.product import Matrix
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.registers import Vector
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.types import Array

_TF32_CODES = (0b0100, 0b1110)


@dataclass(frozen=True)
class Metadata:
    """The operands of mma.sp and wgmma that describe A. `holders` of each 4 threads have some."""

    register: Vector
    selector: int
    holders: int
    # The codes of one row that lie side by side.
    run: int
    is_ordered: bool

    @staticmethod
    def of(d: Decoder, k: int, bits: int, is_ordered: bool) -> Metadata:
        register, selector = d.source_vector("b32"), d.count()
        holders = k * bits // (256 if bits > 8 else 128)
        if (selector + 1) * holders > 4:
            raise d.malformed(f"the sparsity selector must be less than {4 // holders}")
        return Metadata(register, selector, holders, 4 if bits > 8 else 8, is_ordered)

    def times(self, block: Block, threads: Threads, a: Matrix, b: Matrix) -> Matrix:
        def by_row(codes: Array) -> Array:
            quads = codes.reshape(-1, 8, 4 // self.holders, self.holders, 8)[:, :, self.selector]
            # Two rows, 8 apart, take turns in a quad's registers.
            turns = quads.reshape(len(quads), 8, -1, 2, self.run)
            return turns.transpose(0, 3, 1, 2, 4).reshape(len(quads), 16, -1)

        codes = fragment(block, threads, self.register, "u4", by_row)
        return times(block, threads, a, codes, b, self.is_ordered)


def times(
    block: Block, threads: Threads, a: Matrix, metadata: Matrix, b: Matrix, is_ordered: bool
) -> Matrix:
    """The shapes are (batch, rows, k / 2), (batch, rows, codes) and (batch or 1, k, n)."""
    codes, kept = metadata.values.astype(np.int64), a.values.shape[-1]
    size = kept // codes.shape[-1]
    low, high = codes & 3, codes >> 2
    if size == 1:
        within, is_valid = high[..., None] >> 1, np.isin(codes, _TF32_CODES)
    else:
        within = np.repeat(np.stack([low, high], -1), size // 2, axis=-1)
        within = within * (size // 2) + np.arange(size) % (size // 2)
        is_valid = low < high if is_ordered else low != high
    # TMA fills the metadata with zeros where it fills A with them.
    is_valid |= ~a.values.reshape(*codes.shape, size).any(axis=-1)
    if metadata.undefined is not None:
        is_valid |= metadata.undefined
        flags = np.repeat(metadata.undefined, size, axis=-1)
        a = a.combined(np.add, Matrix(np.zeros_like(a.values), flags, metadata.origin))
    if not is_valid.all():
        rule = "two positions in rising order" if is_ordered else "two different positions"
        rule = "0b0100 or 0b1110" if size == 1 else rule
        message = f"the sparsity metadata holds {codes[~is_valid][0]:#06b}, and must hold {rule}"
        block.report("invalid-operand", message, threads)
    places = (within + 2 * size * np.arange(codes.shape[-1])[:, None]).reshape(a.values.shape)
    # What A leaves out is not multiplied, so a NaN in that row of B does no harm.
    chosen = b.arranged(lambda x: x[np.arange(len(x))[:, None, None], places])
    return a.arranged(lambda x: x[:, :, None]).times(chosen).arranged(lambda x: x[:, :, 0])
