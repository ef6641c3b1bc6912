"""Finds the parallel loops that are copies."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import STAGES
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import buffer_type, element_of, space_of

from ...analysis.affine import Bounds
from ...analysis.buffers import root_of
from ...analysis.fetches import counters_of
from ...analysis.loads import filled_by
from ...analysis.sources import sources_within
from ...analysis.structure import Op, definer, is_defined_in, parent, walk
from ...base import KernelPass
from ...edit import before
from ...rewrites import recomputed


class RaiseCopies(KernelPass):
    """Turns a parallel loop that loads a plain window into a `tile.copy`, which TMA can make.

    ```mlir
    tile.parallel (%i, %j) in [64, 32] {
      %v = tile.load %x[%row + %i, %j]    ->   %window = tile.slice %x[%row, %c0] along [0, 1]
      tile.store %v, %a[%i, %j] }              tile.copy %window to %a
    ```

    It leaves kernels that have no pipelined loop, and loops whose layout the author chose.
    """

    name = "tile-raise-copies"

    def apply(self, kernel: tile.KernelOp) -> None:
        everything = walk(kernel)
        if not any(STAGES in op.attributes for op in everything):
            return
        for loop in [op for op in everything if isinstance(op, tile.ParallelOp)]:
            if loop.layout is None and filled_by(loop) is not None:
                _raise(loop)


def _raise(loop: tile.ParallelOp) -> None:
    store, *others = walk(loop, tile.StoreOp)
    load = definer(store.value)
    if others or not isinstance(load, tile.LoadOp) or not parent(store) == parent(load) == loop:
        return
    bounds = Bounds()
    far, near = (_window_dims(op, loop, bounds) for op in (load, store))
    if not far or not near or list(far.values()) != list(near.values()):
        return
    sizes = dict(zip(counters_of(loop), loop.shape, strict=True))
    shape = [sizes[counter] for counter in far.values()]
    with before(loop):
        tile.copy(_window(load, loop, list(far), shape), _window(store, loop, list(near), shape))
    remark(loop, "copy", "this loop is a copy of one window")
    loop.erase()


def _window_dims(access: Op, loop: Op, bounds: Bounds) -> dict[int, ir.Value] | None:
    """The counter that each dimension follows, if each follows one of its own or none."""
    dims, counters = {}, counters_of(loop)
    for dim, index in enumerate(access.indices):
        terms = bounds.form(index).terms
        moving = [term for term in terms if sources_within([term], loop)[1]]
        if moving:
            if len(moving) > 1 or moving[0] not in counters or terms[moving[0]] != 1:
                return None
            dims[dim] = moving[0]
    needed = {counter for counter, size in zip(counters, loop.shape, strict=True) if size > 1}
    is_whole = access.buffer == root_of(access.buffer) and len(set(dims.values())) == len(dims)
    return dims if is_whole and needed <= set(dims.values()) else None


def _window(access: Op, loop: Op, dims: list[int], shape: list[int]) -> ir.Value:
    known, space = dict.fromkeys(counters_of(loop), constant(0)), space_of(access.buffer)
    kind = buffer_type(space or "global", shape, element_of(access.buffer))
    if space == "shared" and kind == access.buffer.type:
        return access.buffer
    start = recomputed(access.indices, lambda v: known.get(v) if is_defined_in(v, loop) else v)
    return tile.slice(kind, access.buffer, start, dims)
