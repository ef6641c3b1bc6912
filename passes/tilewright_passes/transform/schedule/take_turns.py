"""Staggers warpgroups, so that one's elementwise work hides behind another's products."""

from __future__ import annotations

from dataclasses import dataclass

from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.diagnostics import remark
from tilewright_ir.targets import WARPGROUP_THREADS
from tilewright_ir.types import layout_from

from ...analysis.hazards import meeting_in
from ...analysis.mma import plan_mma
from ...analysis.structure import Op, body, enclosing, ops, walk
from ...base import KernelPass
from ...edit import after, before, scheduling_fence
from .channels import new_turns

_SPECIAL_FUNCTIONS = ("exp", "log", "tanh", "sqrt", "rsqrt", "sin", "cos")
_SPECIAL_FUNCTION_CYCLES = 8
"""For one warp. The unit has four lanes."""
_COLUMNS_PER_CYCLE = 2
"""Of one wgmma."""
_CONTENDED = 0.75
"""Special functions that take this share of the products' time stall each other if they meet."""


@dataclass(frozen=True)
class _Turn:
    """The statements that one warpgroup runs at a time."""

    first: Op
    last: Op


@dataclass(frozen=True)
class TakeTurns(KernelPass):
    """Lets the consumer warpgroups of a loop use its scarcest unit one after another.

    It runs on a loop that starts several wgmmas in one burst and then
    works on their results. A warpgroup waits on its own named barrier before its turn and arrives
    on the next one's after it. Three or more take turns on the tensor cores. Two do that unasked,
    but take turns on the special-function unit if the loop needs that about as long.
    """

    name = "tile-take-turns"

    def apply(self, kernel: tile.KernelOp) -> None:
        threads = kernel.threads.value
        groups = threads // WARPGROUP_THREADS
        if groups < 2 or not walk(kernel, tile.FetchOp):
            return
        turns = [turn for loop in walk(kernel, scf.ForOp) if (turn := _turn(loop, groups))]
        if not turns:
            return
        channel = new_turns(kernel, groups)
        for turn in turns:
            with before(turn.first):
                tile.await_(channel)
                if not isinstance(turn.first, tile.GemmOp):
                    scheduling_fence()
            with after(turn.last):
                tile.release(channel)


def _turn(loop: scf.ForOp, groups: int) -> _Turn | None:
    statements = ops(body(loop))[:-1]
    waits = [n for n, op in enumerate(statements) if isinstance(op, tile.MmaWaitOp)]
    if not waits or enclosing(loop, tile.RoleOp):
        return None
    gemms = [op for op in statements[: waits[0]] if isinstance(op, tile.GemmOp)]
    works = any(isinstance(op, tile.ParallelOp | tile.ReduceOp) for op in statements[waits[0] :])
    if len(gemms) < 2 or len(gemms) < len(walk(loop, tile.GemmOp)) or not works:
        return None
    rings = [op.ring for op in walk(loop, tile.FetchOp)]
    closing = statements[waits[-1] + 1 :]
    if meeting_in(loop):
        reason = "a barrier keeps them in step"
    elif len(set(rings)) < len(rings):
        reason = "one could wait in its turn for a slot that the other holds"
    elif groups > 2:
        remark(loop, "schedule", "the warpgroups take turns on the tensor cores")
        return _Turn(gemms[0], gemms[-1])
    elif sum(map(_special_cycles, closing)) >= _CONTENDED * sum(map(_tensor_cycles, gemms)):
        remark(loop, "schedule", "the warpgroups take turns on the special-function unit")
        return _Turn(closing[0], closing[-1])
    else:
        reason = "the tensor cores set the pace, and two alternate on them by themselves"
    remark(loop, "schedule", f"no barrier staggers the warpgroups, because {reason}", taken=False)
    return None


def _tensor_cycles(gemm: Op) -> int:
    plan = plan_mma(gemm)
    return plan.m_repeats * plan.k_steps * plan.warp_columns // _COLUMNS_PER_CYCLE


def _special_cycles(op: Op) -> int:
    if not isinstance(op, tile.ParallelOp):
        return 0
    names = (inner.operation.name.partition(".") for inner in walk(op))
    count = sum(home == "math" and name.startswith(_SPECIAL_FUNCTIONS) for home, _, name in names)
    return count * layout_from(op.layout).registers * _SPECIAL_FUNCTION_CYCLES
