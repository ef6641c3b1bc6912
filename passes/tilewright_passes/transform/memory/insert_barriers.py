"""Derives barriers and proxy fences from what ops read and write."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.attributes import WORK_LOOP
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import KernelError, remark
from tilewright_ir.targets import WARPGROUP_THREADS

from ...analysis import hazards, pending
from ...analysis.buffers import label_of
from ...analysis.channels import authors_role
from ...analysis.hazards import Hazards
from ...analysis.named_barriers import free_ids
from ...analysis.pending import Hazard, Loop, Pending, Status, Use
from ...analysis.structure import (
    LOOPS,
    Op,
    Threads,
    attribute,
    blocks,
    body,
    definer,
    enclosing,
    identity,
    threads_inside,
    trip_count,
    walk,
)
from ...analysis.tensor_memory import PRODUCT_OPS
from ...base import KernelPass
from ...edit import before, in_role
from ..control.form_roles import can_sync

_STARTS_ONLY = (tile.TmaLoadOp, tile.TmaStoreOp, tile.AsyncCopyOp, tile.AsyncMoveOp)
"""Something else waits for these, so they are hazards only from that wait on."""
_ON_CHANNELS = (tile.CommitOp, tile.ReleaseOp)
_HANDS_OVER = (tile.SyncOp, tile.ClusterSyncOp, tile.ArriveOp, *_ON_CHANNELS)
_COPY_WAITS = (tile.StoreWaitOp, tile.AsyncWaitOp)
_ORDERS = (*_HANDS_OVER, *_COPY_WAITS, tile.ProxyFenceOp, tile.MmaWaitOp, tile.AwaitOp)


class InsertBarriers(KernelPass):
    """Makes the statements of each thread range take effect in order, in all memory.

    It needs placed buffers, so that two which share bytes or columns are ordered too. It runs once
    the roles are split, on the author's threads: channels order the other roles. A barrier goes
    before each statement that may touch what another thread touched since the last one, also around
    loop back edges. A proxy fence goes before the first hand-over after threads access bytes that
    TMA or the tensor cores also use.

        tile.write %p to %weights          tile.write %p to %weights
        tile.gemm %weights, %v       ->    tile.proxy_fence
                                           tile.sync
                                           tile.gemm %weights, %v

    In a loop whose warpgroups each keep to their own elements, each has a barrier of its own.
    A barrier for all of them never stands within a turn, where it would wait for ever.

    Where the author has roles wait for each other, disjoint roles are left to those waits, and no
    barrier holds back threads that a waiting role may depend on. With `barriers` in `tile.disable`,
    it inserts only those that the author has no way to write, and in a kernel with no waits of the
    author's those around a product, which nothing else could order.
    """

    name = "tile-insert-barriers"

    def apply(self, kernel: tile.KernelOp) -> None:
        _Orderer(kernel).run()


@dataclass(eq=False)
class _Step:
    """A statement that bears on ordering. Loops are gone over several times, and the IR is slow."""

    op: Op
    threads: Threads
    own: list[Use] = field(default_factory=list)
    regions: list[list[_Step]] = field(default_factory=list)
    """Empty if the threads may part ways inside, so that no barrier can stand there."""
    arrives: bool = False
    waits: bool = False
    """It may wait for threads outside its range."""
    publishes: bool = False
    is_per_warpgroup: bool = False
    """It is a barrier at which each warpgroup meets alone."""
    prelude: list[_Step] = field(default_factory=list)
    """The fences and barriers that have been put before it."""
    loop: Loop | None = None
    carried: Pending = field(default_factory=dict)
    """What the earlier iterations of a loop leave, as far as is known."""

    @cached_property
    def inner(self) -> list[_Step]:
        """Itself and all steps within."""
        return [self, *(s for region in self.regions for step in region for s in step.inner)]

    @cached_property
    def leaf_uses(self) -> set[Use]:
        return {use for step in self.inner for use in step.own}

    @cached_property
    def uses(self) -> list[Use]:
        """What it does in one whole run."""
        if not self.regions:
            return self.own
        return [replace(use, statement=self.op) for step in self.inner for use in step.own]

    @cached_property
    def signals(self) -> bool:
        return any(map(hazards.may_signal, walk(self.op)))

    @cached_property
    def holds_waiting_role(self) -> bool:
        return any(step.waits and step.threads != self.threads for step in self.inner)


class _Orderer:
    def __init__(self, kernel: tile.KernelOp) -> None:
        self._kernel, self._hazards, whole = kernel, Hazards(kernel), authors_role(kernel)
        self._everyone = threads_inside(whole)
        self._inserted, self._in_turn = 0, False
        self._meets_in: dict[int, bool] = {}
        self._steps = list(self._digest(body(whole), self._everyone, 0))
        self._all = [inner for step in self._steps for inner in step.inner]
        self._roles_order_themselves = any(step.waits for step in self._all)
        self._is_one_range = not self._roles_order_themselves and not walk(kernel, tile.RoleOp)
        self._awaited: dict[_Step, list[Use]] = {}

    def run(self) -> None:
        self._block(self._steps, {})

    def _digest(self, block: ir.Block, threads: Threads, depth: int) -> Iterator[_Step]:
        for op in block.operations:
            step, has_regions = _Step(op, threads), bool(op.regions)
            if has_regions and not self._hazards.uniformity.splits(op, threads):
                inside = threads_inside(op) if isinstance(op, tile.RoleOp) else threads
                step.regions = [list(self._digest(b, inside, depth + 1)) for b in blocks(op)]
                step.loop = Loop(op, depth) if isinstance(op, LOOPS) else None
                step.waits = hazards.polls(op)
                if any(step.regions):
                    yield step
                continue
            inner = walk(op) if has_regions else [op]
            step.own = [use for each in inner for use in self._hazards.uses_of(each)]
            step.waits = any(map(hazards.waits_for_others, inner))
            if has_regions:
                step.own = [replace(use, statement=op) for use in step.own]
                step.arrives = any(isinstance(each, tile.ArriveOp) for each in inner)
            step.publishes = any(map(hazards.publishes, inner))
            if step.own or step.waits or step.arrives or isinstance(op, (*_ORDERS, tile.GemmOp)):
                yield step

    def _block(self, steps: list[_Step], state: Pending) -> Pending:
        for number, step in enumerate(steps):
            if step.prelude:
                state = self._block(step.prelude, state)
            if self._roles_order_themselves and step.holds_waiting_role:
                state = self._before_waiting(steps[number:], state)
            if _is_on_turns(step.op):
                self._in_turn = False
                if isinstance(step.op, tile.AwaitOp):
                    turn = takewhile(lambda s: not _is_on_turns(s.op), steps[number + 1 :])
                    later = [use for following in turn for use in following.uses]
                    state = self._order(step, state, later, self._hazards.stays_in_warpgroups)
                    self._in_turn = True
                continue
            if (write := _write_of(step, steps[number + 1 : number + 2])) is not None:
                state = self._order(step, state, write.own)
            state = self._hazards.summarised(self._statement(step, state))
        return state

    def _before_waiting(self, steps: list[_Step], state: Pending) -> Pending:
        """Once a role waits, a barrier for its threads could hold up those that it needs.

        So it stands first, unless one inside a role will do. What an earlier role left is ordered
        only after the last signal if it can be, since that role may be waiting too.
        """
        threads = steps[0].threads
        quiet = takewhile(lambda step: not step.signals, reversed(steps))
        last = {use for step in quiet for use in step.uses}

        def can_wait(hazard: Hazard, use: Use) -> bool:
            theirs = hazard.use.threads
            inside = use.threads != threads and use.threads.holds(theirs)
            return inside or (theirs != threads and use in last)

        return self._order(steps[0], state, [use for step in steps for use in step.uses], can_wait)

    def _statement(self, step: _Step, state: Pending) -> Pending:
        op, threads = step.op, step.threads
        if step.regions:
            if step.loop is not None:
                return self._loop(step, step.loop, state)
            if isinstance(op, tile.RoleOp):
                return self._role(step, state)
            first, *others = (self._block(region, state) for region in step.regions)
            return pending.joined(first, (others[0] if others else state).items())
        if isinstance(op, _HANDS_OVER):
            state = self._fence(step, state, threads, isinstance(op, tile.SyncOp))
            if step.is_per_warpgroup:
                return pending.after_warpgroup_barriers(state, threads)
            return self._synced(state, threads) if _is_barrier_for(op, threads) else state
        if isinstance(op, tile.ProxyFenceOp):
            return pending.after_fence(state, threads, bool(op.with_global))
        if isinstance(op, tile.MmaWaitOp):
            return pending.after_mma_wait(state, threads, op.pending.value)
        if isinstance(op, _COPY_WAITS):
            return pending.with_uses(state, self._awaited_by(step))
        if step.publishes:
            state = self._publish(step, state)
        state = self._order(step, state, step.own)
        if step.arrives or (self._hazards.is_disabled and any(u.is_async_proxy for u in step.own)):
            state = self._fence(step, state, threads)
        if isinstance(op, tile.GemmOp) and op.in_flight:
            return pending.with_uses(pending.after_group(state, threads), step.own, age=0)
        return pending.with_uses(state, filter(_is_done_by_its_end, step.own))

    def _order(
        self,
        step: _Step,
        state: Pending,
        later: list[Use],
        can_wait: Callable[[Hazard, Use], bool] = lambda hazard, use: False,
    ) -> Pending:
        """Puts barriers before `step` until each of the `later` uses needs none, or `can_wait`."""
        while later:
            first = None
            for hazard, use in self._conflicts(step, state, later):
                if can_wait(hazard, use):
                    continue
                if not self._is_narrow(step, hazard, use):
                    both = pending.hull(hazard.use.threads, use.threads)
                    threads = both if self._roles_order_themselves and can_sync(both) else None
                    is_plain = not use.is_async_proxy
                    reason = str(hazard.use)
                    state = self._barrier(step, state, threads or step.threads, reason, is_plain)
                    break
                first = first or hazard.use
            else:
                if first is not None:
                    state = self._warpgroup_barriers(step, state, str(first))
                break
        return state

    def _conflicts(
        self, step: _Step, state: Pending, later: list[Use]
    ) -> Iterator[tuple[Hazard, Use]]:
        for hazard, status in state.items():
            theirs = hazard.use.threads
            if not step.threads.holds(theirs):
                continue
            for use in later:
                if self._hazards.needs_barrier(hazard, status, use) and (
                    not self._roles_order_themselves or theirs.overlaps(use.threads)
                ):
                    yield hazard, use

    def _is_narrow(self, step: _Step, hazard: Hazard, use: Use) -> bool:
        """Where all must meet anyway, one barrier for all may stand in for several narrow ones."""
        loop = enclosing(step.op, LOOPS) if step.loop is None else step.op
        if use.threads != step.threads or not (self._in_turn or loop is not None):
            return False
        if not self._hazards.stays_in_warpgroups(hazard, use):
            return False
        if self._in_turn or loop is None:
            return True
        if identity(loop) not in self._meets_in:
            self._meets_in[identity(loop)] = self._hazards.meeting_in(loop) is not None
        return not self._meets_in[identity(loop)]

    @cached_property
    def _warpgroup_ids(self) -> range | None:
        return free_ids(self._kernel, self._everyone.last // WARPGROUP_THREADS)

    def _warpgroup_barriers(self, step: _Step, state: Pending, reason: str) -> Pending:
        threads, size = step.threads, WARPGROUP_THREADS
        state = self._fence(step, state, threads)
        with before(step.op):
            if (ids := self._warpgroup_ids) is not None:
                group = arith.floordivsi(tile.thread_id(), constant(size))
                sync = tile.SyncOp(id=arith.addi(group, constant(ids.start)), count=size)
            else:
                for first in range(threads.first, threads.last, size):
                    with in_role(first, first + size):
                        sync = tile.SyncOp()
        step.prelude.append(_Step(sync, threads, is_per_warpgroup=True))
        self._inserted += 1
        remark(step.op, "sync", f"a barrier within each warpgroup comes first, because {reason}")
        return pending.after_warpgroup_barriers(state, threads)

    def _barrier(
        self, step: _Step, state: Pending, threads: Threads, reason: str, is_plain: bool = False
    ) -> Pending:
        assert not self._in_turn, f"warpgroups take turns, though they must meet: {reason}"
        if not can_sync(threads) and threads != self._everyone:
            raise KernelError(
                step.op.location,
                f"this needs a barrier, and the hardware has none for {threads}",
                [reason],
                "use a range of whole warps, or one within a warp",
            )
        state = self._fence(step, state, threads, is_plain)
        with before(step.op):
            if threads == step.threads:
                step.prelude.append(_Step(tile.SyncOp(), threads))
            else:
                with in_role(threads.first, threads.last):
                    step.prelude.append(_Step(tile.SyncOp(), threads))
        self._inserted += 1
        remark(step.op, "sync", f"a barrier for {threads} comes first, because {reason}")
        return self._synced(state, threads)

    def _fence(
        self, step: _Step, state: Pending, threads: Threads, is_plain: bool = False
    ) -> Pending:
        """At a plain barrier, buffers that only share bytes with TMA's can leave it to the next."""
        memories = [
            hazard.use.memory
            for hazard, status in state.items()
            if status.unfenced and threads.holds(hazard.use.threads)
        ]
        can_wait = is_plain and self._is_one_range and not self._hazards.is_disabled
        if not memories or (can_wait and all(map(self._hazards.is_for_threads, memories))):
            return state
        unfenced = [memory.is_global for memory in memories]
        with before(step.op):
            step.prelude.append(_Step(tile.ProxyFenceOp(with_global=any(unfenced)), step.threads))
        self._inserted += 1
        return pending.after_fence(state, step.threads, any(unfenced))

    def _synced(self, state: Pending, threads: Threads) -> Pending:
        return pending.after_barrier(state, threads, threads == self._everyone)

    def _publish(self, step: _Step, state: Pending) -> Pending:
        """A releasing atomic stands for the whole range, so all its accesses must be done."""
        threads = step.threads
        if threads.count == 1 or self._hazards.is_disabled:
            return state
        for hazard, status in state.items():
            memory = hazard.use.memory
            ordered = status.ordered_for is not None and status.ordered_for.holds(threads)
            if memory.is_global and threads.holds(hazard.use.threads) and not ordered:
                return self._barrier(
                    step, state, threads, f"it publishes `{label_of(memory.root)}`"
                )
        return state

    def _awaited_by(self, wait: _Step) -> list[Use]:
        """What other threads may rely on only after a barrier that follows `wait`."""

        def is_awaited(op: Op) -> bool:
            if isinstance(wait.op, tile.AsyncWaitOp):
                return isinstance(op, tile.AsyncCopyOp)
            staged = isinstance(op, tile.WriteOp) and op.staging is not None
            return staged or isinstance(op, tile.TmaStoreOp)

        if wait not in self._awaited:
            self._awaited[wait] = [
                replace(use, statement=None)
                for step in self._all
                for use in step.own
                if is_awaited(use.access.op) and wait.threads.holds(use.threads) and not use.taking
            ]
            if isinstance(wait.op, tile.AsyncWaitOp):
                self._awaited[wait] += self._hazards.unfenced_at(wait.op)
        return self._awaited[wait]

    def _role(self, role: _Step, state: Pending) -> Pending:
        inside = threads_inside(role.op)
        if any(step.publishes for step in role.inner) and not self._may_hold_up(role):
            state = self._publish(role, state)
        foreign = {h: status for h, status in state.items() if not inside.holds(h.use.threads)}
        count = len(role.prelude)
        self._order(role, foreign, role.uses)
        return self._block(role.regions[0], self._block(role.prelude[count:], state))

    def _may_hold_up(self, role: _Step) -> bool:
        """Whether some of the threads that reach `role` may be waiting in another."""
        others = (step.threads for step in self._all if step.waits and step not in role.inner)
        return any(threads != role.threads and role.threads.holds(threads) for threads in others)

    def _loop(self, step: _Step, loop: Loop, state: Pending) -> Pending:
        """Barriers and fences for what came before the loop stand before it, not in each trip."""
        entry = self._order(step, state, [use for use in step.uses if use.threads == step.threads])
        if any(isinstance(inner.op, _ON_CHANNELS) for inner in step.inner):
            entry = self._fence(step, entry, step.threads)
        start = pending.joined(entry, step.carried.items())
        while True:
            inserted, end, ends = self._inserted, start, []
            for region in step.regions:
                end = self._block(region, end)
                ends.append(end)
            carried = pending.joined({}, _gone_round(end, step, loop))
            step.carried = {h: s for h, s in carried.items() if h.earlier_in is loop}
            # A new barrier may have ended hazards that the last round still carried.
            wider = pending.joined(start if inserted == self._inserted else entry, carried.items())
            if inserted == self._inserted and wider == start:
                break
            start = wider
        runs = isinstance(step.op, scf.WhileOp) or trip_count(step.op)
        return ends[0] if runs else pending.joined(ends[0], entry.items())


def _write_of(step: _Step, after: list[_Step]) -> _Step | None:
    """The next step, if it stores a tile that this one makes from memory alone.

    A barrier between the two would keep the whole tile in registers.
    """
    if not isinstance(step.op, tile.ParallelOp) or step.op.inputs or not after:
        return None
    write = after[0].op
    return after[0] if isinstance(write, tile.WriteOp) and write.value in step.op.results else None


def _gone_round(state: Pending, step: _Step, loop: Loop) -> Iterator[tuple[Hazard, Status]]:
    """The state as the next iteration sees it."""
    is_another_block = WORK_LOOP in loop.op.attributes
    for hazard, status in state.items():
        if is_another_block and hazard.use.memory.is_global:
            continue
        is_outermost = hazard.earlier_in is None or hazard.earlier_in.depth > loop.depth
        if is_outermost and hazard.use in step.leaf_uses:
            hazard = Hazard(hazard.use, loop, hazard.age)
        yield hazard, status


def _is_barrier_for(op: Op, threads: Threads) -> bool:
    if isinstance(op, tile.SyncOp) and op.id is not None:
        return op.count is not None and op.count.value == threads.count and not op.no_wait
    return isinstance(op, tile.SyncOp | tile.ClusterSyncOp)


def _is_on_turns(op: Op) -> bool:
    """Whether it starts or ends a warpgroup's turn."""
    on_channel = isinstance(op, tile.AwaitOp | tile.ReleaseOp)
    return on_channel and attribute(definer(op.operands[0]), "scope") == "turns"


def _is_done_by_its_end(use: Use) -> bool:
    """An MMA's accesses to tensor memory are left to whatever tells that it is complete."""
    op = use.access.op
    return not isinstance(op, _STARTS_ONLY) and not (
        use.memory.space == "tmem" and isinstance(op, PRODUCT_OPS)
    )
