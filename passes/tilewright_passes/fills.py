"""Starts the fill of a fetch, without waiting for it."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.builders import empty_parallel
from tilewright_ir.layout import Layout, blocked
from tilewright_ir.targets import VECTOR_BYTES
from tilewright_ir.types import element_bytes, layout_attr, shape_of, space_of

from .analysis.buffers import global_facts, window_of
from .analysis.structure import (
    Op,
    attribute,
    body,
    constant_of,
    definer,
    ops,
    threads_of,
    walk,
)
from .edit import (
    before,
    erase_dead,
    flatten_slices,
    inherit_choices,
)


def start_fill(fetch: tile.FetchOp, slot: ir.Value, signal: ir.Value, index: ir.Value) -> list[Op]:
    """Emits the start of its fill for the present threads, and returns the `tile.tma_load`s.

    Those tell `signal[index]` to expect their bytes. The caller arrives there, after the threads'
    `cp.async` and plain stores if they take part.
    """
    holder, loads = fetch.clone(), []
    body(holder).arguments[0].replace_all_uses_with(slot)
    for copy in walk(holder, tile.CopyOp):
        with before(copy):
            if attribute(copy, "via") == "threads":
                copy_by_points(copy.source, copy.target)
            else:
                shared = bool(fetch.multicast)
                load = tile.TmaLoadOp(copy.source, copy.target, signal, index, multicast=shared)
                inherit_choices(load, copy)
                loads.append(load)
        copy.erase()
    for loop in walk(holder, tile.ParallelOp):
        loop.attributes["layout"] = layout_attr(_widest_layout(loop))
        for store in walk(loop, tile.StoreOp):
            _start_only(store)
        erase_dead(loop)
    for op in ops(body(holder))[:-1]:
        op.move_before(holder)
    holder.erase()
    flatten_slices(slot)
    return loads


def copy_by_points(source: ir.Value, target: ir.Value, layout: Layout | None = None) -> None:
    """Emits a copy as a `tile.parallel`."""
    block = body(empty_parallel(shape_of(source), layout=layout))
    with ir.InsertionPoint(block):
        indices = list(block.arguments)
        tile.store(tile.load(source, indices), target, indices)
        tile.yield_([])


def _widest_layout(loop: tile.ParallelOp) -> Layout:
    """Each thread gets 16 bytes of the narrowest buffer in a row."""
    shape = tuple(loop.shape)
    run = VECTOR_BYTES // min(element_bytes(op.buffer) for op in walk(loop, tile.StoreOp))
    return blocked(shape, threads_of(loop).count, run).without_copies(shape)


def _start_only(store: tile.StoreOp) -> None:
    """Makes the store of a loaded element, or else of zero, asynchronous."""
    load, mask = definer(store.value), None
    if isinstance(load, arith.SelectOp) and is_zero(load.false_value):
        mask, load = load.condition, definer(load.true_value)
    if not isinstance(load, tile.LoadOp) or space_of(load.buffer) != "global":
        return
    if mask is None or global_facts(window_of(load.buffer).base).fill is None:
        with before(store):
            tile.async_move(load.buffer, load.indices, store.buffer, store.indices, mask=mask)
        store.erase()


def is_zero(value: ir.Value) -> bool:
    """Whether all its bits are."""
    return str(constant_of(value)) in ("0", "0.0", "False")
