"""Makes channels, and opens fetches into operations on them."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import CLUSTER, ROLE
from tilewright_ir.types import shape_of

from ...analysis.buffers import label_of
from ...analysis.channels import PRODUCER
from ...analysis.fetches import by_threads, can_fence_refills, owes_proxy_fence
from ...analysis.structure import Op, attribute, body, origin, users
from ...edit import after, before, drop, flatten_slices, set_attribute, slot_of
from ...fills import start_fill
from ...records import record


def in_role_of(role: str | None, op: Op) -> Op:
    """Marks `op` for a role. None stands for the author's threads."""
    if role is not None:
        set_attribute(op, ROLE, role)
    return op


def new_channel(kernel: Op, label: str, depth: int = 1, scope: str | None = None) -> ir.Value:
    """One without a payload."""
    with ir.InsertionPoint.at_block_begin(body(kernel)):
        return tile.channel(label, depth, scope=scope)


def channel_of(ring: ir.Value, scope: str | None = None) -> ir.Value:
    with after(origin(ring)):
        return tile.channel(label_of(ring), shape_of(ring)[0], payload=ring, scope=scope)


def await_mmas(
    kernel: Op, label: str, issuer: str | None = None, scope: str | None = None
) -> ir.Value:
    """Emits what holds the present threads until the tcgen05 MMAs so far are done.

    Where that may run again, the caller must release the channel that it returns.
    """
    channel = new_channel(kernel, label, scope=scope)
    number = in_role_of(issuer, tile.AcquireOp(channel)).result
    in_role_of(issuer, tile.CommitOp(channel, number, by="mma"))
    tile.await_(channel)
    return channel


def hold_producer(kernel: Op) -> None:
    """Emits what holds the producer until the author's threads of its cluster have got here."""
    scope = "cluster" if attribute(kernel, CLUSTER, 1) > 1 else None
    room = new_channel(kernel, "room", scope=scope)
    in_role_of(PRODUCER, tile.CommitOp(room, in_role_of(PRODUCER, tile.AcquireOp(room)).result))
    tile.await_(room)
    tile.release(room)
    in_role_of(PRODUCER, tile.DrainOp(room))


@record
class OpenRing:
    """The channel of a ring, and what all its fetches must agree on."""

    channel: ir.Value
    by: str
    needs_fence: bool
    fences_refills: bool
    """The producer runs the fence between the threads' reads and TMA, which spares them a stall."""

    def start(self, fetch: tile.FetchOp) -> None:
        """Emits the first half of a fetch, which starts its fill."""
        number = tile.acquire(self.channel)
        if self.fences_refills:
            tile.proxy_fence()
        start_fill(fetch, slot_of(fetch.ring, number), self.channel, number)
        tile.commit(self.channel, number, by=self.by)

    def expand(self, fetch: tile.FetchOp, starts: bool, waits: bool) -> None:
        """Replaces a fetch by the halves of it that are wanted here."""
        with before(fetch):
            if starts:
                self.start(fetch)
            if waits:
                slot = slot_of(fetch.ring, tile.await_(self.channel))
                if self.needs_fence:
                    tile.proxy_fence()
                fetch.result.replace_all_uses_with(slot)
                flatten_slices(slot)
        drop(fetch)


def open_ring(ring: ir.Value, paired: bool = False) -> OpenRing:
    """Gives it a channel, which takes over its releases and drains."""
    fetches = users(ring, tile.FetchOp)
    shared = any(op.multicast for op in fetches)
    by, needs_fence = "copies" if any(map(by_threads, fetches)) else "one", owes_proxy_fence(ring)
    channel = channel_of(ring, "pair" if paired else "cluster" if shared else None)
    for op in users(ring, tile.ReleaseOp | tile.DrainOp):
        op.operands[0] = channel
    # A fence covers the shared memory of its own block alone.
    is_produced = not (shared or paired) and all(ROLE in op.attributes for op in fetches)
    return OpenRing(channel, by, needs_fence, is_produced and can_fence_refills(ring))
