"""Synchronisation that is there, but falls short of what PTX asks.

Each lapse grants the later threads some knowledge that PTX does not. If that orders two accesses,
the lapse is the cause of their race. It is a warning only where the hardware is known to close it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from tilewright.sim.check.clocks import Clock, Plane, View
from tilewright.sim.check.events import Unit
from tilewright.sim.check.pairs import Pair


class Lapse(NamedTuple):
    rule: str
    help: str
    # The same accesses, with the knowledge granted.
    granted: Pair


def find_lapse(pair: Pair) -> Lapse | None:
    """The least that must be granted for two unordered accesses to be ordered."""
    for knowledge, judge in _LAPSES:
        granted = granting(pair, knowledge)
        if not granted.unfinished(Plane.CONVERGED):
            return Lapse(*judge(pair), granted)
    return None


def granting(pair: Pair, knowledge: Callable[[View], Clock]) -> Pair:
    def views(bits: int) -> list[tuple[int, View]]:
        converged = pair.block.clocks.converged_views(bits)
        return [(part, view._replace(clock=knowledge(view))) for part, view in converged]

    return dataclasses.replace(pair, views=functools.cache(views))


def with_observed(view: View) -> Clock:
    """What a fence of the widest scope would let the threads know."""
    return functools.reduce(Clock.join, view.observed, view.clock)


def _convergence(pair: Pair) -> tuple[str, str]:
    return "warp-convergence", (
        "one lane releases or acquires for its warp, and only a shuffle, a vote or an .aligned "
        "instruction joins the others to it; PTX asks for bar.warp.sync (__syncwarp) there"
    )


def _relaxed_barrier(pair: Pair) -> tuple[str, str]:
    """An SM serves its own memories in order. Nothing holds back what goes to another's."""
    first, second, space = pair.earlier.actor, pair.later.actor, pair.region.space
    is_on_chip = space == "tensor" or (
        pair.region.owner is pair.block and first.block is second.block
    )
    arrival = pair.block.cluster.barrier.relaxed_at
    assert arrival is not None
    return "relaxed-barrier" if is_on_chip else "data-race", (
        f"the cluster barrier between them orders no memory, because its arrival at PTX line "
        f"{arrival.ptx_line} is .relaxed: drop .relaxed, or put fence.acq_rel.cluster before it"
    )


def _missing_acquire(pair: Pair) -> tuple[str, str]:
    """The missing fence would empty the reader's L1, which some loads never look at."""
    second = pair.later.actor
    modifiers = second.op.opcode.split(".")
    skips_l1 = second.unit is Unit.THREAD and (
        second.scope is not None
        or (modifiers[0] == "ld" and not {"cg", "cv"}.isdisjoint(modifiers))
    )
    is_tolerated = skips_l1 and pair.region.space == "global"
    return "missing-acquire" if is_tolerated else "data-race", (
        "the first side has its fence, but the second learned of it by a relaxed read and needs a "
        "second fence: put fence.acq_rel (__threadfence) after that read, or make it .acquire"
    )


_LAPSES: tuple[tuple[Callable[[View], Clock], Callable[[Pair], tuple[str, str]]], ...] = (
    (lambda view: view.clock, _convergence),
    (lambda view: view.clock.join(view.unreleased), _relaxed_barrier),
    (with_observed, _missing_acquire),
)
