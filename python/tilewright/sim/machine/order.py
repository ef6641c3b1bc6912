"""Orders instructions so that threads which diverge meet again as early as they can.

A block always runs its threads that are furthest behind in this order. It is topological, with
each loop's body before its exits, whatever the order of the text.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from tilewright.sim.machine.op import Op


def schedule_order(ops: Sequence[Op], entries: Sequence[int]) -> tuple[list[int], list[bool]]:
    """Each op's rank, and whether it starts a basic block. Earlier entries rank lower."""
    ends, successors = _basic_blocks(ops, entries)
    ranks, rank = [0] * len(ops), 0
    for entry in entries:
        pending = _components(successors, set(ends), [entry])
        while pending:
            header, *body = pending.pop()
            for index in range(header, ends[header]):
                ranks[index], rank = rank, rank + 1
            pending += _components(successors, set(body), successors[header])
    return ranks, [index in ends for index in range(len(ops))]


def loops(ops: Sequence[Op]) -> list[list[int]]:
    """The indices of the ops of each outermost loop."""
    ends, successors = _basic_blocks(ops, [0])
    return [
        [index for start in component for index in range(start, ends[start])]
        for component in _components(successors, set(ends), list(ends))
        if len(component) > 1 or component[0] in successors[component[0]]
    ]


def _basic_blocks(
    ops: Sequence[Op], entries: Sequence[int]
) -> tuple[dict[int, int], dict[int, list[int]]]:
    """By where each starts: where it ends, and where it goes."""
    starts = {*entries, *(target for op in ops for target in op.jumps)}
    starts |= {op.index + 1 for op in ops if op.jumps or not op.falls_through}
    ends = dict(itertools.pairwise(sorted(starts | {len(ops)})))
    return ends, {
        start: [*ops[end - 1].jumps, *([end] if ops[end - 1].falls_through else [])]
        for start, end in ends.items()
    }


def _components(
    successors: Mapping[int, list[int]], nodes: set[int], roots: Sequence[int]
) -> list[list[int]]:
    """Tarjan's strongly connected components, last first, each led by the node it is entered at."""
    components: list[list[int]] = []
    low: dict[int, int] = {}
    stack: list[int] = []
    path: list[tuple[int, int, Iterator[int]]] = [(-1, -1, iter(roots))]
    while path:
        node, position, children = path[-1]
        child = next((c for c in children if c in nodes and c not in low), None)
        if child is not None:
            low[child] = len(stack)
            path.append((child, len(stack), iter(successors[child])))
            stack.append(child)
            continue
        path.pop()
        if path:
            low[node] = min([position, *(low[c] for c in successors[node] if c in nodes)])
            if low[node] == position:
                components.append(stack[position:])
                low.update(dict.fromkeys(components[-1], len(nodes)))
                del stack[position:]
    return components
