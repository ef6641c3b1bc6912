"""Which accumulators of an MMA warp share slots of tensor memory, and how many they get."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import BLOCKS_PER_SM
from tilewright_ir.diagnostics import remark
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.tensor_layout import COLUMNS, allocation_columns
from tilewright_ir.types import space_of

from .buffers import root_of
from .mma_warp import is_produced, thread_uses
from .pool import blocks_per_sm, placed_pool
from .registers import launch_registers, peak_registers
from .structure import (
    LOOPS,
    Op,
    enclosing,
    holders_of,
    identity,
    origin,
    threads_of,
    users,
)
from .tensor_memory import Claim, Timeline, pack_columns, stretch, tensor_layout, touches

_DOUBLE = 2
_SPARE_REGISTERS = 16


class LiveRange:
    """The statements for which an accumulator holds a slot. The first is its allocation.

    A *run* is an MMA, or a row of statements whose MMAs need nothing from the threads.
    """

    def __init__(self, mmas: list[Op], written: set[ir.Value]) -> None:
        def is_fetched(operand: ir.Value) -> bool:
            return is_produced(root_of(operand)) and root_of(operand) not in written

        self.mmas, self.buffer = mmas, mmas[0].d
        self.statements = stretch([origin(self.buffer), *touches(self.buffer)])
        provided = [(op, v) for op in mmas for v in (op.a, op.b) if not is_fetched(v)]
        buffers = [self.buffer, *(v for _, v in provided if space_of(v) == "tmem")]
        used = (op for buffer in buffers for op in (*users(buffer), *touches(buffer)))
        touching = [op for op in used if not isinstance(op, tile.TensorMmaOp)]
        self._multiplying = holders_of(mmas)
        self._using = self._multiplying | holders_of(touching)
        self._alone = self._using - holders_of(touching + [op for op, _ in provided])
        self._from_shared = {identity(op) for op, v in provided if space_of(v) == "shared"}
        self.starts_alone = identity(next(filter(self.is_used_in, self.statements))) in self._alone

    def is_used_in(self, statement: Op) -> bool:
        return identity(statement) in self._using

    def has_mma(self, statement: Op) -> bool:
        return identity(statement) in self._multiplying

    def reads_from_threads(self, mma: Op) -> bool:
        """Whether it has an operand in shared memory that the threads may write."""
        return identity(mma) in self._from_shared

    def starts_run(self, statement: Op) -> bool:
        return identity(statement) in self._alone or isinstance(statement, tile.TensorMmaOp)

    def take_run(self, using: list[Op]) -> list[Op]:
        """Takes it off the front of the statements that use the accumulator."""
        run = [using.pop(0)]
        while using and {identity(run[0]), identity(using[0])} <= self._alone:
            run.append(using.pop(0))
        return run


@dataclass
class Slots:
    """Those of accumulators that have one type, and are never live together."""

    ranges: list[LiveRange]
    count: int = 1

    @property
    def runs_ahead(self) -> bool:
        return any(live.starts_alone for live in self.ranges)

    @property
    def operands(self) -> dict[ir.Type, ir.Value]:
        """One of each type that their MMAs read from tensor memory."""
        firsts = (op.a for live in self.ranges for op in live.mmas)
        return {value.type: value for value in firsts if space_of(value) == "tmem"}


def columns_of(shared: list[Slots]) -> int:
    sums = [slots.count * tensor_layout(slots.ranges[0].buffer).columns for slots in shared]
    operands = [tensor_layout(a).columns for slots in shared for a in slots.operands.values()]
    return pack_columns(Claim(None, columns) for columns in sums + operands)[1]


def share_slots(kernel: tile.KernelOp, mmas: list[Op]) -> list[Slots]:
    """Accumulators of products with one buffer share slots. Others do only if they must."""
    timeline, written = Timeline(kernel), {v for v, writes in thread_uses(kernel).items() if writes}
    buffers = dict.fromkeys(op.d for op in mmas)
    ranges = [LiveRange([op for op in mmas if op.d == buffer], written) for buffer in buffers]
    lifetimes = {live: timeline.lifetime(live.statements, threads_of(mmas[0])) for live in ranges}

    def can_join(live: LiveRange, other: LiveRange, freely: bool) -> bool:
        alike = freely or root_of(live.mmas[0].b) == root_of(other.mmas[0].b)
        apart = not lifetimes[live].meets(lifetimes[other])
        return alike and apart and live.buffer.type == other.buffer.type

    for freely in (False, True):
        shared: list[Slots] = []
        for live in ranges:
            fitting = (s for s in shared if all(can_join(live, o, freely) for o in s.ranges))
            if (slots := next(fitting, None)) is None:
                shared.append(slots := Slots([]))
            slots.ranges.append(live)
        if columns_of(shared) <= COLUMNS:
            break
    return shared


def plan_slots(kernel: tile.KernelOp, shared: list[Slots]) -> int:
    """Returns the blocks on an SM. If they leave room, slots that are used again are doubled."""
    by_columns = COLUMNS // allocation_columns(columns_of(shared))
    sharers = max(min(blocks_per_sm(kernel, placed_pool(kernel)), by_columns), 1)
    if BLOCKS_PER_SM not in kernel.attributes:
        threads, needed = kernel.threads.value + 2 * WARP_THREADS, peak_registers(kernel)
        while sharers > 1 and launch_registers(threads, sharers) < needed + _SPARE_REGISTERS:
            sharers -= 1
    for slots in shared:
        if slots.runs_ahead and any(enclosing(live.statements[0], LOOPS) for live in slots.ranges):
            slots.count, mma = _DOUBLE, slots.ranges[0].mmas[0]
            if allocation_columns(needed := columns_of(shared)) * sharers <= COLUMNS:
                text = "the accumulator has two slots, so one fills while threads read the other"
                remark(mma, "schedule", text)
            else:
                slots.count, room = 1, COLUMNS // sharers
                text = f"the accumulator has one slot, as two would take {needed} of {room} columns"
                remark(mma, "schedule", text, taken=False, help="use a narrower tile", cost=0.1)
    return sharers
