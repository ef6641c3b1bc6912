"""Connects tcgen05 MMAs with the author's threads by channels."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.tensor_layout import COLUMNS
from tilewright_ir.types import buffer_type, element_of, shape_of, space_of

from ...analysis.accumulator_slots import (
    LiveRange,
    Slots,
    columns_of,
    plan_slots,
    share_slots,
)
from ...analysis.buffers import overlap, placement
from ...analysis.channels import MMA, ROLE
from ...analysis.effects import accesses
from ...analysis.mma_warp import decline_mma_warp, fetched_operands, is_produced, why_no_mma_warp
from ...analysis.structure import (
    LOOPS,
    Op,
    ancestors,
    block_of,
    blocks,
    holders_of,
    identity,
    ops,
    origin,
    users,
    walk,
)
from ...base import KernelPass
from ...edit import after, at_start, before, replace, scratch, set_attribute
from ..schedule.channels import channel_of, commit, in_role_of, new_channel, wait_for


@dataclass(frozen=True)
class ConnectMma(KernelPass):
    """Replaces each blocking `tile.tensor_mma` by its start, and channel ops that wait for it.

    Without a role, the threads wait at once. With `tile.role = "mma"`, they wait only before they
    touch what it uses, and the MMA warp waits for them only if it needs what they provide. It needs
    placed shared buffers. Ops marked * get that role too:

        %d = tile.alloc             %n = tile.acquire %sums *
        tile.tensor_mma into %d     tile.tensor_mma into %slots[%n] *
                                ->  tile.commit %sums[%n] *
        tile.read %d                %m = tile.await %sums
                                    tile.read %slots[%m]
                                    tile.release %sums

    MMAs that come after the threads have touched the accumulator or an operand get a channel the
    other way: the threads commit what they wrote, and the tensor cores release it. Every wait is
    for something earlier in the serial program, so none can deadlock.
    """

    name = "tile-connect-mma"

    def apply(self, kernel: tile.KernelOp) -> None:
        mmas = [op for op in walk(kernel, tile.TensorMmaOp) if op.blocking]
        has_warp = bool(mmas) and all(ROLE in op.attributes for op in mmas)
        if has_warp and (reason := _run_ahead(kernel, mmas)):
            decline_mma_warp(mmas[0], reason)
            has_warp = False
        for op in mmas:
            del op.attributes["blocking"]
            if not has_warp:
                _await_at_once(kernel, op)


def _run_ahead(kernel: tile.KernelOp, mmas: list[Op]) -> str | None:
    """Connects the MMA warp, or says why the kernel as it has been rewritten can have none."""
    shared, scope = share_slots(kernel, mmas), "pair" if mmas[0].pair else None
    if (needed := columns_of(shared)) > COLUMNS:
        return f"running ahead would take {needed} columns of tensor memory"
    if reason := why_no_mma_warp(kernel, mmas):
        return reason
    remark(mmas[0], "roles", "a warp of its own issues the products, and runs ahead")
    set_attribute(kernel, "tile.blocks_per_sm", plan_slots(kernel, shared))
    _guard_rings(kernel, mmas, scope)
    for slots in shared:
        connector = _Connector(kernel, slots, scope)
        for live in slots.ranges:
            connector.connect(live)
    return None


def _await_at_once(kernel: tile.KernelOp, mma: Op) -> None:
    assert not mma.pair, "tile-pair-products pairs only what an MMA warp can run"
    if ROLE in mma.attributes:
        del mma.attributes[ROLE]
    with before(mma):
        channel = new_channel(kernel, "product")
        number = tile.acquire(channel)
    with after(mma):
        commit(channel, number, "mma")
        tile.await_(channel)
        tile.release(channel)


def _guard_rings(kernel: tile.KernelOp, mmas: list[Op], scope: str | None) -> None:
    """Before threads write a buffer on the bytes of a ring, the MMA warp must be done with that."""
    writes = [a for a in accesses(kernel, "shared") if a.writes and not is_produced(a.root)]
    guarded: dict[int, Op] = {}
    for ring in dict.fromkeys(ring for op in mmas for ring in fetched_operands(op)):
        readers = [op for op in mmas if ring in fetched_operands(op)]
        busy = holders_of(readers + [op for op in users(ring) if isinstance(op, tile.FetchOp)])
        for access in writes:
            if overlap(placement(ring), placement(access.root)):
                around = access.op, *ancestors(access.op)
                *_, outer = (op for op in around if identity(op) not in busy)
                statements = ops(block_of(outer))
                earlier = reversed(statements[: statements.index(outer)])
                last = next((op for op in earlier if identity(op) in guarded.keys() | busy), None)
                if last is None or identity(last) in busy:
                    guarded[identity(outer)] = outer
    for op in guarded.values():
        with before(op):
            wait_for(new_channel(kernel, "operands", scope=scope), None, MMA)


class _Connector:
    """Gives their channels to accumulators that share slots."""

    def __init__(self, kernel: tile.KernelOp, slots: Slots, scope: str | None) -> None:
        first = slots.ranges[0]
        kind = buffer_type("tmem", (slots.count, *shape_of(first.buffer)), element_of(first.buffer))
        with at_start(kernel), first.mmas[0].location:
            self._ring = scratch(kind, "accumulator")
            self._operands = {kind: scratch(kind, "operand") for kind in slots.operands}
            self._inputs = new_channel(kernel, "inputs", scope=scope)
        self._sums = channel_of(self._ring, scope) if slots.runs_ahead else None

    def connect(self, live: LiveRange) -> None:
        alloc, *statements = live.statements
        using = [op for op in statements if live.is_used_in(op)]
        with after(statements[-1]):
            end = constant(0).owner
        if self._sums is None:
            with before(alloc):
                view = self._slot(live, constant(0))
        else:
            view = self._connect_start(live, self._sums, using, end)
        settled = self._connect_block(live, using, settled=True)
        with before(end):
            if not settled:
                tile.drain(self._inputs)
            if self._sums is not None:
                tile.release(self._sums)
        replace(alloc, [view])
        for mma in live.mmas:
            if space_of(mma.a) == "tmem":
                replace(origin(mma.a), [self._operands[mma.a.type]])

    def _connect_start(self, live: LiveRange, sums: ir.Value, using: list[Op], end: Op) -> ir.Value:
        """The MMA warp goes first, as far as it can alone. Returns the slot as threads get it."""
        alloc = live.statements[0]
        with before(alloc):
            number = in_role_of(MMA, tile.AcquireOp(sums)).result
            slot = self._slot(live, number)
        for mma in live.mmas:
            mma.operation.replace_uses_of_with(live.buffer, slot)
        with after(live.take_run(using)[-1] if live.starts_alone else alloc):
            in_role_of(MMA, tile.CommitOp(sums, number))
        with before(using[0] if using else end):
            return self._slot(live, tile.await_(sums))

    def _slot(self, live: LiveRange, number: ir.Value) -> ir.Value:
        return tile.slice(live.buffer.type, self._ring, [number, constant(0), constant(0)], [1, 2])

    def _connect_block(self, live: LiveRange, using: list[Op], settled: bool) -> bool:
        """`settled` says that the threads have waited for every MMA so far. So does the result."""
        number = None
        while using:
            op = using[0]
            if live.starts_run(op):
                settled, number = self._connect_run(live, live.take_run(using), number), None
            elif live.has_mma(using.pop(0)):
                entry = settled and not isinstance(op, LOOPS)
                inner = ([o for o in ops(block) if live.is_used_in(o)] for block in blocks(op))
                settled = all([settled, *(self._connect_block(live, o, entry) for o in inner)])
            elif not settled:
                following = next(filter(live.has_mma, using), None)
                with before(op):
                    if following is not None and live.starts_run(following):
                        number = tile.acquire(self._inputs)
                    else:
                        tile.drain(self._inputs)
                settled = True
        return settled

    def _connect_run(self, live: LiveRange, run: list[Op], number: ir.Value | None) -> bool:
        """Threads wait at once if they could change a shared operand. Returns whether they do."""
        with before(run[0]):
            tile.commit(self._inputs, tile.acquire(self._inputs) if number is None else number)
            in_role_of(MMA, tile.AwaitOp(self._inputs))
        with after(run[-1]):
            in_role_of(MMA, tile.ReleaseOp(self._inputs))
            if at_once := live.reads_from_threads(run[-1]):
                tile.drain(self._inputs)
        return at_once
