"""Holds threads at an instruction until the others that it needs have come."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright.sim.isa.control import by_value
from tilewright.sim.limits import WARP_THREADS, WARPGROUP_THREADS
from tilewright.sim.machine.block import CONVERGENCE, Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand
from tilewright.sim.machine.threads import Threads, to_bits, widen
from tilewright.sim.ptx.types import Array

FULL_MASK = 2**WARP_THREADS - 1

Action = Callable[[Block, Threads], int | None]


def lane_masks(flags: Array) -> Array:
    """For each thread of a block, a bit for each lane of its warp that is flagged."""
    return np.repeat(np.packbits(flags, bitorder="little").view(np.uint32), WARP_THREADS)


def _run_or_hold(block: Block, threads: Threads, early: int, whom: str, action: Action) -> int:
    """Runs an action for all but the `early` threads, which wait for the rest of their group."""
    if any(waiter.op is block.op for waiter in block.waiting.get(CONVERGENCE, ())):
        block.wake(CONVERGENCE)
        block.resume(block.op.index, threads.bits)
        return threads.bits
    block.wait(CONVERGENCE, early, lambda: f"the rest of {whom} to reach this instruction")
    complete = threads.bits & ~early
    return early | (action(block, block.subset(complete)) or 0 if complete else 0)


def _converging(action: Action, mask: Operand | None = None) -> Action:
    def converge(block: Block, threads: Threads) -> int | None:
        if mask is None or block.registers.uniform(mask, threads) is not None:
            block.clocks.converge(threads.bits, block.machine.now)
        else:
            for _, part in by_value(threads, block.registers.read(mask)[threads.select]):
                block.clocks.converge(part.bits, block.machine.now)
        return action(block, threads)

    return converge


def whole_groups(size: int, action: Action) -> Step:
    """The step of an .aligned instruction, which whole warps or warpgroups must run together."""
    name = "warpgroup" if size == WARPGROUP_THREADS else "warp"

    def step(block: Block, threads: Threads) -> int | None:
        if size in threads.whole_sizes:
            block.clocks.converge(threads.bits, block.machine.now)
            return action(block, threads)
        needed = widen(threads.bits, block.width, size)
        if needed & ~block.live or needed.bit_count() % size:
            message = f"all {size} threads of a {name} must run this, but some do not exist"
            block.halt("divergence", f"{message} or have exited", threads)
        early = widen(needed & ~threads.bits, block.width, size) & threads.bits
        return _run_or_hold(block, threads, early, f"the {name}", _converging(action))

    return step


def members(mask: Operand, action: Action) -> Step:
    """The step of a .sync instruction, which waits for the live lanes in its member mask."""
    is_full = mask.register.constant == FULL_MASK
    action = _converging(action, None if is_full else mask)

    def step(block: Block, threads: Threads) -> int | None:
        absent = threads.neighbours & block.live
        if not absent and (is_full or block.registers.uniform(mask, threads) == FULL_MASK):
            return action(block, threads)
        masks = checked_masks(block, threads, mask)
        early = threads.bits & to_bits(masks & lane_masks(block.subset(absent).mask) != 0)
        if not early:
            return action(block, threads)
        return _run_or_hold(block, threads, early, "the member mask", action)

    return step


def checked_masks(block: Block, threads: Threads, mask: Operand) -> Array:
    """Every thread's member mask, which must name the thread itself."""
    masks = block.defined(mask, threads, "is a member mask")
    strangers = threads.where(masks >> np.arange(block.width) % WARP_THREADS & 1 == 0)
    if strangers.bits:
        block.halt("divergence", "these threads are not in their own member mask", strangers)
    return masks
