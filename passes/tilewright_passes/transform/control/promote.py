"""Buffers to SSA values."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.types import element_of, is_scalar, shape_of, space_of, tile_type

from ...analysis.affine import Bounds
from ...analysis.effects import accesses
from ...analysis.structure import (
    Op,
    blocks,
    body,
    carries,
    definer,
    enclosing,
    identity,
    is_within,
    ops,
    terminator,
    users,
    walk,
)
from ...base import KernelPass
from ...edit import ValueMap, after, at_start, before, rebuilt, replace, set_yield


@dataclass(frozen=True)
class Promote(KernelPass):
    """Turns one-element local buffers, and fragments used only as a whole, into SSA values.

    Loops, branches and roles get the results that carry them. A local that a `tile.parallel`
    changes from outside stays in memory, since it passes from one iteration to the next.

    Before:

        tile.kernel @k(%first: i32, %c: i1, %other: i32) threads(32) grid(1) {
          %v = tile.alloc "v" : !tile.local<i32>
          tile.store %first, %v[] : !tile.local<i32>
          scf.if %c { tile.store %other, %v[] : !tile.local<i32> }
          %last = tile.load %v[] : !tile.local<i32>
        }

    After:

        %last = scf.if %c -> (i32) { scf.yield %other : i32 } else { scf.yield %first : i32 }
    """

    name = "tile-promote"
    fragments: bool = True

    def apply(self, kernel: tile.KernelOp) -> None:
        chosen = [op for op in walk(kernel, tile.AllocOp) if self._is_promotable(op)]
        if chosen:
            _promote_block(body(kernel), {}, {op.result for op in chosen})
        for op in chosen:
            op.erase()
        if chosen:
            _cut_dead_carries(kernel)

    def _is_promotable(self, alloc: tile.AllocOp) -> bool:
        uses = users(alloc.result)
        if space_of(alloc.result) == "fragment":
            return self.fragments and all(isinstance(u, tile.ReadOp | tile.WriteOp) for u in uses)
        if space_of(alloc.result) != "local" or math.prod(shape_of(alloc.result)) != 1:
            return False

        # Any other index must reach the simulator, which reports it.
        bounds = Bounds()
        forms = [bounds.exact(index) for use in uses for index in getattr(use, "indices", ())]
        if not all(bounds.minimum(form) == 0 == bounds.maximum(form) for form in forms):
            return False

        def stays_in_its_iteration(store: Op) -> bool:
            loop = enclosing(store, tile.ParallelOp)
            return loop is None or is_within(alloc, loop)

        return all(
            isinstance(use, tile.LoadOp)
            or (isinstance(use, tile.StoreOp) and stays_in_its_iteration(use))
            for use in uses
        )


def _promote_block(block: ir.Block, current: ValueMap, chosen: set[ir.Value]) -> None:
    """`current` maps each buffer in scope to its contents, and is updated to the block's end."""
    for op in ops(block):
        if isinstance(op, tile.AllocOp) and op.result in chosen:
            element = element_of(op.result)
            is_local = space_of(op.result) == "local"
            with before(op):
                empty = element if is_local else tile_type(shape_of(op.result), element)
                undefined = tile.UndefOp(empty)
            # Variables, which have no dimension, are set wherever the author can read them.
            if shape_of(op.result) or not is_local:
                undefined.label = op.label
            current[op.result] = undefined.result
        elif isinstance(op, tile.LoadOp | tile.ReadOp) and op.operands[0] in chosen:
            replace(op, [current[op.operands[0]]])
        elif isinstance(op, tile.StoreOp) and op.buffer in chosen:
            current[op.buffer] = op.value
            op.erase()
        elif isinstance(op, tile.WriteOp) and op.target in chosen:
            alloc = definer(op.target)
            assert alloc is not None
            with before(op):
                current[op.target] = tile.name(op.value, alloc.label, layout=alloc.layout)
            op.erase()
        elif op.regions:
            _promote_regions(op, current, chosen)


def _promote_regions(op: Op, current: ValueMap, chosen: set[ir.Value]) -> None:
    written = (access.buffer for access in accesses(op, "local", "fragment") if access.writes)
    changed = list(dict.fromkeys(buffer for buffer in written if buffer in current))
    initial = [current[buffer] for buffer in changed]
    is_loop = isinstance(op, scf.ForOp | scf.WhileOp)
    if changed and isinstance(op, scf.IfOp) and op.else_block is None:
        with ir.InsertionPoint(op.regions[1].blocks.append()), op.location:
            scf.YieldOp([])
    for block in blocks(op):
        inside = dict(current)
        if is_loop:
            for buffer, value in zip(changed, initial, strict=True):
                inside[buffer] = block.add_argument(value.type, op.location)
        _promote_block(block, inside, chosen)
        if changed:
            set_yield(block, [*terminator(block).operands, *(inside[b] for b in changed)])
    if not changed:
        return
    count = len(op.results)
    operands = [*op.operands, *(initial if is_loop else ())]
    new = rebuilt(op, operands, [value.type for value in (*op.results, *initial)])
    replace(op, list(new.results)[:count])
    for buffer, result in zip(changed, list(new.results)[count:], strict=True):
        if isinstance(new, tile.RoleOp) and space_of(buffer) == "local":
            with after(new):
                result = arith.select(is_member(new), result, current[buffer])
        current[buffer] = result


def _cut_dead_carries(kernel: tile.KernelOp) -> None:
    """Scalars that only loops and branches pass round, which `canonicalize` would keep."""
    flows = [
        flow
        for op in walk(kernel, scf.ForOp | scf.IfOp | scf.WhileOp)
        for flow in carries(op)
        if is_scalar(flow.targets[0])
    ]
    passing = {(identity(op), number) for flow in flows for op, number in flow.sources}
    dead = {target: flow for flow in flows for target in flow.targets}
    live = [
        value
        for value in dead
        if any((identity(use.owner), use.operand_number) not in passing for use in value.uses)
    ]
    for value in live:
        if (flow := dead.get(value)) is not None:
            live += flow.source_values
            for target in flow.targets:
                del dead[target]
    for value in dead:
        with at_start(kernel):
            value.replace_all_uses_with(tile.undef(value.type))


def is_member(role: tile.RoleOp) -> ir.Value:
    """Emits the test of whether this thread runs `role`."""
    thread, order = tile.thread_id(), arith.CmpIPredicate
    return arith.andi(
        arith.cmpi(order.sge, thread, constant(role.first.value)),
        arith.cmpi(order.slt, thread, constant(role.last.value)),
    )
