"""Compares two accesses that share a byte, thread by thread."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilewright.sim import _core
from tilewright.sim.check.clocks import Clock, Plane, View
from tilewright.sim.check.events import Access, Actor, Unit, fence_plane, overlaps
from tilewright.sim.check.findings import Witness
from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine.threads import Threads, threads_of
from tilewright.sim.ptx.types import Array

if TYPE_CHECKING:
    from tilewright.sim.machine.block import Block
    from tilewright.sim.machine.memory import Region

Views = Callable[[int], Iterable[tuple[int, View]]]


class _Culprits(NamedTuple):
    earlier: Threads
    later: Threads
    later_rows: Array
    offset: int


class Gap:
    """The threads and rows of two accesses between which some ordering is lacking.

    They are found when asked for, since most gaps repeat a finding or only decide among rules.
    """

    def __init__(self, find: Callable[[], _Culprits | None]) -> None:
        self._find = find

    @functools.cached_property
    def culprits(self) -> _Culprits:
        found = self._find()
        assert found is not None
        return found


@dataclass(eq=False)
class Pair:
    """Two accesses that share a byte, the later of which `block` is making now.

    `views` splits the later threads by what they know, if that is not what PTX grants them.
    """

    block: Block
    region: Region
    earlier: Access
    later: Access
    views: Views | None = None
    # Whether the lanes of a warp count as one thread.
    by_warp: bool = False

    @functools.cached_property
    def _overlaps(self) -> tuple[Array, Array]:
        return overlaps(self.earlier, self.later)

    def gap(self, known: Callable[[View], int], own: Callable[[], int]) -> Gap | None:
        """Finds threads of the later access that know too little of those of the earlier.

        `known` gives the earlier threads that a view accounts for, and `own` those that account
        for themselves.
        """
        found = self._find_culprits(known, own)
        return found and Gap(lambda: found)

    def _find_culprits(
        self, known: Callable[[View], int], own: Callable[[], int]
    ) -> _Culprits | None:
        first, second = self.earlier.actor, self.later.actor
        width = second.threads.width
        lacks = [
            (bits, missing)
            for bits, view in (self.views or self.block.clocks.views)(second.threads.bits)
            if (missing := first.threads.bits & ~known(view))
        ]
        if not lacks:
            return None
        selves = own() if first.block is second.block else 0
        rows, later_rows = self._overlaps
        a, b = self.earlier.lanes[rows][:, :, None], self.later.lanes[later_rows][:, None, :]
        group = WARP_THREADS if first.collective or second.collective or self.by_warp else 1
        strangers = (a // group != b // group) | ~threads_of(selves, width).mask[a]
        if not np.count_nonzero(strangers):
            return None
        bad = strangers & functools.reduce(
            np.logical_or,
            (threads_of(x, width).mask[a] & threads_of(y, width).mask[b] for y, x in lacks),
        )
        if not (hit := bad.any(axis=(1, 2))).any():
            return None
        starts = self.earlier.starts[rows[hit]], self.later.starts[later_rows[hit]]
        return _Culprits(
            _threads(first, np.broadcast_to(a, bad.shape)[bad]),
            _threads(second, np.broadcast_to(b, bad.shape)[bad]),
            later_rows[hit],
            int(np.maximum(*starts).min()),
        )

    def unfinished(self, plane: Plane, clock: Callable[[View], Clock] | None = None) -> Gap | None:
        """`clock` picks what counts as known, if that is not a view's own clock."""
        first, threads, clocks = self.earlier.actor, self.later.actor.threads, self.block.clocks
        knowledge = clocks.knowledge
        if clock or self.views:
            parts = (self.views or clocks.views)(threads.bits)
            knowledge = _core.Partition(
                [(threads.subset(bits), View(clock(it)) if clock else it) for bits, it in parts]
            )
        own, fences = clocks.own, -1 if clock else fence_plane(plane)
        done = first.done_plane(plane)
        if _core.is_ordered(
            self.earlier, self.later, knowledge, plane, done, own, fences, self.by_warp
        ):
            return None
        return Gap(
            lambda: self._find_culprits(
                lambda view: first.finished(clock(view) if clock else view.clock, plane),
                lambda: first.finished_in_own_view(own, Plane.ORDERED if clock else plane),
            )
        )

    def unissued(self) -> Gap | None:
        first, second = self.earlier.actor, self.later.actor
        is_one_thread = first.threads is second.threads and len(first.threads.index) == 1
        if is_one_thread and first.block is second.block:
            return None
        return self.gap(lambda view: first.issued(view.clock), lambda: first.threads.bits)

    def describe(self, gap: Gap, fault: str) -> tuple[str, tuple[Witness, Witness]]:
        earlier, later = self.earlier, self.later
        message = (
            f"a {noun(later)} of {self.region.describe(gap.culprits.offset)} {fault} "
            f"an earlier {noun(earlier)}"
        )
        witnesses = (
            earlier.actor.witness(noun(earlier), gap.culprits.earlier),
            later.actor.witness(noun(later), gap.culprits.later),
        )
        return message, witnesses

    def report(self, gap: Gap, rule: str, fault: str, help: str) -> None:
        findings = self.block.machine.findings
        if not findings.repeats(rule, (self.earlier.actor.op, self.later.actor.op)):
            findings.add(rule, *self.describe(gap, fault), help)


def noun(access: Access) -> str:
    if access.actor.unit in (Unit.TENSOR_ALLOCATION, Unit.TENSOR_LOAD_STORE):
        return ".".join(access.actor.op.opcode.split(".")[:2])
    if access.actor.unit is Unit.TENSOR_MAP:
        return "tensor-map read"
    unit = {
        Unit.CP_ASYNC: "cp.async ",
        Unit.BULK_COPY: "bulk-copy ",
        Unit.WGMMA: "wgmma ",
        Unit.TENSOR_MMA: "tcgen05.mma ",
        Unit.TENSOR_COPY: "tcgen05.cp ",
    }.get(access.actor.unit, "")
    return unit + access.effect.value


def _threads(actor: Actor, lanes: Array) -> Threads:
    if actor.collective:
        lanes = np.unique(lanes // WARP_THREADS)[:, None] * WARP_THREADS + np.arange(WARP_THREADS)
    return actor.threads.pick(lanes)
