"""Makes channels, and opens fetches into operations on them."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.types import shape_of

from ...analysis.buffers import label_of
from ...analysis.channels import MMA, PRODUCER, ROLE
from ...analysis.fetches import by_threads, owes_proxy_fence
from ...analysis.structure import Op, attribute, block_of, body, ops, origin, users
from ...edit import after, before, flatten_slices, set_attribute, slot_of
from ...fills import start_fill


def _word(text: str | None) -> ir.Attribute | None:
    return None if text is None else ir.StringAttr.get(text)


def by_mma(signal: Op) -> Op:
    """Makes a commit or release wait for the tcgen05 MMAs before it."""
    set_attribute(signal, "by", "mma")
    return signal


def new_channel(kernel: Op, label: str, depth: int = 1, scope: str | None = None) -> ir.Value:
    """One without a payload."""
    with ir.InsertionPoint.at_block_begin(body(kernel)):
        return tile.channel(label, depth, scope=_word(scope))


def new_turns(kernel: Op, groups: int) -> ir.Value:
    return new_channel(kernel, "turn", groups, "turns")


def channel_of(ring: ir.Value, scope: str | None = None) -> ir.Value:
    with after(origin(ring)):
        return tile.channel(label_of(ring), shape_of(ring)[0], payload=ring, scope=_word(scope))


def in_role_of(role: str | None, op: Op) -> Op:
    """Marks `op` for a role. None stands for the author's threads."""
    if role is not None:
        set_attribute(op, ROLE, role)
    return op


def wait_for(channel: ir.Value, waiter: str | None, other: str | None) -> None:
    """Emits what holds one role here until the work of another up to here is done."""
    number = in_role_of(waiter, tile.AcquireOp(channel)).result
    in_role_of(waiter, tile.CommitOp(channel, number))
    in_role_of(other, tile.AwaitOp(channel))
    in_role_of(other, tile.ReleaseOp(channel, by=_word("mma" if other == MMA else None)))
    in_role_of(waiter, tile.DrainOp(channel))


def hold_producer(kernel: Op) -> None:
    """Emits what holds the producer until the author's threads of its cluster have got here."""
    scope = "cluster" if attribute(kernel, "tile.cluster", 1) > 1 else None
    wait_for(new_channel(kernel, "room", scope=scope), PRODUCER, None)


@dataclass(frozen=True)
class OpenRing:
    """The channel of a ring, and what all its fetches must agree on."""

    channel: ir.Value
    by: str
    needs_fence: bool

    def start(self, fetch: tile.FetchOp) -> None:
        number = tile.acquire(self.channel)
        start_fill(fetch, slot_of(fetch.ring, number), self.channel, number)
        tile.commit(self.channel, number, by=_word(self.by))

    def wait(self, fetch: tile.FetchOp) -> None:
        slot = slot_of(fetch.ring, tile.AwaitOp(self.channel).result)
        if self.needs_fence:
            tile.proxy_fence()
        fetch.result.replace_all_uses_with(slot)
        flatten_slices(slot)


def open_ring(ring: ir.Value, paired: bool = False) -> OpenRing:
    """Gives it a channel, which takes over its releases and drains."""
    uses = users(ring)
    fetches = [op for op in uses if isinstance(op, tile.FetchOp)]
    shared = any(op.multicast for op in fetches)
    by, needs_fence = "copies" if any(map(by_threads, fetches)) else "one", owes_proxy_fence(ring)
    channel = channel_of(ring, "pair" if paired else "cluster" if shared else None)
    for op in uses:
        if isinstance(op, tile.ReleaseOp | tile.DrainOp):
            op.operands[0] = channel
    return OpenRing(channel, by, needs_fence)


def open_fetch(fetch: tile.FetchOp, ring: OpenRing) -> tuple[list[Op], list[Op]]:
    """Replaces it by the statements that start its fill, and those that wait for its slot."""
    block, halves = block_of(fetch), []
    for emit in (ring.start, ring.wait):
        first = ops(block).index(fetch)
        with before(fetch):
            emit(fetch)
        halves.append((statements := ops(block))[first : statements.index(fetch)])
    fetch.erase()
    return halves[0], halves[1]
