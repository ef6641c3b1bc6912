"""Turns loads that are written for each thread into parallel loops over the threads."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.builders import constant, empty_parallel
from tilewright_ir.types import space_of

from ...analysis.buffers import label_of
from ...analysis.coverage import is_written_once
from ...analysis.effects import accesses
from ...analysis.fetches import counters_of, inputs_of
from ...analysis.loads import Loads, Obstacle, filled_by
from ...analysis.sources import is_scalar
from ...analysis.structure import (
    Op,
    ancestors,
    body,
    definer,
    enclosing,
    identity,
    is_disabled,
    kernel_of,
    threads_of,
    walk,
)
from ...analysis.uniformity import Uniformity
from ...edit import before, clone
from ...rewrites import recomputed

_COST_IN_ORDER = 0.5


def share_thread_loads(loop: Op, loads: Loads) -> None:
    """For the statements of a pipelined loop that store loaded elements to shared memory."""
    statements: dict[int, Op] = {}
    for store in walk(loop, tile.StoreOp):
        load = definer(store.value)
        is_load = isinstance(load, tile.LoadOp) and space_of(load.buffer) == "global"
        if (
            is_load
            and space_of(store.buffer) == "shared"
            and enclosing(store, tile.ParallelOp) is None
        ):
            whole = store
            for outer in ancestors(store):
                if outer == loop or outer.results or not all(map(_only_moves, walk(outer))):
                    break
                whole = outer
            statements[identity(whole)] = whole
    for statement in statements.values():
        name = label_of(accesses(statement, "shared")[0].buffer)
        uniformity, threads = Uniformity(kernel_of(loop)), threads_of(statement)
        varies = any(uniformity.varies(value, threads) for value in inputs_of(statement))
        if varies and not _share(statement, uniformity, loads):
            reason = "each thread stores elements of its own choice"
            Obstacle(reason, "use T.copy or T.Parallel").report(statement, name, _COST_IN_ORDER)


def _only_moves(op: Op) -> bool:
    return is_scalar(op) or (isinstance(op, tile.StoreOp) and space_of(op.buffer) == "shared")


def _share(statement: Op, uniformity: Uniformity, loads: Loads) -> bool:
    threads, inputs = threads_of(statement), inputs_of(statement)
    # An author who places the barriers knows which thread has stored what.
    if is_disabled(statement, "barriers") or uniformity.divergent_control(statement, threads):
        return False
    with before(statement):
        shared = empty_parallel([threads.count])
    with ir.InsertionPoint(body(shared)), statement.location:
        thread = arith.addi(counters_of(shared)[0], constant(threads.first))

        def given(value: ir.Value) -> ir.Value | None:
            if isinstance(value.owner, tile.ThreadIdOp):
                return thread
            return None if uniformity.varies(value, threads) else value

        if (found := recomputed(inputs, given)) is not None:
            clone(statement, dict(zip(inputs, found, strict=True)))
        tile.yield_([])
    buffer = filled_by(shared)
    is_fill = (
        buffer is not None
        and loads.by_hand.manager_of(buffer) is None
        and not any(loads.why_unsteady(a.op, a.root) for a in accesses(shared, "global"))
        and is_written_once([shared], buffer)
    )
    (statement if is_fill else shared).erase()
    return is_fill
