"""TMA loads for a pair of blocks, which report to the barrier of the even one."""

from __future__ import annotations

from tilewright_ir import tile
from tilewright_ir.builders import enum_attr
from tilewright_ir.diagnostics import KernelError
from tilewright_ir.linear import Int

from ..analysis.tma import plan_tma
from .engine import Lowering
from .tma import TensorMap, cache_policy, in_cluster
from .upstream import pointer_to
from .views import SharedMemory, View


def load_for_pair(cx: Lowering, op: tile.TmaLoadOp, rank: Int) -> None:
    emit, plan, policy = cx.emit, plan_tma(op), cache_policy(cx, op)
    if plan.bulk:
        message = "a plain bulk copy cannot signal the barrier of a pair"
        raise KernelError(op.location, message, help="give it a barrier from `T.alloc_barrier`")
    far, near = cx.one(op.source), cx.one(op.target)
    assert isinstance(near, View) and isinstance(near.memory, SharedMemory)
    own = cx.one(op.barriers).pointer(cx, cx.index(op.index))
    even = cx.ints.value(rank - cx.ints.remainder(rank, 2))
    with emit.when(cx.range.elect()):
        barrier = emit.pure("nvvm.mapa", pointer_to(7), own, even)
        expect = "nvvm.mbarrier.arrive.expect_tx" if op.arrive else "nvvm.mbarrier.expect_tx"
        emit.op(expect, [barrier, emit.constant(plan.size_bytes)])
        # Upstream's op takes the barrier as a pointer into this block, whichever it names.
        address = emit.pure("llvm.ptrtoint", "i64", barrier)
        signal = emit.pure("llvm.inttoptr", pointer_to(SharedMemory.address_space), address)
        tensor_map = TensorMap.of(cx, far.memory, plan.box, plan.swizzle_bytes, plan.unit)
        for origin in plan.origins:
            target = in_cluster(cx, near.memory.unswizzled(cx, near.index(origin)))
            tensor_map.load_by_pointers(
                cx,
                far.index(origin),
                target,
                signal,
                (),
                policy,
                group=enum_attr("CTAGroupKindAttr", "cta_2"),
            )
