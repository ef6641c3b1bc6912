"""mbarriers."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.linear import Int

from ...analysis.structure import attribute
from ..barrier_arrays import Barriers
from ..emitter import Condition
from ..engine import Lowering, alone, pointwise
from ..nodes import Node, line_of
from ..upstream import mbarrier_token, pointer_to
from ..views import as_index
from .identifiers import cluster_size
from .ordering import require_sm_90, sync_block


def initialise_barriers(cx: Lowering, allocations: Sequence[tile.AllocBarriersOp]) -> None:
    """One thread initialises them all, before any thread of the cluster goes on."""
    if not allocations:
        return
    emit = cx.emit
    with emit.when(cx.range.is_first()):
        for op in allocations:
            emit.location, barriers = line_of(op), Barriers(op.offset.value, len(op.arrivals))
            for index, count in enumerate(op.arrivals):
                numbers = (as_index(cx, Int(number)) for number in (count, index))
                emit.op("nvgpu.mbarrier.init", [barriers.group(cx), *numbers])
        if cx.target.has_tma:
            emit.op("nvvm.fence.mbarrier.init")
    if cluster_size(cx) > 1:
        emit.op("nvvm.cluster.arrive.relaxed")
        emit.op("nvvm.cluster.wait")
    else:
        sync_block(cx)


@pointwise("tile.alloc_barriers")
def _allocate(cx: Lowering, node: Node) -> Barriers:
    return Barriers(node.op.offset.value, len(node.op.arrivals))


@alone("tile.wait")
def _wait(cx: Lowering, node: Node) -> None:
    """`nvgpu`'s wait has a time limit, after which ptxas stops using uniform registers."""
    emit, barriers = cx.emit, cx.one(node.op.barriers)
    parity = cx.ints.remainder(cx.index(node.op.parity), 2)
    operands = barriers.pointer(cx, cx.index(node.op.index)), cx.ints.value(parity)
    name = "nvvm.mbarrier.try_wait" if cx.target.has_tma else "nvvm.mbarrier.test.wait"
    loop = emit.op("scf.while", (), (), 2)
    with emit.inside(loop):
        is_done = emit.op(name, operands, ["i1"]).result
        emit.op("scf.condition", [emit.flag(emit.negate(is_done))])
    with emit.inside(loop, 1):
        emit.op("scf.yield")


@alone("tile.arrive")
def _arrive(cx: Lowering, node: Node) -> None:
    op, ints, threads = node.op, cx.ints, cx.range
    once_per, blocks = attribute(op, "once_per"), cluster_size(cx) if op.everywhere else 1
    if op.bytes is not None or op.block is not None:
        require_sm_90(cx, node)
    if once_per == "warp":
        threads.sync_warp()
    ranks: list[Int | None] = [None if op.block is None else cx.index(op.block)]
    chosen: Condition
    if blocks > 1 and once_per is not None and threads.is_whole_warps:
        number = cx.ids.lane if once_per == "warp" else threads.thread
        ranks, chosen = [number], ints.less(number, Int(blocks))
    else:
        ranks = [Int(rank) for rank in range(blocks)] if blocks > 1 else ranks
        chosen = (
            once_per is None or (threads.elect_in_warp if once_per == "warp" else threads.elect)()
        )
    with cx.emit.when(chosen):
        for rank in ranks:
            _arrive_on(cx, node, rank)


def _arrive_on(cx: Lowering, node: Node, rank: Int | None) -> None:
    op, emit = node.op, cx.emit
    barriers, index = cx.one(op.barriers), cx.index(op.index)
    if op.after_copies:
        emit.op(
            "nvvm.cp.async.mbarrier.arrive",
            [barriers.pointer(cx, index)],
            noinc=ir.BoolAttr.get(True),
        )
    elif rank is not None:
        operands = barriers.pointer(cx, index), cx.ints.value(rank)
        remote = emit.pure("nvvm.mapa", pointer_to(7), *operands)
        if op.bytes is None:
            emit.op("nvvm.mbarrier.arrive", [remote])
        else:
            emit.op("nvvm.mbarrier.arrive.expect_tx", [remote, cx.value(op.bytes)])
    elif op.bytes is not None:
        barriers.expect(cx, index, cx.index(op.bytes), arrive=True)
    else:
        local = barriers.group(cx), as_index(cx, index)
        emit.op("nvgpu.mbarrier.arrive", local, [mbarrier_token()])
