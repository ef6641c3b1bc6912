"""Lets a persistent block start each tile as a new block would."""

from __future__ import annotations

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.types import integer

from ...analysis.by_hand import ByHand
from ...analysis.instructions import Effect
from ...analysis.structure import body, is_persistent, target_of, terminator, walk, walk_of
from ...base import KernelPass
from ...edit import before, in_role


class RestartBlocks(KernelPass):
    """Ends each tile of a persistent block with what the end of a block does for its author.

    The author's asynchronous copies finish, the threads meet, and the author's mbarriers return to
    their first phase. It runs before any pass makes mbarriers of its own.

        tile.walk "static" {                tile.walk "static" {
          tile.wait %b[%c0] parity %c0  =>    tile.wait %b[%c0] parity %c0
        }                                     tile.sync
                                              tile.role 0 to 1 { invalidate and initialise %b }
                                              tile.sync
                                            }
    """

    name = "tile-restart-blocks"

    def apply(self, kernel: tile.KernelOp) -> None:
        if not is_persistent(kernel) or (grid := walk_of(kernel)) is None:
            return
        by_hand, has_tma = ByHand(kernel), target_of(kernel).has_tma
        with before(terminator(body(grid))), kernel.location:
            if by_hand.first_with(Effect.COPY_GROUP) is not None:
                tile.ptx([], "cp.async.wait_all;", [])
            if by_hand.first_with(Effect.BULK_GROUP) is not None:
                tile.store_wait(0, source_only=True)
            if (op := by_hand.unseen_ordering()) is None:
                return
            text = f"a barrier ends each tile, because of what is ordered by hand at {place(op)}"
            remark(kernel, "sync", text)
            if has_tma:
                tile.proxy_fence()
            tile.sync()
            if arrays := walk(kernel, tile.AllocBarriersOp):
                with in_role(0, 1):
                    for array in arrays:
                        _initialise_again(array)
                    if has_tma:
                        tile.proxy_fence()
                tile.sync()


def _initialise_again(array: tile.AllocBarriersOp) -> None:
    for index, count in enumerate(array.arrivals):
        text = f"mbarrier.inval.shared.b64 [$0]; mbarrier.init.shared.b64 [$0], {count};"
        tile.ptx([], text, [tile.address(integer(32), array.result, [constant(index)])])
