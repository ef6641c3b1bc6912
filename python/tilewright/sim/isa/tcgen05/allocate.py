"""Allocating and freeing tensor memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright.sim.check.events import Actor, Effect, Unit
from tilewright.sim.isa.converge import whole_groups
from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.isa.tcgen05.common import group_blocks, take_group
from tilewright.sim.limits import TENSOR_LANES, WARP_THREADS
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Op, Step
from tilewright.sim.machine.registers import Operand
from tilewright.sim.machine.tensor_memory import TensorMemory
from tilewright.sim.machine.threads import Threads

_SIZES = (32, 64, 128, 256, 512)
_ROOM, _PEER = "tensor memory", "peer"


_Action = Callable[[Block, Threads], None]


class _Waiting(list[tuple[Op, Threads, _Action]]):
    """The warps of a block that wait for a warp of its peer, each with what it came to do."""

    def __init__(self, block: Block) -> None:
        super().__init__()


def _by_warp(d: Decoder, action: _Action, needs: Operand | None = None) -> Step:
    """Runs an action for each warp, once the columns that it `needs` are free.

    In a pair, a warp of each block takes part, and both blocks change at once.
    """
    d.ignore("sync", "aligned", "b32")
    size = take_group(d)

    def each(block: Block, threads: Threads) -> int:
        left = 0
        for warp in threads.groups(WARP_THREADS):
            peers = [peer for peer in group_blocks(block, warp, size) if peer is not block]
            if needs is not None and _waits_for_room(block, warp, needs):
                left |= warp.bits
            elif not all(peer.state(_Waiting) for peer in peers):
                block.state(_Waiting).append((block.op, warp, action))
                reason = "a warp of the peer block to join"
                left |= block.wait((_PEER, warp.bits), warp.bits, reason.__str__, retry=False)
            else:
                action(block, warp)
                for peer in peers:
                    peer.op, partner, theirs = peer.state(_Waiting).pop(0)
                    theirs(peer, partner)
                    peer.wake((_PEER, partner.bits))
        return left

    return whole_groups(WARP_THREADS, each)


def _waits_for_room(block: Block, warp: Threads, size: Operand) -> bool:
    memory, count = block.state(TensorMemory), block.uniform(size, warp)
    if count not in _SIZES:
        message = f"an allocation of {count} columns; it must be a power of two from 32 to 512"
        block.halt("tensor-allocation", message, warp)
    if not memory.may_allocate:
        message = "an allocation after tcgen05.relinquish_alloc_permit"
        block.report("tensor-allocation", message, warp)
    if memory.find_free(count) is not None:
        return False
    block.wait(_ROOM, warp.bits, lambda: f"{count} free columns; {memory.status()}")
    return True


def _columns(block: Block, actor: Actor, first: int, count: int) -> access.Piece:
    lanes = np.arange(TENSOR_LANES)
    return block.state(TensorMemory).block_of_cells(block, actor, first, lanes, count)


@rule("tcgen05.alloc")
def _alloc(d: Decoder) -> Step:
    pointer, size = d.pointer(d.space()), d.source("u32")

    def allocate(block: Block, warp: Threads) -> None:
        memory, count = block.state(TensorMemory), block.uniform(size, warp)
        if (first := memory.find_free(count)) is None:
            message = f"two warps of a pair's block allocate at once, where {memory.status()}"
            block.halt("tensor-allocation", message, warp)
        if count > memory.last_size:
            message = f"an allocation of {count} columns follows a smaller of {memory.last_size}"
            block.report("tensor-allocation", message, warp)
        actor = block.actor(warp, Unit.TENSOR_ALLOCATION, collective=True)
        memory.allocate(first, count, actor)
        piece = _columns(block, actor, first, count)
        memory.region.rows(piece.width, flags=True)[piece.starts] = True
        # A pair allocates as one, so the even block's threads speak for both.
        if block.rank % memory.cta_group == 0:
            access.note(block, actor, piece, Effect.WRITE)
        address = np.array([pointer.uniform(block, warp)])
        rows = access.Rows.shared_by(pointer.space, address, 4, warp.leaders, 4)
        data = np.array([[first]], np.uint32).view(np.uint8)
        access.store(block, actor, rows, data)

    return _by_warp(d, allocate, size)


@rule("tcgen05.dealloc")
def _dealloc(d: Decoder) -> Step:
    address, size = d.sources("u32", "u32")

    def free(block: Block, warp: Threads) -> None:
        memory = block.state(TensorMemory)
        first, count = block.uniform(address, warp), block.uniform(size, warp)
        if first not in memory.allocations or memory.allocations[first][0] != count:
            message = f"{count} columns are freed at address {first:#x}, where {memory.status()}"
            block.halt("tensor-allocation", message, warp)
        actor = block.actor(warp, Unit.TENSOR_ALLOCATION, collective=True)
        access.note(block, actor, _columns(block, actor, first, count), Effect.WRITE)
        memory.free(first)
        block.wake(_ROOM)

    return _by_warp(d, free)


@rule("tcgen05.relinquish_alloc_permit")
def _relinquish(d: Decoder) -> Step:
    d.ignore("sync", "aligned")
    size = take_group(d)

    def relinquish(block: Block, threads: Threads) -> None:
        group_blocks(block, threads, size)
        block.state(TensorMemory).may_allocate = False

    return whole_groups(WARP_THREADS, relinquish)
