"""Refuses accesses that are certain to leave a buffer on the chip, or to precede a tensor."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.diagnostics import KernelError, place
from tilewright_ir.linear import Int
from tilewright_ir.types import shape_of, space_of

from ...analysis.affine import Bounds
from ...analysis.buffers import Window, label_of, root_of, window_of
from ...analysis.effects import ELEMENT_OPS
from ...analysis.structure import (
    Op,
    ancestors,
    body,
    definer,
    grid_of,
    kernel_of,
    origin,
    static_range,
    walk,
)
from ...base import KernelPass


class CheckIndices(KernelPass):
    """Refuses an index that is certain to leave a buffer on the chip, where nothing masks it.

    It is certain if it is a sum of multiples of loop variables, thread ids and block ids with
    static ranges, and no branch or run-time loop lets the access skip any of their values.

    A tensor masks its edges, which halos rely on. But an index that starts below zero and only
    falls, as in `x[-1 - i]`, is meant to count from the end, so it is refused too.

    Before:

        tile.kernel @k(%v: f32) threads(32) grid(1) {
          %s = tile.alloc "s" : !tile.shared<8xf32>
          tile.parallel (%i) in [9] { tile.store %v, %s[%i] : !tile.shared<8xf32> }
        }

    After:

        error: ...
    """

    name = "tile-check-indices"

    def apply(self, kernel: tile.KernelOp) -> None:
        bounds = Bounds()
        for op in walk(kernel):
            for window in _windows(op):
                if space_of(window.base) != "global":
                    _check(op, window, bounds)
                else:
                    _check_reversal(op, window, bounds)


def _windows(op: Op) -> list[Window]:
    if isinstance(op, ELEMENT_OPS):
        return [Window(op.buffer, tuple(op.indices), (), ())]
    return [window_of(v) for v in op.operands if isinstance(definer(v), tile.SliceOp)]


def _check(op: Op, window: Window, bounds: Bounds) -> None:
    shape = shape_of(window.base)
    for start, extent, size in zip(window.start, window.extents, shape, strict=True):
        if (ends := _ends(bounds.exact(start), op)) is None:
            continue
        index = ends[0] if ends[0] < 0 else ends[1] + extent - 1
        if not 0 <= index < size:
            name, alloc = label_of(window.base), origin(root_of(window.base))
            raise KernelError(
                op.location,
                f"an index of `{name}` reaches {index}, outside a dimension of {size}",
                [f"`{name}` is {'x'.join(map(str, shape))}, allocated at {place(alloc)}"],
                "allocate more, or put the access under an `if`",
            )


def _check_reversal(op: Op, window: Window, bounds: Bounds) -> None:
    for start, extent in zip(window.start, window.extents, strict=True):
        index = bounds.exact(start)
        falls = index.terms and all(factor < 0 for factor in index.terms.values())
        if falls and (last := bounds.maximum(index) + extent - 1) < 0:
            raise KernelError(
                op.location,
                f"an index of `{label_of(window.base)}` falls from {last}, so it is never inside",
                ["only a negative Python integer counts from the end"],
                "count from the size of the dimension: write `n - 1 - i` for `-1 - i`",
            )


def _ends(index: Int, op: Op) -> tuple[int, int] | None:
    """The least and the greatest value that `op` is certain to see."""
    low = high = index.const
    for value, factor in index.terms.items():
        if not (taken := _values_taken(value, op)):
            return None
        first, last = factor * taken[0], factor * taken[-1]
        low, high = low + min(first, last), high + max(first, last)
    ids = [_id_of(value) for value in index.terms if definer(value) is not None]
    return (low, high) if len(set(ids)) == len(ids) else None


def _id_of(value: ir.Value) -> int | None:
    """A block id's axis, or None for the thread id. Two ops may give the same id."""
    op = origin(value)
    return op.axis.value if isinstance(op, tile.BlockIdOp) else None


def _values_taken(value: ir.Value, op: Op) -> range | None:
    """The values of a loop variable or an id, if `op` runs with every one."""
    source = origin(value)
    for outer in ancestors(op):
        if isinstance(outer, tile.ParallelOp) and not isinstance(source, tile.ThreadIdOp):
            variables = dict(zip(body(outer).arguments, map(range, outer.shape), strict=False))
        elif isinstance(outer, scf.ForOp) and (steps := static_range(outer)):
            variables = {outer.induction_variable: steps}
        else:
            return None
        if value in variables:
            return variables[value]
    if isinstance(source, tile.ThreadIdOp):
        return range(kernel_of(op).threads.value)
    if isinstance(source, tile.BlockIdOp):
        return range(grid_of(kernel_of(op))[source.axis.value] or 0)
    return None
