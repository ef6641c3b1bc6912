"""Has L2 fetch what a producer cannot load yet."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import PREFETCH, ROLE
from tilewright_ir.builders import constant

from ...analysis.channels import PRODUCER
from ...analysis.effects import changing_arguments
from ...analysis.slices import is_repeatable
from ...analysis.structure import Op, attribute, body, ops, origin, walk
from ...analysis.tma import plan_tma
from ...base import KernelPass
from ...edit import before, clone, set_attribute


class PrefetchSlots(KernelPass):
    """Starts each trip of a producer's loop with prefetches for its rings of one slot.

        scf.for {                            scf.for {
          %n = tile.acquire %a        ->       tile.tma_load %window ... {tile.prefetch}
          tile.tma_load %window ...            %n = tile.acquire %a
                                               tile.tma_load %window ...

    Such a ring loads only once its one slot is used up, so its users wait for the whole load. The
    producer gets there about a trip earlier, which is time for the data to reach L2.
    """

    name = "tile-prefetch-slots"

    def apply(self, kernel: tile.KernelOp) -> None:
        roles = [op for op in walk(kernel, tile.RoleOp) if attribute(op, ROLE) == PRODUCER]
        changing = changing_arguments(kernel) if roles else set()
        for loop in walk(roles[0], scf.ForOp | scf.WhileOp) if roles else ():
            _prefetch(ops(body(loop, len(loop.regions) - 1))[:-1], changing)


def _is_wanted(op: Op) -> bool:
    if not isinstance(op, tile.TmaLoadOp) or not isinstance(origin(op.barriers), tile.ChannelOp):
        return False
    return origin(op.barriers).depth.value == 1 and not plan_tma(op).bulk


def _prefetch(statements: list[Op], changing: set[ir.Value]) -> None:
    """Repeats the loads, and what places them, as far as the trip does nothing else."""
    repeated = []
    for op in statements:
        if all(_is_wanted(inner) or is_repeatable(inner, changing) for inner in walk(op)):
            repeated.append(op)
        elif not isinstance(op, tile.AcquireOp | tile.CommitOp | tile.ProxyFenceOp):
            break
    if not any(_is_wanted(inner) for op in repeated for inner in walk(op)):
        return
    acquires = [op for op in statements if isinstance(op, tile.AcquireOp)]
    if not acquires:
        return
    early = statements[: statements.index(acquires[0])]
    with before(acquires[0]):
        values = dict.fromkeys((op.result for op in acquires), constant(0))
        for copy in [clone(op, values) for op in repeated if op not in early]:
            for load in walk(copy, tile.TmaLoadOp):
                set_attribute(load, PREFETCH)
