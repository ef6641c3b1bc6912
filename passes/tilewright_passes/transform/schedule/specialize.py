"""Splits a kernel with rings into the author's threads and a producer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith, nvvm

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import integer, shape_of, space_of

from ...analysis.buffers import label_of
from ...analysis.fetches import by_threads as fills_by_threads
from ...analysis.fetches import inputs_of, owes_proxy_fence
from ...analysis.pool import blocks_per_sm, placed_pool
from ...analysis.registers import Budget, peak_registers, plan_budget
from ...analysis.slices import Slice, backward_slice
from ...analysis.structure import (
    Op,
    attribute,
    blocks,
    body,
    identity,
    ops,
    terminator,
    walk,
)
from ...base import KernelPass
from ...edit import (
    at_start,
    before,
    flatten_slices,
    in_role,
    is_unused,
    move_to_end,
    new_barriers,
    replace,
    set_attribute,
    slot_of,
    variable,
)
from ...fills import start_fill


@dataclass(frozen=True)
class Ring:
    buffer: ir.Value
    full: ir.Value
    empty: ir.Value
    by_threads: bool
    multicast: bool
    fences: bool


@dataclass(frozen=True)
class Specialize(KernelPass):
    """Moves every `tile.fetch` to producer warps, which follow the author's threads.

    The producer runs the kernel's control flow with nothing else in it. Each slot has a `full` and
    an `empty` mbarrier, and each side counts its way round the ring, so no trip count is special.
    Registers move from the producer to the consumers where those need them. The counters are local
    buffers, for `tile-promote` to clean up.
    """

    name = "tile-specialize"

    def apply(self, kernel: tile.KernelOp) -> None:
        fetches = walk(kernel, tile.FetchOp)
        if not fetches:
            return
        threads, sharers = kernel.threads.value, max(blocks_per_sm(kernel, placed_pool(kernel)), 1)
        by_threads = any(map(fills_by_threads, fetches))
        budget = plan_budget(kernel, peak_registers(kernel), sharers, by_threads)
        explain_budget(kernel, budget, sharers)
        rings = allocate_rings(kernel, fetches, budget)
        set_attribute(kernel, "threads", threads + budget.producer_threads)
        set_attribute(kernel, "tile.blocks_per_sm", sharers)

        consumer = enclose(kernel, threads)
        with ir.InsertionPoint(body(kernel)):
            producer = consumer.clone()
        set_attribute(producer, "first", threads)
        set_attribute(producer, "last", threads + budget.producer_threads)
        produce(producer, rings, by_threads)
        consume(consumer, rings)
        if budget.producer is not None:
            with at_start(producer):
                tile.set_registers(budget.producer)
            with at_start(consumer):
                tile.set_registers(budget.consumer, increase=True)


def explain_budget(kernel: tile.KernelOp, budget: Budget, sharers: int) -> None:
    first = kernel.threads.value
    remark(kernel, "roles", f"threads {first} to {first + budget.producer_threads - 1} only copy")
    moved = "" if budget.producer is None else f", as the producer keeps {budget.producer}"
    blocks_text = f"{sharers} blocks" if sharers > 1 else "one block"
    text = f"with {blocks_text} on an SM, each thread can have {budget.consumer} registers{moved}"
    remark(kernel, "registers", text)


def allocate_rings(
    kernel: tile.KernelOp, fetches: list[Op], budget: Budget
) -> dict[ir.Value, Ring]:
    rings, warps = {}, kernel.threads.value // WARP_THREADS
    for buffer in dict.fromkeys(op.ring for op in fetches):
        own = [op for op in fetches if op.ring == buffer]
        by_threads = any(map(fills_by_threads, own))
        multicast = any(op.multicast for op in own)
        fillers = 2 * budget.producer_threads if by_threads else 1
        readers = warps * (attribute(kernel, "tile.cluster") if multicast else 1)
        name, slots = label_of(buffer), shape_of(buffer)[0]
        with at_start(kernel), own[0].location:
            full = new_barriers(f"{name} full", slots, fillers)
            empty = new_barriers(f"{name} empty", slots, readers)
        rings[buffer] = Ring(buffer, full, empty, by_threads, multicast, owes_proxy_fence(buffer))
    return rings


def enclose(kernel: tile.KernelOp, threads: int) -> Op:
    """Puts all but the block's own memory into a role."""
    statements = ops(body(kernel))
    with ir.InsertionPoint(body(kernel)), in_role(0, threads) as block:
        move_to_end(statements, block)
    for op in walk(block.owner, tile.AllocOp | tile.AllocBarriersOp):
        if space_of(op.result) != "local":
            op.move_before(block.owner)
    return block.owner


class _Cursor:
    """Counts the slots that one side of a ring has passed, modulo two laps."""

    def __init__(self, role: Op, ring: Ring) -> None:
        self._slots = shape_of(ring.buffer)[0]
        with at_start(role):
            self._count = variable("slot", integer(32))

    def advance(self) -> tuple[ir.Value, ir.Value]:
        """The present slot and the parity of its lap."""
        count, slots, order = tile.load(self._count, []), self._slots, arith.CmpIPredicate
        following = arith.addi(count, constant(1))
        if slots & (slots - 1) == 0:
            slot = arith.andi(count, constant(slots - 1))
            lap = arith.andi(arith.shrui(count, constant(slots.bit_length() - 1)), constant(1))
        else:
            second = arith.cmpi(order.uge, count, constant(slots))
            slot = arith.select(second, arith.subi(count, constant(slots)), count)
            lap = arith.extui(integer(32), second)
            wraps = arith.cmpi(order.eq, following, constant(2 * slots))
            following = arith.select(wraps, constant(0), following)
        tile.store(following, self._count, [])
        return slot, lap


def consume(role: Op, rings: dict[ir.Value, Ring]) -> None:
    taken = {buffer: _Cursor(role, ring) for buffer, ring in rings.items()}
    given = {buffer: _Cursor(role, ring) for buffer, ring in rings.items()}
    for op in walk(role, tile.FetchOp | tile.ReleaseOp):
        ring = rings[op.ring]
        with before(op):
            number, lap = (taken if isinstance(op, tile.FetchOp) else given)[op.ring].advance()
            if isinstance(op, tile.ReleaseOp):
                arrival = tile.ArriveOp(ring.empty, number, everywhere=ring.multicast)
                set_attribute(arrival, "once_per", "warp")
                op.erase()
                continue
            tile.wait(ring.full, number, lap)
            if ring.fences:
                tile.proxy_fence()
            slot = slot_of(op.ring, number)
        replace(op, [slot])
        flatten_slices(slot)


def produce(role: Op, rings: dict[ir.Value, Ring], by_threads: bool) -> None:
    fetches = walk(role, tile.FetchOp)
    launches = walk(role, nvvm.GriddepcontrolOp)
    needed = backward_slice(inputs_of(*fetches), [*fetches, *launches])
    needed.ops.update((identity(op), op) for op in launches)
    keep_only(role, needed)
    if not by_threads and role.last.value - role.first.value > WARP_THREADS:
        statements = ops(body(role))[:-1]
        with at_start(role), _first_warp(role) as block:
            move_to_end(statements, block)
        role = block.owner
    cursors = {buffer: _Cursor(role, ring) for buffer, ring in rings.items()}
    for op in fetches:
        ring = rings[op.ring]
        with before(op):
            number, lap = cursors[op.ring].advance()
            slot, free = slot_of(op.ring, number), arith.xori(lap, constant(1))
            if ring.by_threads:
                tile.wait(ring.empty, number, free)
                start_fill(op, slot, ring.full, number)
                tile.arrive(ring.full, number, after_copies=True)
                tile.arrive(ring.full, number)
            else:
                with _first_warp(role):
                    tile.wait(ring.empty, number, free)
                    load = start_fill(op, slot, ring.full, number)[-1]
                    set_attribute(load, "arrive")
        op.erase()
    with before(terminator(body(role))):
        for buffer in (buffer for buffer, ring in rings.items() if ring.multicast):
            _drain(role, rings[buffer], cursors[buffer])


def _drain(role: Op, ring: Ring, cursor: _Cursor) -> None:
    """Keeps the block alive until its partner has made its last arrival on the barriers here."""
    for _ in range(shape_of(ring.buffer)[0]):
        number, lap = cursor.advance()
        with _first_warp(role):
            tile.wait(ring.empty, number, arith.xori(lap, constant(1)))


@contextmanager
def _first_warp(role: Op) -> Iterator[ir.Block]:
    """A warp that waits but never fills could fall a lap behind, so the others stay out."""
    first = role.first.value
    if role.last.value - first == WARP_THREADS:
        yield body(role)
    else:
        with in_role(first, first + WARP_THREADS) as block:
            yield block


def keep_only(outer: Op, needed: Slice) -> None:
    for block in blocks(outer):
        for op in reversed(ops(block)[:-1]):
            if op in needed:
                keep_only(op, needed)
            elif not isinstance(op, tile.FetchOp):
                with before(op):
                    for result in op.results:
                        if not is_unused(result):
                            result.replace_all_uses_with(tile.undef(result.type))
                op.erase()
