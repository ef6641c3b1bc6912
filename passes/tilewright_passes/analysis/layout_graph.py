"""The solver behind layout inference. It knows nothing of ops.

A node is anything that needs a layout, and an edge is a place where a tile may need converting.
Preferences spread along edges for a first answer. Then, for each conversion that is left, the
layout of either side spreads over the other as far as that lowers the total cost.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from tilewright_ir.layout import Digit, Layout, Shape, blocked
from tilewright_ir.targets import VECTOR_BYTES, WARP_THREADS

from ..records import record
from .conversions import (
    BARRIER_COST,
    GLOBAL_WORD_COST,
    MAX_GATHERED,
    SHARED_WORD_COST,
    Conversion,
    access_cost,
    exchange_cost,
    gathered,
    widened,
    with_fewer_lanes,
)
from .reductions import split_digits
from .structure import Threads

_MIXED_RUN = 8
"""Longer runs of the narrowest type would scatter the accesses of wider ones."""
_EXTENDED_RUN = 4
_LEAST_LANES = 8
_MAX_SWEEPS = 3
_MAX_SPREAD = 48
"""The nodes that one attempt may change, which keeps the time linear."""

_reshaped = lru_cache(maxsize=1024)(Layout.reshaped)


@record
class Traffic:
    """A memory access that is contiguous along `dim` of a node."""

    dim: int
    element_bytes: int
    is_global: bool
    frequency: float
    """How often it runs, less if many of the node's points share each element."""
    writes: bool = False


@dataclass(eq=False)
class Node:
    shape: Shape
    threads: int
    layout: Layout | None = None
    reason: str = ""
    is_constrained: bool = False
    """The author or an instruction decides its layout."""
    traffic: list[Traffic] = field(default_factory=list)
    frequency: int = 1
    point_cost: float = 0
    reduced_dim: int | None = None
    gathered_dim: int | None = None
    """A dimension that must lie within a thread."""
    runs_once: bool = False
    """It has effects, so only the first copy of a point runs."""
    edges: list[Edge] = field(default_factory=list)

    @property
    def working_layout(self) -> Layout:
        """The layout in which its op runs."""
        assert self.layout is not None
        if (dim := self.gathered_dim) is not None:
            layout = gathered(self.layout, dim, self.shape[dim])
            fits = layout.registers <= max(MAX_GATHERED, self.layout.registers)
            return layout if fits else _along_others(self.shape, self.threads, dim)
        return self.layout.without_copies(self.shape) if self.runs_once else self.layout

    @property
    def cost(self) -> float:
        assert self.layout is not None
        cost = self.point_cost * self.layout.registers
        if self.reduced_dim is not None:
            split = split_digits(self.layout, self.reduced_dim, Threads(0, self.threads))
            steps = len(split.lane_masks) + (split.groups > 1) * split.groups
            cost += steps * split.partial_layout.registers * SHARED_WORD_COST
            # Partial results have a buffer of their own, so any other barrier frees it.
            cost += (split.groups > 1) * BARRIER_COST
        return cost * self.frequency + sum(
            each.frequency * access_cost(self.layout, each.dim, each.element_bytes, each.is_global)
            for each in self.traffic
        )


@record
class Preference:
    node: Node
    layout: Layout
    reason: str


@dataclass(eq=False)
class Edge:
    """An operand or result of an op. The op needs a fixed layout, or else one made from its own."""

    tile: Node
    op: Node | Preference
    dims: Shape | None
    """The op's dimension for each of the tile's, or -1. None if the op reshapes the tile."""
    is_result: bool
    element_bytes: int
    in_whole_warps: bool
    frequency: int
    recompute_cost: float = math.inf
    """For each element, if the tile can be made from nothing in any layout."""

    @property
    def ends(self) -> list[Node]:
        return [self.tile, self.op] if isinstance(self.op, Node) else [self.tile]

    @property
    def is_one_to_one(self) -> bool:
        return all(math.prod(end.shape) == math.prod(self.tile.shape) for end in self.ends)

    def offer(self, node: Node) -> Preference | None:
        """What suits the other end, for this one."""
        if isinstance(self.op, Preference):
            return self.op
        other = self.op if node is self.tile else self.tile
        layout = other.layout
        if layout is None or layout.threads != node.threads:
            return None
        if self.dims is None:
            layout = _reshaped(layout, other.shape, node.shape)
        elif self.is_one_to_one:
            is_unstacked = other.gathered_dim is not None and not self.is_result
            held = other.working_layout if is_unstacked else layout
            layout = held.project(self.dims_of(node))
        elif node is self.tile:
            layout = (layout if other.runs_once else other.working_layout).project(self.dims)
        else:
            layout = _extended(layout, self.dims_of(node), node.shape)
        return None if layout is None else Preference(node, layout, other.reason)

    def dims_of(self, node: Node) -> Shape:
        """The other end's dimension for each of this one's."""
        assert self.dims is not None
        if node is self.tile:
            return self.dims
        return tuple(self.dims.index(d) if d in self.dims else -1 for d in range(len(node.shape)))

    @property
    def needed(self) -> Layout | None:
        if isinstance(self.op, Preference):
            return self.op.layout
        if self.dims is None:
            return _reshaped(self.op.working_layout, self.op.shape, self.tile.shape)
        return self.op.working_layout.project(self.dims)

    @property
    def cost(self) -> float:
        held, needed, size = self.tile.layout, self.needed, self.element_bytes
        assert held is not None
        if needed is None:
            return self.frequency * exchange_cost(held, held, size)
        if held == needed or not self.recompute_cost:
            return 0
        source, target = (needed, held) if self.is_result else (held, needed)
        moved = Conversion(source, target, self.tile.shape, size, self.in_whole_warps).cost
        return self.frequency * min(moved, self.recompute_cost * target.registers)


def solve(nodes: list[Node], edges: list[Edge], rounds: list[list[Preference]]) -> None:
    """Gives every node a layout. Each round of preferences spreads fully before the next starts."""
    for edge in edges:
        for end in dict.fromkeys(edge.ends):
            end.edges.append(edge)
    for preferences in rounds:
        _spread(preferences)
    for node in sorted(nodes, key=lambda n: (-math.prod(n.shape), n.gathered_dim is None)):
        if node.layout is None:
            _spread([_default(node)])
    for node in nodes:
        if node.runs_once and (wider := _with_wider_accesses(node)):
            _improves(wider)
    for node in nodes:
        while (narrower := _with_fewer_steps(node)) and _improves(narrower):
            pass
    for _ in range(_MAX_SWEEPS):
        costly = sorted((edge for edge in edges if edge.cost), key=lambda edge: -edge.cost)
        if not sum(map(_is_improved, costly)):
            break


def _extended(layout: Layout, dims: Shape, shape: Shape) -> Layout | None:
    """One of `shape` that projects to `layout`, whose copies share the dimension that it lacks."""
    lacking = [dim for dim, size in enumerate(shape) if dims[dim] < 0 and size > 1]
    if len(lacking) != 1:
        return None
    (dim,), layout = lacking, layout.project(dims)
    run = math.gcd(_EXTENDED_RUN, max(shape[dim] // layout.replication, 1), shape[dim])
    threads, place = [], run
    for digit in layout.thread_digits:
        used = 1 if digit.stride else math.gcd(digit.size, shape[dim] // place)
        threads += [digit] if digit.stride else [Digit(used, dim, place), Digit(digit.size // used)]
        place *= used
    # Narrow numbers are converted in pairs of registers, which should be neighbours in a row.
    kept = [d for d in layout.register_digits[:1] if d.stride == 1 and d.dim > dim]
    rest = layout.register_digits[len(kept) :]
    registers = [*kept, Digit(run, dim, 1), *rest, Digit(shape[dim] // place, dim, place)]
    extended = Layout.of(registers, threads)
    return extended if extended.registers <= MAX_GATHERED else None


def _neighbours(node: Node) -> Iterator[tuple[Edge, Node]]:
    return ((edge, end) for edge in node.edges for end in edge.ends if end is not node)


def _spread(preferences: list[Preference]) -> None:
    """Layouts pass from large tiles to small ones, and the first to reach a node stays."""
    queue: list[tuple[int, int, int, Preference]] = []
    order = itertools.count()

    def grant(preference: Preference) -> None:
        node = preference.node
        if node.layout is not None:
            return
        node.layout, node.reason = preference.layout, preference.reason
        for edge, other in _neighbours(node):
            is_larger = math.prod(other.shape) > math.prod(node.shape)
            if other.layout is None and not is_larger and (offer := edge.offer(other)):
                rank = -math.prod(other.shape), offer.layout.replication, next(order)
                heapq.heappush(queue, (*rank, offer))

    for preference in preferences:
        grant(preference)
    while queue:
        grant(heapq.heappop(queue)[-1])


def _with_wider_accesses(node: Node) -> Preference | None:
    """For a loop that uses only part of each sector of global memory."""
    assert node.layout is not None
    access = max(node.traffic, key=lambda each: each.is_global * each.frequency, default=None)
    if access is None or not access.is_global:
        return None
    layout = widened(node.layout, access.dim, VECTOR_BYTES // access.element_bytes)
    reason = "that makes its accesses to global memory wider"
    return None if layout == node.layout else Preference(node, layout, reason)


def _with_fewer_steps(node: Node) -> Preference | None:
    """For a reduction. Each row keeps enough threads to use whole lines of memory."""
    if node.layout is None or (dim := node.reduced_dim) is None:
        return None
    lanes = math.prod(digit.size for digit in node.layout.thread_digits if digit.along(dim))
    layout = with_fewer_lanes(node.layout, dim) if lanes > _LEAST_LANES else None
    reason = "its rows are then reduced with fewer shuffles"
    return None if layout is None else Preference(node, layout, reason)


def _is_improved(edge: Edge) -> bool:
    offers = (edge.offer(end) for end in edge.ends if edge.cost)
    return any(map(_improves, filter(None, offers)))


def _improves(start: Preference) -> bool:
    """Grants it, then spreads its layout on across the dearest conversion that this makes.

    A step may cost more than it saves, so it keeps the steps up to the lowest total.
    """
    earlier: dict[Node, tuple[Layout | None, str]] = {}
    frontier = [(0.0, start)]
    total, lowest, kept = 0.0, 0.0, 0
    while frontier and len(earlier) < _MAX_SPREAD:
        frontier.sort(key=lambda entry: entry[0])
        offer = frontier.pop()[1]
        if (node := offer.node).is_constrained or node in earlier:
            continue
        total -= node.cost + sum(edge.cost for edge in node.edges)
        earlier[node] = node.layout, node.reason
        node.layout, node.reason = offer.layout, offer.reason
        total += node.cost + sum(edge.cost for edge in node.edges)
        if total < lowest - 1:
            lowest, kept = total, len(earlier)
        for edge, other in _neighbours(node):
            if (cost := edge.cost) and (further := edge.offer(other)):
                frontier.append((cost, further))
    for node in list(earlier)[kept:]:
        node.layout, node.reason = earlier[node]
    return kept > 0


def _like(start: Node) -> Iterator[tuple[Node, Shape]]:
    """The open nodes that will share the layout of `start`, and its dimensions for theirs."""
    found = {start: tuple(range(len(start.shape)))}
    pending = [start]
    for node in pending:
        yield node, found[node]
        for edge, other in _neighbours(node):
            is_open = other.layout is None and other not in found
            if is_open and edge.is_one_to_one and edge.dims is not None:
                found[other] = tuple(found[node][d] if d >= 0 else -1 for d in edge.dims_of(other))
                pending.append(other)


def _default(node: Node) -> Preference:
    """Neighbouring threads follow the dimension with the most memory traffic."""
    shape, rank = node.shape, len(node.shape)
    votes, sizes, reduced, widest_store = [0.0] * rank, set(), set(), 1
    for other, dims in _like(node):
        for access in other.traffic:
            if dims[access.dim] >= 0:
                word = GLOBAL_WORD_COST if access.is_global else SHARED_WORD_COST
                votes[dims[access.dim]] += access.frequency * word
                sizes.add(access.element_bytes)
                if access.is_global and access.writes:
                    widest_store = max(widest_store, access.element_bytes)
        reduced |= {dims[dim] for dim in (other.reduced_dim, other.gathered_dim) if dim is not None}
    order = sorted(range(rank), key=lambda dim: (shape[dim] == 1, -votes[dim], -dim))
    run = VECTOR_BYTES // min(sizes, default=4)
    run = min(run, _MIXED_RUN) if len(sizes) > 1 else run
    # L1 joins the loads of one sector, but each store goes on to L2 by itself.
    run = min(run, VECTOR_BYTES // widest_store)
    within_warp = bool(order) and order[0] in reduced
    layout = blocked(shape, node.threads, run, tuple(order), within_warp)
    if (dim := node.gathered_dim) is not None:
        crosses_warps = split_digits(layout, dim, Threads(0, node.threads)).groups > 1
        if crosses_warps or math.prod(shape) >= shape[dim] * WARP_THREADS:
            layout = _along_others(shape, node.threads, dim, run, tuple(order))
            return Preference(node, layout, "each thread runs through its own part of it")
    return Preference(node, layout, "it spreads evenly, with the widest memory accesses")


def _along_others(
    shape: Shape, threads: int, dim: int, run: int = 1, order: Shape | None = None
) -> Layout:
    """Like `blocked`, but no thread digit runs along `dim`."""
    order = order or tuple(reversed(range(len(shape))))
    is_inner, whole = order[0] == dim, Digit(shape[dim], dim, 1)
    run = run // math.gcd(run, shape[dim]) if is_inner else run
    rest, others = (*shape[:dim], 1, *shape[dim + 1 :]), [d for d in order if d != dim]
    layout = blocked(rest, threads, run, (*others, dim))
    own = layout.register_digits
    return Layout.of((whole, *own) if is_inner else (*own, whole), layout.thread_digits)
