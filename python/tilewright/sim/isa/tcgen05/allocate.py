"""Allocating and freeing tensor memory."""

from __future__ import annotations

import numpy as np

from tilewright.sim.check.events import Actor, Effect, Unit
from tilewright.sim.isa.converge import Action, whole_groups
from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.isa.tcgen05.common import group_blocks, take_group
from tilewright.sim.limits import TENSOR_LANES, WARP_THREADS
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.tensor_memory import TensorMemory
from tilewright.sim.machine.threads import Threads

_SIZES = (32, 64, 128, 256, 512)
_ROOM, _PEER = "tensor memory", "peer"


class _Meetings:
    """How many of a pair's collective instructions this block has reached, and finished."""

    def __init__(self, block: Block) -> None:
        self.reached = self.finished = 0


def _by_warp(d: Decoder, action: Action) -> Step:
    """Runs an action for each warp, together with a warp of the peer block if there is one."""
    d.ignore("sync", "aligned", "b32")
    size = take_group(d)

    def each(block: Block, threads: Threads) -> int:
        left, own = 0, block.state(_Meetings)
        for warp in threads.groups(WARP_THREADS):
            peers = group_blocks(block, warp, size)
            own.reached = own.finished + 1
            if any(peer.state(_Meetings).reached < own.reached for peer in peers):
                left |= block.wait(_PEER, warp.bits, lambda: "a warp of the peer block to join")
                continue
            for peer in peers:
                peer.wake(_PEER)
            waits = action(block, warp) or 0
            own.finished += not waits
            left |= waits
        return left

    return whole_groups(WARP_THREADS, each)


def _columns(block: Block, actor: Actor, first: int, count: int) -> access.Piece:
    lanes = np.arange(TENSOR_LANES)
    return block.state(TensorMemory).block_of_cells(block, actor, first, lanes, count)


@rule("tcgen05.alloc")
def _alloc(d: Decoder) -> Step:
    pointer, size = d.pointer(d.space()), d.source("u32")

    def allocate(block: Block, warp: Threads) -> int | None:
        memory, count = block.state(TensorMemory), block.uniform(size, warp)
        if count not in _SIZES:
            message = f"an allocation of {count} columns; it must be a power of two from 32 to 512"
            block.halt("tensor-allocation", message, warp)
        if not memory.may_allocate:
            message = "an allocation after tcgen05.relinquish_alloc_permit"
            block.report("tensor-allocation", message, warp)
        first = memory.find_free(count)
        if first is None:
            return block.wait(_ROOM, warp.bits, lambda: f"{count} free columns; {memory.status()}")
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
        return None

    return _by_warp(d, allocate)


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
