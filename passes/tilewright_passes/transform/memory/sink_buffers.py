"""Allocates a shared buffer inside a loop that carries nothing in it."""

from __future__ import annotations

import math
from itertools import takewhile

import numpy as np
from mlir import ir

from tilewright_ir import tile
from tilewright_ir.types import shape_of, space_of

from ...analysis.buffers import is_ring, views_of
from ...analysis.by_hand import ByHand
from ...analysis.coverage import written_elements
from ...analysis.effects import accesses
from ...analysis.lifetimes import uses_of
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

    It can then take turns with the rings. Other loops are left alone, since their iterations may
    come to overlap.
    """

    name = "tile-sink-buffers"

    def apply(self, kernel: tile.KernelOp) -> None:
        outer: set[int] = set()
        for fetch in walk(kernel, tile.FetchOp):
            outer.update([identity(op) for op in ancestors(fetch) if isinstance(op, LOOPS)][1:])
        if not outer:
            return
        by_hand = ByHand(kernel)
        for buffer in [op.result for op in walk(kernel, tile.AllocOp)]:
            if space_of(buffer) != "shared" or is_ring(buffer) or not (uses := uses_of(buffer)):
                continue
            first = stretch(uses)[0]
            loop = enclosing(first, LOOPS)
            if loop is None or identity(loop) not in outer or by_hand.manager_of(buffer):
                continue
            if _replaces(first, buffer):
                start = stretch([*uses, *map(origin, views_of(buffer)[1:])])[0]
                inside = takewhile(lambda op: not isinstance(op, LOOPS), ancestors(start))
                origin(buffer).move_before([start, *inside][-1])


def _replaces(statement: Op, buffer: ir.Value) -> bool:
    if any(not a.writes and a.root == buffer for a in accesses(statement, "shared")):
        return False
    if isinstance(statement, tile.WriteOp):
        return bool(statement.target == buffer) and not statement.accumulate
    written = written_elements(statement, buffer)
    return written is not None and len(np.unique(written)) == math.prod(shape_of(buffer))
