"""Copies by the threads become parallel loops."""

from __future__ import annotations

from tilewright_ir import tile
from tilewright_ir.attributes import MAY_ALIAS
from tilewright_ir.layout import blocked
from tilewright_ir.targets import VECTOR_BYTES
from tilewright_ir.types import element_bytes, element_of, shape_of, space_of, tile_type

from ...analysis.buffers import contiguous_dim, root_of
from ...analysis.fetches import is_filling
from ...analysis.structure import (
    attribute,
    threads_of,
    walk,
)
from ...base import KernelPass
from ...edit import before
from ...fills import copy_by_points


class ExpandThreadCopies(KernelPass):
    """Turns each `tile.copy` via threads into a `tile.parallel` with the widest accesses.

    A copy between buffers that may overlap reads all of its source before it writes.

    Before:

        tile.kernel @k(%x: !tile.global<256xf16>) threads(32) grid(1) {
          %s = tile.alloc "s" : !tile.shared<256xf16>
          tile.copy %x to %s via "threads" : !tile.global<256xf16>, !tile.shared<256xf16>
        }

    After:

        tile.parallel (%i) in [256] ... registers = [8: d0*1], threads = [32: d0*8]
          %v = tile.load %x[%i]
          tile.store %v, %s[%i]
    """

    name = "tile-expand-thread-copies"

    def apply(self, kernel: tile.KernelOp) -> None:
        may_alias = MAY_ALIAS in kernel.attributes
        for copy in walk(kernel, tile.CopyOp):
            if attribute(copy, "via") == "threads" and not is_filling(copy):
                both_global = space_of(copy.source) == space_of(copy.target) == "global"
                may_overlap = root_of(copy.source) == root_of(copy.target) or (
                    may_alias and both_global
                )
                with before(copy):
                    _copy_with_threads(copy, may_overlap)
                copy.erase()


def _copy_with_threads(copy: tile.CopyOp, may_overlap: bool) -> None:
    shape, run = shape_of(copy.source), VECTOR_BYTES // element_bytes(copy.source)
    # L1 joins scattered loads, but each scattered store goes on to L2 by itself.
    inner = contiguous_dim(copy.target if space_of(copy.target) == "global" else copy.source)
    order = sorted(range(len(shape)), key=lambda dim: (dim != inner, -dim))
    layout = blocked(shape, threads_of(copy).count, run, tuple(order))
    if may_overlap or not shape:
        value = tile.read(tile_type(shape, element_of(copy.source), layout), copy.source)
        tile.write(value, copy.target)
        return
    copy_by_points(copy.source, copy.target, layout.without_copies(shape))
