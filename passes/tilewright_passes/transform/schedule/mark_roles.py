"""Says who fills each fetch, and who issues each tcgen05 MMA."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright_ir import tile

from ...analysis.channels import MMA, PRODUCER, ROLE
from ...analysis.mma_warp import decline_mma_warp, why_no_mma_warp
from ...analysis.structure import walk
from ...analysis.tcgen05 import is_tcgen05
from ...base import KernelPass
from ...edit import set_attribute


@dataclass(frozen=True)
class MarkRoles(KernelPass):
    """Gives each fetch to the producer, and tcgen05 MMAs to a warp of their own if it can."""

    name = "tile-mark-roles"

    def apply(self, kernel: tile.KernelOp) -> None:
        inner = walk(kernel, tile.FetchOp | tile.GemmOp)
        for op in inner:
            if isinstance(op, tile.FetchOp):
                set_attribute(op, ROLE, PRODUCER)
        if not (mmas := list(filter(is_tcgen05, inner))):
            return
        if reason := why_no_mma_warp(kernel, mmas):
            decline_mma_warp(mmas[0], reason)
            return
        for op in mmas:
            set_attribute(op, ROLE, MMA)
