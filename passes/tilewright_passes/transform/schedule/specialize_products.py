"""Splits a kernel into the author's threads, a producer, and a warp that issues its products."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mlir import ir
from mlir.dialects import arith, nvvm

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import shape_of

from ...analysis.buffers import root_of
from ...analysis.fetches import by_threads as fills_by_threads
from ...analysis.issuer import ISSUER, READERS
from ...analysis.registers import launch_registers, peak_registers, plan_budget
from ...analysis.slices import backward_slice
from ...analysis.structure import (
    Op,
    attribute,
    body,
    definer,
    identity,
    kernel_of,
    ops,
    origin,
    terminator,
    walk,
)
from ...analysis.tcgen05 import PAIR
from ...base import KernelPass
from ...edit import (
    at_start,
    before,
    erase_dead,
    in_role,
    move_to_end,
    new_barriers,
    set_attribute,
    when,
)
from .specialize import Ring, allocate_rings, consume, enclose, explain_budget, keep_only, produce

Rings = dict[ir.Value, Ring]


@dataclass(frozen=True)
class SpecializeProducts(KernelPass):
    """Does what `tile-specialize` does, and moves the ops marked `tile.issuer` to one more warp.

    It needs the counters of `tile-schedule-products` as SSA values. The issuer waits for the slots
    that its products read, and the tensor cores free them. The author's threads leave a ring alone
    unless they use it too. In a pair, the even block's issuer works for both.
    """

    name = "tile-specialize-products"

    def apply(self, kernel: tile.KernelOp) -> None:
        if not any(ISSUER in op.attributes for op in walk(kernel)):
            return
        fetches, threads = walk(kernel, tile.FetchOp), kernel.threads.value
        pair = any(op.pair for op in walk(kernel, tile.TensorMmaOp))
        sharers = attribute(kernel, "tile.blocks_per_sm", 1)
        by_threads = any(map(fills_by_threads, fetches))
        budget = plan_budget(kernel, peak_registers(kernel), sharers, by_threads)
        end = threads + max(budget.producer_threads, 2 * WARP_THREADS)
        first = end - WARP_THREADS if by_threads else threads + WARP_THREADS
        budget = replace(budget, producer_threads=first - threads)
        if budget.producer is None:
            budget = replace(budget, consumer=launch_registers(end, sharers))
        explain_budget(kernel, budget, sharers)
        remark(kernel, "roles", f"threads {first} to {first + WARP_THREADS - 1} issue the products")
        rings = allocate_rings(kernel, fetches, budget)
        issued = {b: ring for b, ring in rings.items() if READERS in origin(b).attributes}
        for ring in issued.values():
            _count_arrivals(kernel, ring, pair)
        set_attribute(kernel, "threads", end)

        consumer = enclose(kernel, threads)
        with ir.InsertionPoint(body(kernel)), in_role(threads, end):
            if budget.producer is not None:
                tile.set_registers(budget.producer)
            producer = _copy(consumer, threads, first)
            issuer = _copy(consumer, first, first + WARP_THREADS)
        produce(producer, rings, by_threads)
        for load in walk(producer, tile.TmaLoadOp) if pair else ():
            if root_of(load.target) in issued:
                set_attribute(load, "pair")
        _issue(issuer, issued, pair)
        _compute(consumer, rings)
        if budget.producer is not None:
            with at_start(consumer):
                tile.set_registers(budget.consumer, increase=True)
        for buffer in issued:
            del origin(buffer).attributes[READERS]


def _copy(role: Op, first: int, last: int) -> Op:
    copy = role.clone()
    set_attribute(copy, "first", first)
    set_attribute(copy, "last", last)
    return copy


def _is_issuers_alone(buffer: ir.Value) -> bool:
    return bool(attribute(definer(buffer), READERS) == "issuer")


def _count_arrivals(kernel: tile.KernelOp, ring: Ring, pair: bool) -> None:
    def expect(barriers: ir.Value, count: int) -> None:
        counts = [count] * shape_of(ring.buffer)[0]
        origin(barriers).attributes["arrivals"] = ir.DenseI64ArrayAttr.get(counts)

    warps = 0 if _is_issuers_alone(ring.buffer) else kernel.threads.value // WARP_THREADS
    expect(ring.empty, (1 + warps) * (attribute(kernel, "tile.cluster") if ring.multicast else 1))
    if pair:
        expect(ring.full, PAIR)


def _drop_ring_ops(role: Op, kept: Rings) -> None:
    erase_dead(role)
    for op in walk(role, tile.FetchOp | tile.ReleaseOp):
        if op.ring not in kept:
            op.erase()


def _compute(role: Op, rings: Rings) -> None:
    for op in walk(role):
        if ISSUER in op.attributes:
            op.erase()
    own = {buffer: ring for buffer, ring in rings.items() if not _is_issuers_alone(buffer)}
    _drop_ring_ops(role, own)
    consume(role, own)


def _issue(role: Op, rings: Rings, pair: bool) -> None:
    marked = [op for op in walk(role) if ISSUER in op.attributes]
    turns = [op for op in walk(role, tile.FetchOp | tile.ReleaseOp) if op.ring in rings]
    own = [*marked, *turns, *walk(role, nvvm.GriddepcontrolOp)]
    needed = backward_slice([value for op in own for value in op.operands], own)
    needed.ops.update((identity(op), op) for op in own)
    keep_only(role, needed)
    _drop_ring_ops(role, rings)
    consume(role, rings)
    for op in marked:
        del op.attributes[ISSUER]
    for op in walk(role, tile.ArriveOp):
        with before(op):
            tile.tensor_commit(op.barriers, op.index, everywhere=op.everywhere or pair, pair=pair)
        op.erase()
    with at_start(kernel_of(role)), role.location:
        drained = new_barriers("products done", 1, 1)
    with before(terminator(body(role))):
        # No arrival may still be on its way when the block's memory goes.
        tile.tensor_commit(drained, constant(0), pair=pair)
        tile.wait(drained, constant(0), constant(0))
    if pair:
        statements = ops(body(role))[:-1]
        with at_start(role):
            leads = arith.cmpi(arith.CmpIPredicate.eq, tile.cluster_rank(), constant(0))
            with when(leads) as block:
                move_to_end(statements, block)
