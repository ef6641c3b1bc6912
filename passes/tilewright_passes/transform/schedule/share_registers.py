"""Moves registers from the author's roles that only load to those that hold tiles."""

from __future__ import annotations

from itertools import dropwhile, pairwise

from tilewright_ir import tile
from tilewright_ir.attributes import BLOCKS_PER_SM
from tilewright_ir.diagnostics import remark
from tilewright_ir.targets import MAX_THREAD_REGISTERS, WARPGROUP_THREADS, in_register_grains
from tilewright_ir.types import is_tile, space_of

from ...analysis.effects import ELEMENT_OPS, is_collective, is_effect_free
from ...analysis.fetches import inputs_of
from ...analysis.pool import MAX_PLANNED_BLOCKS, blocks_by_grid, blocks_by_memory, placed_pool
from ...analysis.registers import launch_registers, least_at_launch, peak_registers, tile_registers
from ...analysis.resources import COPYING_PRODUCER, TMA_PRODUCER
from ...analysis.structure import (
    Op,
    Threads,
    attribute,
    body,
    enclosing,
    is_disabled,
    ops,
    target_of,
    threads_inside,
    walk,
)
from ...base import KernelPass
from ...edit import ValueMap, at_end, clone, drop, in_role, set_attribute

_OF_THE_BLOCK = tile.AllocOp | tile.AllocBarriersOp | tile.ChannelOp
_OF_EACH_THREAD = tile.LoadOp | tile.StoreWaitOp | tile.AsyncWaitOp | tile.ProxyFenceOp


class ShareRegisters(KernelPass):
    """Gives each warpgroup only the registers that its roles need, where that gets more blocks onto
    an SM or keeps another from spilling.

    The author's roles must be whole warpgroups, with only scalars and control flow around them.
    Each range then gets its own copy of that, since no code that they share may hold a tile.

        scf.for {                         tile.role 0 to 128 {
          tile.role 128 to 256 { load }     tile.set_registers 216; scf.for { multiply } }
          tile.role 0 to 128 {       ->   tile.role 128 to 256 {
            multiply } }                    tile.set_registers 40; scf.for { load } }
    """

    name = "tile-share-registers"

    def apply(self, kernel: tile.KernelOp) -> None:
        if not target_of(kernel).has_tma or is_disabled(kernel, "specialize"):
            return
        statements = list(dropwhile(lambda op: not walk(op, tile.RoleOp), ops(body(kernel))))
        if not (ranges := _ranges(kernel, statements)):
            return
        needs = {threads: _need(roles) for threads, roles in ranges.items()}
        light = {threads: need for threads, need in needs.items() if need is not None}
        if not 0 < len(light) < len(ranges) or (plan := _plan(kernel, light)) is None:
            return
        blocks, registers = plan
        kept = [inner for op in statements for inner in walk(op) if _stays(inner)]
        statements = [op for op in statements if not _stays(op)]
        for op in kept:
            op.move_before(statements[0])
        for threads in ranges:
            with at_end(kernel), in_role(threads.first, threads.last) as block:
                tile.set_registers(light.get(threads, registers), increase=threads not in light)
                copies: ValueMap = {}
                for op in statements:
                    clone(op, copies)
            for role in reversed(walk(block.owner, tile.RoleOp)[1:]):
                if not threads.holds(threads_inside(role)):
                    drop(role)
        for op in reversed(statements):
            drop(op)
        set_attribute(kernel, BLOCKS_PER_SM, blocks)
        count = f"{blocks} blocks" if blocks > 1 else "one block"
        text = f"with {count} on an SM, the roles that hold tiles can have {registers} registers"
        remark(kernel, "registers", f"{text}, as the others give up theirs")


def _stays(op: Op) -> bool:
    return isinstance(op, _OF_THE_BLOCK) and space_of(op.result) != "local"


def _ranges(kernel: tile.KernelOp, statements: list[Op]) -> dict[Threads, list[Op]]:
    """The outermost roles of each, if they divide the block and all work is in them."""
    found: dict[Threads, list[Op]] = {}
    if not statements or walk(kernel, tile.SetRegistersOp | tile.TensorViewOp):
        return {}
    if any(map(tile_registers, inputs_of(*statements))):
        return {}
    for op in (inner for statement in statements for inner in walk(statement)):
        if enclosing(op, tile.RoleOp) is not None:
            continue
        if isinstance(op, tile.RoleOp):
            if not all(map(is_tile, op.results)):
                return {}
            found.setdefault(threads_inside(op), []).append(op)
        elif not _may_be_copied(op):
            return {}
    ends = sorted((threads.first, threads.last) for threads in found)
    is_divided = all(a[1] == b[0] for a, b in pairwise([(0, 0), *ends, (kernel.threads.value, 0)]))
    return found if is_divided and all(t.in_units_of(WARPGROUP_THREADS) for t in found) else {}


def _may_be_copied(op: Op) -> bool:
    """Whether it does the same in each range alone as in all of them together."""
    if isinstance(op, _OF_THE_BLOCK | _OF_EACH_THREAD) or op.operation.name.startswith("scf."):
        return True
    return not op.regions and is_effect_free(op) and not is_collective(op)


def _need(roles: list[Op]) -> int | None:
    """The registers of a range that holds no tile or array."""
    inner = [op for role in roles for op in walk(role)]
    values = [value for op in inner for value in (*op.operands, *op.results)]
    if any(is_tile(value) or space_of(value) == "local" for value in values):
        return None
    moves = (*ELEMENT_OPS, tile.ParallelOp, tile.AsyncCopyOp, tile.PtxOp)
    return COPYING_PRODUCER if any(isinstance(op, moves) for op in inner) else TMA_PRODUCER


def _plan(kernel: tile.KernelOp, light: dict[Threads, int]) -> tuple[int, int] | None:
    """The blocks on an SM and the registers of the other threads, if that is a gain."""
    threads, needed = kernel.threads.value, peak_registers(kernel)
    fitting = blocks_by_memory(kernel, placed_pool(kernel))
    most = min(fitting, blocks_by_grid(kernel), MAX_PLANNED_BLOCKS)
    least = attribute(kernel, BLOCKS_PER_SM, 1)
    for blocks in range(max(most, least), least - 1, -1):
        start = in_register_grains(launch_registers(threads, blocks))
        if start >= needed:
            return None
        spare = start * threads - sum(each.count * need for each, need in light.items())
        share = spare // (threads - sum(each.count for each in light))
        registers = in_register_grains(min(share, MAX_THREAD_REGISTERS))
        can_start = least_at_launch(kernel) <= start < registers and start > max(light.values())
        if can_start and (registers >= needed or blocks == least):
            return blocks, registers
    return None
