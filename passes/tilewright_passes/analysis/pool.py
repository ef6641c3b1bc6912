"""Where shared buffers can lie in the block's pool, and how many blocks then fit an SM."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.targets import MBARRIER_BYTES, RESERVED_SHARED_BYTES, WARPGROUP_THREADS
from tilewright_ir.types import shape_of, space_of

from .buffers import is_ring, shared_layout, views_of
from .effects import is_collective, scheduled_by_hand
from .fetches import is_filling
from .registers import consumer_registers, least_at_launch, peak_registers
from .structure import (
    LOOPS,
    Op,
    ancestors,
    attribute,
    grid_of,
    identity,
    is_disabled,
    is_same,
    is_within,
    kernel_of,
    sm_count,
    target_of,
    users,
    walk,
)

_MAX_PLANNED_BLOCKS = 4
"""More blocks on an SM than this hide no more latency in a kernel that has a producer."""
_SPARE_REGISTERS = 8
_BARRIERS_PER_TENSOR_PRODUCT = 8


@dataclass(frozen=True)
class Tenant:
    """A buffer, and the first and last op, in program order, between which it holds its bytes."""

    buffer: ir.Value
    size_bytes: int
    alignment_bytes: int
    first: float
    last: float


@dataclass(frozen=True)
class Pool:
    offsets: dict[ir.Value, int]
    buffer_bytes: int
    barrier_bytes: int
    """Room, after the buffers, for the barriers that exist and those that copies will need."""

    @property
    def size_bytes(self) -> int:
        return self.buffer_bytes + self.barrier_bytes


def plan_pool(kernel: tile.KernelOp) -> Pool:
    """Buffers share bytes only if that makes room, since it costs barriers."""
    tenants, barrier_bytes = _tenants(kernel), _barrier_count(kernel) * MBARRIER_BYTES
    apart, together = (Pool(*_pack(tenants, reuse), barrier_bytes) for reuse in (False, True))
    gains = _blocks_by_memory(kernel, together) > _blocks_by_memory(kernel, apart)
    return together if gains and not is_disabled(kernel, "barriers") else apart


def placed_pool(kernel: tile.KernelOp) -> Pool:
    """The size of the pool once `tile-place-memory` has run, or else as it is planned."""
    placed = attribute(kernel, "tile.shared_bytes")
    if placed is None:
        return plan_pool(kernel)
    return Pool({}, placed, _barrier_count(kernel) * MBARRIER_BYTES)


def most_bytes(kernel: tile.KernelOp) -> int:
    """No placement of its buffers and barriers takes more."""
    allocs = (op.result for op in walk(kernel, tile.AllocOp))
    layouts = [shared_layout(buffer) for buffer in allocs if space_of(buffer) == "shared"]
    padded = sum(layout.size_bytes + layout.alignment_bytes for layout in layouts)
    return padded + _barrier_count(kernel) * MBARRIER_BYTES


def live_bytes(op: Op) -> int:
    """What the buffers take that hold their bytes when `op` starts, and all barriers."""
    kernel = kernel_of(op)
    position = next(n for n, other in enumerate(walk(kernel)) if identity(other) == identity(op))
    live = (each for each in _tenants(kernel) if each.first <= position <= each.last)
    return sum(each.size_bytes for each in live) + _barrier_count(kernel) * MBARRIER_BYTES


def blocks_per_sm(kernel: tile.KernelOp, pool: Pool) -> int:
    """How many blocks to budget for. Zero if the buffers do not fit at all."""
    most = min(_blocks_by_memory(kernel, pool), _MAX_PLANNED_BLOCKS)
    with_producer = target_of(kernel).sm_threads // (kernel.threads.value + WARPGROUP_THREADS)
    if (asked := attribute(kernel, "tile.blocks_per_sm")) is not None:
        if walk(kernel, tile.FetchOp):
            most = min(most, with_producer)
        most, least = int(min(asked, most)), least_at_launch(kernel)
        while most > 1 and consumer_registers(kernel, peak_registers(kernel), most) < least:
            most -= 1
        return most
    if "tile.persistent" in kernel.attributes:
        return min(most, 1)
    grid = grid_of(kernel)
    if None not in grid:
        most = min(most, max(-(-math.prod(size or 0 for size in grid) // sm_count(kernel)), 1))
    most, needed = min(most, with_producer), peak_registers(kernel)
    while most > 1 and consumer_registers(kernel, needed, most) < needed + _SPARE_REGISTERS:
        most -= 1
    return most


def _blocks_by_memory(kernel: tile.KernelOp, pool: Pool) -> int:
    target = target_of(kernel)
    room = target.shared_bytes + RESERVED_SHARED_BYTES
    fitting = room // (pool.size_bytes + RESERVED_SHARED_BYTES)
    return int(min(fitting, target.sm_threads // kernel.threads.value))


def _barrier_count(kernel: tile.KernelOp) -> int:
    count = sum(len(op.arrivals) for op in walk(kernel, tile.AllocBarriersOp))
    copies = (op for op in walk(kernel, tile.CopyOp) if not is_filling(op))
    count += sum(attribute(op, "via") != "threads" for op in copies)
    products = sum(attribute(op, "via") == "tcgen05" for op in walk(kernel, tile.GemmOp))
    count += (products + len(walk(kernel, tile.TensorMmaOp))) * _BARRIERS_PER_TENSOR_PRODUCT
    rings = {op.ring for op in walk(kernel, tile.FetchOp)}
    return count + sum(2 * shape_of(ring)[0] for ring in rings)


def _pack(tenants: list[Tenant], reuse: bool) -> tuple[dict[ir.Value, int], int]:
    """First fit, most aligned and largest first."""
    placed: list[tuple[int, Tenant]] = []
    for tenant in sorted(tenants, key=lambda t: (-t.alignment_bytes, -t.size_bytes)):
        offset = 0
        for start, other in placed:
            if reuse and (other.last < tenant.first or tenant.last < other.first):
                continue
            if offset + tenant.size_bytes <= start:
                break
            end = max(offset, start + other.size_bytes)
            offset = -(-end // tenant.alignment_bytes) * tenant.alignment_bytes
        placed.append((offset, tenant))
        placed.sort(key=lambda entry: entry[0])
    end = max((start + tenant.size_bytes for start, tenant in placed), default=0)
    return {t.buffer: start for start, t in placed}, -(-end // MBARRIER_BYTES) * MBARRIER_BYTES


def _tenants(kernel: tile.KernelOp) -> list[Tenant]:
    everything = walk(kernel)
    position = {identity(op): number for number, op in enumerate(everything)}
    ends = dict(position)
    for op in reversed(everything[1:]):
        outer = identity(op.parent)
        ends[outer] = max(ends[outer], ends[identity(op)])
    drains = [op for op in everything if isinstance(op, tile.MmaWaitOp) and not op.pending.value]
    by_hand = _has_own_asynchrony(kernel)
    repeats = "tile.persistent" in kernel.attributes

    lacks_collectives: dict[int, bool] = {}

    def is_undivided(op: Op) -> bool:
        """Whether buffers cannot take turns inside it: it repeats, or may have no barrier."""
        if isinstance(op, scf.IfOp) and identity(op) not in lacks_collectives:
            lacks_collectives[identity(op)] = not any(map(is_collective, walk(op)))
        return lacks_collectives.get(identity(op), isinstance(op, (*LOOPS, tile.ParallelOp)))

    def span(use: Op, alloc: Op) -> tuple[float, float]:
        outer = [op for op in ancestors(use) if not is_within(alloc, op)]
        if isinstance(use, tile.AddressOp | tile.TmaLoadOp | tile.TmaStoreOp | tile.AsyncCopyOp):
            return -math.inf, math.inf
        if (
            isinstance(use, tile.TensorMmaOp | tile.TensorCopyOp)
            and "blocking" not in use.attributes
        ):
            return -math.inf, math.inf
        if by_hand and any(isinstance(op, tile.RoleOp) for op in ancestors(use)):
            return -math.inf, math.inf
        whole = next(filter(is_undivided, outer[::-1]), use)
        first, last = float(position[identity(whole)]), float(ends[identity(whole)])
        if isinstance(use, tile.WriteOp) and is_same(use.staging, alloc.result):
            looped = repeats or any(isinstance(op, LOOPS) for op in ancestors(use))
            return -math.inf if looped else first, math.inf
        if isinstance(use, tile.GemmOp) and use.in_flight:
            later = (position[identity(op)] for op in drains if _always_follows(op, use))
            last = max(last, next((n for n in later if n > position[identity(use)]), math.inf))
        return first, last

    tenants = []
    for alloc in everything:
        if isinstance(alloc, tile.AllocOp) and space_of(alloc.result) == "shared":
            uses = [use for view in views_of(alloc.result) for use in users(view)]
            touching = (u for u in uses if not isinstance(u, tile.SliceOp | tile.ReinterpretOp))
            spans = [span(use, alloc) for use in touching] or [(0, 0)]
            first, last = min(start for start, _ in spans), max(end for _, end in spans)
            if is_ring(alloc.result):
                first, last = -math.inf, math.inf if repeats else last
            layout = shared_layout(alloc.result)
            tenants.append(
                Tenant(alloc.result, layout.size_bytes, layout.alignment_bytes, first, last)
            )
    return tenants


def _always_follows(wait: Op, gemm: Op) -> bool:
    return is_within(gemm, wait.parent.opview) or isinstance(wait.parent.opview, tile.KernelOp)


def _has_own_asynchrony(kernel: tile.KernelOp) -> bool:
    """Whether roles may run side by side, ordered by barriers that the compiler does not see."""
    return scheduled_by_hand(kernel) is not None and bool(walk(kernel, tile.RoleOp))
