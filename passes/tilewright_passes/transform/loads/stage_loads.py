"""Sends through shared memory the loads that could not run ahead into registers."""

from __future__ import annotations

import math

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import BLOCKS_PER_SM, STAGES
from tilewright_ir.builders import empty_parallel
from tilewright_ir.diagnostics import remark
from tilewright_ir.targets import RESERVED_SHARED_BYTES, VECTOR_BYTES
from tilewright_ir.types import buffer_type, element_bytes, element_of, shape_of, space_of

from ...analysis.affine import Bounds
from ...analysis.buffers import label_of
from ...analysis.effects import accesses
from ...analysis.fetches import counters_of, inputs_of, pipelined_loop, stages_of
from ...analysis.loads import Loads, Obstacle, filled_by, loaders_in, moves_along
from ...analysis.sources import is_speculable, sources_within
from ...analysis.structure import (
    Op,
    attribute,
    body,
    enclosing,
    is_defined_in,
    target_of,
    threads_of,
    walk,
)
from ...base import KernelPass
from ...edit import before, erase_dead, replace, scratch
from ...records import record
from ...rewrites import recomputed

_BARRIER_ROOM_BYTES = 1024
_COST_IN_ORDER = 0.3
_ENOUGH_STAGES = 3
"""Further stages gain less than a load that waits costs."""


@record
class _Candidate:
    op: Op
    statement: Op
    tensor: ir.Value
    shape: tuple[int, ...]
    counters: list[ir.Value]
    """Those of its parallel loop that its position follows, the contiguous one last."""

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * element_bytes(self.tensor)


class StageLoads(KernelPass):
    """Gives a shared buffer to each tile that a pipelined loop loads straight into registers.

    ```mlir
    tile.parallel (%i, %j) {                 tile.parallel (%i, %j) { ... store to %stage[%i, %j] }
      %b = tile.load %bias[%r, %c]     ->    tile.parallel (%i, %j) {
      ... }                                    %b = tile.load %stage[%i, %j]
    ```

    That load can then be fetched. It pays where few warps are there to hide the latency, which is
    beside products or other fetches, if each thread has a whole vector to load and enough stages
    still fit. A load that only widens on its way to shared memory is staged too, since its bytes
    can then travel unchanged.
    """

    name = "tile-stage-loads"

    def apply(self, kernel: tile.KernelOp) -> None:
        loops = [op for op in walk(kernel) if STAGES in op.attributes]
        bounds = Bounds()
        found = [each for loop in loops for each in _candidates(loop, bounds)]
        if not found:
            return
        loads, room = Loads(kernel), _room_bytes(kernel, loops, found)
        for each in found:
            name, needed = label_of(each.tensor), each.size_bytes * _depth(each.op)
            obstacle = _why_not(each, loads)
            if obstacle is None and needed > room:
                reason = f"its stages would take {needed} bytes, and {max(room, 0)} are left"
                obstacle = Obstacle(reason, "use fewer stages or smaller tiles")
            if obstacle is None:
                remark(each.op, "pipeline", f"`{name}` goes through shared memory, to run ahead")
                _stage(each, name)
                room -= needed
            elif filled_by(each.statement) is None:
                obstacle.report(each.op, name, _COST_IN_ORDER)
        for loop in loops:
            erase_dead(loop)


def _candidates(loop: Op, bounds: Bounds) -> list[_Candidate]:
    found = []
    for op in walk(loop, tile.ReadOp | tile.LoadOp):
        tensor, statement = op.operands[0], enclosing(op, tile.ParallelOp)
        if space_of(tensor) != "global" or pipelined_loop(op) != loop or stages_of(op) < 2:
            continue
        if isinstance(op, tile.ReadOp):
            each = _Candidate(op, op, tensor, shape_of(tensor), [])
        elif statement is not None and not _is_plain_fill(statement, op):
            counters = _followed(op, statement, bounds)
            sizes = dict(zip(counters_of(statement), statement.shape, strict=True))
            each = _Candidate(op, statement, tensor, tuple(sizes[c] for c in counters), counters)
        else:
            continue
        if each.shape and each.size_bytes >= VECTOR_BYTES * threads_of(op).count:
            found.append(each)
    return found


def _is_plain_fill(loop: Op, load: Op) -> bool:
    """Whether it can be a fetch as it is, and would move no more bytes than a staged one."""
    buffer = filled_by(loop)
    return buffer is not None and element_bytes(buffer) <= element_bytes(load.buffer)


def _followed(load: Op, loop: Op, bounds: Bounds) -> list[ir.Value]:
    """Empty unless it reads runs of neighbours, at positions that the point alone decides."""
    counters = list(dict.fromkeys(c for i in load.indices for c in sources_within([i], loop)[1]))
    steps = sources_within(load.operands, loop)[0]
    if not set(counters) <= set(counters_of(loop)) or is_defined_in(load.buffer, loop):
        return []
    last = moves_along(load, loop, bounds)
    if last is None or not all(map(is_speculable, steps)):
        return []
    return [each for each in counters if each != last] + [last]


def _why_not(each: _Candidate, loads: Loads) -> Obstacle | None:
    loop = pipelined_loop(each.op)
    assert loop is not None
    if not walk(loop, tile.GemmOp) and not any(map(filled_by, loaders_in(loop))):
        reason = "a loop with no product can hide its latency with more warps"
        return Obstacle(reason, "copy it to shared memory first, if the grid is small")
    steps = [*sources_within(each.op.operands, each.statement)[0], each.op]
    outside = [value for value in inputs_of(*steps) if not is_defined_in(value, each.statement)]
    if not any(sources_within([value], loop)[1] for value in outside):
        return Obstacle("it reads the same in each iteration", "load it before the loop")
    return loads.why_not_early(steps, outside, [each.statement])


def _depth(load: Op) -> int:
    return min(stages_of(load), _ENOUGH_STAGES)


def _room_bytes(kernel: tile.KernelOp, loops: list[Op], found: list[_Candidate]) -> int:
    """What a block has left if no buffers share bytes, and each that is fetched has its stages."""
    staged = [each.statement for each in found]
    copies = {
        access.root: _depth(op)
        for loop in loops
        for op in loaders_in(loop)
        if filled_by(op) is not None and op not in staged
        for access in accesses(op, "shared")
    }
    buffers = [op.result for op in walk(kernel, tile.AllocOp) if space_of(op.result) == "shared"]
    used = sum(math.prod(shape_of(b)) * element_bytes(b) * copies.get(b, 1) for b in buffers)
    whole = target_of(kernel).shared_bytes + RESERVED_SHARED_BYTES
    share = whole // attribute(kernel, BLOCKS_PER_SM, 1) - RESERVED_SHARED_BYTES
    return int(share - used - _BARRIER_ROOM_BYTES)


def _stage(each: _Candidate, name: str) -> None:
    op, statement = each.op, each.statement
    with before(statement), op.location:
        stage = scratch(buffer_type("shared", each.shape, element_of(each.tensor)), name)
        if isinstance(op, tile.ReadOp):
            tile.copy(op.source, stage)
            op.operands[0] = stage
            return
        fill = empty_parallel(each.shape)
        known = dict(zip(each.counters, counters_of(fill), strict=True))
        with ir.InsertionPoint(body(fill)):
            loaded = recomputed(
                [op.result], lambda v: known.get(v) if is_defined_in(v, statement) else v
            )
            assert loaded is not None
            tile.store(loaded[0], stage, counters_of(fill))
            tile.yield_([])
    with before(op):
        replace(op, [tile.load(stage, each.counters)])
