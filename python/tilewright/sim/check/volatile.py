"""Volatile shared arrays. PTX defines their conflicts, but a missing barrier is still a fault.

A volatile load of a flag may meet a store at any time. One of data must come before or after it,
though no fence is needed: shared memory serves volatile accesses in order.
"""

from __future__ import annotations

import dataclasses

from tilewright.sim.check.advice import advice
from tilewright.sim.check.clocks import Plane
from tilewright.sim.check.events import Access, Effect
from tilewright.sim.check.lapses import granting, with_observed
from tilewright.sim.check.pairs import Pair


def as_weak(load: Access) -> Access:
    """So that the shadow pairs it with strong writes."""
    return dataclasses.replace(load, actor=dataclasses.replace(load.actor, scope=None))


def settles(pair: Pair) -> bool:
    """Checks a pair if it is a volatile load of data and a strong write, and says if it was."""
    load, store = pair.earlier, pair.later
    if store.effect is Effect.READ:
        load, store = store, load
    if store.effect is not Effect.UPDATE or load.actor.op not in pair.block.program.volatile_data:
        return False
    # Code with no locks reads what atomics change, and tries again.
    if ".volatile" in store.actor.op.opcode and pair.unfinished(Plane.REACHED):
        _check(granting(pair, with_observed))
    return True


def _check(pair: Pair) -> None:
    if not (gap := pair.unfinished(Plane.REACHED)):
        return
    fault = "is volatile, but not ordered after"
    if stranger := dataclasses.replace(pair, by_warp=True).unfinished(Plane.REACHED):
        pair.report(stranger, "volatile-race", fault, advice(pair, stranger))
    else:
        help = "put bar.warp.sync (__syncwarp) between them: the lanes need not run in step"
        pair.report(gap, "volatile-lanes", fault, help)
