"""Loops whose bounds differ by thread, though their number of trips does not."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.linear import Int

from ...analysis.affine import Bounds, build
from ...analysis.effects import is_collective
from ...analysis.structure import enclosing, int_of, threads_of, walk
from ...analysis.tables import Spread, Tables
from ...analysis.uniformity import Uniformity
from ...base import KernelPass
from ...edit import before
from ...rewrites import count_trips, recomputed


class EvenTrips(KernelPass):
    """Lets a loop such as `range(thread, 256, 128)` count trips, which all its threads share.

    It takes loops that hold collective ops, which may then stand there.

    Before:

        tile.kernel @k() threads(32) grid(1) {
          %t = tile.thread_id
          %c32 = arith.constant 32 : i32
          %c64 = arith.constant 64 : i32
          scf.for %i = %t to %c64 step %c32 : i32 { tile.sync }
        }

    After:

        %trips = arith.ceildivsi ..., %c32
        scf.for %trip = %zero to %trips step %one : i32 {
          %offset = arith.muli %trip, %c32
          %i = arith.addi %t, %offset
    """

    name = "tile-even-trips"

    def apply(self, kernel: tile.KernelOp) -> None:
        uniformity = Uniformity(kernel)
        for loop in walk(kernel, scf.ForOp):
            if enclosing(loop, tile.ParallelOp) or not any(map(is_collective, walk(loop))):
                continue
            if uniformity.splits(loop, threads_of(loop)) and _even_out(loop, uniformity):
                uniformity = Uniformity(kernel)


def _even_out(loop: scf.ForOp, uniformity: Uniformity) -> bool:
    threads, bounds, step = threads_of(loop), Bounds(), int_of(loop.step)
    kind = loop.step.type

    def is_shared(value: ir.Value) -> bool:
        return not uniformity.varies(value, threads)

    span, tables = (
        bounds.form(loop.upperBound) - bounds.form(loop.lowerBound),
        Tables(threads, is_shared),
    )
    terms = (tables.spread(value) * factor for value, factor in span.terms.items())
    spread = sum(terms, Spread.of(span.const))
    if step and spread.grain % step == 0:
        spread = Spread(-spread.table // step, spread.shared, spread.loose)
    if not (spread.is_uniform and is_shared(loop.step)):
        return False
    if any(value.type != kind for value in span.terms):
        span = Int.unknown(loop.upperBound) - Int.unknown(loop.lowerBound)

    def in_first_thread(value: ir.Value) -> ir.Value | None:
        if isinstance(value.owner, tile.ThreadIdOp):
            return constant(threads.first)
        return value if is_shared(value) else None

    with before(loop):
        firsts = recomputed(list(span.terms), in_first_thread)
        if firsts is None:
            return False
        length = build(span, kind, firsts)
        count_trips(loop, arith.ceildivsi(length, loop.step))
    return True
