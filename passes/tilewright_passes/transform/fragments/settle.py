"""Ties the results of hand-issued wgmmas to their waits."""

from __future__ import annotations

from tilewright_ir import tile

from ...analysis.structure import Op, definer, is_same, users, walk
from ...base import KernelPass
from ...edit import after


class Settle(KernelPass):
    """Passes through `tile.settle` each read of a fragment that an in-flight gemm writes.

    It runs while fragments are buffers, when a read still stands where the author put it, below
    the wait. A read that only feeds another in-flight gemm's accumulator is left alone.

    Before:

        !s = !tile.shared<64x64xf16>
        tile.kernel @k() threads(128) grid(1) {
          %a = tile.alloc "a" : !s
          %acc = tile.alloc "acc" : !tile.fragment<64x64xf32>
          %d = tile.gemm %a, %a {in_flight} : !s, !s -> tensor<64x64xf32>
          tile.write %d to %acc : tensor<64x64xf32>, !tile.fragment<64x64xf32>
          tile.mma_wait 0
          %sums = tile.read %acc : !tile.fragment<64x64xf32> -> tensor<64x64xf32>
          %first = tile.extract %sums[0, 0] : tensor<64x64xf32>
        }

    After:

        %sums = tile.read %acc
        %done = tile.settle %sums
        %first = tile.extract %done[0, 0]
    """

    name = "tile-settle"

    def apply(self, kernel: tile.KernelOp) -> None:
        busy = {op.target for op in walk(kernel, tile.WriteOp) if _in_flight(definer(op.value))}
        for op in walk(kernel, tile.ReadOp):
            chained = all(
                _in_flight(user) and is_same(user.acc, op.result) for user in users(op.result)
            )
            if op.source in busy and not chained:
                with after(op):
                    settled = tile.SettleOp(op.result)
                op.result.replace_all_uses_except(settled.result, settled.operation)


def _in_flight(op: Op | None) -> bool:
    return isinstance(op, tile.GemmOp) and bool(op.in_flight)
