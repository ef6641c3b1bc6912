"""Changes to a program that show whether a race in doubt is harmless."""

from __future__ import annotations

import dataclasses
import functools
import heapq

import numpy as np

from tilewright.sim.isa.elementwise import elementwise
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Op
from tilewright.sim.machine.registers import Operand, Origin, Register
from tilewright.sim.machine.threads import Threads
from tilewright.sim.program import Program
from tilewright.sim.ptx.types import Array, unsigned


def poisoned(program: Program, racers: dict[int, int]) -> Program:
    """What these threads load at these ops is undefined, so that a use of it is reported."""

    def change(op: Op) -> Op:
        if op.index in racers:
            return _poisoning(op, racers[op.index])
        return _skipping(program, op) if op.guard and _has_no_effect(op) else op

    return program.altered(change)


def _poisoning(load: Op, bits: int) -> Op:
    def step(block: Block, threads: Threads) -> int | None:
        left = load.step(block, threads)
        origin = Origin("a load that races", block.witness("read", threads))
        for register in load.writes:
            block.registers.mark(register.id, (bits & threads.bits) * 255, origin)
        return left

    return dataclasses.replace(load, step=step)


def _has_no_effect(op: Op) -> bool:
    if op.family in ("bra", "ld"):
        return True
    return bool(op.writes) and not (
        op.pointers or op.lent or op.family in ("call", "bar", "barrier")
    )


def _detour(program: Program, first: Op) -> tuple[int, set[Register]] | None:
    """If a guard decides only what registers hold: where its paths meet, and those registers."""
    frontier, seen, written = [(0, first.index)], {first.index}, set[Register]()
    while frontier:
        op = program.ops[heapq.heappop(frontier)[1]]
        if not _has_no_effect(op):
            return None
        written.update(op.writes)
        for index in set(op.successors) - seen:
            seen.add(index)
            heapq.heappush(frontier, (program.ranks[index], index))
        if len(frontier) == 1:
            return frontier[0][1], written
    return None


def _skipping(program: Program, op: Op) -> Op:
    """Maths functions branch on their argument. That is no use of it, unless the result is used."""
    guard, find_detour = op.guard, functools.cache(lambda: _detour(program, op))
    assert guard is not None

    def step(block: Block, threads: Threads) -> int:
        registers = block.registers
        if unsure := registers.undefined_threads(guard, threads):
            if detour := find_detour():
                for register in detour[1]:
                    registers.mark(register.id, unsure * 255, registers.origin(guard))
                block.resume(detour[0], unsure)
            else:
                block.defined(guard, threads, "decides whether an instruction runs")
                unsure = 0
        active = block.subset(threads.bits & ~unsure).where(registers.read(guard))
        return unsure | (op.step(block, active) or 0 if active.bits else 0)

    return dataclasses.replace(op, step=step, guard=None)


def unfused(op: Op) -> Op:
    """With the product rounded first, every lane of a butterfly sum adds the same two numbers."""
    type_name = op.opcode.rpartition(".")[2]
    dtype = {"f16": "f2", "f16x2": "f2", "f32": "f4", "f32x2": "f4", "f64": "f8"}.get(type_name)
    registers = (*op.writes, *op.reads)
    if op.family != "fma" or dtype is None or len({each.size_bytes for each in registers}) > 1:
        return op
    bits = unsigned(registers[0].size_bytes)

    def multiply_then_add(*operands: Array) -> Array:
        a, b, c = (np.ascontiguousarray(each).view(dtype) for each in operands)
        return np.asarray((a * b + c).view(bits))

    step = elementwise(multiply_then_add, *(Operand.of(each, bits) for each in registers))
    return dataclasses.replace(op, step=step)
