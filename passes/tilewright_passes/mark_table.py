"""The tensor in which a traced kernel leaves its marks: cells of two 32-bit words.

It is a table with a column for each lane of each recording block, so that one number tells a thread
both where its next mark goes and whether there is room. Cells that nothing wrote are zero.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

CELL_BYTES = 8
END = 2**32 - 1
"""The site of a thread's last mark, for which there is always room. The timer follows it."""
FINISH_CELLS = 256
"""They follow the table. Every block raises one of them to the time at which it ends."""


class Row(IntEnum):
    """What the first rows hold."""

    PLACE = 0
    """The block's number in the grid that was launched, and its SM."""
    START = 1
    """The number of blocks that were launched, and the SM's clock."""
    START_NS = 2
    """The GPU's timer."""
    MARKS = 3
    """From here on: the number of a site, counted from one, and the SM's clock."""


@dataclass(frozen=True)
class Table:
    cells: int
    """Those of the whole tensor."""
    blocks: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.blocks * self.lanes

    @property
    def rows(self) -> int:
        return (self.cells - FINISH_CELLS) // self.columns

    @property
    def row_bytes(self) -> int:
        return self.columns * CELL_BYTES

    @property
    def marks(self) -> int:
        """How many a lane has room for, before its `END`."""
        return self.rows - Row.MARKS - 2

    @property
    def finish(self) -> int:
        """The first of the `FINISH_CELLS`."""
        return self.cells - FINISH_CELLS
