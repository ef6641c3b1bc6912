"""What each op reads, writes and orders."""

from __future__ import annotations

from collections.abc import Iterable

from mlir import ir
from mlir.dialects import llvm, nvvm

from tilewright_ir import _native, tile
from tilewright_ir.attributes import MAY_ALIAS
from tilewright_ir.builders import enum_attr
from tilewright_ir.types import is_tile, space_of

from ..records import record
from .buffers import root_of, views_of
from .instructions import FENCE, Effect, summarise
from .structure import (
    Op,
    attribute,
    body,
    carries,
    definer,
    is_defined_in,
    kernel_of,
    origin,
    walk,
)

is_effect_free = _native.is_effect_free
is_removable = _native.is_removable

ELEMENT_OPS = (tile.LoadOp, tile.StoreOp, tile.AtomicOp)

_ORDERING = (tile.SyncOp, tile.MmaWaitOp, tile.ClusterSyncOp, tile.SetRegistersOp)
_ON_WHOLE_BUFFERS = (tile.ParallelOp, tile.CopyOp, tile.FetchOp, tile.ReleaseOp, tile.AsyncCopyOp)
_ISSUED_BY_ONE = (tile.TensorMmaOp, tile.TensorCopyOp, tile.TensorCommitOp)
_TILE_OPS = tuple(kind for kind in vars(tile).values() if hasattr(kind, "OPERATION_NAME"))
"""No others access a buffer by name. A walk takes time by the ops that it gives."""
_MAX_TRACED = 256
_BARRIER = FENCE | Effect.WAITS
_EFFECTS: dict[type, Effect] = {
    tile.SyncOp: FENCE,
    tile.ClusterSyncOp: FENCE | Effect.DEVICE | Effect.ALL_THREADS | Effect.ONCE,
    tile.ProxyFenceOp: FENCE,
    tile.SetRegistersOp: Effect.VOLATILE | Effect.REGISTERS | Effect.ONCE,
    tile.ArriveOp: Effect.RELEASE | Effect.MBARRIER,
    tile.WaitOp: Effect.ACQUIRE | Effect.WAITS | Effect.MBARRIER,
    tile.TensorCommitOp: Effect.RELEASE | Effect.MBARRIER | Effect.ONCE,
    tile.TmaLoadOp: Effect.MBARRIER,
    tile.TmaStoreOp: Effect.BULK_GROUP,
    tile.StoreWaitOp: Effect.BULK_GROUP,
    tile.AsyncCopyOp: Effect.COPY_GROUP,
    tile.AsyncWaitOp: Effect.COPY_GROUP,
    tile.MmaWaitOp: Effect.MMA_GROUP,
    tile.SettleOp: Effect.MMA_GROUP,
    tile.PrintOp: Effect.VOLATILE,
    tile.AssertOp: Effect.VOLATILE,
    tile.WarpReduceOp: Effect.NONE,
    nvvm.ShflOp: Effect.NONE,
    nvvm.VoteSyncOp: Effect.NONE,
    nvvm.MatchSyncOp: Effect.NONE,
    nvvm.SyncWarpOp: FENCE,
    nvvm.BarrierOp: _BARRIER | Effect.ALL_THREADS,
    nvvm.MembarOp: FENCE | Effect.DEVICE,
    nvvm.PMEventOp: Effect.VOLATILE,
    llvm.FenceOp: FENCE | Effect.DEVICE,
    llvm.CallIntrinsicOp: Effect.NONE,
}
_ATOMIC_ORDERS = {"acquire": Effect.ACQUIRE, "release": Effect.RELEASE}


@record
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
        if ptx_of(self.op) is not None:
            return Effect.ASYNC_PROXY in own_effects(self.op)
        via = attribute(self.op, "via")
        tma = isinstance(self.op, tile.TmaLoadOp | tile.TmaStoreOp)
        return tma or isinstance(self.op, _ISSUED_BY_ONE) or via not in (None, "threads", "mma")


def own_accesses(op: Op) -> list[Access]:
    """The accesses of `op` to its buffer operands, leaving out those inside its regions."""
    if not (declared := _native.effects(op)):
        return []
    return [Access(op, buffer, writes) for writes, buffer in declared if buffer is not None]


def accesses(op: Op, *spaces: str) -> list[Access]:
    """The accesses of `op` and the ops inside it, to the given spaces or to all."""
    searched = walk(op, _TILE_OPS if spaces else Op) if op.regions else [op]
    found = [access for inner in searched for access in own_accesses(inner)]
    return [a for a in found if space_of(a.buffer) in spaces] if spaces else found


def accesses_by_root(op: Op, *spaces: str) -> dict[ir.Value, list[Access]]:
    """The same for each allocation or argument, in program order."""
    found: dict[ir.Value, list[Access]] = {}
    for access in accesses(op, *spaces):
        found.setdefault(access.root, []).append(access)
    return found


def ptx_of(op: Op) -> str | None:
    """The text of inline PTX. A call counts as the instruction that makes it."""
    if isinstance(op, tile.PtxOp):
        return str(op.text.value)
    if isinstance(op, llvm.InlineAsmOp) and op.has_side_effects:
        return str(op.asm_string.value)
    return "call;" if isinstance(op, llvm.CallOp) else None


def own_effects(op: Op) -> Effect:
    """What `op` itself does besides its accesses."""
    if isinstance(op, tile.SyncOp) and op.id is not None:
        return Effect.RELEASE | Effect.ARRIVES if op.no_wait else _BARRIER
    if (known := _EFFECTS.get(type(op))) is not None:
        return known
    if isinstance(op, tile.AtomicOp):
        if op.order is None:
            return Effect.NONE
        order = _ATOMIC_ORDERS.get(op.order.value, FENCE)
        order &= {"load": Effect.ACQUIRE, "store": Effect.RELEASE}.get(op.kind.value, FENCE)
        return order | Effect.DEVICE
    if isinstance(op, tile.GemmOp):
        return Effect.MMA_GROUP if op.in_flight else Effect.NONE
    if isinstance(op, nvvm.GriddepcontrolOp):
        return Effect.VOLATILE | Effect.LAUNCH if op.kind == _launch_wait() else Effect.VOLATILE
    if (text := ptx_of(op)) is not None:
        return summarise(text).effects
    return FENCE | Effect.VOLATILE if not op.regions and orders_memory(op) else Effect.NONE


def _launch_wait() -> ir.Attribute:
    return enum_attr("GridDepActionAttr", "wait")


def effects_within(op: Op) -> Effect:
    found = Effect.NONE
    for inner in walk(op):
        found |= own_effects(inner)
    return found


def pointer_accesses(op: Op) -> list[Access]:
    """What inline PTX touches through addresses. The author orders these accesses.

    An address that cannot be traced may point at any buffer whose address the kernel takes.
    """
    if (text := ptx_of(op)) is None:
        return []
    found, operands = [], dict(enumerate(op.operands, len(op.results)))
    for pointer in summarise(text).pointers:
        sources = [operands[pointer.register]] if pointer.register in operands else op.operands
        # Barriers have no space, and lie in shared memory.
        roots = [r for r in _pointees(sources) if (space_of(r) or "shared") in pointer.spaces]
        roots = roots or _addressed(kernel_of(op))
        roots = [root for root in dict.fromkeys(roots) if space_of(root) in pointer.spaces]
        found += [Access(op, root, pointer.writes) for root in roots]
    return found


def _addressed(kernel: Op) -> list[ir.Value]:
    return [root_of(op.buffer) for op in walk(kernel, tile.AddressOp | tile.TensorMapOp)]


def _pointees(values: Iterable[ir.Value]) -> list[ir.Value]:
    """The buffers from whose addresses the values are computed. Empty if that may miss some."""
    roots, pending = [], list(values)
    seen, chooses, reads = set(pending), False, False
    for value in pending:
        op = origin(value)
        sources = [v for flow in carries(op) if value in flow.targets for v in flow.source_values]
        chooses |= bool(sources)
        if isinstance(op, tile.AddressOp | tile.TensorMapOp):
            roots.append(root_of(op.buffer))
        elif own_accesses(op) or summarise(ptx_of(op) or "").pointers:
            reads = True
        elif not sources and definer(value) is not None:
            sources = list(op.operands)
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
        # What is read from memory may be an address too, and be chosen in place of a known one.
        if (chooses and reads) or len(pending) > _MAX_TRACED:
            return []
    return roots


def is_seen_outside(op: Op) -> bool:
    """Whether `op` itself changes anything that outlasts its block."""
    if isinstance(op, tile.PrintOp | tile.AssertOp):
        return True
    if (text := ptx_of(op)) is not None:
        return any(p.writes and "global" in p.spaces for p in summarise(text).pointers)
    return any(a.writes and space_of(a.buffer) == "global" for a in own_accesses(op))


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
    """The global buffers that it may change, or whose address it leaves for another kernel."""
    inner = walk(kernel, (_TILE_OPS, llvm.InlineAsmOp, llvm.CallOp))
    found = (a for op in inner for a in own_accesses(op) or pointer_accesses(op))
    written = {a.buffer for a in found if a.writes and space_of(a.buffer) == "global"}
    roots = set(map(root_of, written))
    if addressed := {root for root in _addressed(kernel) if space_of(root) == "global"}:
        for op in inner:
            if isinstance(op, tile.StoreOp) and op.buffer in written:
                roots |= addressed.intersection(_pointees([op.value]))
            elif isinstance(op, tile.ReinterpretOp) and op.address is not None:
                if written.isdisjoint([op.source, *views_of(op.result)]):
                    continue
                roots |= addressed.intersection(_pointees([op.address]) or addressed)
    return roots


def changing_arguments(kernel: tile.KernelOp) -> set[ir.Value]:
    """Those, and any that may overlap them."""
    written = written_arguments(kernel)
    if written and MAY_ALIAS in kernel.attributes:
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
