"""How a block's warps and registers are shared out among its roles."""

from __future__ import annotations

from tilewright_ir import tile
from tilewright_ir.attributes import ROLE
from tilewright_ir.targets import (
    MAX_THREAD_REGISTERS,
    WARP_THREADS,
    WARPGROUP_THREADS,
    in_register_grains,
)

from ..records import record
from .fetches import by_threads
from .registers import launch_registers, least_at_launch
from .structure import Op, Threads, target_of, walk

TMA_PRODUCER, _LEAN_PRODUCER, COPYING_PRODUCER = 40, 24, 64
_FOR_SCHEDULING = 24
"""Spare registers that let `ptxas` overlap independent work."""


@record
class Resources:
    registers: int
    """Of each of the author's threads."""
    helpers: Threads
    """Those that follow the author's. Some may be there only to give up their registers."""
    producer: Threads
    mma: Threads | None
    helper_registers: int | None = None
    """If set, `setmaxnreg` moves the others to the author's threads."""


def plan_resources(kernel: Op, moved: list[Op], needed: int, sharers: int = 1) -> Resources:
    """The plan if helper warps run the `moved` fetches and MMAs, with `sharers` blocks on an SM."""
    first, has_mma = kernel.threads.value, any(not isinstance(op, tile.FetchOp) for op in moved)
    copies = any(isinstance(op, tile.FetchOp) and by_threads(op) for op in moved)

    def plan(count: int, kept: int | None = None) -> Resources:
        last = first + count
        registers = launch_registers(last, sharers)
        if kept is not None:
            share = (in_register_grains(registers) * last - kept * count) // first
            registers = in_register_grains(min(share, MAX_THREAD_REGISTERS))
        end = last - has_mma * WARP_THREADS if copies else first + WARP_THREADS
        mma = Threads(end, end + WARP_THREADS) if has_mma else None
        return Resources(registers, Threads(first, last), Threads(first, end), mma, kept)

    plain = plan(WARPGROUP_THREADS if copies else (1 + has_mma) * WARP_THREADS)
    can_move = target_of(kernel).has_tma and first % WARPGROUP_THREADS == 0
    if plain.registers >= needed + _FOR_SCHEDULING or not can_move:
        return plain
    if plan(WARPGROUP_THREADS).registers < least_at_launch(kernel):
        return plain
    plans = [plain, plan(WARPGROUP_THREADS, COPYING_PRODUCER if copies else TMA_PRODUCER)]
    if not copies and plans[-1].registers < needed + _FOR_SCHEDULING:
        plans.append(plan(WARPGROUP_THREADS, _LEAN_PRODUCER))
    return max(plans, key=lambda each: each.registers)


def moved_ops(kernel: Op) -> list[Op]:
    """The fetches and MMAs that have been given to helper warps."""
    found = walk(kernel, tile.FetchOp | tile.GemmOp | tile.TensorMmaOp)
    return [op for op in found if ROLE in op.attributes]


def consumer_registers(kernel: Op, needed: int, sharers: int = 1) -> int:
    """What each of the author's threads can have, given the roles of the kernel's ops."""
    if moved := moved_ops(kernel):
        return plan_resources(kernel, moved, needed, sharers).registers
    return launch_registers(kernel.threads.value, sharers)
