"""Which accesses to a fragment registers can serve."""

from __future__ import annotations

import math

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.types import layout_from, shape_of

from .structure import Op, body, definer, int_of

Use = tuple[ir.Value, tuple[int, ...]]
"""A fragment, and the loop dimension of each of its indices."""

SMALL_FRAGMENT = 32
"""Each thread can afford a copy of a fragment with this many elements."""


def is_held_whole(fragment: ir.Value) -> bool:
    """Whether every thread can hold all of it, so that constant indices name registers."""
    alloc, size = definer(fragment), math.prod(shape_of(fragment))
    if not isinstance(alloc, tile.AllocOp):
        return False
    if alloc.layout is not None:
        return layout_from(alloc.layout).registers >= size
    return size <= SMALL_FRAGMENT


def is_reducer(root: ir.Value) -> bool:
    return (alloc := definer(root)) is not None and "reducer" in alloc.attributes


def loop_dims(access: Op, loop: tile.ParallelOp) -> tuple[int, ...] | None:
    """For each index of a load or store, the dimension of `loop` that it is (-1 for a lone 0).

    None unless each is a different loop variable, of an extent that the buffer covers.
    """
    variables = list(body(loop).arguments)[: len(loop.shape)]
    dims = []
    for index, size in zip(access.indices, shape_of(access.buffer), strict=True):
        if size == 1 and int_of(index) == 0:
            dims.append(-1)
        elif index in variables and loop.shape[variables.index(index)] <= size:
            dims.append(variables.index(index))
        else:
            return None
    used = [dim for dim in dims if dim >= 0]
    return tuple(dims) if len(set(used)) == len(used) else None


def constant_position(access: Op) -> list[int] | None:
    """The indices of a load or store, if they are constants inside the buffer."""
    position = [int_of(index) for index in access.indices]
    pairs = zip(position, shape_of(access.buffer), strict=True)
    inside = [index for index, size in pairs if index is not None and 0 <= index < size]
    return inside if len(inside) == len(position) else None


def widened_shape(loop: tile.ParallelOp, maps: list[Use]) -> list[int]:
    """The loop's extents, each grown to the largest fragment dimension that it indexes."""
    shape = list(loop.shape)
    for fragment, dims in maps:
        for dim, size in zip(dims, shape_of(fragment), strict=True):
            if dim >= 0:
                shape[dim] = max(shape[dim], size)
    return shape
