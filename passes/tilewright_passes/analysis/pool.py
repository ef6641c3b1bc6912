"""The plan of shared memory: where buffers can lie, and how many blocks then fit an SM.

Nothing here changes the IR, so a pass can ask what a choice would cost before it makes it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import BLOCKS_PER_SM, SCRATCH, SHARED_BYTES
from tilewright_ir.shared_layout import SharedLayout
from tilewright_ir.targets import MBARRIER_BYTES, RESERVED_SHARED_BYTES, WARPGROUP_THREADS
from tilewright_ir.types import shape_of, space_of

from ..records import entity, record
from .buffers import is_ring, shared_layout, views_of
from .fetches import is_filling
from .lifetimes import Lifetime, Lifetimes, scope_of, uses_of
from .registers import least_at_launch, peak_registers
from .resources import consumer_registers
from .structure import (
    Op,
    attribute,
    grid_of,
    is_disabled,
    is_persistent,
    kernel_of,
    origin,
    sm_count,
    target_of,
    users,
    walk,
)

MAX_PLANNED_BLOCKS = 4
"""More blocks on an SM than this hide no more latency in a kernel that has a producer."""
_SPARE_REGISTERS = 8
_BARRIERS_PER_SLOT = 2
_BARRIERS_PER_TENSOR_MMA = 8
_PATTERN_BYTES = 1024


@entity
class Claim:
    """The bytes that a buffer needs, and when. One that does not exist yet is None."""

    buffer: ir.Value | None
    size_bytes: int
    alignment_bytes: int
    lifetime: Lifetime
    slots: int = 0
    """How many it has, if it is a ring."""


@record
class Pool:
    offsets: Mapping[Claim, int]
    buffer_bytes: int
    barrier_bytes: int
    """Room, after the buffers, for the barriers that exist and those that will be needed."""
    room_bytes: int
    takeovers: Sequence[tuple[Claim, Claim]] = ()
    """Each ring with a buffer whose bytes it takes over, which its fetches must wait for."""
    shares_in_loops: bool = False
    """Whether two buffers of one loop share bytes, which takes barriers in each iteration."""

    @property
    def size_bytes(self) -> int:
        return self.buffer_bytes + self.barrier_bytes

    @property
    def fits(self) -> bool:
        return self.size_bytes <= self.room_bytes

    @property
    def stalls(self) -> bool:
        return bool(self.takeovers)


def _may_swizzle(op: Op) -> bool:
    """Whether it may lay the author's swizzle over a buffer that the compiler takes as plain."""
    if isinstance(op, tile.TensorMapOp):
        return bool(op.swizzle.value)
    return isinstance(op, tile.PtxOp) and "wgmma.mma_async" in op.text.value


class Demand:
    """What a kernel asks of shared memory, for as long as it does not change."""

    def __init__(self, kernel: tile.KernelOp, persistent: bool | None = None) -> None:
        if persistent is None:
            persistent = is_persistent(kernel)
        self._kernel, self._target = kernel, target_of(kernel)
        self.lifetimes = Lifetimes(kernel, persistent)
        self._swizzles_by_hand = any(map(_may_swizzle, self.lifetimes.ops))
        allocs = (op.result for op in self.lifetimes.ops if isinstance(op, tile.AllocOp))
        self.claims = [self._claim(buffer) for buffer in allocs if space_of(buffer) == "shared"]
        self._barriers = sum(map(_barriers_of, self.lifetimes.ops))

    def _claim(self, buffer: ir.Value) -> Claim:
        layout, uses = shared_layout(buffer), uses_of(buffer) if is_ring(buffer) else ()
        if not any(isinstance(op, tile.FetchOp | tile.AcquireOp) for op in uses):
            lifetime, slots = self.lifetimes.of_buffer(buffer), 0
        else:
            lifetime, slots = self.lifetimes.of_statements(scope_of([buffer])), shape_of(buffer)[0]
        alignment = layout.alignment_bytes
        if self._swizzles_by_hand and any(users(v, tile.AddressOp) for v in views_of(buffer)):
            alignment = max(alignment, min(_PATTERN_BYTES, 1 << layout.size_bytes.bit_length() - 1))
        return Claim(buffer, layout.size_bytes, alignment, lifetime, slots)

    def resized(self, ring: Claim, slots: int) -> Claim:
        """With none, it is a plain buffer that is filled in order."""
        layout = shared_layout(ring.buffer)
        size = replace(layout, shape=(max(slots, 1), *layout.shape[1:])).size_bytes
        if slots:
            return replace(ring, size_bytes=size, slots=slots)
        lifetime = self.lifetimes.of_statements(scope_of([ring.buffer], ahead=False))
        return replace(ring, size_bytes=size, lifetime=lifetime, slots=0)

    def staging(self, size_bytes: int) -> Claim:
        """Of a buffer to stage writes, before it is known which."""
        return Claim(None, size_bytes, _PATTERN_BYTES, self.lifetimes.forever)

    def barrier_bytes(self, claims: Iterable[Claim]) -> int:
        slots = sum(claim.slots for claim in claims)
        return (self._barriers + slots * _BARRIERS_PER_SLOT) * MBARRIER_BYTES

    def plan(self, claims: Sequence[Claim] | None = None) -> Pool:
        """Buffers share bytes only if that makes room, since it costs barriers.

        Those of one loop do so only if it makes more room than the others can.

        A ring takes over bytes only if the blocks that are asked for do not fit otherwise, since
        its fetches can then not run ahead of the statements before.
        """
        claims = self.claims if claims is None else claims
        pool = self._packed(claims, lambda first, second: False)
        if is_disabled(self._kernel, "barriers"):
            return pool if pool.fits else self._packed(claims, self._share_scratch)
        most = self._target.sm_threads // self._kernel.threads.value
        asked = attribute(self._kernel, BLOCKS_PER_SM, 1)
        for may_share, wanted in (
            (self._share_cheaply, most),
            (self._share_freely, most),
            (self._take_turns, min(asked, most)),
        ):
            if (blocks := blocks_by_memory(self._kernel, pool)) < wanted:
                other = self._packed(claims, may_share)
                if blocks_by_memory(self._kernel, other) > blocks:
                    pool = other
        return pool

    def _take_turns(self, first: Claim, second: Claim) -> bool:
        ours, theirs, precedes = first.lifetime, second.lifetime, self.lifetimes.precedes
        return precedes(ours, theirs) or precedes(theirs, ours)

    def _share_freely(self, first: Claim, second: Claim) -> bool:
        waits = self._follows(first, second) or self._follows(second, first)
        return not waits and self._take_turns(first, second)

    def _share_cheaply(self, first: Claim, second: Claim) -> bool:
        return not _in_one_loop(first, second) and self._share_freely(first, second)

    def _share_scratch(self, first: Claim, second: Claim) -> bool:
        """The compiler orders its own buffers even where the author places all other barriers."""
        buffers = first.buffer, second.buffer
        are_ours = all(each is not None and SCRATCH in origin(each).attributes for each in buffers)
        return are_ours and self._share_freely(first, second)

    def _follows(self, ring: Claim, other: Claim) -> bool:
        """Whether it is a ring, and the other may have been in use before it."""
        ours, theirs = ring.lifetime, other.lifetime
        repeats = ours.cycle is not None and ours.cycle == theirs.cycle
        return bool(ring.slots) and (repeats or self.lifetimes.precedes(theirs, ours))

    def _packed(self, claims: Sequence[Claim], may_share: Callable[[Claim, Claim], bool]) -> Pool:
        """First fit, most aligned and largest first."""
        placed: list[tuple[int, Claim]] = []
        sharers: list[tuple[Claim, Claim]] = []
        for claim in sorted(claims, key=lambda c: (-c.alignment_bytes, -c.size_bytes)):
            offset = 0
            for start, other in placed:
                if may_share(claim, other):
                    continue
                if offset + claim.size_bytes <= start:
                    break
                offset = _rounded(max(offset, start + other.size_bytes), claim.alignment_bytes)
            for start, other in placed:
                if start < offset + claim.size_bytes and offset < start + other.size_bytes:
                    sharers += (claim, other), (other, claim)
            placed.append((offset, claim))
            placed.sort(key=lambda entry: entry[0])
        end = max((start + claim.size_bytes for start, claim in placed), default=0)
        takeovers = [pair for pair in sharers if self._follows(*pair)]
        holds = len({ring for ring, _ in takeovers}) * _BARRIERS_PER_SLOT * MBARRIER_BYTES
        return Pool(
            {claim: start for start, claim in placed},
            _rounded(end, MBARRIER_BYTES),
            self.barrier_bytes(claims) + holds,
            self._target.shared_bytes,
            takeovers,
            any(_in_one_loop(*pair) for pair in sharers),
        )


def plan_pool(kernel: tile.KernelOp, persistent: bool | None = None, staging: int = 0) -> Pool:
    """The pool as the kernel is, or if it did or did not persist, or with bytes to stage writes."""
    demand = Demand(kernel, persistent)
    return demand.plan([*demand.claims, demand.staging(staging)] if staging else None)


def placed_pool(kernel: tile.KernelOp) -> Pool:
    """The size of the pool once `tile-place-memory` has run, or else as it is planned."""
    demand = Demand(kernel)
    if (placed := attribute(kernel, SHARED_BYTES)) is None:
        return demand.plan()
    return Pool({}, placed, demand.barrier_bytes(demand.claims), target_of(kernel).shared_bytes)


def has_room(kernel: tile.KernelOp, staging: SharedLayout, writes: Sequence[Op]) -> bool:
    """Whether a buffer to stage these writes costs no block its SM, and no loop a wait."""
    demand = Demand(kernel)
    lifetime = demand.lifetimes.of_staging(writes)
    extra = Claim(None, staging.size_bytes, staging.alignment_bytes, lifetime)
    old, new = demand.plan(), demand.plan([*demand.claims, extra])
    if not new.fits or new.stalls > old.stalls or new.shares_in_loops > old.shares_in_loops:
        return False
    blocks = blocks_by_memory(kernel, new)
    return blocks >= blocks_by_memory(kernel, old) or blocks >= blocks_per_sm(kernel, old)


def live_bytes(op: Op) -> int:
    """What the buffers take that hold their bytes when `op` starts, and all barriers."""
    demand = Demand(kernel_of(op))
    live = (c for c in demand.claims if c.lifetime.holds(demand.lifetimes.position(op)))
    return sum(claim.size_bytes for claim in live) + demand.barrier_bytes(demand.claims)


def blocks_per_sm(kernel: tile.KernelOp, pool: Pool) -> int:
    """How many blocks to budget for. Zero if the buffers do not fit at all."""
    most = min(blocks_by_memory(kernel, pool), MAX_PLANNED_BLOCKS)
    with_producer = target_of(kernel).sm_threads // (kernel.threads.value + WARPGROUP_THREADS)
    if (asked := attribute(kernel, BLOCKS_PER_SM)) is not None:
        if walk(kernel, tile.FetchOp):
            most = min(most, with_producer)
        most, least = int(min(asked, most)), least_at_launch(kernel)
        while most > 1 and consumer_registers(kernel, peak_registers(kernel), most) < least:
            most -= 1
        return most
    if is_persistent(kernel):
        return min(most, 1)
    most, needed = min(most, blocks_by_grid(kernel), with_producer), peak_registers(kernel)
    while most > 1 and consumer_registers(kernel, needed, most) < needed + _SPARE_REGISTERS:
        most -= 1
    return most


def blocks_by_grid(kernel: tile.KernelOp) -> int:
    """The most that one SM gets, if the grid is spread evenly."""
    if None in (grid := grid_of(kernel)):
        return sys.maxsize
    return max(-(-math.prod(size or 0 for size in grid) // sm_count(kernel)), 1)


def blocks_by_memory(kernel: tile.KernelOp, pool: Pool) -> int:
    fitting = (pool.room_bytes + RESERVED_SHARED_BYTES) // (pool.size_bytes + RESERVED_SHARED_BYTES)
    return int(min(fitting, target_of(kernel).sm_threads // kernel.threads.value))


def _in_one_loop(first: Claim, second: Claim) -> bool:
    return first.lifetime.loop is not None and first.lifetime.loop == second.lifetime.loop


def _barriers_of(op: Op) -> int:
    """The mbarriers that it is, or will need. Those of rings are counted with their slots."""
    if isinstance(op, tile.AllocBarriersOp):
        return len(op.arrivals)
    if isinstance(op, tile.ChannelOp):
        return 0 if op.payload is not None else _BARRIERS_PER_SLOT * int(op.depth.value)
    if isinstance(op, tile.TicketOp):
        return _BARRIERS_PER_SLOT * shape_of(op.slots)[0]
    if isinstance(op, tile.CopyOp):
        return _BARRIERS_PER_SLOT * (attribute(op, "via") != "threads" and not is_filling(op))
    is_gemm = isinstance(op, tile.GemmOp) and attribute(op, "via") == "tcgen05"
    return _BARRIERS_PER_TENSOR_MMA if is_gemm or isinstance(op, tile.TensorMmaOp) else 0


def _rounded(size: int, grain: int) -> int:
    return -(-size // grain) * grain
