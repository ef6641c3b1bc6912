"""Synchronisation through memory: what releasing writes leave for acquiring reads."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tilewright.sim.check.clocks import EMPTY, Clock, Scope
from tilewright.sim.check.events import Actor

if TYPE_CHECKING:
    from tilewright.sim.machine.access import Piece
    from tilewright.sim.machine.block import Block
    from tilewright.sim.machine.memory import Region

# A scope, and which block, cluster or GPU of that scope.
_Domain = tuple[Scope, int]


class Signals:
    def __init__(self) -> None:
        self._left: dict[Region, dict[int, dict[_Domain, Clock]]] = {}

    def publish(
        self, block: Block, actor: Actor, piece: Piece, releases: bool, continues: bool
    ) -> None:
        """Notes a strong write. An atomic `continues` what earlier writes released."""
        _note_contact(block, piece)
        domains = _domains(block, actor)
        # Even with no fence, a flag tells that the volatile accesses before it are over.
        is_flag = piece.region.space == "shared" and block.program.volatile_data
        cause = block.clocks.cause(actor.threads, block.machine.now) if is_flag else EMPTY
        if (
            not releases
            and cause is block.clocks.release_relaxed(actor.threads, Scope.CTA) is EMPTY
        ):
            if not continues and piece.region in self._left:
                for start in piece.starts.tolist():
                    self._left[piece.region].pop(start, None)
            return
        block.cluster.has_released |= actor.scope is Scope.GPU
        cells = self._left.setdefault(piece.region, {})
        # Lanes that write different addresses release together, which keeps clocks shared.
        clocks = {
            domain: block.clocks.release(actor.threads, block.machine.now)
            if releases
            else block.clocks.release_relaxed(actor.threads, domain[0]).join(cause)
            for domain in domains
        }
        for start in np.unique(piece.starts).tolist():
            left = cells[start] = cells.get(start, {}) if continues else {}
            for domain, clock in clocks.items():
                left[domain] = clock.join(left.get(domain, EMPTY))

    def receive(self, block: Block, actor: Actor, piece: Piece, acquires: bool) -> None:
        """Notes a strong read."""
        _note_contact(block, piece)
        cells = self._left.get(piece.region)
        if not cells:
            return
        for domain in _domains(block, actor):
            readers: dict[Clock, int] = {}
            for start, lane in zip(piece.starts.tolist(), piece.lanes[:, 0].tolist(), strict=True):
                if clock := cells.get(start, {}).get(domain):
                    readers[clock] = readers.get(clock, 0) | 1 << 8 * lane
            for clock, bits in readers.items():
                if acquires:
                    block.clocks.acquire(bits, clock)
                else:
                    block.clocks.observe(bits, domain[0], clock)

    def forget(self, region: Region) -> None:
        self._left.pop(region, None)


def _note_contact(block: Block, piece: Piece) -> None:
    block.machine.is_serial |= piece.region.space == "global"
    if piece.region.space == "global" and block.program.ordered_reads:
        block.machine.contacts.add(block.cluster.index, piece.region, piece.starts)


def _domains(block: Block, actor: Actor) -> list[_Domain]:
    assert actor.scope is not None
    names = (block.identity.serial, block.identity.cluster, 0)
    return [(scope, names[scope]) for scope in Scope if scope <= actor.scope]
