"""Tells the volatile loads that read a flag from those that read data."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from tilewright.sim.machine.op import Op
from tilewright.sim.machine.registers import Register

_EFFECTS = ("st", "atom", "red", "bar", "barrier", "cp", "call")
# The most instructions that are followed from one load. A spin loop is far shorter.
_MAX_STEPS = 256


def volatile_data(ops: Sequence[Op]) -> frozenset[Op]:
    """A flag's value only steers the threads, or is read again and again until it changes."""
    loads = [op for op in ops if op.opcode.startswith("ld.") and ".volatile" in op.opcode]
    loads = [op for op in loads if op.pointers and op.pointers[0][0] != "global"]
    if not loads:
        return frozenset()
    users = collections.defaultdict(list)
    for op in ops:
        for register in (*op.reads, *([op.guard.register] if op.guard else [])):
            users[register].append(op)
    return frozenset(load for load in loads if not _is_flag(load, ops, users))


def _is_flag(load: Op, ops: Sequence[Op], users: Mapping[Register, list[Op]]) -> bool:
    reached, pending = set(load.writes), list(load.writes)
    steers = is_data = False
    while pending and len(reached) < _MAX_STEPS:
        register = pending.pop()
        for op in users.get(register, ()):
            if register in op.reads:
                is_data |= bool(op.pointers)
            else:
                steers |= not op.writes
            fresh = [each for each in op.writes if each not in reached]
            reached.update(fresh)
            pending += fresh
    return steers and (not (is_data or pending) or comes_again(load, ops))


def comes_again(load: Op, ops: Sequence[Op]) -> bool:
    """Whether a path with no effect leads to the same load. A first round may be peeled."""
    seen: set[int] = set()
    pending, base = [load.index + 1], load.pointers[0][1]
    while pending and len(seen) < _MAX_STEPS:
        if (index := pending.pop()) in seen or index >= len(ops):
            continue
        seen.add(index)
        op = ops[index]
        if (op.opcode, op.pointers) == (load.opcode, load.pointers):
            return True
        if op.family not in _EFFECTS and base not in op.writes:
            pending += op.successors
    return False
