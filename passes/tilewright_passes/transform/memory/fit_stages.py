"""Gives pipelined loops fewer stages where shared memory has no room for all."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.diagnostics import collect_remarks, remark
from tilewright_ir.targets import MBARRIER_BYTES, RESERVED_SHARED_BYTES

from ...analysis.buffers import shared_layout
from ...analysis.fetches import STAGES, pipelined_loop
from ...analysis.loads import filled_by, loaders_in
from ...analysis.pool import SHARED_BYTES, plan_pool
from ...analysis.registers import launch_registers, peak_registers
from ...analysis.structure import attribute, identity, ops, parent, target_of
from ...base import KernelPass, Step, run_steps
from ...edit import set_attribute
from ..loads.form_fetches import FormFetches
from .place_memory import OutOfSharedMemory, PlaceMemory

_BLOCKS = "tile.blocks_per_sm"
_MOST_STAGES = 64
"""More hide no more latency, and each may cost a copy of the loop's loads."""
_DOUBLE = 2
"""The fewest stages with which loads and work overlap."""


@dataclass
class _Pipeline:
    loop: scf.ForOp
    asked: int
    stages: int
    stage_bytes: int = 0
    """The most that one stage can take."""
    buffers: set[ir.Value] = field(default_factory=set)


@dataclass(frozen=True)
class FitStages(KernelPass):
    """Lowers `tile.stages`, if need be to zero, until the kernel fits in shared memory.

    It runs before copies get their rings. What a stage costs depends on the passes that follow, so
    a kernel that might not fit is put through them on trial. The deepest loop loses a stage first.
    Once none has more than two, later loops give way to earlier ones. A kernel that asks for
    several blocks on an SM gets their share of the memory, if that is enough to fit them.
    """

    name = "tile-fit-stages"

    trial: tuple[Step, ...] = field(default=(FormFetches(), PlaceMemory()), repr=False)

    def apply(self, kernel: tile.KernelOp) -> None:
        asked, room = _pipelines(kernel), target_of(kernel).shared_bytes
        pipelines, needed = self._fit(kernel, asked, room)
        limit = f"and can have {room}"
        if (blocks := attribute(kernel, _BLOCKS, 1)) > 1:
            share = (room + RESERVED_SHARED_BYTES) // blocks - RESERVED_SHARED_BYTES
            fewer, unshared = self._fit(kernel, pipelines, share)
            if unshared and self._is_enough(kernel, blocks, share):
                pipelines, needed = fewer, needed or unshared
                limit = f"and each of {blocks} blocks on an SM can have {share}"
        for each in pipelines:
            set_attribute(each.loop, STAGES, each.stages)
        for each in (each for each in pipelines if each.stages < each.asked):
            reason = f"the kernel would need {needed} bytes of shared memory, {limit}"
            if each.stages == _MOST_STAGES:
                reason = "more would hide no more latency"
            text = f"the loop gets {each.stages or 'none'} of its {each.asked} stages"
            remark(each.loop, "pipeline", f"{text}, because {reason}", taken=False)

    def _fit(
        self, kernel: tile.KernelOp, start: list[_Pipeline], room: int
    ) -> tuple[list[_Pipeline], int]:
        """Sets the stages that fit. Also gives the bytes needed at the start, if too many."""
        pipelines, needed = [replace(each) for each in start], 0
        while True:
            for each in pipelines:
                set_attribute(each.loop, STAGES, each.stages)
            rings = sum(each.stages * each.stage_bytes for each in pipelines)
            if not rings or _most_bytes(kernel) + rings <= room:
                return pipelines, needed
            if (used := self._try(kernel)[0]) <= room:
                return pipelines, needed
            needed = needed or used
            _shorten(pipelines, used - room)

    def _is_enough(self, kernel: tile.KernelOp, blocks: int, share: int) -> bool:
        """Threads, registers or tensor memory may still keep the blocks from sharing an SM."""
        used, planned = self._try(kernel)
        threads = kernel.threads.value
        has_threads = blocks * threads <= target_of(kernel).sm_threads
        has_registers = peak_registers(kernel) <= launch_registers(threads, blocks)
        return used <= share and planned >= blocks and has_threads and has_registers

    def _try(self, kernel: tile.KernelOp) -> tuple[int, int]:
        """The bytes that it would take, and the blocks on an SM that it would be planned for."""
        module = ir.Module.create()
        for name, value in dict(parent(kernel).attributes).items():
            module.operation.attributes[name] = value
        kernel.clone(ir.InsertionPoint(module.body))
        try:
            with collect_remarks():
                run_steps(module, self.trial)
        except OutOfSharedMemory as error:
            return target_of(kernel).shared_bytes + error.excess_bytes, 0
        (placed,) = ops(module.body)
        return attribute(placed, SHARED_BYTES), attribute(placed, _BLOCKS, 1)


def _most_bytes(kernel: tile.KernelOp) -> int:
    pool = plan_pool(kernel)
    return pool.barrier_bytes + sum(c.size_bytes + c.alignment_bytes for c in pool.offsets)


def _pipelines(kernel: tile.KernelOp) -> list[_Pipeline]:
    """The pipelined loops that load whole buffers, in program order."""
    found: dict[int, _Pipeline] = {}
    for op in loaders_in(kernel):
        if (loop := pipelined_loop(op)) is not None and (buffer := filled_by(op)) is not None:
            asked = attribute(loop, STAGES)
            own = found.setdefault(identity(loop), _Pipeline(loop, asked, min(asked, _MOST_STAGES)))
            if buffer in own.buffers:
                continue
            own.buffers.add(buffer)
            layout = shared_layout(buffer)
            own.stage_bytes += layout.size_bytes + layout.alignment_bytes + 2 * MBARRIER_BYTES
    return list(found.values())


def _shorten(pipelines: list[_Pipeline], excess_bytes: int) -> None:
    """Drops no more stages than are certain to be too many."""
    while excess_bytes > 0:
        left = (each for each in reversed(pipelines) if each.stages)
        deepest = max(left, key=lambda each: max(each.stages, _DOUBLE))
        deepest.stages -= 1
        if deepest.stages < _DOUBLE:
            return  # Its buffers may now share bytes with others, which only a trial can tell.
        excess_bytes -= deepest.stage_bytes
