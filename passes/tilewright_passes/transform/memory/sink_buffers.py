"""Allocates a shared buffer inside a loop that carries nothing in it."""

from __future__ import annotations

import math
from itertools import takewhile

import numpy as np
from mlir import ir

from tilewright_ir import tile
from tilewright_ir.types import element_bytes, shape_of, space_of

from ...analysis.buffers import is_ring, root_of, views_of, window_of
from ...analysis.by_hand import ByHand
from ...analysis.coverage import written_elements
from ...analysis.effects import accesses
from ...analysis.lifetimes import uses_of
from ...analysis.rings import DOUBLE, Rings
from ...analysis.structure import LOOPS, Op, ancestors, enclosing, identity, origin, walk
from ...analysis.tensor_memory import stretch
from ...base import KernelPass


class SinkBuffers(KernelPass):
    """Moves a shared allocation into a loop around a pipelined one, if each round replaces it.

        %c = tile.alloc                          scf.for {
        scf.for {                                  scf.for { tile.fetch %ring }
          scf.for { tile.fetch %ring }     ->      %c = tile.alloc
          tile.write %sums to %c                   tile.write %sums to %c
        }                                        }

    It can then take turns with the rings. The iterations of other loops may come to overlap, so
    buffers move into those only if the kernel would not fit otherwise, with two stages to a ring.
    """

    name = "tile-sink-buffers"

    def apply(self, kernel: tile.KernelOp) -> None:
        fetches = walk(kernel, tile.FetchOp)
        loops: set[int] = set()
        for fetch in fetches:
            loops.update([identity(op) for op in ancestors(fetch) if isinstance(op, LOOPS)][1:])
        if loops:
            _sink(kernel, loops)
        rings = Rings(kernel, fetches)
        if not rings.plan({key: min(n, DOUBLE) for key, n in rings.asked.items()}).fits:
            _sink(kernel, set(map(identity, walk(kernel, LOOPS))))


def _sink(kernel: tile.KernelOp, loops: set[int]) -> None:
    by_hand = ByHand(kernel)
    for buffer in [op.result for op in walk(kernel, tile.AllocOp)]:
        if space_of(buffer) != "shared" or is_ring(buffer) or not (uses := uses_of(buffer)):
            continue
        first = stretch(uses)[0]
        loop = enclosing(first, LOOPS)
        if loop is None or identity(loop) not in loops or by_hand.manager_of(buffer):
            continue
        if _replaces(first, buffer):
            start = stretch([*uses, *map(origin, views_of(buffer)[1:])])[0]
            inside = takewhile(lambda op: not isinstance(op, LOOPS), ancestors(start))
            origin(buffer).move_before([start, *inside][-1])


def _replaces(statement: Op, buffer: ir.Value) -> bool:
    if any(not a.writes and a.root == buffer for a in accesses(statement, "shared")):
        return False
    if isinstance(statement, tile.WriteOp | tile.CopyOp) and _is_all_of(statement.target, buffer):
        return "accumulate" not in statement.attributes
    written = written_elements(statement, buffer)
    return written is not None and len(np.unique(written)) == math.prod(shape_of(buffer))


def _is_all_of(view: ir.Value, buffer: ir.Value) -> bool:
    """Whether it is the buffer, in any shape."""
    is_whole = root_of(view) == buffer and window_of(view).base == view
    return is_whole and _bytes(view) == _bytes(buffer)


def _bytes(buffer: ir.Value) -> int:
    return math.prod(shape_of(buffer)) * element_bytes(buffer)
