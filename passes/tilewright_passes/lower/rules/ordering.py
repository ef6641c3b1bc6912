"""Barriers of threads, fences and waits for groups of asynchronous work."""

from __future__ import annotations

from mlir import ir

from tilewright_ir.attributes import SHARED_BYTES
from tilewright_ir.builders import enum_attr
from tilewright_ir.diagnostics import KernelError
from tilewright_ir.linear import Int
from tilewright_ir.targets import NAMED_BARRIERS, WARP_THREADS

from ...analysis.structure import Op, attribute, target_of
from ..engine import Lowering, alone
from ..nodes import Node
from ..tma import fence_proxy, wait_for_stores
from ..upstream import i32, segments

_MAX_SPELLED_IDS = 4


def sync_block(cx: Lowering, number: int = 0) -> None:
    """Barrier 0 is free at least until the author's first statement."""
    if number:
        cx.emit.op(
            "nvvm.barrier", [cx.emit.constant(number)], operandSegmentSizes=segments(1, 0, 0)
        )
    else:
        cx.emit.op("nvvm.barrier0")


def _range_id(cx: Lowering, node: Node) -> int:
    if (number := cx.barrier_ids.get(cx.range.threads)) is None:
        message = f"no named barrier is left for {cx.range.threads}"
        raise KernelError(node.op.location, message, help="run the earlier stages first")
    return number


@alone("tile.sync")
def _sync(cx: Lowering, node: Node) -> None:
    op, emit, threads, choices = node.op, cx.emit, cx.range.threads, range(0)
    if op.id is not None:
        if (given := cx.index(op.id)).high < 0 or given.low >= NAMED_BARRIERS:
            raise KernelError(
                op.location, f"a named barrier's id is from 0 to {NAMED_BARRIERS - 1}"
            )
        number = cx.value(op.id)
        if given.high - given.low in range(1, _MAX_SPELLED_IDS) and _may_limit_blocks(cx):
            choices = range(max(given.low, 0), min(given.high + 1, NAMED_BARRIERS))
    elif threads.count == cx.ids.count:
        sync_block(cx, _range_id(cx, node))
        return
    elif threads.first // WARP_THREADS == (threads.last - 1) // WARP_THREADS:
        cx.range.sync_warp()
        return
    elif threads.first % WARP_THREADS or (
        threads.last % WARP_THREADS and threads.last < cx.ids.count
    ):
        raise KernelError(
            op.location,
            f"{threads} need a barrier, but are neither whole warps nor within one warp",
            help="start and end the range on multiples of 32",
        )
    else:
        number = emit.constant(_range_id(cx, node))
    count = attribute(op, "count", -(-threads.count // WARP_THREADS) * WARP_THREADS)
    if count % WARP_THREADS or count < 1:
        raise KernelError(op.location, f"a named barrier counts whole warps, not {count} threads")
    if not choices:
        _meet(cx, op, number, count)
    for choice in choices:
        with emit.when(cx.ints.equal(given, Int(choice))):
            _meet(cx, op, emit.constant(choice), count)


def _may_limit_blocks(cx: Lowering) -> bool:
    """With an id in a register a block takes all barriers, of which an SM has two for a block."""
    target, shared = target_of(cx.kernel), attribute(cx.kernel, SHARED_BYTES, 0)
    fitting = min(target.sm_threads // cx.ids.count, target.shared_bytes // max(shared, 1))
    return fitting * NAMED_BARRIERS > 2 * target.sm_blocks


def _meet(cx: Lowering, op: Op, number: ir.Value, count: int) -> None:
    operands = number, cx.emit.constant(count)
    if op.no_wait:
        cx.emit.op("nvvm.barrier.arrive", operands)
    else:
        cx.emit.op("nvvm.barrier", operands, operandSegmentSizes=segments(1, 1, 0))


@alone("tile.cluster_sync")
def _cluster_sync(cx: Lowering, node: Node) -> None:
    require_sm_90(cx, node)
    cx.emit.op("nvvm.cluster.arrive")
    cx.emit.op("nvvm.cluster.wait")


@alone("tile.proxy_fence")
def _proxy_fence(cx: Lowering, node: Node) -> None:
    require_sm_90(cx, node)
    fence_proxy(cx, bool(node.op.with_global))


@alone("tile.set_registers")
def _set_registers(cx: Lowering, node: Node) -> None:
    require_sm_90(cx, node)
    action = enum_attr("SetMaxRegisterActionAttr", "increase" if node.op.increase else "decrease")
    cx.emit.op("nvvm.setmaxregister", regCount=i32(node.op.count.value), action=action)


@alone("nvvm.griddepcontrol")
def _dependent_launch(cx: Lowering, node: Node) -> None:
    """Where no kernel can start early, there is nothing to wait for or to release."""
    if cx.target.has_tma:
        cx.emit.op(node.name, **node.attributes)


@alone("tile.async_wait")
def _async_wait(cx: Lowering, node: Node) -> None:
    cx.emit.op("nvvm.cp.async.wait.group", n=i32(node.op.pending.value))


@alone("tile.store_wait")
def _store_wait(cx: Lowering, node: Node) -> None:
    require_sm_90(cx, node)
    wait_for_stores(cx, node.op.pending.value, bool(node.op.source_only))


def require_sm_90(cx: Lowering, node: Node) -> None:
    if not cx.target.has_tma:
        raise KernelError(
            node.op.location,
            f"`{node.name}` needs sm_90a or later, but the target is {cx.target.name}",
        )
