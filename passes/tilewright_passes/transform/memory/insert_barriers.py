"""Derives barriers and proxy fences from what ops read and write."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.diagnostics import KernelError, place, remark
from tilewright_ir.types import space_of

from ...analysis import hazards
from ...analysis.buffers import label_of
from ...analysis.hazards import Hazard, Hazards, Loop, Pending, Status, Use
from ...analysis.structure import (
    LOOPS,
    WORK_LOOP,
    Op,
    Threads,
    blocks,
    body,
    threads_inside,
    trip_count,
    walk,
)
from ...base import KernelPass
from ...edit import before, in_role
from ..control.form_roles import can_sync

_STARTS_ONLY = (tile.TmaLoadOp, tile.TmaStoreOp, tile.AsyncCopyOp)
"""The author waits for these, so they are hazards only from their wait on."""
_HANDS_OVER = (tile.SyncOp, tile.ClusterSyncOp, tile.ArriveOp, tile.ReleaseOp)
_COPY_WAITS = (tile.StoreWaitOp, tile.AsyncWaitOp)
_ORDERS = (*_HANDS_OVER, *_COPY_WAITS, tile.ProxyFenceOp, tile.MmaWaitOp)


@dataclass(frozen=True)
class InsertBarriers(KernelPass):
    """Makes the statements of each thread range take effect in order, in all memory.

    It needs placed buffers, so that two which share bytes are ordered too. A barrier goes before
    each statement that may touch what another thread touched since the last one, also around loop
    back edges. A proxy fence goes before the first hand-over after threads access bytes that TMA or
    the tensor cores also use.

    Where the author has roles wait for each other, disjoint roles are left to those waits, and no
    barrier holds back threads that a waiting role may depend on. With `barriers` in `tile.disable`,
    it inserts only those that the author has no way to write.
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
    def holds_waiting_role(self) -> bool:
        return any(step.waits and step.threads != self.threads for step in self.inner)


class _Orderer:
    def __init__(self, kernel: tile.KernelOp) -> None:
        self._hazards = Hazards(kernel)
        self._everyone = threads_inside(kernel)
        self._inserted = 0
        self._steps = list(self._digest(body(kernel), self._everyone, 0))
        self._all = [inner for step in self._steps for inner in step.inner]
        self._roles_order_themselves = any(step.waits for step in self._all)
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
                step.waits = isinstance(op, scf.WhileOp) and _polls(op)
                if any(step.regions):
                    yield step
                continue
            inner = walk(op) if has_regions else [op]
            step.own = [use for each in inner for use in self._hazards.uses_of(each)]
            step.waits = any(map(hazards.waits_for_others, inner))
            if has_regions:
                step.own = [replace(use, statement=op) for use in step.own]
                step.arrives = any(isinstance(each, tile.ArriveOp) for each in inner)
            step.publishes = any(map(_releases, inner))
            if step.own or step.waits or step.arrives or isinstance(op, (*_ORDERS, tile.GemmOp)):
                yield step

    def _block(self, steps: list[_Step], state: Pending) -> Pending:
        for number, step in enumerate(steps):
            if step.prelude:
                state = self._block(step.prelude, state)
            if self._roles_order_themselves and step.holds_waiting_role:
                # Once a role waits, a barrier for its threads could hold up those that it needs.
                later = [use for following in steps[number:] for use in following.uses]
                state = self._order(step, state, later, crossing=True)
            state = self._hazards.summarised(self._statement(step, state))
        return state

    def _statement(self, step: _Step, state: Pending) -> Pending:
        op, threads = step.op, step.threads
        if step.regions:
            if step.loop is not None:
                return self._loop(step, step.loop, state)
            if isinstance(op, tile.RoleOp):
                return self._role(step, state)
            first, *others = (self._block(region, state) for region in step.regions)
            return hazards.joined(first, (others[0] if others else state).items())
        if isinstance(op, _HANDS_OVER):
            state = self._fence(step, state, threads)
            return self._synced(state, threads) if _is_barrier_for(op, threads) else state
        if isinstance(op, tile.ProxyFenceOp):
            return hazards.after_fence(state, threads, bool(op.with_global))
        if isinstance(op, tile.MmaWaitOp):
            return hazards.after_mma_wait(state, threads, op.pending.value)
        if isinstance(op, _COPY_WAITS):
            return hazards.with_uses(state, self._awaited_by(step))
        if step.publishes:
            state = self._publish(step, state)
        state = self._order(step, state, step.own)
        if step.arrives or (self._hazards.is_disabled and any(u.is_async_proxy for u in step.own)):
            state = self._fence(step, state, threads)
        if isinstance(op, tile.GemmOp) and op.in_flight:
            return hazards.with_uses(hazards.after_group(state, threads), step.own, age=0)
        return state if isinstance(op, _STARTS_ONLY) else hazards.with_uses(state, step.own)

    def _order(
        self, step: _Step, state: Pending, later: list[Use], crossing: bool = False
    ) -> Pending:
        """Puts barriers before `step` until none of the `later` uses needs one.

        If `crossing`, it leaves out the pairs that a barrier inside a role can order.
        """
        while later and (found := self._conflict(step, state, later, crossing)):
            earlier, use = found
            threads = step.threads
            both = hazards.hull(earlier.threads, use.threads)
            if self._roles_order_themselves and can_sync(both):
                threads = both
            verb = "written" if earlier.access.writes else "read"
            reason = f"`{label_of(earlier.memory.root)}` was {verb} at {place(earlier.access.op)}"
            state = self._barrier(step, state, threads, reason)
        return state

    def _conflict(
        self, step: _Step, state: Pending, later: list[Use], crossing: bool
    ) -> tuple[Use, Use] | None:
        for hazard, status in state.items():
            theirs = hazard.use.threads
            if not step.threads.holds(theirs):
                continue
            for use in later:
                if (
                    self._hazards.needs_barrier(hazard, status, use)
                    and (not self._roles_order_themselves or theirs.overlaps(use.threads))
                    and not (crossing and use.threads != step.threads and use.threads.holds(theirs))
                ):
                    return hazard.use, use
        return None

    def _barrier(self, step: _Step, state: Pending, threads: Threads, reason: str) -> Pending:
        if not can_sync(threads) and threads != self._everyone:
            raise KernelError(
                step.op.location,
                f"this needs a barrier, and the hardware has none for {threads}",
                [reason],
                "use a range of whole warps, or one within a warp",
            )
        state = self._fence(step, state, threads)
        with before(step.op):
            if threads == step.threads:
                step.prelude.append(_Step(tile.SyncOp(), threads))
            else:
                with in_role(threads.first, threads.last):
                    step.prelude.append(_Step(tile.SyncOp(), threads))
        self._inserted += 1
        remark(step.op, "sync", f"a barrier for {threads} comes first, because {reason}")
        return self._synced(state, threads)

    def _fence(self, step: _Step, state: Pending, threads: Threads) -> Pending:
        unfenced = [
            hazard.use.memory.is_global
            for hazard, status in state.items()
            if status.unfenced and threads.holds(hazard.use.threads)
        ]
        if not unfenced:
            return state
        with before(step.op):
            step.prelude.append(_Step(tile.ProxyFenceOp(with_global=any(unfenced)), step.threads))
        self._inserted += 1
        return hazards.after_fence(state, step.threads, any(unfenced))

    def _synced(self, state: Pending, threads: Threads) -> Pending:
        return hazards.after_barrier(state, threads, threads == self._everyone)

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
                if is_awaited(use.access.op) and wait.threads.holds(use.threads)
            ]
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
        """Barriers for what came before the loop stand before it, not in every iteration."""
        entry = self._order(step, state, [use for use in step.uses if use.threads == step.threads])
        start = hazards.joined(entry, step.carried.items())
        while True:
            inserted, end, ends = self._inserted, start, []
            for region in step.regions:
                end = self._block(region, end)
                ends.append(end)
            carried = hazards.joined({}, _gone_round(end, step, loop))
            step.carried = {h: s for h, s in carried.items() if h.earlier_in is loop}
            # A new barrier may have ended hazards that the last round still carried.
            wider = hazards.joined(start if inserted == self._inserted else entry, carried.items())
            if inserted == self._inserted and wider == start:
                break
            start = wider
        runs = isinstance(step.op, scf.WhileOp) or trip_count(step.op)
        return ends[0] if runs else hazards.joined(ends[0], entry.items())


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


def _polls(loop: scf.WhileOp) -> bool:
    """Whether it may spin on a flag that other threads of the block set."""
    atomics = walk(loop, tile.AtomicOp)
    return any(space_of(op.buffer) == "shared" and op.order is not None for op in atomics)


def _releases(op: Op) -> bool:
    if not isinstance(op, tile.AtomicOp) or op.order is None:
        return False
    return op.order.value != "acquire" and op.kind.value != "load"
