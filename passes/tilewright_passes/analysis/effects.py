"""What ops read and write, from the effects that the dialect declares."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import llvm, nvvm

from tilewright_ir import _native, tile
from tilewright_ir.types import is_tile, space_of

from .buffers import root_of
from .structure import Op, attribute, body, is_defined_in, parent, walk

is_effect_free = _native.is_effect_free
is_removable = _native.is_removable

ELEMENT_OPS = (tile.LoadOp, tile.StoreOp, tile.AtomicOp)

_ORDERING = (tile.SyncOp, tile.MmaWaitOp, tile.ClusterSyncOp, tile.SetRegistersOp)
_ON_WHOLE_BUFFERS = (tile.ParallelOp, tile.CopyOp, tile.FetchOp, tile.ReleaseOp, tile.AsyncCopyOp)
_ISSUED_BY_ONE = (tile.TensorMmaOp, tile.TensorCopyOp, tile.TensorCommitOp)
_BY_HAND = (
    tile.PtxOp,
    tile.AllocBarriersOp,
    tile.SetRegistersOp,
    tile.AddressOp,
    tile.ClusterSyncOp,
    tile.TmaStoreOp,
    tile.AsyncCopyOp,
    tile.MmaWaitOp,
)


@dataclass(frozen=True)
class Access:
    op: Op
    buffer: ir.Value
    writes: bool

    @property
    def root(self) -> ir.Value:
        return root_of(self.buffer)

    @property
    def is_async_proxy(self) -> bool:
        """Whether TMA or the tensor cores make it, rather than a thread."""
        if isinstance(self.op, tile.WriteOp):
            return self.op.staging is not None and self.buffer == self.op.target
        via = attribute(self.op, "via")
        tma = isinstance(self.op, tile.TmaLoadOp | tile.TmaStoreOp)
        return tma or isinstance(self.op, _ISSUED_BY_ONE) or via not in (None, "threads", "mma")


def own_accesses(op: Op) -> list[Access]:
    """The accesses of `op` to buffers, leaving out those inside its regions."""
    declared = _native.effects(op) or ()
    return [Access(op, buffer, writes) for writes, buffer in declared if buffer is not None]


def accesses(op: Op, *spaces: str) -> list[Access]:
    """The accesses of `op` and the ops inside it, to the given spaces or to all."""
    found = [access for inner in walk(op) for access in own_accesses(inner)]
    return [a for a in found if space_of(a.buffer) in spaces] if spaces else found


def accesses_by_root(op: Op, *spaces: str) -> dict[ir.Value, list[Access]]:
    """The same for each allocation or argument, in program order."""
    found: dict[ir.Value, list[Access]] = {}
    for access in accesses(op, *spaces):
        found.setdefault(access.root, []).append(access)
    return found


def orders_memory(op: Op) -> bool:
    """Whether `op` itself has effects beyond its accesses to buffers."""
    declared = _native.effects(op)
    return declared is None or any(buffer is None for _, buffer in declared)


def has_side_effects(op: Op) -> bool:
    """Whether running `op` twice differs from running it once."""
    for inner in walk(op):
        for access in own_accesses(inner):
            if access.writes and not is_defined_in(access.root, op):
                return True
        if not inner.regions and orders_memory(inner):
            return True
    return False


def written_arguments(kernel: tile.KernelOp) -> set[ir.Value]:
    """The global buffers that may change while the kernel runs."""
    written = {access.root for access in accesses(kernel, "global") if access.writes}
    taken = (root_of(op.buffer) for op in walk(kernel, tile.AddressOp | tile.TensorMapOp))
    return written | {root for root in taken if space_of(root) == "global"}


def changing_arguments(kernel: tile.KernelOp) -> set[ir.Value]:
    """Those, and any that may overlap them."""
    written = written_arguments(kernel)
    if written and "tile.may_alias" in kernel.attributes:
        return {value for value in body(kernel).arguments if space_of(value)}
    return written


def is_collective(op: Op) -> bool:
    """Whether all threads of the range must run `op` itself together."""
    if isinstance(op, tile.SyncOp):
        return op.id is None
    if isinstance(op, _ORDERING + _ON_WHOLE_BUFFERS + _ISSUED_BY_ONE):
        return True
    computes = op.operation.name.startswith("tile.") and not isinstance(op, tile.YieldOp)
    return (computes and any(map(is_tile, op.operands))) or isinstance(
        op, tile.ReadOp | tile.GemmOp
    )


def scheduled_by_hand(kernel: tile.KernelOp) -> Op | None:
    """An op showing that the author manages asynchronous work or warp roles, if there is one."""
    for op in walk(kernel):
        named_barrier = isinstance(op, tile.SyncOp) and op.id is not None
        assembly = isinstance(op, llvm.InlineAsmOp) and op.has_side_effects
        # A producer can repeat a wait for the kernel before only if every thread runs it.
        launch = isinstance(op, nvvm.GriddepcontrolOp) and parent(op) != kernel
        if isinstance(op, _BY_HAND) or named_barrier or assembly or launch:
            return op
    return None


def talks_to_other_blocks(kernel: tile.KernelOp) -> Op | None:
    """An op with which a block may signal or wait for others, if there is one."""
    for op in walk(kernel)[1:]:
        if isinstance(op, tile.AtomicOp) and space_of(op.buffer) == "global":
            used = next(iter(op.result.uses), None) is not None
            if used or op.order is not None or op.kind.value in ("store", "exchange", "cas"):
                return op
        assembly = isinstance(op, llvm.InlineAsmOp) and op.has_side_effects
        if assembly or isinstance(
            op, tile.PtxOp | nvvm.MembarOp | llvm.FenceOp | tile.ClusterSyncOp
        ):
            return op
    return None
