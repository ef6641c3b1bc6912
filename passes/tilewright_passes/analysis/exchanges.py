"""Finds where threads pass values through memory, under control that they do not share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from mlir import ir
from mlir.dialects import nvvm, scf

from tilewright_ir import tile
from tilewright_ir.attributes import MAY_ALIAS
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import is_scalar, space_of

from .buffers import root_of
from .collisions import Collisions, Site
from .effects import ELEMENT_OPS, Access, accesses
from .hazards import commutes, waits_for_others
from .slices import backward_slice
from .structure import (
    LOOPS,
    Op,
    ancestors,
    block_of,
    controls,
    identity,
    is_defined_in,
    is_within,
    kernel_of,
    statement_in,
    threads_of,
    walk,
)
from .tables import Table, Tables
from .uniformity import Uniformity

_MAX_PAIRED = 64
"""With more accesses to one buffer than this, the author's warp barriers are not credited."""


def contested(statement: Op, uniformity: Uniformity) -> set[ir.Value]:
    """The buffers in which two accesses of `statement` may need a barrier between them."""
    found = [a for a in accesses(statement, "shared", "global") if isinstance(a.op, ELEMENT_OPS)]
    written = {access.root for access in found if access.writes}
    if not written or is_ordered_by_hand(statement):
        return set()
    roots = {access.root for access in found if space_of(access.root) == "global"}
    may_alias = MAY_ALIAS in kernel_of(statement).attributes
    aliased = roots if may_alias and len(roots) > 1 and roots & written else set()
    threads = threads_of(statement)

    def is_shared(value: ir.Value) -> bool:
        if space_of(value):
            return space_of(value) != "local" and root_of(value) not in written | aliased
        is_outer = is_scalar(value) and not is_defined_in(value, statement)
        return is_outer and not uniformity.varies(value, threads)

    collisions = Collisions(Tables(threads, is_shared, statement), statement)
    ids, has_warp_barriers = collisions.tables.axes[0], bool(walk(statement, nvvm.SyncWarpOp))

    def is_contested(root: ir.Value) -> bool:
        own = [access for access in found if access.root == root]
        if not _may_exchange(own, statement, collisions, ids):
            return False
        if not has_warp_barriers or len(own) > _MAX_PAIRED:
            return True
        return _may_exchange(own, statement, collisions, ids // WARP_THREADS) or any(
            collisions.may_meet([first], [second])
            for first, second in _unseparated(own, statement, collisions)
        )

    return set(filter(is_contested, written - aliased)) | aliased


def is_ordered_by_hand(statement: Op) -> bool:
    """Whether threads wait in it or for it, so that a barrier could hold up the wrong ones."""
    inside = walk(statement)
    signals = any(
        isinstance(op, tile.ArriveOp) or (isinstance(op, tile.AtomicOp) and op.order is not None)
        for op in inside
    )
    return any(map(_waits, walk(kernel_of(statement)) if signals else inside))


def _waits(op: Op) -> bool:
    if isinstance(op, scf.WhileOp):
        deciding = backward_slice(controls(op)).of_kind(tile.AtomicOp)
        return any(is_within(atomic, op) for atomic in deciding)
    return waits_for_others(op)


def _unseparated(
    found: list[Access], statement: Op, collisions: Collisions
) -> Iterator[tuple[Op, Op]]:
    """The pairs, one of them a write, that may follow each other with no warp barrier between."""
    position = {identity(op): number for number, op in enumerate(walk(statement))}
    barriers = walk(statement, nvvm.SyncWarpOp)

    def nearest(op: Op) -> tuple[float, float]:
        """The barriers before and after it that run whenever it does."""
        own = position[identity(op)]
        sure = [
            position[identity(b)] for b in barriers if statement_in(block_of(b), op) is not None
        ]
        before, after = [n for n in sure if n < own], [n for n in sure if n > own]
        return max(before, default=-math.inf), min(after, default=math.inf)

    for first, second in itertools.combinations(found, 2):
        a, b = first.op, second.op
        if not (first.writes or second.writes) or commutes(a) == commutes(b) is not None:
            continue
        (before_a, after_a), (before_b, after_b) = nearest(a), nearest(b)
        is_update = not first.writes and len(collisions.sites([first, second])) == 1
        adjoin = after_a > position[identity(b)] and before_b < position[identity(a)]
        around = (op for op in ancestors(a) if is_within(op, statement) and is_within(b, op))
        loop = next((op for op in around if isinstance(op, LOOPS)), None)
        goes_round = loop is not None and not any(
            position[identity(barrier)] in (before_a, after_b) and is_within(barrier, loop)
            for barrier in barriers
        )
        if goes_round or (adjoin and not is_update):
            yield a, b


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
