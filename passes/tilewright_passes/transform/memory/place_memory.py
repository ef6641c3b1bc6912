"""Gives each shared buffer and barrier its bytes."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import ROLE, SHARED_BYTES
from tilewright_ir.diagnostics import KernelError, place, remark
from tilewright_ir.targets import MBARRIER_BYTES, TARGETS
from tilewright_ir.types import element_of, shape_of, space_of

from ...analysis.buffers import is_ring, label_of, shared_layout
from ...analysis.channels import PRODUCER
from ...analysis.effects import accesses
from ...analysis.fetches import by_threads
from ...analysis.lifetimes import scope_of
from ...analysis.pool import Pool, plan_pool
from ...analysis.structure import Op, attribute, identity, origin, target_of, users, walk
from ...base import KernelPass
from ...edit import after, before, set_attribute
from ..schedule.channels import hold_producer, in_role_of

_COST_OF_REFILLING = 0.05
"""About the share of a loop's time in which its first loads arrive."""
_COST_OF_WAITING = 0.2


class PlaceMemory(KernelPass):
    """Sets `offset` on shared buffers, and `tile.shared_bytes` on the kernel.

    Buffers that are never live together share bytes if that makes the kernel fit, or fits more
    blocks on an SM. It runs before the roles are split, while program order still tells when each
    is live. A producer runs ahead of that order, so it is held before a ring that takes over bytes:

        scf.for { tile.fetch %first }          scf.for { tile.fetch %first }
        scf.for { tile.fetch %second }   ->    tile.drain %first {tile.role = "producer"}
                                               scf.for { tile.fetch %second }
    """

    name = "tile-place-memory"

    def apply(self, kernel: tile.KernelOp) -> None:
        pool = plan_pool(kernel)
        if not pool.fits and _await_operands(kernel):
            pool = plan_pool(kernel)
        check_room(kernel, pool.size_bytes)
        for claim, offset in pool.offsets.items():
            set_attribute(origin(claim.buffer), "offset", offset)
        set_attribute(kernel, SHARED_BYTES, end := pool.buffer_bytes)
        if (total := sum(claim.size_bytes for claim in pool.offsets)) > end:
            remark(kernel, "memory", f"buffers of {total} bytes in all take turns in {end}")
        _order_takeovers(kernel, pool)


class PlaceBarriers(KernelPass):
    """Sets `offset` on mbarriers, which follow the buffers, once all of them are known.

    Before:

        tile.kernel @k() threads(32) grid(1) attributes {tile.shared_bytes = 4096} {
          %full = tile.alloc_barriers "full" arrivals [1, 1] : !tile.barriers<2>
        }

    After:

        %full = tile.alloc_barriers "full" arrivals [1, 1] {offset = 4096 : i64}
    """

    name = "tile-place-barriers"

    def apply(self, kernel: tile.KernelOp) -> None:
        end = attribute(kernel, SHARED_BYTES, 0)
        for op in walk(kernel, tile.AllocBarriersOp):
            set_attribute(op, "offset", end)
            end += len(op.arrivals) * MBARRIER_BYTES
        check_room(kernel, end)
        set_attribute(kernel, SHARED_BYTES, end)


def _await_operands(kernel: tile.KernelOp) -> bool:
    """Ends each MMA on a plain buffer at once, so that the next can have its bytes. Says if any."""
    gemms = [op for op in walk(kernel, tile.GemmOp) if op.in_flight]
    holders = [op for op in gemms if not all(is_ring(a.root) for a in accesses(op, "shared"))]
    for op in holders:
        text = "the threads wait for this MMA at once, as its operands take turns in shared memory"
        remark(op, "schedule", text, taken=False, help="use smaller tiles", cost=_COST_OF_WAITING)
        with after(op):
            tile.mma_wait(0)
    return bool(holders)


def _producers_fetches(buffer: ir.Value) -> list[Op]:
    return [op for op in users(buffer, tile.FetchOp) if attribute(op, ROLE) == PRODUCER]


def _order_takeovers(kernel: tile.KernelOp, pool: Pool) -> None:
    """Barriers order the rings that the author's threads fill."""
    starts: dict[int, tuple[Op, list[tuple[ir.Value, ir.Value]]]] = {}
    for ring, other in pool.takeovers:
        if _producers_fetches(ring.buffer):
            start = scope_of([ring.buffer])[0]
            starts.setdefault(identity(start), (start, []))[1].append((ring.buffer, other.buffer))
    for start, pairs in starts.values():
        earlier = {other: _producers_fetches(other) for _, other in pairs}
        # A partner's producer fills a multicast ring too, and drains only what it filled itself.
        is_enough = all(
            earlier[other] and _is_multicast(other) >= _is_multicast(ring) for ring, other in pairs
        )
        with before(start):
            for other in (other for other, fetches in earlier.items() if fetches):
                in_role_of(PRODUCER, tile.DrainOp(other))
            if not is_enough:
                hold_producer(kernel)
            stored = any(by_threads(op) for fetches in earlier.values() for op in fetches)
            if stored and target_of(kernel).has_tma:
                in_role_of(PRODUCER, tile.ProxyFenceOp())
        rings, others = (_names(list(each)) for each in zip(*pairs, strict=True))
        text = f"the producer waits here before it fills {rings}, in the bytes of {others}"
        help = "use smaller tiles or fewer stages, or give loops in turn tiles of one shape"
        remark(start, "pipeline", text, taken=False, help=help, cost=_COST_OF_REFILLING)


def _is_multicast(ring: ir.Value) -> bool:
    return any(op.multicast for op in _producers_fetches(ring))


def _names(buffers: list[ir.Value]) -> str:
    return " and ".join(dict.fromkeys(f"`{label_of(buffer)}`" for buffer in buffers))


def check_room(kernel: tile.KernelOp, needed_bytes: int) -> None:
    target = target_of(kernel)
    if needed_bytes <= target.shared_bytes:
        return
    allocs = (op.result for op in walk(kernel, tile.AllocOp))
    shared = [buffer for buffer in allocs if space_of(buffer) == "shared"]
    buffers = sorted(shared, key=lambda buffer: -shared_layout(buffer).size_bytes)
    notes = []
    for buffer in buffers:
        shape = [str(size) for size in shape_of(buffer)]
        stages = f"{shape.pop(0)} stages of " if is_ring(buffer) else ""
        notes.append(
            f"`{label_of(buffer)}` takes {shared_layout(buffer).size_bytes} bytes: "
            f"{stages}{'x'.join(shape)} {element_of(buffer)}, from {place(origin(buffer))}"
        )
    limit = f"{target.name} has {target.shared_bytes} for a block"
    if target.shared_bytes < TARGETS[target.name].shared_bytes:
        limit = f"a block on this card can have {target.shared_bytes}"
    raise KernelError(
        origin(buffers[0]).location if buffers else kernel.location,
        f"this kernel needs {needed_bytes} bytes of shared memory, but {limit}",
        notes,
        "use smaller tiles",
    )
