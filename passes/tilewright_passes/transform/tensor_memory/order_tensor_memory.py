"""Derives the barriers that order what threads do in tensor memory."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.targets import WARPGROUP_THREADS
from tilewright_ir.types import shape_of

from ...analysis.buffers import SCRATCH, label_of, window_of
from ...analysis.effects import Access, accesses
from ...analysis.structure import (
    LOOPS,
    Op,
    Threads,
    attribute,
    blocks,
    body,
    definer,
    identity,
    int_of,
    is_disabled,
    is_within,
    ops,
    origin,
    target_of,
    threads_inside,
    threads_of,
    walk,
)
from ...analysis.tensor_memory import PRODUCT_OPS, tensor_layout, transfer_layout
from ...base import KernelPass
from ...edit import before

Pending = dict[tuple[int, Threads | None], Access]
"""The reads and writes so far, each with the widest range that has met at a barrier since."""


@dataclass(frozen=True)
class OrderTensorMemory(KernelPass):
    """Puts a barrier between a read or write of tensor memory and what may race with it.

    It needs placed buffers. That is a product which the same range starts, or an access by
    another warpgroup. Disjoint roles, and the completion of products, are left to their mbarriers.
    """

    name = "tile-order-tensor-memory"

    def apply(self, kernel: tile.KernelOp) -> None:
        if target_of(kernel).has_tcgen05 and walk(kernel, tile.TensorViewOp):
            _Orderer(only_own=is_disabled(kernel, "barriers")).block(body(kernel), {})


class _Orderer:
    def __init__(self, only_own: bool) -> None:
        self._only_own = only_own
        self._carried: dict[int, Pending] = {}
        """What each loop's own accesses leave for its next iteration, as far as is known."""

    def block(self, block: ir.Block, pending: Pending) -> Pending:
        for op in ops(block):
            if isinstance(op, tile.SyncOp | tile.ClusterSyncOp):
                pending = _synced(pending, threads_of(op)) if _holds_everyone(op) else pending
            elif isinstance(op, tile.RoleOp):
                inside = threads_inside(op)
                foreign = {
                    key: a for key, a in pending.items() if not inside.holds(threads_of(a.op))
                }
                pending = self.block(body(op), self._order(op, pending, foreign))
            elif isinstance(op, LOOPS):
                pending = self._loop(op, pending)
            elif isinstance(op, scf.IfOp):
                for end in [self.block(side, pending) for side in blocks(op)]:
                    pending = pending | end
            elif isinstance(op, (*PRODUCT_OPS, tile.ReadOp, tile.WriteOp)):
                pending = self._order(op, pending, pending)
                if not isinstance(op, PRODUCT_OPS):
                    pending = pending | {(identity(op), None): a for a in accesses(op, "tmem")}
        return pending

    def _loop(self, loop: Op, entry: Pending) -> Pending:
        carried = self._carried.setdefault(identity(loop), {})
        while True:
            known = len(carried)
            state = entry | carried
            for block in blocks(loop):
                state = self.block(block, state)
                carried |= {key: a for key, a in state.items() if is_within(a.op, loop)}
            if len(carried) == known:
                return entry | carried

    def _order(self, op: Op, pending: Pending, earlier: Pending) -> Pending:
        threads, later = threads_of(op), accesses(op, "tmem") if earlier else []
        for (_, met), first in earlier.items():
            if self._only_own and SCRATCH not in origin(first.root).attributes:
                continue
            exposed = (a for a in later if met is None or not met.holds(threads_of(a.op)))
            if threads.holds(threads_of(first.op)) and any(_may_race(first, a) for a in exposed):
                verb = "written" if first.writes else "read"
                reason = f"`{label_of(first.root)}` was {verb} at {place(first.op)}"
                remark(op, "sync", f"a barrier for {threads} comes first, because {reason}")
                with before(op):
                    tile.sync()
                return _synced(pending, threads)
        return pending


def _holds_everyone(op: Op) -> bool:
    if isinstance(op, tile.ClusterSyncOp) or op.id is None:
        return True
    return attribute(op, "count") == threads_of(op).count and not op.no_wait


def _synced(pending: Pending, threads: Threads) -> Pending:
    def widened(met: Threads | None, access: Access) -> Threads | None:
        return threads if threads.holds(met or threads_of(access.op)) else met

    return {(key, widened(met, access)): access for (key, met), access in pending.items()}


def _may_race(first: Access, second: Access) -> bool:
    ours, theirs = threads_of(first.op), threads_of(second.op)
    starts = [attribute(definer(a.root), "offset") for a in (first, second)]
    ends = [n + tensor_layout(a.root).columns for n, a in zip(starts, (first, second), strict=True)]
    if not (first.writes or second.writes) or max(starts) >= min(ends) or not ours.overlaps(theirs):
        return False
    if isinstance(second.op, PRODUCT_OPS) or ours != theirs:
        return True
    # Each warp of a warpgroup has lanes of its own.
    return ours.count > WARPGROUP_THREADS and not _has_same_owners(first, second)


def _has_same_owners(first: Access, second: Access) -> bool:
    if first.root != second.root or shape_of(first.buffer) != shape_of(second.buffer):
        return False
    ours, theirs = (
        [0 if index is None else int_of(index) for index in window_of(a.buffer).start[-2:]]
        for a in (first, second)
    )
    return None not in ours and ours == theirs and transfer_layout(first.op).replication == 1
