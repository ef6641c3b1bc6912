"""Keeps data that is read once from pushing all else out of L2."""

from __future__ import annotations

import math

from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import element_bytes, shape_of, sizes_of, space_of

from ...analysis.buffers import label_of, root_of
from ...analysis.effects import ELEMENT_OPS, accesses
from ...analysis.fetches import by_threads, inputs_of, pipelined_loop, size_bytes
from ...analysis.slices import backward_slice
from ...analysis.sources import DIVISIONS, sources_within
from ...analysis.structure import (
    Op,
    attribute,
    enclosing,
    grid_of,
    identity,
    is_within,
    target_of,
    users,
    walk,
)
from ...base import KernelPass
from ...edit import set_attribute

_MEMORY_BOUND = 100
"""With fewer operations for each byte from memory, the tensor cores of every target wait for it."""
_COARSENING = (*DIVISIONS, arith.ShRSIOp, arith.ShRUIOp, arith.AndIOp)


class HintEviction(KernelPass):
    """Asks L2 to give up first what a loop streams from memory.

    ```mlir
    %k = tile.fetch %ring {...}    ->    %k = tile.fetch %ring {evict = "first"} {...}
    ```

    A fetch streams if its position follows the loop and each axis of the grid, and its tensor may
    not fit L2. Blocks may still meet at one address through a table, so it takes only loops that
    wait for memory rather than for their products. A policy of the author's stays. A loop that
    writes half as much as it reads fills L2 anyway, and is faster with no policy. Only TMA follows
    the hint, but the launch evens out the waves of any kernel that has it.
    """

    name = "tile-hint-eviction"

    def apply(self, kernel: tile.KernelOp) -> None:
        axes = {axis for axis, size in enumerate(grid_of(kernel)) if size != 1}
        streams: dict[int, tuple[Op, list[Op]]] = {}
        for fetch in walk(kernel, tile.FetchOp):
            chosen = {attribute(op, "evict") for op in walk(fetch, tile.CopyOp)} - {None}
            loop = pipelined_loop(fetch)
            if len(chosen) == 1:
                set_attribute(fetch, "evict", chosen.pop())
            elif not chosen and loop is not None and _streams(fetch, loop, axes):
                streams.setdefault(identity(loop), (loop, []))[1].append(fetch)
        for loop, fetches in streams.values():
            work = sum(map(_operations, walk(loop, tile.GemmOp)))
            read = sum(map(size_bytes, fetches))
            if work >= _MEMORY_BOUND * read:
                continue
            mostly_reads = 2 * _written_bytes(loop) < read
            for fetch in fetches:
                if mostly_reads or by_threads(fetch):
                    set_attribute(fetch, "evict", "first")
                if mostly_reads and not by_threads(fetch):
                    text = f"L2 gives up `{label_of(fetch.ring)}` first, as it seems read once"
                    remark(fetch, "copy", text, help='eviction_policy="evict_normal" keeps it')


def _written_bytes(loop: Op) -> int:
    """By the tile ops of one trip."""
    total = 0
    for access in (access for access in accesses(loop, "global") if access.writes):
        if isinstance(access.op, ELEMENT_OPS):
            around = enclosing(access.op, tile.ParallelOp)
            shape = () if around is None else tuple(around.shape)
        else:
            shape = shape_of(access.buffer)
        total += math.prod(shape) * element_bytes(access.buffer)
    return total


def _streams(fetch: Op, loop: Op, axes: set[int]) -> bool:
    inputs, room = inputs_of(fetch), target_of(fetch).typical_l2_bytes
    if not sources_within(inputs, loop)[1]:
        return False
    if all(_fits(root_of(value), room) for value in inputs if space_of(value)):
        return False
    position, followed = backward_slice(inputs), set()
    for block_id in position.of_kind(tile.BlockIdOp):
        uses = [op for op in users(block_id.result) if op in position or is_within(op, fetch)]
        if not all(isinstance(op, _COARSENING) for op in uses):
            followed.add(block_id.axis.value)
    return followed >= axes


def _fits(tensor: ir.Value, room: int) -> bool:
    sizes = sizes_of(tensor)
    return None not in sizes and math.prod(n or 0 for n in sizes) * element_bytes(tensor) <= room


def _operations(gemm: tile.GemmOp) -> int:
    return 2 * math.prod(shape_of(gemm.result)) * shape_of(gemm.a)[not gemm.transpose_a]
