"""Lets rings that are filled and awaited together share their barriers."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile

from ...analysis.channels import CHANNEL_OPS
from ...analysis.effects import is_effect_free
from ...analysis.structure import Op, attribute, following, origin, threads_of, users, walk
from ...base import KernelPass
from ...edit import replace, set_attribute

Pairs = list[tuple[Op, Op]]


class JoinChannels(KernelPass):
    """Makes one wait of those for rings that TMA fills in step, and one release where it can.

        tile.tma_load ... signal %a[%i]          tile.tma_load ... signal %a[%i]
        tile.commit %a[%i]                       tile.tma_load ... signal %a[%i]
        %j = tile.acquire %b                ->   tile.commit %a[%i]
        tile.tma_load ... signal %b[%j]
        tile.commit %b[%j]
        %m = tile.await %a                       %m = tile.await %a
        %n = tile.await %b

    A wait holds a warp up for tens of cycles even if its slot is full. It runs once barriers have
    been placed, since a channel then no longer stands for its ring.
    """

    name = "tile-join-channels"

    def apply(self, kernel: tile.KernelOp) -> None:
        for channel in [op.result for op in walk(kernel, tile.ChannelOp)]:
            while (waits := users(channel, tile.AwaitOp)) and isinstance(
                other := _next_effect(waits[0]), tile.AwaitOp
            ):
                if not _join(channel, other.channel):
                    break


def _next_effect(op: Op) -> Op | None:
    """It passes over scalars and windows, but over no work on tiles."""
    return next(
        (other for other in following(op) if other.regions or not is_effect_free(other)), None
    )


def _next_of_its_kind(op: Op) -> Op | None:
    """The next acquire after an acquire, or commit after a commit, if only a fill lies between."""
    for other in following(op):
        if type(other) is type(op):
            return other
        if walk(other, tile.AwaitOp | tile.ReleaseOp | tile.DrainOp) or (
            other.regions and walk(other, CHANNEL_OPS)
        ):
            break
    return None


def _paired(first: ir.Value, second: ir.Value, kind: type) -> Pairs | None:
    """Each op of that kind on the first channel with the next, if those are all of the second."""
    step = _next_effect if kind in (tile.AwaitOp, tile.ReleaseOp) else _next_of_its_kind
    pairs = []
    for op in users(first, kind):
        other = step(op)
        if not isinstance(other, kind) or other.operands[0] != second:  # type: ignore[attr-defined]
            return None
        pairs.append((op, other))
    return pairs if len(pairs) == len(users(second, kind)) else None


def _join(first: ir.Value, second: ir.Value) -> bool:
    both = origin(first), origin(second)
    commits = [*users(first, tile.CommitOp), *users(second, tile.CommitOp)]
    scopes = {attribute(op, "scope") for op in both}
    if first == second or both[0].depth != both[1].depth or not scopes <= {None, "cluster"}:
        return False
    if (
        any(attribute(op, "by") != "one" for op in commits)
        or len(set(map(threads_of, commits))) != 1
    ):
        return False
    waits, fills = (_paired(first, second, kind) for kind in (tile.AwaitOp, tile.CommitOp))
    if not waits or not fills:
        return False
    _merge(first, waits, fills)
    for load in users(second, tile.TmaLoadOp):
        load.operation.replace_uses_of_with(second, first)

    releases = _paired(first, second, tile.ReleaseOp) or _paired(second, first, tile.ReleaseOp)
    acquires = _paired(first, second, tile.AcquireOp)
    if releases and acquires and all(attribute(a, "by") == attribute(b, "by") for a, b in releases):
        _merge(first, acquires, releases)
        for drain in users(second, tile.DrainOp):
            drain.operands[0] = first
        if "cluster" in scopes:
            set_attribute(both[0], "scope", "cluster")
    return True


def _merge(channel: ir.Value, waits: Pairs, arrivals: Pairs) -> None:
    """Keeps the earlier wait of each pair and the later arrival, both on that channel."""
    for kept, gone in waits:
        replace(gone, list(kept.results))
    for gone, kept in arrivals:
        gone.erase()
        kept.operands[0] = channel
