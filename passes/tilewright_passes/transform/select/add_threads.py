"""Shares the tiles among more threads, where those that were asked for cannot hold them."""

from __future__ import annotations

from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import ANY_ORDER, BLOCKS_PER_SM
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.targets import MAX_THREAD_REGISTERS, REGISTERS_PER_SM, WARP_THREADS
from tilewright_ir.types import space_of

from ...analysis.effects import is_effect_free, own_effects
from ...analysis.mma import plan_wgmma
from ...analysis.pool import blocks_by_grid
from ...analysis.registers import peak_registers, tile_registers
from ...analysis.structure import (
    Op,
    attribute,
    enclosing,
    is_disabled,
    target_of,
    walk,
)
from ...base import KernelPass
from ...edit import set_attribute

_AT_EASE = 96
"""With no other block to fill its gaps, one that needs more registers does better on more warps."""
_ON_TILES = tile.CopyOp | tile.ReadOp | tile.WriteOp | tile.ReduceOp | tile.ParallelOp
_CONTROL = scf.ForOp | scf.IfOp | scf.WhileOp | scf.ConditionOp


class AddThreads(KernelPass):
    """Doubles a block's threads while they would spill, if nothing in the kernel can count them.

    It does so sooner in a kernel with no products and no more blocks than there are SMs.

    Before:

        tile.kernel @k(%x: !tile.global<128x256xf32>) threads(128) grid(1000) {
          %t = tile.read %x : !tile.global<128x256xf32> -> tensor<128x256xf32>
          tile.write %t to %x : tensor<128x256xf32>, !tile.global<128x256xf32>
        }

    After:

        tile.kernel @k(...) threads(256)
    """

    name = "tile-add-threads"

    def apply(self, kernel: tile.KernelOp) -> None:
        asked, gemms = kernel.threads.value, walk(kernel, tile.GemmOp)
        if asked % WARP_THREADS or is_disabled(kernel, "more_threads"):
            return
        # The sums of tcgen05 take no registers.
        if attribute(kernel, BLOCKS_PER_SM, 1) > 1 or (gemms and target_of(kernel).has_tcgen05):
            return
        is_alone = not gemms and blocks_by_grid(kernel) == 1
        most = _AT_EASE if is_alone else MAX_THREAD_REGISTERS
        limit = REGISTERS_PER_SM // (most + 1)
        if 2 * asked > limit or (needed := _needed(kernel)) <= most:
            return
        reason = f"{asked} threads would need about {needed} registers each"
        if (op := next(filter(_sees_threads, walk(kernel)[1:]), None)) is not None:
            if needed > MAX_THREAD_REGISTERS:
                text = (
                    f"{reason}, and no more can join, since the statement at {place(op)} may tell"
                )
                help = "ask for more threads, or hold smaller tiles in fragments"
                remark(kernel, "registers", text, taken=False, help=help, cost=0.3)
            return
        whole, threads = [gemm for gemm in gemms if plan_wgmma(gemm)], asked
        while 2 * threads <= limit and _needed(kernel) > most:
            set_attribute(kernel, "threads", 2 * threads)
            if not all(map(plan_wgmma, whole)):
                break
            threads *= 2
        set_attribute(kernel, "threads", threads)
        if threads > asked:
            reason += ", and it has an SM to itself" * is_alone
            remark(kernel, "registers", f"the block gets {threads} threads, because {reason}")


def _needed(kernel: tile.KernelOp) -> int:
    """The registers of a thread, once `tile-fold-partials` has shrunk the tiles of reducers."""
    folded = (op for op in walk(kernel, tile.ReduceOp) if ANY_ORDER in op.attributes)
    saved = (tile_registers(op.inputs[0]) - tile_registers(op.results[0]) for op in folded)
    return peak_registers(kernel) - sum(saved)


def _sees_threads(op: Op) -> bool:
    """Whether what it does may depend on which threads there are."""
    if isinstance(op, tile.ThreadIdOp) or "layout" in op.attributes:
        return True
    if isinstance(op, tile.SyncOp):
        return op.id is not None
    if isinstance(op, tile.AllocOp):
        is_private = space_of(op.result) == "local" and enclosing(op, tile.ParallelOp) is None
        return is_private or space_of(op.result) == "tmem"
    if isinstance(op, tile.AtomicOp):
        return enclosing(op, tile.ParallelOp) is None
    if isinstance(op, _ON_TILES | _CONTROL | tile.GemmOp | tile.LoadOp | tile.StoreOp):
        return False
    is_ours = op.operation.name.startswith(("tile.", "arith.", "math.", "scf.", "vector."))
    if isinstance(op, tile.RoleOp | tile.WarpReduceOp | tile.PtxOp) or not is_ours:
        return not (op.operation.name == "llvm.call_intrinsic" and len(op.operands))
    return bool(own_effects(op)) or not is_effect_free(op)
