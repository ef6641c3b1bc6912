"""Which pending accesses a new one conflicts with.

It covers shared, global and tensor memory. What a channel orders is no hazard.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import reduce
from itertools import takewhile

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import MAY_ALIAS, SCRATCH, WORK_LOOP
from tilewright_ir.diagnostics import place
from tilewright_ir.targets import WARPGROUP_THREADS
from tilewright_ir.types import is_tile, shape_of, space_of

from .affine import Bounds
from .buffers import is_ring, label_of, shared_layout, window_of
from .channels import CHANNEL_OPS, taking_of
from .effects import (
    ELEMENT_OPS,
    Access,
    changing_arguments,
    own_accesses,
    own_effects,
    pointer_accesses,
)
from .fetches import is_filling
from .footprints import ANYWHERE, Footprint, footprint
from .instructions import Effect
from .owners import Owners, owners_of
from .pending import Hazard, Loop, Memory, Pending, Status, Use, joined
from .structure import (
    LOOPS,
    Op,
    Threads,
    ancestors,
    attribute,
    blocks,
    definer,
    enclosing,
    following,
    identity,
    int_of,
    is_defined_in,
    is_disabled,
    is_same,
    is_within,
    kernel_of,
    origin,
    terminator,
    threads_of,
    trip_count,
    users,
    walk,
)
from .tensor_memory import PRODUCT_OPS, tensor_layout, transfer_layout
from .uniformity import Uniformity

_MAX_PENDING = 128
"""Each access is compared with all that are pending, so no more are told apart."""


class Hazards:
    """Judges the accesses of one kernel. Buffers without an offset share no bytes."""

    def __init__(self, kernel: tile.KernelOp) -> None:
        self.uniformity, self._bounds = Uniformity(kernel), Bounds()
        self._may_alias = MAY_ALIAS in kernel.attributes
        self.is_disabled = is_disabled(kernel, "barriers")
        self._has_waits = self.is_disabled and any(map(waits_for_others, walk(kernel)))
        self._memories: dict[ir.Value, Memory] = {}
        self._footprints: dict[tuple[Use, Loop | None], Footprint] = {}
        self._owners: dict[tuple[Use, Loop | None, int], Owners | None] = {}
        self._verdicts: dict[tuple[Use, Loop | None, Use], bool] = {}
        self._local: dict[tuple[Use, Loop | None, Use], bool] = {}
        self._summaries: dict[Hashable, Use] = {}
        changing = changing_arguments(kernel)
        found = [
            (access, self._memory(access.root))
            for op in walk(kernel)
            for access in own_accesses(op) or _ordered_accesses(op)
            if not isinstance(op, (*CHANNEL_OPS, tile.FetchOp))
            and (space_of(access.buffer) in ("shared", "tmem") or access.root in changing)
        ]
        # The ops on tensor memory carry their own fences.
        asynchronous: dict[tuple[Memory, bool, bool], dict[Threads, int]] = {}
        order = {identity(op): number for number, op in enumerate(walk(kernel))}
        for access, memory in found:
            if memory.space != "tmem" and access.is_async_proxy:
                last = asynchronous.setdefault((memory, access.writes, _follows_fence(access)), {})
                last[threads_of(access.op)] = order[identity(_last_before_end_of(access.op))]
        self._asynchronous = {memory for memory, _, _ in asynchronous}
        self._uses: dict[int, list[Use]] = {}
        for access, memory in found:
            op, taking, is_async = access.op, _taking_of(access.buffer), access.is_async_proxy
            if is_filling(op):
                continue
            threads = threads_of(op)
            is_released = not access.writes and isinstance(taking_of(access.buffer), tile.AwaitOp)
            needs_fence = not is_async and any(
                (writes or access.writes) and memory.overlaps(other, self._may_alias)
                for (other, writes, is_fenced), last in asynchronous.items()
                if not (is_fenced and is_released and other is memory)
                and (len(last) > 1 or last.get(threads, math.inf) >= order[identity(op)])
            )
            use = Use(access, memory, threads, is_async, needs_fence, op, taking)
            self._uses.setdefault(identity(op), []).append(use)
            fills = access.writes and not is_async and isinstance(taking, tile.AcquireOp)
            if fills and any(w and memory.overlaps(other, False) for other, w, _ in asynchronous):
                self._read_at_awaits(memory, taking)
        for wait in walk(kernel, tile.AwaitOp):
            self._read_if_unused(wait)
        self._copied_by_hand = dict.fromkeys(
            (memory, threads_of(op))
            for op in walk(kernel, tile.PtxOp)
            if Effect.COPY_GROUP in own_effects(op)
            for memory in (self._memory(a.root) for a in pointer_accesses(op) if a.writes)
            if any(memory.overlaps(other, False) for other, _, _ in asynchronous)
        )

    def is_for_threads(self, memory: Memory) -> bool:
        """Whether it is a shared buffer that neither TMA nor the tensor cores use."""
        return memory.space == "shared" and memory not in self._asynchronous

    def unfenced_at(self, wait: tile.AsyncWaitOp) -> list[Use]:
        """The author orders a `cp.async` in PTX, but cannot know which later op needs a fence."""
        return [
            Use(Access(wait, memory.root, True), memory, threads, False, True, None, None)
            for memory, threads in self._copied_by_hand
            if threads_of(wait).holds(threads)
        ]

    def _read_at_awaits(self, ring: Memory, acquire: Op) -> None:
        """A fill by threads ends at the wait for its slot, which owes a fence as a read would."""
        for wait in users(acquire.channel, tile.AwaitOp):
            access = Access(wait, ring.root, False)
            self._uses[identity(wait)] = [
                Use(access, ring, threads_of(wait), False, True, None, wait)
            ]

    def _read_if_unused(self, wait: tile.AwaitOp) -> None:
        """Only its own threads know that the fill has landed, even if none of them reads it."""
        ring = origin(wait.channel).payload
        if ring is not None and space_of(ring) == "shared" and not users(wait.result):
            memory = self._memory(ring)
            use = Use(Access(wait, ring, False), memory, threads_of(wait), False, False, None, wait)
            self._uses.setdefault(identity(wait), [use])

    def uses_of(self, op: Op) -> list[Use]:
        """The accesses of `op` itself that can conflict with any."""
        return self._uses.get(identity(op), [])

    def summarised(self, pending: Pending) -> Pending:
        """If there are too many, like accesses to one memory become one that may be anywhere."""
        if len(pending) <= _MAX_PENDING or self.is_disabled:
            return pending
        return joined({}, ((h._replace(use=self._summary(h.use)), s) for h, s in pending.items()))

    def _summary(self, use: Use) -> Use:
        if use.statement is None or _is_awaited_load(use):
            return use
        kind = use.access.writes, commutes(use.access.op), _is_staging(use.access)
        key = use.memory, use.threads, use.is_async_proxy, use.needs_fence, kind
        return self._summaries.setdefault(key, replace(use, statement=None, taking=None))

    def needs_barrier(self, earlier: Hazard, status: Status, later: Use) -> bool:
        use = earlier.use
        if earlier.age is not None or not (use.access.writes or later.access.writes):
            return False
        if not use.memory.overlaps(later.memory, self._may_alias):
            return False
        if _is_ordered_by_channel(earlier, later):
            return False
        is_product = any(isinstance(each.access.op, tile.GemmOp) for each in (use, later))
        is_left = self.is_disabled and (self._has_waits or not is_product)
        if is_left and _is_the_authors(earlier, later):
            return False
        if status.unfenced and later.is_async_proxy:
            return True
        if isinstance(later.access.op, tile.AwaitOp) or any(
            isinstance(u.access.op, tile.AsyncWaitOp) for u in (use, later)
        ):
            return False
        if status.ordered_for is not None and status.ordered_for.holds(later.threads):
            return False
        key = use, earlier.earlier_in, later
        if key not in self._verdicts:
            self._verdicts[key] = self._may_race(*key)
        return self._verdicts[key] and not (
            status.ordered_in_warpgroups and self.stays_in_warpgroups(earlier, later)
        )

    def stays_in_warpgroups(self, earlier: Hazard, later: Use) -> bool:
        """Whether there are several, and each touches only elements that no other does."""
        use, threads = earlier.use, later.threads
        several = threads.count > WARPGROUP_THREADS and threads.in_units_of(WARPGROUP_THREADS)
        if not several or use.threads != threads or later.memory.space != "shared":
            return False
        if (key := (use, earlier.earlier_in, later)) not in self._local:
            self._local[key] = self._keep_apart(*key, WARPGROUP_THREADS)
        return self._local[key]

    def meeting_in(self, loop: Op) -> str | None:
        """Why all its warpgroups must meet at a barrier inside a loop, if they must."""
        uses, threads = [], threads_of(loop)
        for op in walk(loop):
            if isinstance(op, tile.SyncOp | tile.ClusterSyncOp) or waits_for_others(op):
                return f"the threads wait for each other at {place(op)}"
            if publishes(op):
                return f"the atomic at {place(op)} publishes what all of them wrote"
            if own := self.uses_of(op):
                statement = self.uniformity.divergent_control(op, threads)
                uses += [replace(use, statement=statement or op) for use in own]
        if len(uses) > _MAX_PENDING:
            return "it has too many accesses to tell them apart"
        brief = {use.memory for use in uses if _is_born_in(use, loop)}
        for use in uses:
            around = [op for op in ancestors(use.access.op) if isinstance(op, LOOPS)]
            rounds = [None, *(Loop(op, 0) for op in around if is_within(op, loop))]
            for later in uses:
                if use.access.writes and len(brief & {use.memory, later.memory}) > 1:
                    return f"{use}, and may share bytes with `{label_of(later.memory.root)}`"
                for gone in rounds[is_same(use.statement, later.statement) :]:
                    if self.needs_barrier(Hazard(use, gone), Status(False, None, True), later):
                        return f"{use}, and another warpgroup may touch the same elements"
        return None

    def _may_race(self, earlier: Use, loop: Loop | None, later: Use) -> bool:
        if later.memory.space == "tmem":
            return _may_race_in_tensor_memory(earlier, later)
        if earlier.threads == later.threads and later.threads.count == 1:
            return False
        if _is_awaited_load(earlier) and earlier.threads.holds(later.threads):
            return False
        if earlier.memory is not later.memory:
            return True
        if _orders_itself(earlier.access, later.access):
            return False
        ours, theirs = self._footprint(earlier, loop), self._footprint(later, None)
        if not ours.may_race(theirs, self._bounds):
            return False
        if loop is not None and self._tell_trips_apart(earlier, loop.op, later):
            return False
        # Listing the elements takes long, and two whole tiles have told all that it would.
        uses = earlier, later
        if any(u.is_async_proxy for u in uses) or not any(
            isinstance(u.access.op, ELEMENT_OPS) for u in uses
        ):
            return True
        return not self._keep_apart(earlier, loop, later, 1)

    def _tell_trips_apart(self, earlier: Use, loop: Op, later: Use) -> bool:
        """Whether an index of both is the trip's number, plus multiples of the number of trips."""
        ops = earlier.access.op, later.access.op
        if (
            earlier.statement is None
            or not isinstance(loop, scf.ForOp)
            or not (trips := trip_count(loop))
        ):
            return False
        if not all(isinstance(op, ELEMENT_OPS) and is_within(op, loop) for op in ops):
            return False
        buffer, counter = earlier.access.buffer, loop.induction_variable
        if buffer != later.access.buffer or buffer != earlier.memory.root:
            return False
        for pair in zip(*(op.indices for op in ops), strict=True):
            first, second = map(self._bounds.form, pair)
            moving, rest = first.split(lambda value: value == counter)
            stride = abs(moving.terms.get(counter, 0)) * (int_of(loop.step) or 0)
            if first == second and stride and not 0 < rest.sum.divisor <= stride * (trips - 1):
                return True
        return False

    def _keep_apart(self, earlier: Use, loop: Loop | None, later: Use, size: int) -> bool:
        """As they stand, or else with all trips of the short loops around each of them."""
        may_widen = any(u.statement and enclosing(u.statement, scf.ForOp) for u in (earlier, later))
        for is_wide in (False, True)[: 1 + may_widen]:
            first = self._owners_of(earlier, loop, is_wide)
            second = first and self._owners_of(later, None, is_wide)
            if first and second and first.keeps_apart_with(second, size):
                return True
        return False

    def _footprint(self, use: Use, loop: Loop | None) -> Footprint:
        if (use, loop) not in self._footprints:
            if use.statement is None:
                found = ANYWHERE
            elif loop is None:
                found = footprint(use.access, use.statement, self._bounds, self.uniformity)
            else:
                found = self._footprint(use, None).in_earlier_iteration(loop.op, self._bounds)
            self._footprints[use, loop] = found
        return self._footprints[use, loop]

    def _owners_of(self, use: Use, loop: Loop | None, is_wide: bool) -> Owners | None:
        if (statement := use.statement) is None:
            return None
        scopes = [statement] if loop is None else [statement, loop.op]
        if is_wide:
            around = takewhile(_is_branch_or_counted, ancestors(statement))
            scopes += [op for op in around if isinstance(op, scf.ForOp)]

        def varies(value: ir.Value) -> bool:
            changes = any(is_defined_in(value, op) for op in scopes)
            return changes or self.uniformity.varies(value, use.threads)

        scope = reduce(lambda inner, op: op if is_within(inner, op) else inner, scopes)
        if (key := (use, loop, identity(scope))) not in self._owners:
            self._owners[key] = owners_of(use.access, scope, self._bounds, varies)
        return self._owners[key]

    def _memory(self, root: ir.Value) -> Memory:
        if root not in self._memories:
            memory = Memory(root, space_of(root))
            if (alloc := definer(root)) is not None:
                memory.is_scratch = SCRATCH in alloc.attributes
                if (start := attribute(alloc, "offset")) is not None:
                    memory.placement = range(start, start + _size(root))
            self._memories[root] = memory
        return self._memories[root]


def meeting_in(loop: Op) -> str | None:
    """Why all its warpgroups must meet at a barrier inside a loop, if they must."""
    return Hazards(kernel_of(loop)).meeting_in(loop)


def _is_branch_or_counted(op: Op) -> bool:
    return isinstance(op, scf.IfOp) or (isinstance(op, scf.ForOp) and bool(trip_count(op)))


def _last_before_end_of(op: Op) -> Op:
    """The last op in the text after which `op` may still run."""
    loops = [outer for outer in ancestors(op) if isinstance(outer, LOOPS)]
    return terminator(blocks(loops[-1])[-1]) if loops else op


def _size(root: ir.Value) -> int:
    is_shared = space_of(root) == "shared"
    return shared_layout(root).size_bytes if is_shared else tensor_layout(root).columns


def _follows_fence(access: Access) -> bool:
    """Whether it fills a slot whose filler fences as soon as the slot is free."""
    taking = taking_of(access.buffer)
    return isinstance(taking, tile.AcquireOp) and isinstance(
        following(taking)[0], tile.ProxyFenceOp
    )


def _taking_of(buffer: ir.Value) -> Op | None:
    """A fetch gives its slot itself, and a channel gives the slot's number."""
    op = origin(window_of(buffer).base)
    return op if isinstance(op, tile.FetchOp) else taking_of(buffer)


def _is_born_in(use: Use, loop: Op) -> bool:
    """Whether its buffer may hold bytes for only part of an iteration."""
    root = use.memory.root
    if use.memory.space != "shared" or not is_ring(root):
        return use.memory.space == "shared" and is_defined_in(root, loop)
    return shape_of(root)[0] == 1 and use.taking is not None and is_within(use.taking, loop)


def _is_ordered_by_channel(earlier: Hazard, later: Use) -> bool:
    """Whether they lie in slots of one ring that were taken apart, and so passed through it."""
    first, second, loop = earlier.use.taking, later.taking, earlier.earlier_in
    if earlier.use.memory is not later.memory or first is None or second is None:
        return False
    return first != second or (loop is not None and is_within(first, loop.op))


def _may_race_in_tensor_memory(earlier: Use, later: Use) -> bool:
    if isinstance(later.access.op, PRODUCT_OPS) or earlier.threads != later.threads:
        return True
    # Each warp of a warpgroup has lanes of its own.
    if later.threads.count <= WARPGROUP_THREADS:
        return False
    first, second = earlier.access, later.access
    if earlier.statement is None or earlier.memory is not later.memory:
        return True
    ours, theirs = (
        [0 if index is None else int_of(index) for index in window_of(a.buffer).start[-2:]]
        for a in (first, second)
    )
    alike = shape_of(first.buffer) == shape_of(second.buffer) and ours == theirs
    return not alike or None in ours or transfer_layout(first.op).replication > 1


def _is_the_authors(earlier: Hazard, later: Use) -> bool:
    """Whether the source has a place between the two for a barrier, and names their memory."""
    if earlier.use.memory.is_scratch and (later.memory.is_scratch or later.memory.space == "tmem"):
        return False
    if earlier.earlier_in is not None:
        return WORK_LOOP not in earlier.earlier_in.op.attributes
    return not _feeds(earlier.use, later)


def _feeds(earlier: Use, later: Use) -> bool:
    """Whether a tile that the one reads goes into the other, as in a copy or scan in place."""
    if earlier.statement is None or later.statement is None:
        return False
    seen, reached = set[int](), [earlier.statement]
    for op in reached:
        for user in (user for value in op.results if is_tile(value) for user in users(value)):
            if identity(user) not in seen:
                seen.add(identity(user))
                reached.append(user)
    return identity(later.statement) in seen


def _is_awaited_load(use: Use) -> bool:
    """Whether it is a fill of shared memory, which each of its threads sees land."""
    if isinstance(op := use.access.op, tile.AwaitOp):
        return True
    return use.is_async_proxy and isinstance(op, tile.CopyOp) and space_of(op.target) == "shared"


def _orders_itself(earlier: Access, later: Access) -> bool:
    """Pairs on one buffer that need no barrier, whichever elements they touch."""
    first, second = earlier.op, later.op
    if _is_staging(earlier):
        return isinstance(second, tile.WriteOp) and is_same(second.staging, earlier.buffer)
    return commutes(first) is not None and commutes(first) == commutes(second)


def _is_staging(access: Access) -> bool:
    return isinstance(access.op, tile.WriteOp) and is_same(access.op.staging, access.buffer)


def waits_for_others(op: Op) -> bool:
    """Whether the author may make threads wait here for some that are elsewhere."""
    return not isinstance(op, CHANNEL_OPS) and Effect.WAITS in own_effects(op)


def may_signal(op: Op) -> bool:
    """Whether the author may make other threads wait for it."""
    if isinstance(op, tile.AtomicOp):
        return space_of(op.buffer) == "shared" and op.order is not None
    signals = Effect.MBARRIER | Effect.ARRIVES | Effect.WAITS
    return bool(own_effects(op) & signals) and not isinstance(op, (tile.WaitOp, *CHANNEL_OPS))


def polls(op: Op) -> bool:
    """Whether it is a loop that may spin on a flag which other threads of the block set."""
    atomics = walk(op, tile.AtomicOp) if isinstance(op, scf.WhileOp) else ()
    return any(space_of(each.buffer) == "shared" and each.order is not None for each in atomics)


def publishes(op: Op) -> bool:
    """Whether it is an atomic that releases."""
    return isinstance(op, tile.AtomicOp) and Effect.RELEASE in own_effects(op)


def _ordered_accesses(op: Op) -> list[Access]:
    is_ordered = isinstance(op, tile.PtxOp) and op.ordered
    return [a for a in pointer_accesses(op) if space_of(a.buffer) == "shared"] if is_ordered else []


def commutes(op: Op) -> str | None:
    """The kind of an atomic update whose order among its like cannot be seen."""
    if isinstance(op, tile.WriteOp):
        return "add" if op.accumulate else None
    if not isinstance(op, tile.AtomicOp) or next(iter(op.result.uses), None) is not None:
        return None
    kind: str = op.kind.value
    return None if op.order is not None or kind in ("exchange", "cas", "store", "nibble") else kind
