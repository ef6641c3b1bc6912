"""Taking and freeing tensor memory, and the work that one thread issues to the tensor cores."""

from __future__ import annotations

from tilewright_ir.diagnostics import KernelError
from tilewright_ir.linear import Int
from tilewright_ir.types import shape_of

from ...analysis.tcgen05 import tensor_plan
from ...analysis.tensor_memory import tensor_layout
from .. import tcgen05
from ..emitter import Condition
from ..engine import Lowering, alone, pointwise
from ..nodes import Node
from ..registers import Scalar, held_as
from ..tcgen05 import cta_group
from ..tensor_memory import TensorMemory, fence, tensor_pointer
from ..thread_range import shuffle
from ..upstream import element_name, pointer_to
from ..views import SharedMemory, View, shared_address
from .identifiers import cluster_rank, cluster_size
from .ordering import sync_block

_ADDRESS_BITS = 23


def _in_first_warp(cx: Lowering) -> Condition:
    return cx.ints.equal(cx.ids.warp, Int())


def _sync_owners(cx: Lowering, node: Node, barrier: int | None) -> None:
    """A pair allocates as one, so its two blocks must meet."""
    if node.op.pair:
        cx.emit.op("nvvm.cluster.arrive")
        cx.emit.op("nvvm.cluster.wait")
    elif barrier is not None:
        sync_block(cx, barrier)


@alone("tile.tensor_acquire")
def _acquire(cx: Lowering, node: Node) -> None:
    op, emit = node.op, cx.emit
    mailbox = cx.one(op.mailbox).pointer(cx, [0])
    with emit.when(_in_first_warp(cx)):
        columns = emit.constant(op.columns.value)
        emit.op("nvvm.tcgen05.alloc", [mailbox, columns], group=cta_group(op))
        emit.op("nvvm.tcgen05.relinquish_alloc_permit", group=cta_group(op))
        fence(cx, "before")
    _sync_owners(cx, node, 0)
    address = emit.op("llvm.load", [mailbox], ["i32"]).result
    # The shuffle shows ptxas that it is uniform, as the operands of these instructions must be.
    members = cx.ints.value(cx.range.lane_mask())
    uniform = shuffle(emit, "idx", members, address, 0)
    cx.give(node, cx.ints.atom(uniform, 32, 0, (1 << _ADDRESS_BITS) - 1))


@alone("tile.tensor_free")
def _free(cx: Lowering, node: Node) -> None:
    op, emit = node.op, cx.emit
    # A block with no barrier id has just met, by `tile-spill-barriers`.
    _sync_owners(cx, node, cx.barrier_ids.get(cx.range.threads))
    with emit.when(_in_first_warp(cx)):
        fence(cx, "after")
        operands = tensor_pointer(cx, cx.index(op.base)), emit.constant(op.columns.value)
        emit.op("nvvm.tcgen05.dealloc", operands, group=cta_group(op))


@pointwise("tile.tensor_view")
def _view(cx: Lowering, node: Node, base: Scalar) -> View:
    (buffer,) = node.results
    start = cx.registers.exact(base) + node.op.offset.value
    memory = TensorMemory(held_as(element_name(buffer)), start, tensor_layout(buffer))
    return View.whole(memory, len(shape_of(buffer)))


def _issues(cx: Lowering, node: Node) -> Condition:
    """One thread of the range, and of a pair only in the even block."""
    elected = cx.range.elect()
    if not node.op.pair:
        return elected
    return cx.emit.both(elected, cx.ints.equal(cx.ints.remainder(cluster_rank(cx), 2), Int()))


@alone("tile.tensor_mma")
def _mma(cx: Lowering, node: Node) -> None:
    if node.op.blocking:
        message = "nothing waits for this blocking product yet"
        raise KernelError(node.op.location, message, help="run the earlier stages first")
    plan = tensor_plan(node.op)
    for number, steps in enumerate(tcgen05.bursts(plan)):
        with cx.emit.when(_issues(cx, node)):
            if not number:
                fence(cx, "after")
            tcgen05.multiply(cx, node.op, plan, steps)


@alone("tile.tensor_copy")
def _copy(cx: Lowering, node: Node) -> None:
    with cx.emit.when(_issues(cx, node)):
        fence(cx, "after")
        tcgen05.copy_scales(cx, node.op)


@alone("tile.tensor_commit")
def _commit(cx: Lowering, node: Node) -> None:
    op, emit = node.op, cx.emit
    # Given an address that is summed in 64 bits, ptxas may keep the pool's in local memory.
    address = shared_address(cx, cx.one(op.barriers).offset(cx.index(op.index)))
    operands = [
        emit.pure("llvm.inttoptr", pointer_to(SharedMemory.address_space), cx.ints.value(address))
    ]
    if op.everywhere:
        operands.append(emit.constant((1 << cluster_size(cx)) - 1, "i16"))
    with emit.when(_issues(cx, node)):
        emit.op("nvvm.tcgen05.commit", operands, group=cta_group(op))
