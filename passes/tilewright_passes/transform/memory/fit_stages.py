"""Gives pipelined loops fewer stages where shared memory has no room for all."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import BLOCKS_PER_SM, STAGES
from tilewright_ir.diagnostics import remark
from tilewright_ir.targets import RESERVED_SHARED_BYTES
from tilewright_ir.tensor_layout import COLUMNS, allocation_columns
from tilewright_ir.types import buffer_type, element_of, shape_of

from ...analysis.buffers import label_of, swizzle_of
from ...analysis.lifetimes import scope_of
from ...analysis.pool import Pool, blocks_per_sm
from ...analysis.registers import launch_registers, peak_registers
from ...analysis.rings import DOUBLE, Rings, Stages
from ...analysis.structure import (
    attribute,
    body,
    ops,
    origin,
    target_of,
    users,
    walk,
)
from ...analysis.tcgen05 import is_tcgen05
from ...analysis.tensor_memory import tensor_layout
from ...base import KernelPass
from ...edit import replace, set_attribute, set_slots

_MOST_STAGES = 64
"""More hide no more latency, and each may cost a copy of the loop's loads."""
_SPARE_BYTES = 256
"""For the barriers of turns, and of the copies of a statement that peeling a loop makes."""


class FitStages(KernelPass):
    """Shortens rings, and lowers `tile.stages`, until the kernel's plan of shared memory fits.

        %ring = tile.alloc : 9x8192xf64               %ring = tile.alloc : 3x8192xf64
        scf.for { tile.fetch %ring } {stages = 9} ->  scf.for { tile.fetch %ring } {stages = 3}

    Fetches outside pipelined loops give way first, and then the deepest loop loses a stage. Once
    none has more than two, later loops give way to earlier ones. With no stage left, a loop loads
    in order, into plain buffers. A kernel that asks for several blocks on an SM gets their share of
    the memory, if that is enough to fit them.
    """

    name = "tile-fit-stages"

    def apply(self, kernel: tile.KernelOp) -> None:
        if not (fetches := walk(kernel, tile.FetchOp)):
            return
        fit, room = Rings(kernel, fetches), target_of(kernel).shared_bytes
        start = {key: min(asked, _MOST_STAGES) for key, asked in fit.asked.items()}
        stages, needed = _within(fit, start, room), fit.plan(start).size_bytes
        limit = f"and can have {room}"
        if (blocks := attribute(kernel, BLOCKS_PER_SM, 1)) > 1:
            share = (room + RESERVED_SHARED_BYTES) // blocks - RESERVED_SHARED_BYTES
            fewer = _within(fit, stages, share)
            if fewer != stages and _is_enough(kernel, blocks, fit.plan(fewer)):
                stages, limit = fewer, f"and each of {blocks} blocks on an SM can have {share}"
        for key, loop in fit.loops.items():
            if stages[key] < fit.asked[key]:
                reason = f"the kernel would need {needed} bytes of shared memory, {limit}"
                if stages[key] == _MOST_STAGES:
                    reason = "more would hide no more latency"
                text = f"the loop gets {stages[key] or 'none'} of its {fit.asked[key]} stages"
                cost = _share_lost(stages[key]) - _share_lost(fit.asked[key])
                text, help = f"{text}, because {reason}", "use smaller tiles, or ask for fewer"
                remark(loop, "pipeline", text, taken=False, help=help, cost=cost)
                set_attribute(loop, STAGES, stages[key])
        for ring, slots in fit.slots(stages).items():
            if slots:
                _resize(ring, slots)
            else:
                _load_in_order(ring)


def _within(rings: Rings, stages: Stages, room: int) -> Stages:
    """As many of these stages as fit."""
    stages = dict(stages)
    while left := [key for key in reversed(stages) if stages[key]]:
        pool = rings.plan(stages)
        fits = pool.size_bytes + (_SPARE_BYTES if pool.barrier_bytes else 0) <= room
        waits = any(rings.fillers[ring.buffer] == {None} for ring, _ in pool.takeovers)
        if stages[None] and (waits or not fits):
            stages[None] = 0
        elif fits:
            break
        else:
            stages[max(left, key=lambda key: max(stages[key], DOUBLE))] -= 1
    return stages


def _is_enough(kernel: tile.KernelOp, blocks: int, pool: Pool) -> bool:
    """Threads, registers or tensor memory may still keep the blocks from sharing an SM."""
    gemms = filter(is_tcgen05, walk(kernel, tile.GemmOp))
    columns = max((allocation_columns(tensor_layout(op.result).columns) for op in gemms), default=0)
    has_registers = peak_registers(kernel) <= launch_registers(kernel.threads.value, blocks)
    return blocks_per_sm(kernel, pool) >= blocks and blocks * columns <= COLUMNS and has_registers


def _share_lost(stages: int) -> float:
    """A rough share of a loop's speed: each further stage halves what waiting for loads costs."""
    return 0.5 ** max(stages, 1)


def _resize(ring: ir.Value, slots: int) -> None:
    set_slots(ring, slots)
    count = f"{slots} slots" if slots > 1 else "one slot"
    for fetch in reversed(users(ring, tile.FetchOp)):
        remark(fetch, "pipeline", f"`{label_of(ring)}` is fetched ahead, into a ring of {count}")


def _load_in_order(ring: ir.Value) -> None:
    """Each fetch's statements take its place, and fill a plain buffer."""
    kind = buffer_type("shared", shape_of(ring)[1:], element_of(ring))
    with ir.InsertionPoint(scope_of([ring], ahead=False)[0]), origin(ring).location:
        buffer = tile.alloc(kind, label_of(ring), swizzle=swizzle_of(ring) or 0)
    for op in users(ring):
        if isinstance(op, tile.FetchOp):
            body(op).arguments[0].replace_all_uses_with(buffer)
            for statement in ops(body(op))[:-1]:
                statement.move_before(op)
        replace(op, [buffer] if op.results else [])
    origin(ring).erase()
