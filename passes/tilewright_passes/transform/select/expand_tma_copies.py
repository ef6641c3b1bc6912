"""TMA copies that stay in order become a start and a wait."""

from __future__ import annotations

from collections import Counter

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import MAY_ALIAS
from tilewright_ir.types import space_of

from ...analysis.buffers import overlap, placement, root_of
from ...analysis.by_hand import asynchronous_use
from ...analysis.channels import authors_role
from ...analysis.effects import accesses, is_effect_free
from ...analysis.signals import Signals
from ...analysis.structure import (
    LOOPS,
    Op,
    attribute,
    block_of,
    enclosing,
    in_authors_loop,
    ops,
    walk,
)
from ...base import KernelPass
from ...edit import at_end, before, inherit_choices
from ..schedule.channels import new_channel


class ExpandTmaCopies(KernelPass):
    """Turns each `tile.copy` via TMA into its start and its wait.

    It runs after barriers are in place. Neighbouring loads all start before the threads wait, on
    a channel of their own. A store is awaited only until it has read its source, unless the
    kernel could see the result. The kernel ends by waiting for the stores of staged writes.

    Before:

        tile.kernel @k(%x: !tile.global<256xf16>) threads(32) grid(1) {
          %s = tile.alloc "s" {offset = 0} : !tile.shared<256xf16>
          tile.copy %x to %s via "tma" : !tile.global<256xf16>, !tile.shared<256xf16>
        }

    After:

        %loaded = tile.channel "loaded" depth 1
        %slot = tile.acquire %loaded
        tile.tma_load %x to %s signal %loaded[%slot]
        tile.commit %loaded[%slot]
        %landed = tile.await %loaded
    """

    name = "tile-expand-tma-copies"

    def apply(self, kernel: tile.KernelOp) -> None:
        copies = [op for op in walk(kernel, tile.CopyOp) if _is_tma(op)]
        holders = dict.fromkeys(map(block_of, copies))
        runs = [run for block in holders for run in _runs_of_loads(block)]
        stores = [op for op in copies if space_of(op.target) == "global"]
        awaited = _seen(stores, kernel) if stores else []
        for run in runs:
            _load(kernel, run)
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


def _runs_of_loads(block: ir.Block) -> list[list[Op]]:
    """Loads into different bytes that follow each other with nothing but arithmetic between."""
    runs: list[list[Op]] = [[]]
    for op in ops(block):
        if _is_tma(op) and space_of(op.target) == "shared":
            own = placement(root_of(op.target))
            if any(overlap(own, placement(root_of(other.target))) for other in runs[-1]):
                runs.append([])
            runs[-1].append(op)
        elif runs[-1] and not is_effect_free(op):
            runs.append([])
    return [run for run in runs if run]


def _load(kernel: tile.KernelOp, run: list[Op]) -> None:
    with before(run[0]):
        loaded = new_channel(kernel, "loaded")
        number = tile.acquire(loaded)
    for copy in run:
        with before(copy):
            inherit_choices(tile.TmaLoadOp(copy.source, copy.target, loaded, number), copy)
    with before(run[-1]):
        tile.commit(loaded, number, by="one")
        tile.await_(loaded)
        # No thread may miss a round. A barrier between two rounds sees to that as well.
        syncs = (op for op in ops(block_of(run[0])) if isinstance(op, tile.SyncOp))
        if enclosing(run[0], LOOPS) and all(op.id is not None for op in syncs):
            tile.release(loaded)


def _seen(stores: list[Op], kernel: tile.KernelOp) -> list[Op]:
    """Those whose tensor the kernel may read or rewrite afterwards, or tell another block of."""
    counts, signals = Counter(a.root for a in accesses(kernel, "global")), Signals(kernel)
    return [
        store
        for store in stores
        if MAY_ALIAS in kernel.attributes
        or counts[root_of(store.target)] > 1
        or in_authors_loop(store)
        or asynchronous_use(store.target) is not None
        or signals.release_after(store) is not None
    ]
