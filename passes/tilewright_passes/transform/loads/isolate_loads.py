"""Gives each load of a pipelined loop a statement of its own, which reads only global memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import STAGES
from tilewright_ir.builders import constant, empty_parallel
from tilewright_ir.types import is_tile, shape_of, space_of

from ...analysis.buffers import root_of, views_of
from ...analysis.dependences import precedes
from ...analysis.effects import accesses, effects_within, own_accesses
from ...analysis.fetches import counters_of, inputs_of, pipelined_loop
from ...analysis.fragments import constant_position
from ...analysis.instructions import Effect
from ...analysis.loads import Loads, filled_by, loaders_in
from ...analysis.slices import backward_slice
from ...analysis.sources import is_scalar, sources_within, steering_within
from ...analysis.structure import (
    Op,
    ancestors,
    block_of,
    body,
    definer,
    is_defined_in,
    is_within,
    origin,
    parent,
    static_range,
    terminator,
    users,
    walk,
)
from ...base import KernelPass
from ...edit import ValueMap, at_start, before, erase_dead, is_unused, replace
from ...nests import collapse_inner_loops
from ...rewrites import recomputed
from .complete_masks import complete_mask
from .thread_loads import share_thread_loads


class IsolateLoads(KernelPass):
    """Rewrites the loads of loops with `tile.stages` so that any thread could make them.

    ```mlir
    tile.copy %order to %rows                tile.parallel (%i, %j) {
    tile.parallel (%i) {                       %r = tile.load %order[%i]
      %r = tile.load %rows[%i]          ->     %v = tile.load %x[%r, %j]
      scf.for %j {                             tile.store %v, %a[%i, %j] }
        %v = tile.load %x[%r, %j]
        tile.store %v, %a[%i, %j] } }
    ```

    Indices and conditions that pass through a fragment or buffer are read from their tensor again,
    or else before the loop.
    A tile that goes through registers, as in a converting copy, becomes one parallel loop, or stays
    in them if it is only the A of products. A load that is written for each thread becomes one too.
    Inner loops join theirs, and a loop that fills several buffers is split. A masked load also sets
    what it skips, if that is cleared or never set.
    """

    name = "tile-isolate-loads"

    def apply(self, kernel: tile.KernelOp) -> None:
        for mark in walk(kernel, tile.PipelinedOp):
            parent(mark).attributes[STAGES] = mark.stages
            replace(mark, [mark.condition])
        loops = [op for op in walk(kernel) if STAGES in op.attributes]
        if not loops:
            return
        loads = Loads(kernel)
        elements = _Elements(kernel, loads)
        for loop in (loop for loop in loops if pipelined_loop(loop) is None):
            share_thread_loads(loop, loads)
            for op in loaders_in(loop):
                _forward_steering(op, elements)
                _hoist_steering(op, loads)
            for op in loaders_in(loop):
                if isinstance(op, tile.ParallelOp):
                    _split(_without_inputs(op))
            for op in loaders_in(loop):
                complete_mask(op, loads)
            _fuse_writes(loop, elements)
        if elements.has_emitted:
            erase_dead(kernel)
            _erase_unread(elements.bypassed)


class _Elements:
    """Emits an element of a tile or buffer from the tensors that it came from, if it can.

    What it has emitted before it finds that it cannot is dead.
    """

    def __init__(self, kernel: tile.KernelOp, loads: Loads) -> None:
        self._kernel, self._loads = kernel, loads
        self.bypassed: set[ir.Value] = set()
        self.has_emitted = False

    def of_tile(self, value: ir.Value, index: Sequence[ir.Value], user: Op) -> ir.Value | None:
        op, self.has_emitted = definer(value), True
        if isinstance(op, tile.NameOp):
            return self.of_tile(op.value, index, user)
        if isinstance(op, tile.SplatOp):
            return op.value
        if isinstance(op, tile.ReadOp):
            return self.of_buffer(op.source, index, op, user)
        if not isinstance(op, tile.ParallelOp):
            return None
        maps, counters = [tuple(dims) for dims in op.maps], counters_of(op)
        along = dict(zip(maps[len(op.operands) + value.result_number], index, strict=True))
        point = [along[dim] if dim in along else constant(0) for dim in range(len(counters))]
        yielded = terminator(body(op)).operands[value.result_number]
        return self._again(yielded, op, dict(zip(counters, point, strict=True)), user)

    def of_input(self, argument: ir.Value, point: Sequence[ir.Value], user: Op) -> ir.Value | None:
        """What a parallel loop gets at a point from one of its tiles."""
        loop, number = origin(argument), argument.arg_number - len(point)
        index = [constant(0) if dim < 0 else point[dim] for dim in loop.maps[number]]
        return self.of_tile(loop.operands[number], index, user)

    def of_buffer(
        self, buffer: ir.Value, index: Sequence[ir.Value], reader: Op, user: Op
    ) -> ir.Value | None:
        self.has_emitted = True
        if space_of(buffer) == "global":
            return (
                None if self._loads.why_unsteady(user, buffer) else tile.load(buffer, list(index))
            )
        writer = self._only_writer(buffer)
        if writer is None or any(each.type != constant(0).type for each in index):
            return None
        loops = list(ancestors(writer))[: len(index)] if isinstance(writer, tile.StoreOp) else []
        loops = loops[:1] if loops and isinstance(loops[0], tile.ParallelOp) else loops
        whole = loops[-1] if loops else writer
        if not (is_within(reader, parent(whole)) or parent(whole) == self._kernel):
            return None
        if not precedes(whole, reader):
            return None
        self.bypassed.add(buffer)
        if isinstance(writer, tile.CopyOp):
            return self.of_buffer(writer.source, index, writer, user)
        if isinstance(writer, tile.WriteOp):
            return None if writer.accumulate else self.of_tile(writer.value, index, user)
        sizes = {counter: size for loop in loops for counter, size in _counted(loop).items()}
        covers = sizes == dict(zip(writer.indices, shape_of(buffer), strict=True))
        if not covers or len(sizes) != len(index) or not all(map(_counted, loops)):
            return None
        return self._again(writer.value, whole, dict(zip(writer.indices, index, strict=True)), user)

    def _only_writer(self, buffer: ir.Value) -> Op | None:
        uses = (op for view in views_of(root_of(buffer)) for op in users(view))
        writes = [access for op in uses for access in own_accesses(op) if access.writes]
        writes = [access for access in writes if access.root == buffer]
        if len(writes) != 1 or writes[0].buffer != buffer or not shape_of(buffer):
            return None
        is_plain = isinstance(writes[0].op, tile.CopyOp | tile.WriteOp | tile.StoreOp)
        return writes[0].op if is_plain and not self._loads.by_hand.manager_of(buffer) else None

    def _again(self, value: ir.Value, loop: Op, known: ValueMap, user: Op) -> ir.Value | None:
        steps, arguments = sources_within([value], loop)
        for op in (inner for step in steps for inner in walk(step)):
            reads = (access.buffer for access in own_accesses(op))
            if not is_scalar(op) or any(self._loads.why_unsteady(user, each) for each in reads):
                return None
        for argument in (each for each in arguments if each not in known):
            if not isinstance(loop, tile.ParallelOp) or origin(argument) != loop:
                return None
            point = [known[counter] for counter in counters_of(loop)]
            if (element := self.of_input(argument, point, user)) is None:
                return None
            known[argument] = element
        found = recomputed([value], lambda v: known.get(v) if is_defined_in(v, loop) else v)
        return found and found[0]


def _counted(loop: Op) -> dict[ir.Value, int]:
    """The counters of a loop that takes each value from zero up to a size, with those sizes."""
    if isinstance(loop, tile.ParallelOp):
        return dict(zip(counters_of(loop), loop.shape, strict=True))
    trips = static_range(loop) if isinstance(loop, scf.ForOp) else None
    return {loop.induction_variable: len(trips)} if trips and trips == range(len(trips)) else {}


def _fuse_writes(loop: Op, elements: _Elements) -> None:
    """A constant is written element by element too, where it stands in for a load."""
    loaded = {filled_by(op) for op in loaders_in(loop)}
    for write in walk(loop, tile.WriteOp):
        shape = shape_of(write.target)
        if space_of(write.target) != "shared" or write.accumulate or not shape:
            continue
        chain = _chain(write)
        if not chain or not (any(accesses(op) for op in chain) or root_of(write.target) in loaded):
            continue
        if any(isinstance(op, tile.ReadOp) for op in chain) and _bypass(write):
            continue
        with before(write):
            fused = empty_parallel(shape)
        with ir.InsertionPoint(body(fused)), write.location:
            index = counters_of(fused)
            if (element := elements.of_tile(write.value, index, write)) is not None:
                tile.store(element, write.target, index)
                write.erase()
            tile.yield_([])
        _forward_steering(fused, elements)


def _bypass(write: tile.WriteOp) -> bool:
    """Gives its tile to the products directly, if they alone use the buffer and can take it so.

    The tensor's own bytes can then be staged, and the threads need not meet.
    """
    buffer = write.target
    readers = [op for op in users(buffer) if op != write]
    if buffer != root_of(buffer) or not readers:
        return False
    for op in readers:
        if not isinstance(op, tile.GemmOp) or op.b == buffer or op.transpose_a:
            return False
        if block_of(op) != block_of(write) or not precedes(write, op):
            return False
    for op in readers:
        op.operands[0] = write.value
    write.erase()
    origin(buffer).erase()
    return True


def _chain(write: tile.WriteOp) -> list[Op]:
    """The ops that make its tile from tensors and constants, if they serve nothing else."""
    chain, values = [], [write.value]
    for value in values:
        op = origin(value)
        if not isinstance(op, tile.SplatOp):
            is_step = isinstance(op, tile.NameOp | tile.ParallelOp | tile.ReadOp)
            on_chip = any(space_of(access.buffer) != "global" for access in accesses(op))
            if not is_step or on_chip or block_of(op) != block_of(write):
                return []
            if len([user for user in users(value) if not isinstance(user, scf.YieldOp)]) > 1:
                return []
        chain.append(op)
        values += filter(is_tile, op.operands)
    return chain


def _forward_steering(loader: Op, elements: _Elements) -> None:
    """Only what serves a whole row or more is an index. The rest is data, best left on the chip."""
    steps, arguments = steering_within(loader)
    counters = counters_of(loader) if isinstance(loader, tile.ParallelOp) else []
    has_rows = bool(walk(loader, scf.ForOp))

    def is_index(dims: Sequence[int]) -> bool:
        return has_rows or math.prod(loader.shape[d] for d in dims) < math.prod(loader.shape)

    for argument in (each for each in arguments if origin(each) == loader and each not in counters):
        dims = [dim for dim in loader.maps[argument.arg_number - len(counters)] if dim >= 0]
        with at_start(loader):
            element = elements.of_input(argument, counters, loader) if is_index(dims) else None
        if element is not None:
            argument.replace_all_uses_with(element)
    reads = []
    for op in (op for step in steps for op in walk(step, tile.LoadOp)):
        used = sources_within(op.indices, loader)[1]
        reads += [op] if is_index([d for d, each in enumerate(counters) if each in used]) else []
    outside = [value for value in inputs_of(loader) if not is_tile(value)]
    reads += backward_slice(outside, [loader]).of_kind((tile.LoadOp, tile.ExtractOp))
    for op in dict.fromkeys(reads):
        with before(op):
            if isinstance(op, tile.ExtractOp):
                element = elements.of_tile(op.value, list(map(constant, op.position)), op)
            elif space_of(op.buffer) != "global":
                element = elements.of_buffer(op.buffer, list(op.indices), op, op)
            else:
                continue
        if element is not None:
            replace(op, [element])


def _hoist_steering(loader: Op, loads: Loads) -> None:
    """An index that stays on the chip is read before the loop, if that cannot change it."""
    loop = pipelined_loop(loader)
    assert loop is not None
    scalars = [value for value in inputs_of(loader) if not is_tile(value)]
    steering = [*steering_within(loader)[0], *backward_slice(scalars, [loader]).ops.values()]
    for op in steering:
        is_cell = isinstance(op, tile.LoadOp) and space_of(op.buffer) == "shared"
        if not (is_cell or isinstance(op, tile.ExtractOp)) or not is_within(op, loop):
            continue
        if any(is_defined_in(value, loop) for value in op.operands):
            continue
        if not is_cell or _holds_still(op, loop, loads):
            op.move_before(loop)


def _holds_still(load: Op, loop: Op, loads: Loads) -> bool:
    root = root_of(load.buffer)
    if constant_position(load) is None or loads.by_hand.manager_of(root) is not None:
        return False
    is_written = any(access.writes and access.root == root for access in accesses(loop))
    return not is_written and not effects_within(loop) & Effect.ACQUIRE


def _without_inputs(loop: tile.ParallelOp) -> Op:
    """The same loop, less its tiles if it uses none any more."""
    count = len(loop.shape)
    if loop.operands and not loop.results and all(map(is_unused, body(loop).arguments[count:])):
        for _ in loop.operands:
            body(loop).erase_argument(count)
        with before(loop):
            bare = tile.ParallelOp([], [], loop.shape, ir.ArrayAttr.get([]), layout=loop.layout)
        body(loop).append_to(bare.region)
        loop.erase()
        return bare
    return loop


def _split(loop: tile.ParallelOp) -> None:
    """Leaves one loop for each buffer that it stores to, if it does nothing else."""
    stores = [op for op in walk(loop, tile.StoreOp) if space_of(op.buffer) == "shared"]
    others = (op for op in walk(loop)[1:] if op not in stores)
    if loop.operands or loop.results or not all(map(is_scalar, others)):
        return
    for root in dict.fromkeys(root_of(op.buffer) for op in stores):
        with before(loop):
            part = loop.clone()
            for store in walk(part, tile.StoreOp):
                if root_of(store.buffer) != root:
                    store.erase()
            erase_dead(part)
            collapse_inner_loops(part)
    loop.erase()


def _erase_unread(buffers: set[ir.Value]) -> None:
    for buffer in buffers:
        found = [a for op in users(buffer) for a in own_accesses(op) if a.buffer == buffer]
        if len(found) == len(users(buffer)) == 1:
            found[0].op.erase()
            origin(buffer).erase()
