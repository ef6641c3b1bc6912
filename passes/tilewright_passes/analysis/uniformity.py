"""Which values can differ between the threads of a range."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import nvvm, scf

from tilewright_ir import tile
from tilewright_ir.builders import enum_attr
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import is_scalar, space_of

from .buffers import root_of, views_of
from .effects import accesses, is_effect_free
from .structure import (
    Op,
    Threads,
    ancestors,
    body,
    carries,
    controls,
    int_of,
    parent,
    threads_inside,
    threads_of,
    users,
    walk,
)
from .tables import Tables

WARP_OPS = (nvvm.ShflOp, nvvm.VoteSyncOp, nvvm.MatchSyncOp, nvvm.SyncWarpOp, tile.WarpReduceOp)
_SAME_IN_ALL_THREADS = ("tile.", "arith.", "math.", "scf.", "vector.", "llvm.call_intrinsic")


def mask_operand(op: Op) -> int:
    """Which operand of one of `WARP_OPS` names the lanes that take part."""
    return 1 if isinstance(op, tile.WarpReduceOp) else 0


def warps_of(threads: Threads) -> list[Threads]:
    """The part of the range that lies in each warp."""
    starts = range(threads.first // WARP_THREADS * WARP_THREADS, threads.last, WARP_THREADS)
    return [Threads(max(n, threads.first), min(n + WARP_THREADS, threads.last)) for n in starts]


def lanes_of(threads: Threads) -> int:
    """A bit for each lane of a range within one warp."""
    return (1 << threads.count) - 1 << threads.first % WARP_THREADS


class Uniformity:
    """Divergence within each thread range of a kernel, worked out when first asked."""

    def __init__(self, kernel: tile.KernelOp) -> None:
        self._kernel = kernel
        self._divergent: dict[Threads, set[ir.Value]] = {}

    def varies(self, value: ir.Value, threads: Threads) -> bool:
        if threads not in self._divergent:
            self._divergent[threads] = _divergent_values(self._kernel, threads)
        return value in self._divergent[threads]

    def splits(self, op: Op, threads: Threads) -> bool:
        """Whether the threads may take different ways through the regions of `op`."""
        if isinstance(op, tile.ParallelOp | tile.ReduceOp):
            return True
        return any(self.varies(value, threads) for value in controls(op))

    def divergent_control(self, op: Op, threads: Threads) -> Op | None:
        """The outermost op around `op` that only some of the threads may enter."""
        around = [outer for outer in ancestors(op) if self.splits(outer, threads)]
        return around[-1] if around else None


def _divergent_values(kernel: tile.KernelOp, threads: Threads) -> set[ir.Value]:
    """Scalars, windows and local buffers that can differ. Tiles belong to the whole range."""
    divergent: set[ir.Value] = set()
    pending: list[ir.Value] = []
    tables = Tables(threads)

    def is_warp_wide(op: Op) -> bool:
        """Whether it gives one result to all the threads, whatever values they bring."""
        if not isinstance(op, WARP_OPS) or len(warps_of(threads)) > 1:
            return False
        if isinstance(op, nvvm.MatchSyncOp) or (
            isinstance(op, nvvm.ShflOp) and not _is_broadcast(op)
        ):
            return False
        mask = tables.spread(op.operands[mask_operand(op)]).constant
        return mask is not None and not lanes_of(threads) & ~mask

    def mark(*values: ir.Value) -> None:
        for value in values:
            if value in divergent or not (is_scalar(value) or space_of(value)):
                continue
            if not (is_scalar(value) and tables.spread(value).is_uniform):
                divergent.add(value)
                pending.append(value)

    def mark_buffer(root: ir.Value, writer: Op) -> None:
        if root not in divergent and threads_of(writer).overlaps(threads):
            mark(*views_of(root))

    def mark_region(op: Op) -> None:
        mark(*(target for carry in carries(op) for target in carry.targets))
        if isinstance(op, scf.ForOp):
            mark(op.induction_variable)
        for access in accesses(op, "local"):
            if access.writes:
                mark_buffer(access.root, access.op)

    if threads.count == 1:
        return divergent
    for op in walk(kernel):
        if isinstance(op, tile.ParallelOp | tile.ReduceOp):
            mark(*body(op).arguments)
            mark_region(op)
        elif isinstance(op, tile.RoleOp):
            inside = threads_inside(op)
            if inside.overlaps(threads) and not inside.holds(threads):
                mark_region(op)
        elif isinstance(op, tile.ThreadIdOp) or (_is_thread_specific(op) and not is_warp_wide(op)):
            mark(*op.results)

    while pending:
        value = pending.pop()
        for user in users(value):
            flow = parent(user) if isinstance(user, _TERMINATORS) else user
            if value in controls(flow):
                mark_region(flow)
            if isinstance(user, tile.StoreOp) and space_of(user.buffer) == "local":
                mark_buffer(root_of(user.buffer), user)
            if flow.regions:
                mark(*(t for c in carries(flow) if value in c.source_values for t in c.targets))
            elif not is_warp_wide(user) or (isinstance(user, nvvm.ShflOp) and value == user.offset):
                mark(*user.results)
    return divergent


_TERMINATORS = (scf.YieldOp, scf.ConditionOp, tile.YieldOp)


def _is_broadcast(shuffle: nvvm.ShflOp) -> bool:
    is_indexed = bool(shuffle.kind == enum_attr("ShflKindAttr", "idx"))
    return is_indexed and int_of(shuffle.mask_and_clamp) == WARP_THREADS - 1


def _is_thread_specific(op: Op) -> bool:
    if isinstance(op, tile.AtomicOp):
        return bool(op.kind.value != "load")
    if op.operation.name.startswith(_SAME_IN_ALL_THREADS):
        return isinstance(op, tile.PtxOp)
    return op.operation.name != "nvvm.shfl.sync" and not (op.operands and is_effect_free(op))
