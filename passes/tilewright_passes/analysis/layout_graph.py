"""The solver behind layout inference. It knows nothing of ops.

A node is anything that needs a layout. A link says that one node would like to be the projection
of another. Wishes spread along links, large tiles first, and the first to reach a node wins: what
then disagrees is the caller's to convert.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewright_ir.layout import Layout, Shape, blocked
from tilewright_ir.targets import VECTOR_BYTES

_MIXED_RUN = 8
"""Longer runs of the narrowest type would scatter the accesses of wider ones."""


@dataclass(frozen=True)
class Traffic:
    """A memory access that is contiguous along `dim` of a node."""

    dim: int
    element_bytes: int
    weight: int


@dataclass(eq=False)
class Node:
    shape: Shape
    threads: int
    layout: Layout | None = None
    reason: str = ""
    traffic: list[Traffic] = field(default_factory=list)
    reduced_dim: int | None = None
    links: list[tuple[Node, Shape, bool]] = field(default_factory=list)
    """A neighbour, this node's dimension for each of the neighbour's, and if none is left out."""
    reshapes: list[Node] = field(default_factory=list)
    """The neighbours that have its elements in another shape."""


@dataclass(frozen=True)
class Wish:
    node: Node
    layout: Layout
    reason: str


def link(whole: Node, part: Node, dims: Shape) -> None:
    """Dimension `i` of `part` is dimension `dims[i]` of `whole`, or -1 for a lone position."""
    alike = math.prod(whole.shape) == math.prod(part.shape)
    whole.links.append((part, dims, alike))
    if alike:
        back = tuple(dims.index(d) if d in dims else -1 for d in range(len(whole.shape)))
        part.links.append((whole, back, True))


def solve(nodes: list[Node], rounds: list[list[Wish]]) -> None:
    """Gives every node a layout. Each round of wishes spreads fully before the next starts."""
    for wishes in rounds:
        _spread(wishes)
    for node in sorted(nodes, key=lambda node: -math.prod(node.shape)):
        if node.layout is None:
            _spread([_default(node)])


def _spread(wishes: list[Wish]) -> None:
    queue: list[tuple[int, int, int, Wish]] = []
    order = itertools.count()

    def grant(wish: Wish) -> None:
        node = wish.node
        if node.layout is not None:
            return
        node.layout, node.reason = wish.layout, wish.reason
        for other, layout in _offers(node, wish.layout):
            if layout is not None and other.threads == layout.threads:
                rank = -math.prod(other.shape), layout.replication, next(order)
                heapq.heappush(queue, (*rank, Wish(other, layout, wish.reason)))

    for wish in wishes:
        grant(wish)
    while queue:
        grant(heapq.heappop(queue)[-1])


def _offers(node: Node, layout: Layout) -> Iterator[tuple[Node, Layout | None]]:
    """What would suit each open neighbour."""
    yield from ((n, layout.project(dims)) for n, dims, _ in node.links if n.layout is None)
    yield from ((n, layout.reshaped(node.shape, n.shape)) for n in node.reshapes if not n.layout)


def _like(start: Node) -> Iterator[tuple[Node, Shape]]:
    """The open nodes that will share the layout of `start`, and its dimensions for theirs."""
    found = {start: tuple(range(len(start.shape)))}
    pending = [start]
    for node in pending:
        yield node, found[node]
        for other, dims, alike in node.links:
            if alike and other.layout is None and other not in found:
                found[other] = tuple(found[node][dim] if dim >= 0 else -1 for dim in dims)
                pending.append(other)


def _default(node: Node) -> Wish:
    """Neighbouring threads follow the dimension with the most memory traffic."""
    rank = len(node.shape)
    votes, sizes, reduced = [0] * rank, set(), set()
    for other, dims in _like(node):
        for access in other.traffic:
            if dims[access.dim] >= 0:
                votes[dims[access.dim]] += access.weight
                sizes.add(access.element_bytes)
        if other.reduced_dim is not None:
            reduced.add(dims[other.reduced_dim])
    order = sorted(range(rank), key=lambda dim: (node.shape[dim] == 1, -votes[dim], -dim))
    run = VECTOR_BYTES // min(sizes, default=4)
    run = min(run, _MIXED_RUN) if len(sizes) > 1 else run
    within_warp = bool(order) and order[0] in reduced
    layout = blocked(node.shape, node.threads, run, tuple(order), within_warp)
    return Wish(node, layout, "it spreads evenly, with the widest memory accesses")
