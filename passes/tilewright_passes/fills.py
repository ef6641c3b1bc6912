"""Starts the fill of a fetch, without waiting for it."""

from __future__ import annotations

import math

import numpy as np
from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant, empty_parallel
from tilewright_ir.layout import Digit, Layout, blocked
from tilewright_ir.targets import VECTOR_BYTES, WARP_THREADS
from tilewright_ir.types import element_bytes, layout_attr, shape_of, space_of

from .analysis.affine import Bounds
from .analysis.buffers import global_facts, window_of
from .analysis.fetches import counters_of
from .analysis.loads import moves_along
from .analysis.structure import (
    Op,
    attribute,
    blocks,
    body,
    constant_of,
    definer,
    ops,
    static_range,
    threads_of,
    users,
    walk,
)
from .analysis.tables import Tables
from .edit import (
    before,
    clone_body,
    erase_dead,
    flatten_slices,
    inherit_choices,
    set_attribute,
)
from .nests import collapsed, only_inner_loop

_LINE_BYTES = 128


def start_fill(fetch: tile.FetchOp, slot: ir.Value, signal: ir.Value, index: ir.Value) -> list[Op]:
    """Emits the start of its fill for the present threads, and returns the `tile.tma_load`s.

    Those tell `signal[index]` to expect their bytes. The caller arrives there, after the threads'
    `cp.async` and plain stores if they take part.
    """
    holder, loads = fetch.clone(), []
    body(holder).arguments[0].replace_all_uses_with(slot)
    for copy in walk(holder, tile.CopyOp):
        if attribute(copy, "via") == "threads":
            with before(copy):
                copy_by_points(copy.source, copy.target)
            copy.erase()
    for loop in reversed(walk(holder, scf.ForOp)):
        _share_out(loop)
    for copy in walk(holder, tile.CopyOp):
        with before(copy):
            shared = bool(fetch.multicast)
            loads.append(tile.TmaLoadOp(copy.source, copy.target, signal, index, multicast=shared))
        inherit_choices(loads[-1], copy)
        copy.erase()
    for loop in walk(holder, tile.ParallelOp):
        loop.attributes["layout"] = layout_attr(_widest_layout(loop))
        for store in walk(loop, tile.StoreOp):
            _start_only(store)
        erase_dead(loop)
    if evict := attribute(fetch, "evict"):
        for op in walk(holder, tile.TmaLoadOp | tile.AsyncMoveOp):
            set_attribute(op, "evict", attribute(op, "evict", evict))
    # TMA loads that stand together share their overhead.
    for op in sorted(ops(body(holder))[:-1], key=lambda op: isinstance(op, tile.TmaLoadOp)):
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


def _share_out(loop: scf.ForOp) -> None:
    """The parts of a fill are apart, so threads take all at once, and lanes their indices."""
    inner, trips = only_inner_loop(loop), static_range(loop)
    if isinstance(inner, tile.ParallelOp):
        collapsed(loop, inner)
    elif walk(loop, tile.CopyOp) and trips and len(trips) <= WARP_THREADS:
        with before(loop):
            for trip in trips:
                clone_body(loop.body, {loop.induction_variable: constant(trip, loop.step.type)})
        loop.erase()


def _widest_layout(loop: tile.ParallelOp) -> Layout:
    """Threads take 16 bytes each along the rows of the tensor, even if that leaves some idle.

    They spread over one cache line of a row and no further, so that each has few rows to find.
    """
    shape, counters, bounds = tuple(loop.shape), counters_of(loop), Bounds()
    accesses = [*walk(loop, tile.StoreOp), *walk(loop, tile.LoadOp)]
    along = (moves_along(op, loop, bounds) for op in reversed(accesses))
    inner = next((counters.index(each) for each in along if each is not None), len(shape) - 1)
    steps = _steps(accesses[0], loop)
    order = tuple(sorted(range(len(shape)), key=lambda dim: (dim != inner, steps[dim], -dim)))
    run, threads = VECTOR_BYTES // element_bytes(accesses[0].buffer), threads_of(loop).count
    vectors = max(math.prod(shape) // run, 1)
    busy = max(count for count in range(1, min(vectors, threads) + 1) if threads % count == 0)
    line, part, further = run * _LINE_BYTES // VECTOR_BYTES, list(shape), []
    if shape and shape[inner] % line == 0 and vectors * line >= busy * shape[inner]:
        part[inner], further = line, [Digit(shape[inner] // line, inner, line)]
    spread = blocked(tuple(part), busy, run, order)
    first, *others = spread.register_digits or [Digit(1)]
    idle = Digit(threads // busy)
    layout = Layout.of([first, *further, *others], [*spread.thread_digits, idle])
    return layout.without_copies(shape) if shape else layout


def _steps(store: tile.StoreOp, loop: tile.ParallelOp) -> list[float]:
    """How far apart neighbouring points store along each dimension, as far as the indices tell."""
    tables, numbers = Tables(loop), np.zeros(tuple(loop.shape), np.int64)
    for index, size in zip(store.indices, shape_of(store.buffer), strict=True):
        numbers = numbers * size + tables.spread(index).table
    firsts = (np.diff(numbers, axis=dim).flat[:1].sum() for dim in range(numbers.ndim))
    return [abs(int(step)) or math.inf for step in firsts]


def _start_only(store: tile.StoreOp) -> None:
    """Makes the store of a loaded element, or else of zero, asynchronous."""
    source, mask = definer(store.value), None
    if isinstance(source, scf.IfOp) and len(source.results) == len(users(store.value)) == 1:
        if not walk(source, tile.StoreOp | tile.AsyncMoveOp):
            for each in _in_each_branch(store, source):
                _start_only(each)
        return
    if isinstance(source, arith.SelectOp) and _is_zero(source.false_value):
        mask, source = source.condition, definer(source.true_value)
    if not isinstance(source, tile.LoadOp) or space_of(source.buffer) != "global":
        return
    if mask is None or global_facts(window_of(source.buffer).base).fill is None:
        with before(store):
            tile.async_move(source.buffer, source.indices, store.buffer, store.indices, mask=mask)
        store.erase()


def _in_each_branch(store: tile.StoreOp, branch: scf.IfOp) -> list[Op]:
    """Replaces the store of a branch's result by one on each side."""
    stores = []
    with before(store):
        sunk = scf.IfOp(branch.condition, has_else=True)
        for old, new in zip(blocks(branch), blocks(sunk), strict=True):
            with ir.InsertionPoint(new):
                stores.append(tile.StoreOp(*clone_body(old, {}), store.buffer, store.indices))
                scf.YieldOp([])
    store.erase()
    return stores


def _is_zero(value: ir.Value) -> bool:
    """Whether all its bits are."""
    number = constant_of(value)
    return number == 0 and math.copysign(1, number) > 0
