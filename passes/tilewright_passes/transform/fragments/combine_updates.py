"""Lets every update take effect where several iterations of a parallel loop update one element."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant, empty_parallel
from tilewright_ir.diagnostics import KernelError, place, remark
from tilewright_ir.types import element_of, integer, is_scalar, space_of

from ...analysis.buffers import label_of, root_of
from ...analysis.collisions import Collisions, Site
from ...analysis.effects import Access, accesses, accesses_by_root, has_side_effects
from ...analysis.expressions import influences, sources
from ...analysis.fragments import is_reducer
from ...analysis.structure import (
    LOOPS,
    Op,
    ancestors,
    block_of,
    body,
    identity,
    is_defined_in,
    is_result_of,
    is_within,
    kernel_of,
    ops,
    origin,
    statement_in,
    threads_of,
    users,
    walk,
)
from ...analysis.tables import Tables
from ...analysis.uniformity import Uniformity
from ...analysis.updates import Update, commuting_updates
from ...base import KernelPass
from ...edit import before, move_to_end, replace, variable
from ..check.check_shares import refuse_own_values
from .reduce_updates import discard, pattern_of, reduce_after

_MIN_ATOMIC_BITS = 16

Rewrite = Callable[[], Op | None]
"""It gives a new loop, if the iterations of that may still collide."""


class CombineUpdates(KernelPass):
    """Makes the iterations of each `tile.parallel` independent, or refuses the loop.

    It needs uniform loops, and fragments that are still buffers. An element that the body loads and
    stores is left alone if no two iterations can share it. Otherwise its updates become, as the
    first that applies:

    - a reduction after the loop, if they commute and digits of the iteration's number give the
      element. For a reducer it stands after the serial loops around that. If no digits do, the
      dimensions that the element does not depend on are reduced first;
    - atomics, if they commute, or if they may not collide and only compute the new value;
    - a serial loop, along the dimensions in which iterations can collide.

    A loop in which one iteration is certain to read what another stores elsewhere is an error.

    Before:

        tile.kernel @k(%x: !tile.global<8xi32>, %k: i32) threads(128) grid(1) {
          tile.parallel (%i) in [512] {
            %old = tile.load %x[%k] : !tile.global<8xi32>
            %new = arith.addi %old, %i : i32
            tile.store %new, %x[%k] : !tile.global<8xi32>
          }
        }

    After:

        tile.parallel (%i) in [512]
        %sum = tile.reduce
        tile.store %new, %x[%k]
    """

    name = "tile-combine-updates"

    def apply(self, kernel: tile.KernelOp) -> None:
        pending = walk(kernel, tile.ParallelOp)
        while pending:
            uniformity = Uniformity(kernel)
            loops = [_Loop(loop, uniformity) for loop in pending]
            kinds = {identity(op): kind for loop in loops for op, kind in loop.commuting()}
            rewrites = [rewrite for loop in loops for rewrite in loop.rewrites(kinds)]
            pending = [left for rewrite in rewrites if (left := rewrite()) is not None]


class _Loop:
    def __init__(self, op: tile.ParallelOp, uniformity: Uniformity) -> None:
        self.op, self._uniformity = op, uniformity
        by_root = accesses_by_root(op)
        self._written = {root for root, found in by_root.items() if any(a.writes for a in found)}
        self.colliding: list[list[Site]] = []
        """For each buffer, the sites whose updates may meet."""
        self._are_coupled = False
        for root, found in by_root.items():
            plain = [access for access in found if not isinstance(access.op, tile.AtomicOp)]
            if space_of(root) != "local" and len({access.writes for access in plain}) == 2:
                self._examine(plain)

    @functools.cached_property
    def collisions(self) -> Collisions:
        def is_shared(value: ir.Value) -> bool:
            if is_scalar(value):
                is_outer = not is_defined_in(value, self.op)
                return is_outer and not self._uniformity.varies(value, threads_of(self.op))
            return space_of(value) != "local" and root_of(value) not in self._written

        return Collisions(Tables(self.op, is_shared, self.op), self.op)

    def _examine(self, found: list[Access]) -> None:
        places = {(access.buffer, *access.op.indices) for access in found}
        if len(places) == 1 and set(body(self.op).arguments) <= set(*places):
            return
        sites = self.collisions.sites(found)
        updates = [site for site in sites if site.is_update]
        others = [site for site in sites if not site.is_update]
        is_exchange = len(updates) > 1 and any(
            self._reads_another(site, updates) for site in updates
        )
        self._refuse_dependences(sites, sites if is_exchange else others)
        self._refuse_dependences(others, updates)
        # A site that is stored from another may be that one, written in another way.
        coupled = [site for site in others if self._reads_another(site, sites)]
        if is_exchange:
            # Swaps and butterflies at a run-time distance are the author's to keep apart.
            coupled += [site for site in updates if not self._is_dealt_by_unknowns(site)]
            updates = []
        if coupled := [site for site in coupled if self._may_meet([site])]:
            self._are_coupled = True
            self.colliding += [[site] for site in coupled]
        if self._may_meet(updates):
            self.colliding.append(updates)

    def _may_meet(self, sites: list[Site], dim: int | None = None) -> bool:
        """Whether two iterations may update one element, or two that differ along `dim`."""
        stores, every = [op for s in sites for op in s.stores], [op for s in sites for op in s.ops]
        owners = None if dim is None else self.collisions.tables.axes[dim]
        return self.collisions.may_meet(stores, every, owners)

    def _reads_another(self, site: Site, sites: list[Site]) -> bool:
        loaded = {op.result for other in sites if other is not site for op in other.loads}
        return any(loaded.intersection(influences(store, self.op)) for store in site.stores)

    def _is_dealt_by_unknowns(self, site: Site) -> bool:
        """Whether numbers that all iterations share, and no data of their own, hide its pattern."""
        indices, spread = list(site.ops[0].indices), self.collisions.tables.spread
        loads = [v for v in sources(indices, self.op) if isinstance(v.owner, tile.LoadOp)]
        return any(spread(i).loose for i in indices) and not any(spread(v).loose for v in loads)

    def _refuse_dependences(self, writing: list[Site], reading: list[Site]) -> None:
        stores = [op for site in writing for op in site.stores]
        if found := self.collisions.witness(stores, [op for site in reading for op in site.loads]):
            store, load = found
            raise KernelError(
                load.location,
                f"this reads an element of `{label_of(load.buffer)}` "
                "that another iteration of the parallel loop writes",
                [f"it is written at {place(store)}"],
                "read from a copy, split the loop in two, or make it `T.serial`",
            )

    def commuting(self) -> Iterator[tuple[Op, object]]:
        """The accesses of the colliding updates that commute, each with its kind."""
        for site in (site for sites in self.colliding for site in sites):
            if updates := commuting_updates(site):
                yield from ((op, updates[0].combiner.op) for op in site.ops)

    def rewrites(self, kinds: dict[int, object]) -> list[Rewrite]:
        chosen = [self._rewrite(site, sites, kinds) for sites in self.colliding for site in sites]
        if not self._are_coupled and all(chosen):
            return [rewrite for rewrite in chosen if rewrite]
        # Its layout, if it has one, no longer says which thread runs an iteration.
        refuse_own_values(self.op, self._uniformity, accesses_by_root(kernel_of(self.op), "local"))
        dims = range(len(self.op.shape))
        serial = [d for d in dims if any(self._may_meet(sites, d) for sites in self.colliding)]
        store = self.colliding[0][0].stores[0]
        text = f"iterations that may update one element of `{label_of(store.buffer)}` run in order"
        remark(store, "conversion", f"{text}, in one thread")
        return [functools.partial(_run_in_order, self.op, serial)]

    def _rewrite(self, site: Site, sites: list[Site], kinds: dict[int, object]) -> Rewrite | None:
        store, updates = site.stores[0], commuting_updates(site)
        if len({kinds.get(identity(other.ops[0])) for other in sites}) > 1:
            updates = None
        if updates and (pattern := pattern_of(self.op, store, self.collisions)):
            scope = self._scope(store, kinds) if pattern.is_static else self.op
            return functools.partial(reduce_after, self.op, scope, updates, pattern)
        element = element_of(store.buffer)
        if element.width < _MIN_ATOMIC_BITS:
            return None
        if updates and (kind := updates[0].combiner.atomic) and updates[0].old.type == element:
            return functools.partial(_make_atomic, kind, updates)
        every = [op for other in sites for op in other.ops]
        if not updates and self.collisions.witness(site.stores, every):
            return None
        span = _retriable_span(site)
        return None if span is None else functools.partial(_retry, site, span)

    def _scope(self, store: Op, kinds: dict[int, object]) -> Op:
        """The outermost loop that does nothing else with a reducer, or else the parallel loop."""
        root, scope = root_of(store.buffer), self.op
        for outer in ancestors(self.op) if is_reducer(root) else ():
            if isinstance(outer, tile.RoleOp) or is_within(origin(root), outer):
                break
            uses = (access.op for access in accesses(outer) if access.root == root)
            if any(kinds.get(identity(op)) is not kinds[identity(store)] for op in uses):
                break
            scope = outer if isinstance(outer, LOOPS) else scope
        return scope


def _say_atomic(store: Op) -> None:
    text = f"`{label_of(store.buffer)}` is updated atomically"
    remark(store, "conversion", f"{text}, because several iterations may update one element")


def _make_atomic(kind: str, updates: list[Update]) -> None:
    for update in updates:
        _say_atomic(store := update.store)
        with before(update.load):
            update.old.replace_all_uses_with(update.combiner.start(update.old.type))
        with before(store):
            tile.atomic(kind, store.buffer, store.indices, [update.new])
        discard(update)


def _retriable_span(site: Site) -> list[Op] | None:
    """The statements from a site's first access to its last, if all they do is to update it."""
    first = site.ops[0]
    block = block_of(first)
    if any(statement_in(block, op) is None for op in site.ops):
        return None
    statements = ops(block)
    span = statements[
        statements.index(first) : statements.index(statement_in(block, site.ops[-1])) + 1
    ]
    own = set(map(identity, site.ops))
    for op in (inner for statement in span for inner in walk(statement)):
        if not op.regions and identity(op) not in own and has_side_effects(op):
            return None
    # What later statements use must not depend on the element, and is then computed beforehand.
    tainted = [s for s in span if any(identity(op) in own for op in walk(s))]
    for statement in span:
        operands = (operand for op in walk(statement) for operand in op.operands)
        if statement not in tainted and any(is_result_of(value, tainted) for value in operands):
            tainted.append(statement)
    for user in (user for statement in tainted for r in statement.results for user in users(r)):
        if statement_in(block, user) not in span:
            return None
    return [statement for statement in span if statement in tainted]


def _retry(site: Site, span: list[Op]) -> None:
    """Runs `span` on a private copy of the element, until swapping that in succeeds."""
    first = site.ops[0]
    _say_atomic(site.stores[0])
    buffer, indices, element = first.buffer, list(first.indices), element_of(first.buffer)

    def bits(value: ir.Value) -> ir.Value:
        return arith.bitcast(integer(element.width), value)

    with before(span[-1]):
        cell = variable(label_of(buffer), element)
        loop = scf.WhileOp([element], [tile.atomic("load", buffer, indices, [])])
        attempt, again = (region.blocks.append(element) for region in loop.regions)
        with ir.InsertionPoint(again):
            scf.YieldOp(list(again.arguments))
        with ir.InsertionPoint(attempt):
            (seen,) = attempt.arguments
            tile.store(seen, cell, [])
            new = tile.LoadOp(cell, [])
            found = tile.atomic("cas", buffer, indices, [seen, new.result])
            scf.ConditionOp(arith.cmpi(arith.CmpIPredicate.ne, bits(found), bits(seen)), [found])
    for statement in span:
        statement.move_before(new)
    for op in site.ops:
        with before(op):
            if isinstance(op, tile.StoreOp):
                tile.store(op.value, cell, [])
            results = [tile.load(cell, []) for _ in op.results]
        replace(op, results)


def _run_in_order(loop: tile.ParallelOp, serial: list[int]) -> None:
    """Makes these dimensions serial loops inside the others."""
    old, shape = list(body(loop).arguments), list(loop.shape)
    kept = [dim for dim in range(len(shape)) if dim not in serial]
    with before(loop):
        block = body(empty_parallel([shape[dim] for dim in kept] or [1]))
        with ir.InsertionPoint(block):
            end = tile.YieldOp([])
    for dim, index in zip(kept, block.arguments, strict=False):
        old[dim].replace_all_uses_with(index)
    for dim in serial:
        with before(end):
            inner = scf.ForOp(constant(0), constant(shape[dim]), constant(1))
            with ir.InsertionPoint(block := body(inner)):
                end = scf.YieldOp([])
        old[dim].replace_all_uses_with(inner.induction_variable)
    move_to_end(ops(body(loop))[:-1], block)
    loop.erase()
