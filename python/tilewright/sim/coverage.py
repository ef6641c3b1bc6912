"""Finds the synchronisation that a run did not put to the test."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Collection, Iterable, Iterator

from tilewright.sim.flow import dependence
from tilewright.sim.machine.op import Op
from tilewright.sim.machine.order import loops
from tilewright.sim.machine.trail import Trail
from tilewright.sim.program import Program
from tilewright.sim.report import Coverage, Place

_SYNCHRONISES = re.compile(
    r"(bar|barrier|fence|membar|griddepcontrol)\b|mbarrier\.(?!init|inval|pending)"
    r"|(wgmma|tcgen05|cp)\..*\b(wait|commit|fence|arrive)|.*\.(acquire|release|acq_rel)\b"
)
_WAITS = re.compile(r"mbarrier\.(try|test)_wait")
# A loop that only waits is no pipeline. One that also does any of these is.
_ADVANCES = re.compile(r"(mbarrier\.arrive|cp|wgmma|tcgen05|mma|ldmatrix|bar|barrier|st)\b")


def measure(program: Program, trail: Trail) -> Coverage:
    return _measure(program, bytes(trail.ran), frozenset(trail.waits), frozenset(trail.wrapped))


@functools.lru_cache(maxsize=8)
def _measure(
    program: Program, has_run: bytes, waits: frozenset[tuple[int, int]], wrapped: frozenset[int]
) -> Coverage:
    text = " ".join(f"{op.ptx_line}:{op.opcode}" for op in program.ops)
    opcodes = set(filter(_SYNCHRONISES.match, {op.opcode for op in program.ops}))
    every = [op for op in program.ops if op.opcode in opcodes]
    ran, missed = ([op for op in every if has_run[op.index] == flag] for flag in (1, 0))
    if any(_WAITS.match(op.opcode) for op in missed):
        # Here a first try fails only in a deadlock, so no input would reach the second.
        retries = dependence.steered_by(program, (op for op in ran if _WAITS.match(op.opcode)))
        missed = [op for op in missed if not (op.index in retries and _WAITS.match(op.opcode))]
    has_wrapped: dict[bool, list[Op]] = {True: [], False: []}
    for ops, barriers in _pipelines(program, waits):
        has_wrapped[not barriers.isdisjoint(wrapped)] += ops
    parts = ran, missed, has_wrapped[True], has_wrapped[False]
    return Coverage(hashlib.sha256(text.encode()).hexdigest(), *map(_places, parts))


def _pipelines(
    program: Program, waits: Collection[tuple[int, int]]
) -> Iterator[tuple[list[Op], set[int]]]:
    """The waits of each source line that may come round again, and the mbarriers they awaited."""
    looped = {
        index
        for loop in (loops(program.ops) if waits else ())
        if any(_ADVANCES.match(program.ops[index].opcode) for index in loop)
        for index in loop
    }
    lines: dict[object, tuple[set[int], set[int]]] = {}
    for index, barrier in waits:
        indices, barriers = lines.setdefault(program.ops[index].place, (set(), set()))
        indices.add(index)
        barriers.add(barrier)
    for indices, barriers in lines.values():
        # A loop that was unrolled leaves its line in several instructions.
        if len(indices) > 1 or not indices.isdisjoint(looped):
            yield [program.ops[index] for index in indices], barriers


def _places(ops: Iterable[Op]) -> frozenset[Place]:
    return frozenset(Place(op.opcode, op.ptx_line, op.source) for op in ops)
