"""Where the elements of a buffer lie in tensor memory, and which threads can fetch them.

Tensor memory has 128 lanes of 512 cells, and warp `w` reaches only the quarter `w % 4` of the
lanes. A matrix lies in blocks of rows, side by side. A block of 128 rows has a row in each lane. A
block of 64 has 16 rows at the start of each quarter. Narrow elements share a cell. A *folded*
block of 64 rows has the right half of its columns in the other 16 lanes of each quarter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from .layout import Digit, Layout, Shape
from .targets import WARPGROUP_THREADS

LANES = 128
COLUMNS = 512
LEAST_COLUMNS = 32
"""A block takes a power of two of the columns, and at least this many."""
CELL_BYTES = 4
OPERAND_COLUMNS = 4
"""What the tensor cores read or write must start on a multiple of this many columns."""
QUARTER_LANES = 32
STRIP_ROWS = 16
"""One load or store of a warp moves this many rows."""
BLOCK_ROWS = (128, 64)
INSTRUCTION_COLUMNS = 256
"""The most that one product writes."""
_FOLD_GRAIN = 64


@dataclass(frozen=True)
class TensorLayout:
    """The last two dimensions are a matrix, with a multiple of 64 rows. Others count matrices."""

    shape: Shape
    element_bytes: int
    is_folded: bool = False

    @staticmethod
    def of_sums(shape: Shape) -> TensorLayout:
        """An accumulator is folded if it needs two instructions side by side anyway."""
        can_fold = TensorLayout(shape, CELL_BYTES).can_fold
        return TensorLayout(shape, CELL_BYTES, can_fold and shape[-1] > INSTRUCTION_COLUMNS)

    @property
    def can_fold(self) -> bool:
        has_halves = self.per_cell == 1 and self.shape[-1] % _FOLD_GRAIN == 0
        return has_halves and self.shape[-2] % LANES != 0

    @property
    def block_rows(self) -> int:
        return next(rows for rows in BLOCK_ROWS if self.shape[-2] % rows == 0)

    @property
    def per_cell(self) -> int:
        return CELL_BYTES // self.element_bytes

    @property
    def block_columns(self) -> int:
        """With padding, so that every block can be an operand."""
        cells = -(-self.shape[-1] // self.operand_grain) * OPERAND_COLUMNS
        return cells // (2 if self.is_folded else 1)

    @property
    def columns(self) -> int:
        return math.prod(self.shape[:-1]) // self.block_rows * self.block_columns

    @property
    def run(self) -> int:
        """The neighbouring elements that a thread gets, as in `mma.sync`'s accumulator and A."""
        return max(self.per_cell, 2)

    @property
    def column_grain(self) -> int:
        """The elements of a row that the narrowest load or store moves."""
        return 4 * self.run

    @property
    def operand_grain(self) -> int:
        """The elements of a row between two places at which an operand can start."""
        return OPERAND_COLUMNS * self.per_cell

    def in_registers(self, shape: Shape, threads: int) -> Layout:
        """How whole warpgroups hold a window of whole blocks and column grains.

        They share out the rows before the columns, which keeps reductions along a row in a warp.
        """
        groups, blocks = threads // WARPGROUP_THREADS, shape[0] // self.block_rows
        strips, grains = self.block_rows // (4 * STRIP_ROWS), shape[1] // self.column_grain
        by_block = math.gcd(groups, blocks)
        by_strip = math.gcd(groups // by_block, strips)
        across = math.gcd(groups // by_block // by_strip, grains)
        registers = [
            Digit(self.run, 1, 1),
            Digit(2, 0, 8),
            Digit(grains // across, 1, self.column_grain),
            Digit(strips // by_strip, 0, STRIP_ROWS),
            Digit(blocks // by_block, 0, self.block_rows * by_block),
        ]
        warpgroup = [Digit(4, 1, self.run), Digit(8, 0, 1), Digit(4, 0, self.block_rows // 4)]
        shares = [
            Digit(by_strip, 0, STRIP_ROWS),
            Digit(by_block, 0, self.block_rows),
            Digit(across, 1, shape[1] // across),
            Digit(groups // (by_block * by_strip * across)),
        ]
        return Layout.of(registers, warpgroup + shares)


def allocation_columns(columns: int) -> int:
    """What a block must take in order to have that many columns."""
    return max(LEAST_COLUMNS, 1 << (columns - 1).bit_length())
