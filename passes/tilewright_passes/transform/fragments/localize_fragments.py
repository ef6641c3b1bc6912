"""Fragments that each thread uses as an array of its own."""

from __future__ import annotations

from tilewright_ir import tile
from tilewright_ir.diagnostics import remark

from ...analysis.buffers import label_of
from ...analysis.effects import Access, accesses_by_root
from ...analysis.structure import enclosing, threads_of
from ...analysis.uniformity import Uniformity
from ...base import KernelPass
from ...rewrites import move_to_space


class LocalizeFragments(KernelPass):
    """Makes a fragment local if all threads store their own values to the same elements.

    As one tile that would be a race, and TileLang's examples mean an array in each thread. It runs
    before uniformity is judged, since what such a fragment holds differs by thread.

    Before:

        tile.kernel @k(%n: i32) threads(32) grid(1) {
          %t = tile.thread_id
          %own = tile.alloc "own" : !tile.fragment<4xi32>
          tile.store %t, %own[%n] : !tile.fragment<4xi32>
        }

    After:

        %own = tile.alloc "own" : !tile.local<4xi32>
    """

    name = "tile-localize-fragments"

    def apply(self, kernel: tile.KernelOp) -> None:
        by_root, uniformity = accesses_by_root(kernel, "fragment"), Uniformity(kernel)
        while arrays := [r for r, found in by_root.items() if _is_per_thread(found, uniformity)]:
            for root in arrays:
                text = f"each thread has its own `{label_of(root)}`, as each stores its own values"
                remark(by_root.pop(root)[0].op, "conversion", text)
                move_to_space(root, "local")
            uniformity = Uniformity(kernel)


def _is_per_thread(found: list[Access], uniformity: Uniformity) -> bool:
    threads = threads_of(found[0].op)
    for access in found:
        op = access.op
        if not isinstance(op, tile.LoadOp | tile.StoreOp) or op.buffer != access.root:
            return False
        if enclosing(op, tile.ParallelOp) or threads_of(op) != threads:
            return False
    stores = [access.op for access in found if access.writes]
    if any(uniformity.varies(index, threads) for op in stores for index in op.indices):
        return False
    return any(
        uniformity.varies(op.value, threads) and not uniformity.divergent_control(op, threads)
        for op in stores
    )
