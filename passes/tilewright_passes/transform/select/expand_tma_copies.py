"""TMA copies that stay in order become a start and a wait."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.types import integer, space_of

from ...analysis.buffers import overlap, placement, root_of
from ...analysis.by_hand import asynchronous_use
from ...analysis.channels import authors_role
from ...analysis.effects import accesses, is_effect_free
from ...analysis.signals import Signals
from ...analysis.structure import (
    Op,
    attribute,
    block_of,
    in_authors_loop,
    ops,
    walk,
)
from ...base import KernelPass
from ...edit import at_end, at_start, before, inherit_choices, new_barriers, variable


@dataclass(frozen=True)
class ExpandTmaCopies(KernelPass):
    """Turns each `tile.copy` via TMA into its start and its wait.

    It runs after barriers are in place. Each load gets an mbarrier, and neighbouring loads start
    before the first is awaited. A store is awaited only until it has read its source, unless the
    kernel could see the result. The kernel ends by waiting for the stores of staged writes.
    """

    name = "tile-expand-tma-copies"

    def apply(self, kernel: tile.KernelOp) -> None:
        copies = [op for op in walk(kernel, tile.CopyOp) if _is_tma(op)]
        holders = dict.fromkeys(map(block_of, copies))
        loads = [pair for block in holders for pair in _with_ends_of_neighbours(block)]
        stores = [op for op in copies if space_of(op.target) == "global"]
        awaited = _seen(stores, kernel) if stores else []
        for copy, last in loads:
            _load(copy, last, kernel)
        for copy in stores:
            with before(copy):
                inherit_choices(tile.TmaStoreOp(copy.source, copy.target), copy)
                tile.store_wait(0, source_only=copy not in awaited)
        for copy in copies:
            copy.erase()
        if any(op.staging is not None for op in walk(kernel, tile.WriteOp)):
            with at_end(authors_role(kernel)):
                tile.store_wait(0, source_only=True)


def _is_tma(op: Op) -> bool:
    return isinstance(op, tile.CopyOp) and attribute(op, "via") != "threads"


def _with_ends_of_neighbours(block: ir.Block) -> Iterator[tuple[tile.CopyOp, Op]]:
    """Each load, and the last of those that follow it with nothing but arithmetic between."""
    runs: list[list[Op]] = [[]]
    filled: list[range] = []
    for op in ops(block):
        if _is_tma(op) and space_of(op.target) == "shared":
            own = placement(root_of(op.target))
            if not runs[-1] or any(overlap(own, other) for other in filled):
                runs.append([])
                filled.clear()
            runs[-1].append(op)
            filled.append(own)
        elif runs[-1] and not is_effect_free(op):
            runs.append([])
    return ((load, run[-1]) for run in runs for load in run)


def _load(copy: tile.CopyOp, last: Op, kernel: tile.KernelOp) -> None:
    with at_start(kernel), copy.location:
        barrier = new_barriers("loaded", 1, 1)
    with at_start(authors_role(kernel)), copy.location:
        phase = variable("phase", integer(32))
    with before(copy):
        load = tile.TmaLoadOp(copy.source, copy.target, barrier, constant(0), arrive=True)
    inherit_choices(load, copy)
    with ir.InsertionPoint.after(last.operation), copy.location:
        parity = tile.load(phase, [])
        tile.wait(barrier, constant(0), parity)
        tile.store(arith.xori(parity, constant(1)), phase, [])


def _seen(stores: list[Op], kernel: tile.KernelOp) -> list[Op]:
    """Those whose tensor the kernel may read or rewrite afterwards, or tell another block of."""
    counts, signals = Counter(a.root for a in accesses(kernel, "global")), Signals(kernel)
    return [
        store
        for store in stores
        if "tile.may_alias" in kernel.attributes
        or counts[root_of(store.target)] > 1
        or in_authors_loop(store)
        or asynchronous_use(store.target) is not None
        or signals.release_after(store) is not None
    ]
