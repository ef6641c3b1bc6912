"""Branches, exits and hints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from tilewright.sim.isa import special
from tilewright.sim.isa.decoder import Decoder, nothing, rule
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.syntax import Name
from tilewright.sim.ptx.types import Array


def by_value(threads: Threads, values: Array) -> Iterator[tuple[int, Threads]]:
    """Splits threads by their values, of which each has one."""
    if len(values) == 1 or not np.count_nonzero(values != values[0]):
        yield int(values[0]), threads
        return
    for value in np.unique(values).tolist():
        yield value, threads.pick(threads.index[values == value])


def by_operand(
    block: Block, threads: Threads, operand: Operand, use: str = "is an operand"
) -> Iterable[tuple[int, Threads]]:
    """Splits threads by their values of an operand that steers the machine."""
    if (value := block.registers.uniform(operand, threads)) is not None:
        return ((value, threads),)
    return by_value(threads, block.defined(operand, threads, use)[threads.select])


@rule("bra")
def _bra(d: Decoder) -> Step:
    d.ignore("uni")
    target, d.falls_through = d.label(), False

    def step(block: Block, threads: Threads) -> int:
        block.resume(target, threads.bits)
        return threads.bits

    return step


@rule("brx.idx")
def _brx(d: Decoder) -> Step:
    d.ignore("uni")
    index, table, d.falls_through = d.source("u32"), d.term(), False
    name = table.text if isinstance(table, Name) else ""
    lists = (scope.branch_targets.get(name) for scope in d.instruction.scope.chain())
    targets = [d.label(Name(label)) for label in next(filter(None, lists), ())]
    if not targets:
        raise d.malformed(f"`{name}` is not a list of branch targets")

    def step(block: Block, threads: Threads) -> int:
        for value, part in by_operand(block, threads, index, "decides a branch"):
            if value >= len(targets):
                message = f"a branch takes entry {value} of a list of {len(targets)}"
                block.halt("out-of-bounds", message, part)
            block.resume(targets[value], part.bits)
        return threads.bits

    return step


@rule("exit")
def _exit(d: Decoder) -> Step:
    d.falls_through = False
    return Block.exit


@rule("trap", "brkpt")
def _trap(d: Decoder) -> Step:
    d.falls_through = False

    def step(block: Block, threads: Threads) -> None:
        help = ""
        if special.syncs_grid(d.symbols.registers) and not block.machine.shape.cooperative:
            help = "a grid's sync() traps unless the launch is cooperative, and this one is not"
        block.halt("trap", "the kernel trapped", threads, help)

    return step


@rule("griddepcontrol")
def _grid_dependency(d: Decoder) -> Step:
    if d.choice(("wait", "launch_dependents")) == "wait":
        return lambda block, threads: block.machine.prerequisites.wait(block, threads)
    return lambda block, threads: block.machine.prerequisites.trigger(block)


@rule("nanosleep", "pmevent", "prefetch", "prefetchu", "applypriority")
@rule("cp.async.bulk.prefetch")
def _hint(d: Decoder) -> Step:
    d.ignore_rest()
    return nothing
