"""A block's tensor memory, and the columns of it that are allocated."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tilewright.sim.check.events import Actor
from tilewright.sim.limits import TENSOR_COLUMNS, TENSOR_LANES
from tilewright.sim.machine.access import Piece
from tilewright.sim.machine.memory import Region
from tilewright.sim.ptx.types import Array

if TYPE_CHECKING:
    from tilewright.sim.machine.block import Block

CELL_BYTES = 4
_LANE_BYTES = TENSOR_COLUMNS * CELL_BYTES


class TensorMemory:
    def __init__(self, block: Block) -> None:
        self._block, names = block, block.machine.names
        suffix = f" in block {block.identity.index}" if len(block.cluster.blocks) > 1 else ""

        def describe(offset: int) -> str:
            lane, column = offset // _LANE_BYTES, offset % _LANE_BYTES // CELL_BYTES
            place = f"tensor memory lane {lane}, column {column}{suffix}"
            name = names.tensor((column - min(self.allocations, default=0)) * CELL_BYTES)
            return f"{name} ({place})" if name else place

        self.region = Region.unwritten("tensor", TENSOR_LANES * _LANE_BYTES, describe)
        # By first column: the number of columns, and who allocated them.
        self.allocations: dict[int, tuple[int, Actor]] = {}
        self._is_allocated = np.zeros(TENSOR_COLUMNS, np.bool_)
        self.may_allocate = True
        self.last_size = TENSOR_COLUMNS
        self.cta_group = 0
        block.on_exit.append(self._check_leaks)

    def find_free(self, columns: int) -> int | None:
        starts = range(0, TENSOR_COLUMNS, columns)
        return next((s for s in starts if not self._is_allocated[s : s + columns].any()), None)

    def allocate(self, first: int, columns: int, actor: Actor) -> None:
        self.allocations[first], self.last_size = (columns, actor), columns
        self._is_allocated[first : first + columns] = True

    def free(self, first: int) -> None:
        self._is_allocated[first : first + self.allocations.pop(first)[0]] = False

    def status(self) -> str:
        spans = [f"{first}-{first + size - 1}" for first, (size, _) in self.allocations.items()]
        return f"columns {', '.join(spans)} are allocated" if spans else "nothing is allocated"

    def cells(self, block: Block, lanes: Array, columns: Array, count: int, users: Array) -> Piece:
        """`count` cells from each lane and column, on behalf of `block`'s threads `users`.

        `users` has a thread for each row, or one for all.
        """
        users = users if len(users) == len(lanes) else users.repeat(len(lanes))
        has_lanes = not np.count_nonzero(lanes >= TENSOR_LANES)
        for first in set(columns.tolist()):
            is_inside = has_lanes and first + count <= TENSOR_COLUMNS
            if is_inside and np.count_nonzero(self._is_allocated[first : first + count]) == count:
                continue
            message = (
                f"an access to lanes {lanes.min()}-{lanes.max()}, columns {first}-"
                f"{first + count - 1} of tensor memory, which has {TENSOR_LANES} lanes and where "
                f"{self.status()}"
            )
            threads = block.threads.pick(users[columns == first])
            if not is_inside:
                block.halt("out-of-bounds", message, threads)
            block.report("out-of-bounds", message, threads)
        starts = lanes * _LANE_BYTES + columns * CELL_BYTES
        return Piece(self.region, slice(None), starts, count * CELL_BYTES, users[:, None])

    def block_of_cells(
        self, block: Block, actor: Actor, address: int, lanes: Array, count: int
    ) -> Piece:
        """`count` cells in each of some lanes, counted from a tensor-memory address."""
        columns = np.full(len(lanes), address & 0xFFFF)
        return self.cells(block, lanes + (address >> 16), columns, count, actor.threads.index[:1])

    def _check_leaks(self) -> None:
        block = self._block
        for columns, actor in self.allocations.values():
            message = (
                f"block {block.identity.index} exits with {columns} columns of tensor memory "
                "still allocated"
            )
            witnesses, help = [actor.witness("allocation")], "free them with tcgen05.dealloc"
            block.machine.findings.add("tensor-leak", message, witnesses, help)
