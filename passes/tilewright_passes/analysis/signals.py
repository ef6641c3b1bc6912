"""How blocks signal and wait for each other, and which accesses that guards."""

from __future__ import annotations

from functools import cached_property

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import WORK_LOOP
from tilewright_ir.types import space_of

from .buffers import root_of
from .dependences import may_precede, precedes
from .effects import (
    changing_arguments,
    effects_within,
    own_accesses,
    own_effects,
    pointer_accesses,
    ptx_of,
)
from .instructions import Effect, summarise
from .slices import backward_slice
from .structure import Op, controls, threads_of, users, walk


class Signals:
    """Judges one kernel, for as long as its atomics, fences and loops do not change."""

    def __init__(self, kernel: tile.KernelOp) -> None:
        self._kernel, self._ops = kernel, walk(kernel)
        self._effects = [(op, effects) for op in self._ops if (effects := own_effects(op))]

    @cached_property
    def waits(self) -> list[Op]:
        """The reads that a block may repeat until another block, or kernel, has written.

        Such a block needs the other to run beside it or before it. One that only takes a ticket or
        gives a signal does not.
        """
        found = [
            op for op, effects in self._effects if Effect.LOOPS in effects and _is_ptx_poll(op)
        ]
        loops = (op for op in self._ops if isinstance(op, scf.WhileOp))
        for loop in (op for op in loops if WORK_LOOP not in op.attributes):
            steering = backward_slice(controls(loop)).ops.values()
            if any(self._is_poll(op) or _may_relay(op) for op in steering):
                found += filter(self._is_poll, walk(loop))
        return found

    def acquire_before(self, op: Op, buffer: ir.Value) -> Op | None:
        """An acquire or wait that `op` must stay after to read this tensor.

        Blocks of the kernel can publish only what the kernel writes. Another kernel can publish
        any tensor. A wait for the kernel before does not count, since any thread can repeat it.
        """
        if root_of(buffer) in self._changing:
            acquires = self._with(Effect.ACQUIRE | Effect.DEVICE)
            return next((a for a in (*self.waits, *acquires) if may_precede(a, op)), None)
        for wait in self.waits:
            if precedes(wait, op) or (may_precede(wait, op) and not self._is_answered(wait)):
                return wait
        return None

    def release_after(self, store: Op) -> Op | None:
        """A release or fence by which another block may learn that `store` is complete."""
        for op in self._with(Effect.RELEASE | Effect.DEVICE):
            # A role may release for another that stands below it.
            if may_precede(store, op) or not threads_of(op).overlaps(threads_of(store)):
                return op
        return None

    def is_steady(self, loop: Op) -> bool:
        """Whether the tensors that the kernel only reads are the same throughout a loop.

        A barrier of the block changes that only if it can pass on what some thread has waited for.
        """
        effects = effects_within(loop)
        if Effect.LAUNCH in effects or Effect.ACQUIRE not in effects:
            return Effect.LAUNCH not in effects
        outside = self._with(Effect.ACQUIRE | Effect.DEVICE) + self._with(Effect.LAUNCH)
        return not (outside or self.waits)

    @cached_property
    def _changing(self) -> set[ir.Value]:
        return changing_arguments(self._kernel)

    def _with(self, wanted: Effect) -> list[Op]:
        return [op for op, effects in self._effects if wanted in effects]

    def _is_poll(self, op: Op) -> bool:
        """Whether it may see a new value in global memory each time it runs."""
        if isinstance(op, tile.AtomicOp):
            return space_of(op.buffer) == "global" and bool(users(op.result))
        if isinstance(op, tile.LoadOp):
            return root_of(op.buffer) in self._changing
        return _is_ptx_poll(op)

    def _is_answered(self, wait: Op) -> bool:
        """Whether the kernel itself writes what `wait` reads."""
        flags = {access.root for access in own_accesses(wait) or pointer_accesses(wait)}
        return any(
            access.writes and access.root in flags
            for op in self._ops
            if not (isinstance(op, tile.AtomicOp) and op.kind.value == "load")
            for access in own_accesses(op) or pointer_accesses(op)
        )


def _is_ptx_poll(op: Op) -> bool:
    if (text := ptx_of(op)) is None:
        return False
    summary = summarise(text)
    has_outcome = bool(op.results) or Effect.LOOPS in summary.effects
    return has_outcome and any("global" in pointer.spaces for pointer in summary.pointers)


def _may_relay(op: Op) -> bool:
    """Whether it may yield what another op has read."""
    on_chip = any(space_of(access.buffer) != "global" for access in own_accesses(op))
    return on_chip or ptx_of(op) is not None
