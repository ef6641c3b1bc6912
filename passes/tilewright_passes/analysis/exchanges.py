"""Finds where threads pass values through memory, under control that they do not share."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm, nvvm, scf

from tilewright_ir import tile
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import is_scalar, space_of

from .buffers import root_of
from .collisions import Collisions, Site
from .effects import ELEMENT_OPS, Access, accesses
from .hazards import commutes
from .structure import LOOPS, Op, ancestors, is_defined_in, is_within, kernel_of, threads_of, walk
from .tables import Table, Tables
from .uniformity import Uniformity

_SYNCHRONISING = (tile.SyncOp, tile.WaitOp, tile.ArriveOp, tile.PtxOp, nvvm.BarrierOp, llvm.FenceOp)


def contested(statement: Op, uniformity: Uniformity) -> set[ir.Value]:
    """The buffers in which two accesses of `statement` may need a barrier between them."""
    found = [a for a in accesses(statement, "shared", "global") if isinstance(a.op, ELEMENT_OPS)]
    written = {access.root for access in found if access.writes}
    if not written or any(map(_synchronises, walk(statement))):
        return set()
    roots = {access.root for access in found if space_of(access.root) == "global"}
    may_alias = "tile.may_alias" in kernel_of(statement).attributes
    aliased = roots if may_alias and len(roots) > 1 and roots & written else set()
    threads = threads_of(statement)

    def is_shared(value: ir.Value) -> bool:
        if space_of(value):
            return space_of(value) != "local" and root_of(value) not in written | aliased
        is_outer = is_scalar(value) and not is_defined_in(value, statement)
        return is_outer and not uniformity.varies(value, threads)

    collisions = Collisions(Tables(threads, is_shared, statement), statement)
    owners = collisions.tables.axes[0]
    if walk(statement, nvvm.SyncWarpOp):
        owners = owners // WARP_THREADS
    for root in written - aliased:
        own = [access for access in found if access.root == root]
        if not _may_exchange(own, statement, collisions, owners):
            written.remove(root)
    return written | aliased


def _synchronises(op: Op) -> bool:
    """Whether the author orders threads with it, so that a barrier could hold up the wrong ones."""
    if isinstance(op, tile.AtomicOp):
        polls = any(isinstance(outer, scf.WhileOp) for outer in ancestors(op))
        return op.order is not None or (polls and op.kind.value in ("load", "cas", "exchange"))
    return isinstance(op, _SYNCHRONISING) or (
        isinstance(op, llvm.InlineAsmOp) and op.has_side_effects
    )


def _may_exchange(
    found: list[Access], statement: Op, collisions: Collisions, owners: Table
) -> bool:
    every = [access.op for access in found]
    if len(set(map(commutes, every))) == 1 and commutes(every[0]):
        return False
    if not collisions.may_meet([access.op for access in found if access.writes], every, owners):
        return False
    sites = collisions.sites(found)
    return any(
        collisions.may_meet(
            site.stores, [op for other in sites if other is not site for op in other.ops], owners
        )
        or _meets_itself(site, statement, collisions, owners)
        for site in sites
    )


def _meets_itself(site: Site, statement: Op, collisions: Collisions, owners: Table) -> bool:
    """Whether what one thread leaves at the site may matter to another, later."""
    is_atomic = [isinstance(op, tile.AtomicOp) for op in site.ops]
    if all(is_atomic):
        is_seen = len({op.kind.value for op in site.ops}) > 1
        return is_seen and collisions.may_meet(site.ops, site.ops, owners)
    around = (outer for op in site.ops for outer in ancestors(op) if is_within(outer, statement))
    repeats = any(isinstance(outer, LOOPS) for outer in around)
    is_read_later = any(not access.writes for access in site.accesses[1:])
    if any(is_atomic) or is_read_later or (repeats and site.is_update):
        return collisions.may_meet(site.stores, site.ops, owners)
    # A scatter has no order among its threads, so it is taken not to have one among its trips.
    has_order = repeats or len(site.ops) > 1
    return has_order and collisions.witness(site.stores, site.ops, owners) is not None
