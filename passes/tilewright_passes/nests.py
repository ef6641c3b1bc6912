"""Joins serial loops to the parallel loop that they hold, or that holds them."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.attributes import VECTORIZED
from tilewright_ir.builders import empty_parallel
from tilewright_ir.types import integer

from .analysis.coverage import is_written_once
from .analysis.fetches import counters_of
from .analysis.loads import filled_by
from .analysis.sources import is_scalar
from .analysis.structure import Op, body, ops, static_range, walk
from .edit import before


def collapse_inner_loops(loop: tile.ParallelOp) -> None:
    """Shares out the trips of the loops within one that only fills a buffer, too."""
    buffer = filled_by(loop)
    if buffer is None or loop.layout is not None or not walk(loop, scf.ForOp):
        return
    is_independent = is_written_once([loop], buffer)
    while (inner := only_inner_loop(loop)) is not None:
        if not is_independent and VECTORIZED not in inner.attributes:
            return
        loop = collapsed(loop, inner)


def only_inner_loop(loop: Op) -> Op | None:
    """The one statement of its body that is no scalar, if that is a loop of a fixed size."""
    statements = [op for op in ops(body(loop)) if not all(map(is_scalar, walk(op)))]
    is_nest = len(statements) == 1 and _shape(loop) and _shape(statements[0])
    return statements[0] if is_nest else None


def _shape(loop: Op) -> tuple[int, ...]:
    if isinstance(loop, tile.ParallelOp):
        return tuple(loop.shape)
    if not isinstance(loop, scf.ForOp) or loop.results or loop.step.type != integer(32):
        return ()
    return (len(trips),) if (trips := static_range(loop)) else ()


def collapsed(outer: Op, inner: Op) -> tile.ParallelOp:
    """Replaces both by one parallel loop. No trip may depend on another."""
    with before(outer):
        joined = empty_parallel(_shape(outer) + _shape(inner))
        with ir.InsertionPoint(body(joined)):
            end = tile.YieldOp([])
    counters = iter(counters_of(joined))
    for loop in (outer, inner):
        for own, counter in zip(body(loop).arguments, counters, strict=False):
            with before(end):
                own.replace_all_uses_with(_at_trip(loop, counter))
        for op in ops(body(loop))[:-1]:
            if op != inner:
                op.move_before(end)
    outer.erase()
    return joined


def _at_trip(loop: Op, trip: ir.Value) -> ir.Value:
    if isinstance(loop, tile.ParallelOp) or static_range(loop) == range(*_shape(loop)):
        return trip
    return arith.addi(arith.muli(trip, loop.step), loop.lowerBound)
