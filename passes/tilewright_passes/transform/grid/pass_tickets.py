"""Lets one thread draw the tickets of a dynamic walk, and pass them to all roles."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import ROLE
from tilewright_ir.builders import constant
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import shape_of

from ...analysis.channels import PRODUCER
from ...analysis.structure import Op, ancestors, attribute, origin, threads_of, walk
from ...base import KernelPass
from ...edit import after, before, in_role, replace, when
from .counts import Count


class PassTickets(KernelPass):
    """Replaces the copies of a `tile.ticket` in all roles by one atomic and a channel.

    The producer draws, since it is the first to finish with a logical block.

        %n = tile.ticket %counter ...   =>   tile.role 128 to 160 {    // only in the producer
                                               %free = tile.acquire %tickets
                                               %slots[%free] = tile.atomic "add" %counter
                                               tile.commit %tickets[%free] }
                                             %n = tile.load %slots[tile.await %tickets]
                                             tile.release %tickets
    """

    name = "tile-pass-tickets"

    def apply(self, kernel: tile.KernelOp) -> None:
        if not (tickets := walk(kernel, tile.TicketOp)):
            return
        slots = tickets[0].slots
        with after(origin(slots)):
            channel = tile.channel("tickets", shape_of(slots)[0], payload=slots)
        _draw(max(tickets, key=_is_produced), channel)
        for op in tickets:
            with before(op):
                number = tile.load(slots, [tile.await_(channel)])
                tile.release(channel)
            replace(op, [number])


def _is_produced(op: Op) -> bool:
    return any(attribute(outer, ROLE) == PRODUCER for outer in list(ancestors(op))[:2])


def _draw(op: tile.TicketOp, channel: ir.Value) -> None:
    threads = threads_of(op)
    with before(op), in_role(threads.first, min(threads.first + WARP_THREADS, threads.last)):
        slot, zero = tile.acquire(channel), constant(0)
        with in_role(threads.first, threads.first + 1):
            number = tile.atomic("add", op.counter, [zero], [constant(1)])
            tile.store(number, op.slots, [slot])
            with when((Count(number) + 1).equals(Count(op.count)).value):
                tile.atomic("store", op.counter, [zero], [zero])
        tile.commit(channel, slot)
