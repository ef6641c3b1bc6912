"""The cheapest way to have a tile in another layout, and the cheapest place."""

from __future__ import annotations

import math
from functools import cached_property
from itertools import takewhile

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import remark
from tilewright_ir.layout import Layout
from tilewright_ir.types import (
    element_bytes,
    element_of,
    layout_attr,
    shape_of,
    space_of,
    tile_type,
)

from ...analysis.conversions import WORD_BYTES
from ...analysis.effects import accesses, changing_arguments, has_side_effects
from ...analysis.structure import (
    LOOPS,
    Op,
    ancestors,
    block_of,
    definer,
    identity,
    is_defined_in,
    statement_in,
    threads_of,
    users,
)
from ...analysis.work import body_cost, conversion_of, word_cost
from ...edit import after, before

FREE = (tile.SplatOp, tile.UndefOp)
"""Ops that make a tile in any layout, for any range of threads."""
_MAX_DEPTH = 8
_HOISTED_WORDS = 32
"""A larger tile with several uses is converted at each, so that one copy lives through a loop."""


def unnamed(value: ir.Value) -> ir.Value:
    while isinstance(op := definer(value), tile.NameOp) and op.value.type == value.type:
        value = op.value
    return value


class Conversions:
    """Make it before loops get inferred layouts: one that the author lays out is not repeated."""

    def __init__(self, kernel: tile.KernelOp, loops: list[tile.ParallelOp]) -> None:
        self._kernel = kernel
        self._annotated = {identity(op) for op in loops if op.layout is not None}
        self._copies: dict[tuple[ir.Value, Layout], ir.Value] = {}
        self._scratch_costs: dict[ir.Value, float] = {}
        self._costs: dict[tuple[ir.Value, Layout, int], float] = {}

    @property
    def has_recomputed(self) -> bool:
        return bool(self._copies)

    @cached_property
    def _changing(self) -> set[ir.Value]:
        return changing_arguments(self._kernel)

    def _point_cost(self, op: Op | None) -> float:
        """Of one element, if a second copy of `op` just after it gives the same tile."""
        if not isinstance(op, tile.ParallelOp | tile.ReadOp) or identity(op) in self._annotated:
            return math.inf
        for access in accesses(op):
            if space_of(access.root) not in ("shared", "global") or access.root in self._changing:
                return math.inf
        if isinstance(op, tile.ReadOp):
            return word_cost(op.source) * element_bytes(op.source) / WORD_BYTES
        return math.inf if len(op.results) > 1 or has_side_effects(op) else max(body_cost(op), 1)

    def cost_from_nothing(self, value: ir.Value, depth: int = 0) -> float:
        """Of one element, where no conversion is needed to compute the tile in any layout."""
        if value not in self._scratch_costs:
            op = definer(unnamed(value))
            cost = 0.0 if isinstance(op, FREE) else math.inf
            if isinstance(op, tile.ParallelOp | tile.ReadOp) and depth < _MAX_DEPTH:
                cost = sum(self.cost_from_nothing(each, depth + 1) for each, _ in _inputs(op))
                cost += self._point_cost(op) if cost < math.inf else 0
            self._scratch_costs[value] = cost
        return self._scratch_costs[value]

    def converted(self, value: ir.Value, layout: Layout, user: Op, depth: int = 0) -> ir.Value:
        """Emits, somewhere before `user`, what gives it the tile in that layout."""
        needed, value = tile_type(shape_of(value), element_of(value), layout), unnamed(value)
        op = definer(value)
        if value.type == needed:
            return value
        if isinstance(op, tile.ConvertOp) and op.value.type == needed:
            return op.value
        if isinstance(op, FREE):
            with before(user):
                copy = op.clone()
            copy.result.set_type(needed)
            return copy.result
        if (value, layout) in self._copies:
            return self._copies[value, layout]
        moving = conversion_of(value, layout, user).cost
        if moving and op is not None and self._cost_again(op, layout, depth) < moving:
            return self._again(op, layout, depth)
        place = place_of_conversion(value, layout.threads, user)
        for other in users(value):
            is_like = isinstance(other, tile.ConvertOp) and other.result.type == needed
            later = statement_in(block_of(other), place) if is_like else None
            if later is not None and other.is_before_in_block(later):
                return other.result
        with before(place):
            return tile.convert(needed, value)

    def _cost(self, value: ir.Value, layout: Layout, user: Op, depth: int) -> float:
        value = unnamed(value)
        if isinstance(op := definer(value), FREE) or (value, layout) in self._copies:
            return 0
        if (key := (value, layout, depth)) not in self._costs:
            cost = conversion_of(value, layout, user).cost
            if cost and op is not None:
                cost = min(cost, self._cost_again(op, layout, depth))
            self._costs[key] = cost
        return self._costs[key]

    def _cost_again(self, op: Op, layout: Layout, depth: int) -> float:
        if depth == _MAX_DEPTH or (each := self._point_cost(op)) == math.inf:
            return math.inf
        own = _own_layout(op, layout)
        inputs = (
            self._cost(value, own.project(dims), op, depth + 1) for value, dims in _inputs(op)
        )
        return each * layout.registers + sum(inputs)

    def _again(self, op: Op, layout: Layout, depth: int) -> ir.Value:
        own, (value,) = _own_layout(op, layout), op.results
        with after(op):
            copy = op.clone()
        copy.results[0].set_type(tile_type(shape_of(value), element_of(value), layout))
        if isinstance(op, tile.ParallelOp):
            copy.attributes["layout"] = layout_attr(own)
        for number, (each, dims) in enumerate(_inputs(op)):
            copy.operands[number] = self.converted(each, own.project(dims), copy, depth + 1)
        if not depth:
            how = "read" if isinstance(op, tile.ReadOp) else "computed"
            remark(op, "layout", f"this tile is {how} again in a second layout, not converted")
        self._copies[value, layout] = copy.results[0]
        return copy.results[0]


def _inputs(op: Op) -> list[tuple[ir.Value, tuple[int, ...]]]:
    if not isinstance(op, tile.ParallelOp):
        return []
    return [(value, tuple(dims)) for value, dims in zip(op.operands, op.maps, strict=False)]


def _own_layout(op: Op, layout: Layout) -> Layout:
    """That in which `op` runs, if its only result is to have `layout`."""
    if not isinstance(op, tile.ParallelOp):
        return layout
    dims = list(op.maps[len(op.operands)])
    return layout.project([dims.index(d) if d in dims else -1 for d in range(len(op.shape))])


def place_of_conversion(value: ir.Value, threads: int, user: Op) -> Op:
    """A statement that all holders of `value` reach, outside the loops in which it is the same."""
    outward = takewhile(lambda outer: not is_defined_in(value, outer), ancestors(user))
    if isinstance(user, tile.ExtractOp):
        # Any one of the holders may read an element.
        return [user, *(outer for outer in outward if threads_of(outer).count == threads)][-1]
    words = math.prod(shape_of(value)) * element_bytes(value) / WORD_BYTES / threads
    if words > _HOISTED_WORDS and len(users(value)) > 1:
        return user
    in_role = takewhile(lambda outer: not isinstance(outer, tile.RoleOp), outward)
    return [user, *(outer for outer in in_role if isinstance(outer, LOOPS))][-1]
