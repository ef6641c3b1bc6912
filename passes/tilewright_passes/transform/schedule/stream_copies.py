"""Lets the copies of pipelined loops run ahead."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.targets import MAX_BLOCK_THREADS, WARP_THREADS, WARPGROUP_THREADS
from tilewright_ir.types import buffer_type, element_of, shape_of

from ...analysis.buffers import RING, label_of, swizzle_of
from ...analysis.effects import accesses, scheduled_by_hand
from ...analysis.fetches import stages_of
from ...analysis.registers import launch_registers, least_at_launch, peak_registers, plan_budget
from ...analysis.streaming import Streams, fits_apart, loads_of, reach_of
from ...analysis.structure import (
    Op,
    attribute,
    enclosing,
    is_disabled,
    origin,
)
from ...base import KernelPass
from ...edit import after, at_start, before, erase_dead, same_view, set_attribute

_TOLERATED_SPILL = 16


@dataclass(frozen=True)
class StreamCopies(KernelPass):
    """Turns copies inside loops with `tile.stages` into a `tile.fetch` and a `tile.release`.

    It needs `via` on each copy. Each streamed buffer gets a ring of its own. A copy is streamed if
    it replaces a whole buffer that nothing reads from an earlier iteration, nothing writes its
    source, and a producer can work out where and when it runs. Once there is a producer, TMA loads
    outside such loops get a ring of one slot.
    """

    name = "tile-stream-copies"

    def apply(self, kernel: tile.KernelOp) -> None:
        loads = loads_of(kernel)
        pipelined = [copy for copy in loads if stages_of(copy)]
        if not pipelined:
            return
        by_threads = any(attribute(copy, "via") == "threads" for copy in pipelined)
        if reason := _why_no_producer(kernel, by_threads):
            remark(pipelined[0], "roles", f"there is no producer, because {reason}", taken=False)
            return
        streams = Streams(kernel)
        free = [c for c in loads if not enclosing(c, tile.RoleOp) and not streams.why_in_order(c)]
        chosen = [copy for copy in free if stages_of(copy)]
        # A ring holds its bytes from the start, so the others get one only if there is room.
        if chosen and fits_apart(kernel, _slots(chosen)):
            streamed = {copy.target for copy in chosen}
            chosen += [
                c for c in free if c.target not in streamed and attribute(c, "via") != "threads"
            ]
        rings = {
            buffer: new_ring(kernel, buffer, slots) for buffer, slots in _slots(chosen).items()
        }
        plans = [(copy, reach_of(copy)) for copy in chosen]
        for copy, reach in plans:
            _stream(copy, reach, rings[copy.target])
        erase_dead(kernel)


def _slots(copies: list[Op]) -> dict[ir.Value, int]:
    slots: dict[ir.Value, int] = {}
    for copy in copies:
        slots[copy.target] = max(slots.get(copy.target, 1), stages_of(copy))
    return slots


def _why_no_producer(kernel: tile.KernelOp, by_threads: bool) -> str | None:
    threads = kernel.threads.value
    if is_disabled(kernel, "specialize"):
        return "warp specialisation is turned off"
    if (manual := scheduled_by_hand(kernel)) is not None:
        return f"the kernel is scheduled by hand, as at {place(manual)}"
    if threads % WARP_THREADS or threads + WARPGROUP_THREADS > MAX_BLOCK_THREADS:
        return f"no producer warps can follow {threads} threads"
    needed = peak_registers(kernel)
    left = plan_budget(kernel, needed, 1, by_threads).consumer
    spills = left + _TOLERATED_SPILL < min(needed, launch_registers(threads, 1))
    if spills or left < least_at_launch(kernel):
        return f"a producer would leave {left} registers a thread, and about {needed} are needed"
    return None


def _stream(copy: tile.CopyOp, reach: list[Op], ring: ir.Value) -> None:
    buffer, slots = copy.target, shape_of(ring)[0]
    count = f"{slots} slots" if slots > 1 else "one slot"
    remark(copy, "pipeline", f"a producer fills `{label_of(buffer)}` ahead, in a ring of {count}")
    with before(copy):
        fetch = tile.FetchOp(buffer.type, ring)
    block = fetch.region.blocks.append(buffer.type)
    with ir.InsertionPoint(block), copy.location:
        copy.clone().operands[1] = block.arguments[0]
        tile.yield_([])
    last = redirect(reach, buffer, fetch.result)
    with after(fetch if last is None else last), copy.location:
        tile.release(ring)
    copy.erase()


def new_ring(kernel: tile.KernelOp, buffer: ir.Value, slots: int) -> ir.Value:
    ring = buffer_type("shared", (slots, *shape_of(buffer)), element_of(buffer))
    with at_start(kernel), origin(buffer).location:
        alloc = tile.AllocOp(ring, label_of(buffer), swizzle=swizzle_of(buffer) or 0)
    set_attribute(alloc, RING)
    return alloc.result


def redirect(statements: list[Op], buffer: ir.Value, slot: ir.Value) -> Op | None:
    """Makes the statements use `slot` for `buffer`, and returns the last one that does."""
    last = None
    for statement in statements:
        for access in (a for a in accesses(statement, "shared") if a.root == buffer):
            with before(access.op):
                view = same_view(access.buffer, slot)
            access.op.operation.replace_uses_of_with(access.buffer, view)
            last = statement
    return last
