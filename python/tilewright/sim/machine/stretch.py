"""Runs of instructions that only compute on registers, which the native core takes at one call."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.sim import _core
from tilewright.sim.machine.op import Op
from tilewright.sim.machine.registers import Register


@dataclass(frozen=True, eq=False)
class Stretch:
    """Threads enter only at the start: none waits inside, and no branch leads there."""

    code: _core.Stretch
    end: int
    # The ops that name a register which is ever lent, and the registers that those name.
    watched: tuple[Op, ...]
    named: frozenset[Register]


def stretches(
    ops: Sequence[Op], starts_block: Sequence[bool], watched: Sequence[bool]
) -> list[Stretch | None]:
    """For each op, the stretch that starts there."""

    def is_fused(op: Op) -> bool:
        # The checker of loans needs to know which threads a guard lets through.
        return isinstance(op.step, _core.Computed) and not (op.guard and watched[op.index])

    found: list[Stretch | None] = [None] * len(ops)
    basic_blocks = list(itertools.accumulate(starts_block))
    for key, group in itertools.groupby(ops, lambda op: is_fused(op) and basic_blocks[op.index]):
        if key:
            run = list(group)
            seen = tuple(op for op in run if watched[op.index])
            named = frozenset(register for op in seen for register in op.reads + op.writes)
            found[run[0].index] = Stretch(_core.Stretch(run), run[-1].index + 1, seen, named)
    return found
