"""Each thread's stack: which functions it is inside, and the memory that alloca has taken."""

from __future__ import annotations

import numpy as np

from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.syntax import Function
from tilewright.sim.ptx.types import ADDRESS_TYPES, Array

# Four times what the driver gives a thread by default.
_ALLOCA_BYTES = 4096


class Stack:
    def __init__(self, block: Block) -> None:
        self._block = block
        self.used = np.zeros(block.width, np.int64)
        # For the threads inside each function, what they had used on entering it. Else -1.
        self._entered: dict[Function, Array] = {}

    def enter(self, function: Function, threads: Threads) -> None:
        if function not in self._entered:
            self._entered[function] = np.full(len(self.used), -1)
        if self._entered[function][threads.select].max() >= 0:
            message = f"the simulator cannot run this call of {function.name}: it is recursive"
            self._block.halt("unsupported", message, threads)
        self._entered[function][threads.select] = self.used[threads.select]

    def leave(self, function: Function, threads: Threads) -> None:
        self.used[threads.select] = self._entered[function][threads.select]
        self._entered[function][threads.select] = -1


def frames(block: Block, flags: bool = False) -> Array:
    """Local memory, or its flags of undefined bytes, shaped (threads, bytes)."""
    region = block.local.region
    assert region.undefined is not None
    return (region.undefined if flags else region.data).reshape(block.width, -1)


@rule("alloca")
def _alloca(d: Decoder) -> Step:
    t, base = d.choice(ADDRESS_TYPES), d.symbols.reserve("the stack", _ALLOCA_BYTES)
    result, size, align = d.result(t), d.source(t), max(d.count() if d.terms else 0, 8)

    def step(block: Block, threads: Threads) -> None:
        stack, sizes = block.state(Stack), block.defined(size, threads)[threads.select]
        starts = -(-(base + stack.used[threads.select]) // align) * align
        ends = starts + np.minimum(sizes, _ALLOCA_BYTES + 1).astype(np.int64)
        if ends.max() > base + _ALLOCA_BYTES:
            message = f"the simulator has only {_ALLOCA_BYTES:,} bytes a thread for alloca"
            block.halt("unsupported", message, threads)
        stack.used[threads.select], flags = ends - base, frames(block, flags=True)
        flags[threads.select] |= (np.arange(flags.shape[1]) >= starts[:, None]) & (
            np.arange(flags.shape[1]) < ends[:, None]
        )
        block.registers.write(result, starts.astype(result.dtype), threads)

    return step


@rule("stacksave")
def _save(d: Decoder) -> Step:
    result = d.result(d.choice(ADDRESS_TYPES))

    def step(block: Block, threads: Threads) -> None:
        used = block.state(Stack).used[threads.select]
        block.registers.write(result, used.astype(result.dtype), threads)

    return step


@rule("stackrestore")
def _restore(d: Decoder) -> Step:
    saved = d.source(d.choice(ADDRESS_TYPES))

    def step(block: Block, threads: Threads) -> None:
        stack, values = block.state(Stack), block.defined(saved, threads)[threads.select]
        if (values > stack.used[threads.select]).any():
            block.halt("invalid-operand", "stackrestore is given no saved stack pointer", threads)
        stack.used[threads.select] = values

    return step
