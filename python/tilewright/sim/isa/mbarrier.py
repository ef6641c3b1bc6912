"""The mbarrier instructions."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tilewright.sim.check.clocks import Scope, unscoped
from tilewright.sim.check.events import Effect
from tilewright.sim.isa.control import by_operand, by_value
from tilewright.sim.isa.decoder import Decoder, Pointer, rule
from tilewright.sim.isa.ordering import Ordering
from tilewright.sim.limits import MAX_MBARRIER_COUNT
from tilewright.sim.machine import access, mbarrier
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.mbarrier import MBARRIER_BYTES, Mbarrier, Mbarriers
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand
from tilewright.sim.machine.threads import Threads


def barriers(
    block: Block, threads: Threads, pointer: Pointer
) -> Iterator[tuple[Mbarrier, Threads]]:
    """Splits threads by the mbarrier that they name."""
    for base, part in by_operand(block, threads, pointer.base, "is used as an address"):
        yield mbarrier.find(block, part, pointer.space, base + pointer.offset), part


def _total(block: Block, threads: Threads, operand: Operand) -> int:
    return sum(value * len(part.index) for value, part in by_operand(block, threads, operand))


def _check_local(block: Block, threads: Threads, owner: Block) -> None:
    if owner is not block:
        block.halt(
            "invalid-operand", "this instruction cannot use another block's mbarrier", threads
        )


@rule("mbarrier.init")
def _init(d: Decoder) -> Step:
    d.ignore("b64")
    pointer, operand = d.pointer(d.space()), d.source("u32")

    def step(block: Block, threads: Threads) -> None:
        for address, part in by_value(threads, pointer.each(block, threads)):
            actor, count = block.actor(part), block.uniform(operand, part)
            owner, piece = mbarrier.locate(block, actor, pointer.space, address)
            _check_local(block, part, owner)
            if not 1 <= count <= MAX_MBARRIER_COUNT:
                message = f"an mbarrier's count is {count}, and must be 1 to {MAX_MBARRIER_COUNT:,}"
                block.halt("invalid-operand", message, part)
            access.write(block, actor, piece, np.zeros((1, MBARRIER_BYTES), np.uint8))
            offset = int(piece.starts[0])
            if previous := block.state(Mbarriers).at.get(offset):
                previous.check_unused(part)
            block.state(Mbarriers).at[offset] = Mbarrier(block, offset, count, actor)

    return step


@rule("mbarrier.inval")
def _inval(d: Decoder) -> Step:
    d.ignore("b64")
    pointer = d.pointer(d.space())

    def step(block: Block, threads: Threads) -> None:
        for barrier, part in barriers(block, threads, pointer):
            _check_local(block, part, barrier.owner)
            barrier.check_unused(part)
            actor = block.actor(part)
            address = int(pointer.each(block, part)[0])
            piece = mbarrier.locate(block, actor, pointer.space, address)[1]
            access.note(block, actor, piece, Effect.WRITE)
            del block.state(Mbarriers).at[barrier.offset]

    return step


@rule("mbarrier.arrive", "mbarrier.arrive_drop")
def _arrive(d: Decoder) -> Step:
    d.ignore("b64", "noComplete")
    order, expects, drops = Ordering.of(d, "release", "cta"), d.flag("expect_tx"), "drop" in d.name
    state, pointer = d.result("b64"), d.pointer(d.space())
    amount = d.source("u32") if d.terms or expects else None

    def step(block: Block, threads: Threads) -> None:
        for barrier, part in barriers(block, threads, pointer):
            count, phase = len(part.index), barrier.phase
            if amount is not None and expects:
                barrier.expect_bytes(block, part, _total(block, part, amount))
            elif amount is not None:
                count = _total(block, part, amount)
            if order.releases:
                clock = block.clocks.release(part, block.machine.now)
            else:
                clock = block.clocks.release_relaxed(part, Scope.CTA)
                clock = clock.join(block.clocks.cause(part, block.machine.now))
            if barrier.owner is not block and order.scope is Scope.CTA:
                clock = unscoped(clock)
            barrier.count -= count if drops else 0
            barrier.arrive(block, part, count, clock)
            block.registers.write(state, phase, part)

    return step


@rule("mbarrier.expect_tx", "mbarrier.complete_tx")
def _transaction(d: Decoder) -> Step:
    d.ignore("b64", "relaxed", "cta", "cluster")
    pointer, amount, expects = d.pointer(d.space()), d.source("u32"), "expect" in d.name

    def step(block: Block, threads: Threads) -> None:
        for barrier, part in barriers(block, threads, pointer):
            count = _total(block, part, amount)
            if expects:
                barrier.expect_bytes(block, part, count)
            else:
                barrier.complete_bytes(block, part, count)

    return step


@rule("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(d: Decoder) -> Step:
    d.ignore("b64")
    order, by_parity = Ordering.of(d, "acquire", "cta"), d.flag("parity")
    result, pointer = d.result("pred"), d.pointer(d.space())
    token = d.source("u32" if by_parity else "b64")
    if d.terms and "try" in d.name:
        d.source("u32")  # A hint of how long to wait.

    def step(block: Block, threads: Threads) -> int:
        left = 0
        for barrier, near in barriers(block, threads, pointer):
            _check_local(block, near, barrier.owner)
            for value, part in by_operand(block, near, token):
                passes = (barrier.phase ^ value) & 1 != 0 if by_parity else barrier.phase > value
                block.registers.write(result, passes, part)
                if passes:
                    barrier.observe(part, order.scope or Scope.CTA, order.acquires, by_parity)
                else:
                    left |= block.wait(barrier, part.bits, barrier.status, polling=True)
        return left

    return step
