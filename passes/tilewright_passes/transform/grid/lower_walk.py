"""Turns the walk over the grid into loops and index arithmetic."""

from __future__ import annotations

import dataclasses

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.attributes import WORK_LOOP
from tilewright_ir.builders import constant
from tilewright_ir.types import buffer_type, integer

from ...analysis.effects import is_seen_outside
from ...analysis.structure import (
    Op,
    attribute,
    body,
    grid_of,
    int_of,
    ops,
    terminator,
    walk,
    walk_of,
)
from ...analysis.tcgen05 import PAIR
from ...base import KernelPass
from ...edit import before, only_if, replace, scratch, set_attribute
from ...workspaces import new_workspace
from .counts import Count
from .multicast import workers_of
from .stream_k import MAX_PARTS, Pace, Tail, expand_combine

_TICKETS_AHEAD = 2


class LowerWalk(KernelPass):
    """Replaces `tile.walk` by the loop of its policy, and `tile.block_id` by the place in that.

        tile.walk "static" {           scf.for %n = worker_id to %blocks step worker_count {
          %x = tile.block_id 0    =>     %x = arith.remui %n, %width
          ...                            ...
        }                              } {tile.work}

    The dynamic policy and stream-K add arguments to the kernel, for their counters and sums.
    """

    name = "tile-lower-walk"

    def apply(self, kernel: tile.KernelOp) -> None:
        if (grid := walk_of(kernel)) is None:
            return
        with before(grid):
            order = _Order(kernel, grid)
            end, position = _POLICIES[grid.policy.value](order)
        for op in walk(grid, tile.BlockIdOp):
            replace(op, [position[op.axis.value]])
        for op in ops(body(grid))[:-1]:
            op.move_before(end)
        grid.erase()


_Lowered = tuple[Op, list[ir.Value]]
"""The op before which the statements go, and the logical block's indices."""


class _Order:
    """The units of a grid in the order of its walk. A unit is what a worker takes at a time."""

    def __init__(self, kernel: tile.KernelOp, grid: tile.WalkOp) -> None:
        self.kernel, self.grid = kernel, grid
        self.paired, self.uneven = attribute(grid, "pair_axis"), attribute(grid, "uneven_axis")
        self.sizes = [
            Count(tile.grid_size(axis) if size is None else size)
            for axis, size in enumerate(grid_of(kernel))
        ]
        self.units = [n.ceildiv(PAIR) if a == self.paired else n for a, n in enumerate(self.sizes)]

    @property
    def total(self) -> Count:
        return self.units[0] * self.units[1] * self.units[2]

    def at(self, step: Count) -> list[Count]:
        """The indices of this block's part of a unit."""
        layer = Count(0)
        if self.units[2].known != 1:
            plane = self.units[0] * self.units[1]
            step, layer = step % plane, step // plane
        position = [*self.in_plane(step), layer]
        if self.paired is not None:
            own = position[self.paired] = position[self.paired] * PAIR + Count(tile.cluster_rank())
            if (self.sizes[self.paired].known or 1) % PAIR:
                _guard(self.grid, (own < self.sizes[self.paired]).value)
        return list(map(Count.below, position, self.sizes))

    def in_plane(self, step: Count) -> list[Count]:
        """The first two coordinates. The walk turns round after each panel."""
        if (panel := attribute(self.grid, "panel")) is None:
            return [step % self.units[0], step // self.units[0]]
        axis = attribute(self.grid, "panel_axis", 0)
        panel = max(panel // PAIR, 1) if axis == self.paired else panel
        across, along = self.units[axis], self.units[1 - axis]
        number, rest = step // (along * panel), step % (along * panel)
        start = number * panel
        width = (across - start).at_most(panel)
        row = rest // width
        position = [start + rest % width, (number % 2).equals(0).choose(row, along - 1 - row)]
        return position[::-1] if axis else position

    def mirrored(self, position: list[Count], is_mirrored: Count) -> list[ir.Value]:
        if self.uneven is not None:
            near, size = position[self.uneven], self.sizes[self.uneven]
            position[self.uneven] = is_mirrored.choose(size - 1 - near, near).below(size)
        return [index.value for index in position]


def _hardware(order: _Order) -> _Lowered:
    position = [Count(tile.block_id(axis)) for axis in range(3)]
    if order.grid.panel is not None:
        step = position[1] * order.sizes[0] + position[0]
        position[:2] = map(Count.below, order.in_plane(step), order.sizes)
    return order.grid, order.mirrored(position, Count(order.grid.backwards))


def _static(order: _Order) -> _Lowered:
    loop = _work_loop(tile.worker_id(), order.total, tile.worker_count())
    with before(terminator(loop.body)):
        return terminator(loop.body), [
            index.value for index in order.at(Count(loop.induction_variable))
        ]


def _longest_first(order: _Order) -> _Lowered:
    """A unit is a long block and then a short one, unless each block can have a worker."""
    size, workers = order.sizes[order.uneven], tile.worker_count()
    folds = Count(True) if None not in grid_of(order.kernel) else order.total > Count(workers)
    order.units[order.uneven] = folds.choose(size.ceildiv(2), size)
    loop = _work_loop(tile.worker_id(), order.total, workers)
    with before(terminator(loop.body)):
        position = order.at(Count(loop.induction_variable))
        has_two = folds & (position[order.uneven] * 2 + 1 < size)
        halves = _work_loop(constant(0), has_two.choose(2, 1), constant(1))
    with before(terminator(halves.body)):
        is_far = Count(halves.induction_variable).equals(0 if order.grid.backwards else 1)
        return terminator(halves.body), order.mirrored(position, is_far)


def _dynamic(order: _Order) -> _Lowered:
    """Each worker starts on its own number, and draws a ticket after every unit."""
    counter = new_workspace(order.kernel, "tickets", [1], integer(32), zeroed=True)
    total, number = order.total, integer(32)
    slots = scratch(buffer_type("shared", [_TICKETS_AHEAD], number), "tickets", 0)
    loop = scf.WhileOp([number], [tile.worker_id()])
    set_attribute(loop, WORK_LOOP)
    test, block = (region.blocks.append(number) for region in loop.regions)
    with ir.InsertionPoint(test):
        # The last tickets may lie beyond 31 bits.
        goes_on = arith.cmpi(arith.CmpIPredicate.ult, test.arguments[0], total.value)
        scf.ConditionOp(goes_on, list(test.arguments))
    with ir.InsertionPoint(block):
        position = order.mirrored(order.at(Count(block.arguments[0])), Count(order.grid.backwards))
        ticket = tile.TicketOp(counter, total.value, slots)
        scf.YieldOp([(Count(ticket.result) + Count(tile.worker_count())).value])
    return ticket, position


def _stream_k(order: _Order) -> _Lowered:
    """A worker takes a unit of each full wave, and its parts of the tail."""
    share, combine = walk(order.grid, tile.ShareOp | tile.CombineOp)
    blocks = 1 if order.paired is None else PAIR
    workers, known = workers_of(order.kernel, order.paired), int_of(share.trips)
    trips = Count(share.trips if known is None else known)
    tail = Tail.plan(order.total, workers, trips, Pace(share.cost.value, share.bound_by_loads))
    tour = tail.tour(
        Count(tile.worker_id(workers=workers, per_block=tail.parts.known or MAX_PARTS))
    )
    loop = _work_loop(constant(0), tour.turns, constant(1))
    with before(terminator(loop.body)):
        piece = tour.piece(Count(loop.induction_variable))
        position = [index.value for index in order.at(piece.unit)]
        own = dataclasses.replace(piece, tile=piece.tile * blocks + Count(tile.cluster_rank()))
        replace(share, [piece.first.value, piece.last.value])
    most = workers if tail.tiles.known is None else max(tail.tiles.known, 1)
    slots = min(most * (tail.parts.known or MAX_PARTS), workers + most)
    expand_combine(combine, own, most * blocks, slots * blocks)
    return terminator(loop.body), position


_POLICIES = {
    "hardware": _hardware,
    "static": _static,
    "longest_first": _longest_first,
    "dynamic": _dynamic,
    "stream_k": _stream_k,
}


def _work_loop(first: ir.Value, last: Count, step: ir.Value) -> scf.ForOp:
    loop = scf.ForOp(first, last.value, step)
    set_attribute(loop, WORK_LOOP)
    with ir.InsertionPoint(loop.body):
        scf.YieldOp([])
    return loop


def _guard(grid: tile.WalkOp, is_real: ir.Value) -> None:
    """The partner beyond the end of an odd axis changes nothing, and its atomics give zero."""
    for op in filter(is_seen_outside, walk(grid)):
        only_if(is_real, op)
